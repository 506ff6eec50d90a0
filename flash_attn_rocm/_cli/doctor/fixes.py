"""What to do about each problem."""

import os
import re
import sys
from collections.abc import Sequence

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._cli.doctor import installation
from flash_attn_rocm._machine import advice, build_info
from flash_attn_rocm._machine import variables as _variables
from flash_attn_rocm._machine.advice import Gpu

_REPORT = "If that does not help, open a hardware report with this output."
_NO_TORCH_KERNELS = re.compile(
    "kernel image is invalid|no kernel image|invalid device function|ErrorInvalidImage|NoBinaryForGpu", re.IGNORECASE
)


def reinstall(target: str | None = None) -> str:
    return build_info.for_missing_kernels(target) if target else build_info.for_damage()


def for_extension(message: str) -> str:
    return advice.for_blocked_file(message) or f"Use torch 2.7 or later. {reinstall()}"


def for_unseen_gpu(rocm_torch: bool) -> str:
    if not rocm_torch:
        return f"Uninstall this torch, and {advice.for_torch()}."
    steps = [f"Unset {name}." for name in sorted(os.environ) if name.endswith("_VISIBLE_DEVICES")]
    driver = "Install the AMD driver that this torch's ROCm version asks for."
    if sys.platform == "win32":
        steps += [driver, f"If you have it, {advice.for_torch()}."]
    elif advice.is_wsl():
        steps.append(
            "WSL2 uses Windows' driver, so install AMD's there and none in Linux. In Linux, install ROCm for WSL with "
            "librocdxg, and before ROCm 7.13 set HSA_ENABLE_DXG_DETECTION=1. A container needs --device /dev/dxg."
        )
    else:
        steps += ["Join the render and video groups; a container needs --device /dev/kfd --device /dev/dri.", driver]
    return " ".join(steps)


def for_unsupported_gpu(gpus: Sequence[Gpu]) -> str:
    if manifest.family_of(gpus[advice.largest(gpus)].target) and (hide := advice.for_smaller_gpus(gpus)):
        return hide
    return "Use another GPU. To hide this one, set HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES to the others' indices."


def for_failure(device: str, target: str, message: str, gpus: Sequence[Gpu] = ()) -> str:
    """For a run that raised, crashed, hung or gave wrong answers."""
    if variables := [name for name in os.environ if name.startswith("FLASH_ATTN_ROCM_") and f"{name} is" in message]:
        return f"Correct or unset {variables[0]}."
    if "out of memory" in message.lower():
        return f"Close the programs that are using the memory of {device}."
    if blocked := advice.for_blocked_file(message):
        return blocked
    if device == "cpu":
        return f"Set FLASH_ATTN_ROCM_CPU_ISA=portable. {_REPORT}"
    if "code_objects" in message or ".hsaco" in message:
        return reinstall()

    steps = [
        f"Unset {name}, which makes the GPU run another model's code, and reinstall."
        for name in sorted(os.environ)
        if name.startswith("HSA_OVERRIDE_GFX_VERSION")
    ]
    hide = advice.for_smaller_gpus(gpus)
    if _NO_TORCH_KERNELS.search(message):
        steps.append("This torch has no kernels for a GPU that it sees, which can stop it on the others too.")
        if len(gpus) != 1:
            steps.append(hide or "Hide an integrated GPU by setting HIP_VISIBLE_DEVICES to the other's index.")
        steps.append(f"If torch then fails on the GPU that you want, {advice.for_torch(target)}.")
    elif "the process died" in message:  # What a torch that lacks the target does on Windows.
        steps += [hide] if hide else []
        if sys.platform == "win32" and target.startswith("gfx10"):
            steps.append(f"If torch crashes on this GPU in any program, {advice.for_torch(target)}.")
    steps += filter(None, [advice.for_old_kernel(target)])
    return " ".join([*(steps or ["Update the GPU driver, and undo any overclock or undervolt."]), _REPORT])


def notes(gpus: Sequence[Gpu]) -> list[str]:
    """Return what may trouble other programs whatever the checks say."""
    found = [
        f"{name} is {value!r}. HIP and torch take its quotes or marks as part of the value, so set it to {meant}."
        for name, value in installation.overrides().items()
        if not name.startswith("FLASH_ATTN_ROCM_") and (meant := _variables.clean(value)) and meant != value.strip()
    ]
    if gpus and advice.largest(gpus) != 0 and (hide := advice.for_smaller_gpus(gpus)):
        found.append(f"Most programs run on cuda:0, which is not your largest GPU. {hide}")
    return found + list(filter(None, map(advice.for_old_kernel, {gpu.target for gpu in gpus})))

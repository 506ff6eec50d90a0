"""Troubles of real machines whose cause lies outside this package, and their cures.

Errors, `doctor` and the build all give them. The build loads this file by its path, so it imports only from the
standard library.
"""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

WSL_DEVICE, WSL_DRIVERS = Path("/dev/dxg"), Path("/usr/lib/wsl/drivers")
_BLOCKED_BY_POLICY = 4551  # Windows' error code.
_STRIX_HALO_KERNEL = (6, 18, 4)


class Gpu(NamedTuple):
    name: str
    target: str
    multiprocessors: int


def largest(gpus: Sequence[Gpu]) -> int:
    """Return the index of the first GPU with the most multiprocessors. On a Ryzen desktop, 0 is often the iGPU."""
    return max(range(len(gpus)), key=lambda index: gpus[index].multiprocessors)


def for_smaller_gpus(gpus: Sequence[Gpu]) -> str | None:
    """Return how to leave only the largest kind of GPU, if there is another kind."""
    if len({gpu.target for gpu in gpus}) < 2:
        return None
    best = largest(gpus)
    # The variable counts the machine's GPUs, and torch only those that its present value shows.
    present = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES", "")
    numbers = present.split(",")[: len(gpus)]
    if len(numbers) < len(gpus):
        numbers = [str(index) for index in range(len(gpus))]
    kept = ",".join(x.strip() for x, gpu in zip(numbers, gpus, strict=True) if gpu.target == gpus[best].target)
    variable = "CUDA_VISIBLE_DEVICES" if gpus[best].target.startswith("sm_") else "HIP_VISIBLE_DEVICES"
    return f"To use cuda:{best} ({gpus[best].name}) and hide the smaller GPU, set {variable}={kept}."


def for_torch(target: str | None = None) -> str:
    """Return where a ROCm torch is to be had, as the end of a sentence."""
    advice = "install a ROCm build of torch 2.7 or later that covers your GPU; docs/install.md says where they are"
    if target and not target.startswith("gfx10"):
        return advice
    return (
        f"{advice}. The Windows wheels of AMD's Radeon guide do not cover the RX 5000 and 6000 series: for those, take "
        f"torch[device-{target or 'gfx1030'}] from AMD's TheRock{'' if target else ', with your own target'}"
    )


def for_zluda(gpu: Gpu) -> str | None:
    if "ZLUDA" not in gpu.name.upper() and not (gpu.target.startswith("sm_") and re.search("AMD|Radeon", gpu.name)):
        return None
    return (
        f"ZLUDA makes a Radeon pose as an NVIDIA GPU, on which these kernels cannot run. In its place, {for_torch()}."
    )


def for_blocked_file(message: str) -> str | None:
    """Python's ImportError gives no error code, only Windows' words for it in the user's language."""
    signs = [f"WinError {_BLOCKED_BY_POLICY}", "Application Control policy"]
    if sys.platform == "win32":
        signs.append(ctypes.FormatError(_BLOCKED_BY_POLICY).strip(" .\r\n"))
    if not any(sign in message for sign in signs):
        return None
    return (
        "Windows has blocked an unsigned file, so reinstalling will not help. Smart App Control does that, and allows "
        "no exceptions: turn it off in Windows Security, under App & browser control (turning it on again may need a "
        "reset of Windows), or work in WSL2. On a managed PC, ask its administrator."
    )


def is_wsl() -> bool:
    """A container there has WSL's kernel, with or without its device."""
    return sys.platform == "linux" and (WSL_DEVICE.exists() or "microsoft" in platform.release().lower())


def has_amd_gpu_under_wsl() -> bool:
    """Every maker's GPU is behind the one device. Windows' drivers are mounted too, and tell whose it is."""
    return WSL_DEVICE.exists() and any(any(WSL_DRIVERS.glob(f"{depth}/amdxc64.so")) for depth in ("*", "*/*"))


def for_old_kernel(target: str) -> str | None:
    if target != "gfx1151" or sys.platform != "linux" or is_wsl():
        return None
    if tuple(map(int, re.findall("[0-9]+", platform.release())[:3])) >= _STRIX_HALO_KERNEL:
        return None
    needed = ".".join(map(str, _STRIX_HALO_KERNEL))
    return (
        f"Strix Halo needs Linux {needed} or later, or a kernel with AMD's patch for it; this is {platform.release()}."
    )

"""The guard on first use: a GPU must match the CPU back end on a few tiny problems before it gets the user's."""

import os
import platform
import threading
from collections.abc import Callable
from typing import Any

import torch

import flash_attn_rocm
from flash_attn_rocm._machine import build_info, gpus, variables
from flash_attn_rocm._native import passes
from flash_attn_rocm._selection.loop import has_own_loops
from flash_attn_rocm._selection.probes import SUITES, Site

VARIABLE = "FLASH_ATTN_ROCM_SELF_CHECK"

# Values lie within [-1, 1], so rounding the probabilities and the output costs one eps of a 16-bit dtype at most.
# These allow four. Misplaced or missing outputs are off by about 1.
_LIMITS = {torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5, torch.float32: 2.0**-12}
# In 8 bits an output of these problems errs by up to 0.14, and an LSE by up to 0.6% of the largest.
_INT8_LIMIT, _INT8_SHARE = 2.0**-2, 2.0**-6

Key = tuple[int, torch.dtype, int, int, str, int]

settled: set[Key] = set()  # The arguments of `guard` that need it no more.
_lock = threading.Lock()


def guard(
    index: int, dtype: torch.dtype, head_size: int, value_head_size: int, suite: str = "forward", tiling: int = 0
) -> None:
    """Check the suite's kernels for these arguments on GPU `index`, unless that is done, turned off or must wait."""
    key = (index, dtype, head_size, value_head_size, suite, tiling)
    if key in settled:
        return
    if not _is_enabled():
        settled.add(key)
    elif not is_capturing(index):  # A capture runs nothing, and reading a result would end it.
        with _lock:
            if key not in settled:
                run, device = SUITES[suite].run, torch.device("cuda", index)
                check(run, run, device, dtype, head_size, value_head_size, suite, tiling)
                settled.add(key)


def _is_enabled() -> bool:
    return variables.read_switch(VARIABLE, default=True)


def is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def check(
    tested: Callable[..., Any],
    trusted: Callable[..., Any],
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    value_head_size: int,
    suite: str = "forward",
    tiling: int = 0,
) -> None:
    """Raise an error with a report unless `tested` on `device` agrees with `trusted` in fp32 on the CPU."""
    probes, _, results_of, is_relative, for_own_loops = SUITES[suite]
    if has_own_loops(device):
        probes += for_own_loops
    choose = passes.uncounted(min(tiling, 0) if suite == "backward" else tiling, tiling)  # One alternative at a time.
    there = Site(device, dtype, dtype, head_size, value_head_size, choose)
    here = there._replace(device=torch.device("cpu"), stored=torch.float32, is_exact=True)
    failures = []
    for probe in probes:
        pairs = zip(results_of(tested, probe, there), results_of(trusted, probe, here), strict=True)
        for (part, result), (_, answer) in pairs:
            error = _largest_error(result.cpu().float(), answer)
            limit = _LIMITS[dtype] * (answer.abs().max().item() if is_relative else 1)
            if probe.int8:
                limit = max(_INT8_LIMIT, _INT8_SHARE * answer.nan_to_num(0, 0, 0).abs().max().item())
            if not error <= limit:
                failures.append(f"{probe.name}, {part}: error {error:.3g}, limit {limit:.3g}")
    if failures:
        raise RuntimeError(_report(device, f"{dtype}, head sizes {head_size} and {value_head_size}", failures))


def _largest_error(result: torch.Tensor, answer: torch.Tensor) -> float:
    """NaN if the result holds one. Equal infinities agree."""
    return (result - answer).abs_().masked_fill_(result == answer, 0).max().item()


def _describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = gpus.describe(device.index)
    return f"{gpu.name}, {gpu.target}, {device}, {gpu.multiprocessors} multiprocessors"


def _report(device: torch.device, problem: str, failures: list[str]) -> str:
    runtime = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    overrides = [item for item in sorted(os.environ.items()) if item[0].startswith("HSA_OVERRIDE_GFX_VERSION")]
    lines = [
        f"device: {_describe_device(device)}",
        f"problem: {problem}",
        *(f"failed: {failure}" for failure in failures),
        f"versions: flash_attn_rocm {flash_attn_rocm.__version__}, torch {torch.__version__}, {runtime}",
        f"system: {platform.platform()}, Python {platform.python_version()}",
        f"build: {build_info.describe()}",
        *(f"environment: {name}={value}" for name, value in overrides),
    ]
    return "\n".join(
        [
            f"flash_attn_rocm gave wrong answers in its self-check on {device}, so your call was not run.",
            "Please paste this into a bug report:",
            *(f"  {line}" for line in lines),
            f"To skip the check and risk wrong results, set {VARIABLE}=0.",
        ]
    )

"""The log's lines: one at the start, and one after each prompt. Nothing here launches a kernel."""

import functools
import logging
import sys
from collections import Counter
from typing import Any

import torch

from flash_attn_rocm import __version__
from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import gpus
from flash_attn_rocm._native import devices
from flash_attn_rocm._native.extension import kernel_calls
from flash_attn_rocm.integrations import host, race, routing, tally
from flash_attn_rocm.integrations.comfyui import attention, settings, trial

_logger = logging.getLogger("flash_attn_rocm")


def describe_device() -> str:
    """Name ComfyUI's device and the kernels that it gets, or raise an error that says why it gets none."""
    device = sys.modules["comfy.model_management"].get_torch_device()
    if device.type == "cpu":
        return "the CPU kernels"
    if device.type != "cuda":
        raise RuntimeError(f"there are no kernels for ComfyUI's device, {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    devices.open_gpu(index)
    if problem := trial.problem():
        raise RuntimeError(problem)
    gpu = gpus.describe(index)
    family = manifest.family_of(gpu.target)
    target, unit = gpu.target, family.unit if family else "unknown"
    share = ", for the calls that SDPA cannot launch or lost in tuning" if unit == "MFMA" else ""
    return f"the {target} {unit} kernels on {gpu.name} (cuda:{index}){share}"


def log_line() -> None:
    try:
        kernels = describe_device()
    except Exception as error:
        _logger.warning("flash_attn_rocm %s leaves attention to ComfyUI: %s", __version__, error)
    else:
        _logger.info("flash_attn_rocm %s uses %s, %s.", __version__, kernels, _routes())


def _routes() -> str:
    why_off = settings.start.why_off or (None if settings.start.has_taken_over else "this ComfyUI is not one it knows")
    if why_off is None:
        return "for all attention" + ", in 8 bits where that is faster" * host.policy.int8
    has_flag = getattr(sys.modules.get(settings.ATTENTION_MODULE), "flash_attn_func", None) is attention.flash_attn_func
    flag = " and --use-flash-attention" if has_flag and settings.options().use_flash_attention else ""
    return f"only through its nodes{flag}, since {why_off}"


@functools.cache  # Two node folders may both be ours.
def log_after_prompts() -> None:
    """ComfyUI's own hook for a prompt's end is for caches, and would have it hash the inputs of every node."""
    executor: Any = getattr(sys.modules.get("execution"), "PromptExecutor", None)
    if executor is None:
        return
    execute = executor.execute

    @functools.wraps(execute)
    def execute_and_log(*args: Any, **kwargs: Any) -> Any:
        before = _counts()
        try:
            return execute(*args, **kwargs)
        finally:
            race.allow_retries()
            kernels, fallbacks = (now - then for now, then in zip(_counts(), before, strict=True))
            if kernels or fallbacks or settings.start.has_taken_over:
                _logger.info("flash_attn_rocm: %s.", tally.describe(kernels, fallbacks))

    executor.execute = execute_and_log


def _counts() -> tuple[Counter[str], Counter[str]]:
    return Counter(kernel_calls()), Counter(routing.fallback_calls())

"""The start-up line. Nothing here launches a kernel, since a fault on a GPU can end the process."""

import logging
import sys

import torch

from flash_attn_rocm import __version__
from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import gpus
from flash_attn_rocm._native import devices
from flash_attn_rocm.integrations.comfyui import attention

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
    if not sys.modules["comfy.cli_args"].args.use_flash_attention:
        return "through its nodes"
    if getattr(sys.modules.get("comfy.ldm.modules.attention"), "flash_attn_func", None) is attention.flash_attn_func:
        return "through its nodes and --use-flash-attention"
    return "through its nodes; --use-flash-attention uses the flash_attn that is installed"

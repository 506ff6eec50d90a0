"""The start-up line. Nothing here launches a kernel, since a fault on a GPU can end the process."""

import logging
import sys

import torch

from flash_attn_rocm import __version__
from flash_attn_rocm._native import devices
from flash_attn_rocm.integrations import torch_backends
from flash_attn_rocm.integrations.comfyui import attention

_logger = logging.getLogger("flash_attn_rocm")
# The first prefix that fits a target says what its 16-bit kernels run on.
_UNITS = (
    (("gfx11", "gfx12"), "WMMA"),
    (torch_backends._CDNA, "MFMA"),
    (("sm_",), "tensor-core"),
    (("gfx",), "vector"),
)


def describe_device() -> str:
    """Name ComfyUI's device and the kernels that it gets, or raise an error that says why it gets none."""
    device = sys.modules["comfy.model_management"].get_torch_device()
    if device.type == "cpu":
        return "the CPU kernels"
    if device.type != "cuda":
        raise RuntimeError(f"there are no kernels for ComfyUI's device, {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    devices.open_gpu(index)
    gpu = torch.cuda.get_device_properties(index)
    target = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    unit = next(unit for prefixes, unit in _UNITS if target.startswith(prefixes))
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

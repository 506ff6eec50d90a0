"""Exact, fast flash attention for AMD GPUs."""

import importlib as _importlib
import typing as _typing

from flash_attn_rocm import _startup
from flash_attn_rocm._machine import checkout as _checkout

_checkout.defer_to_installation()

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "__version__",
    "block_masks",
    "fallback_calls",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "int8_attn_func",
    "is_available",
    "kernel_calls",
    "patch_diffusers",
    "patch_sdpa",
    "register_transformers",
    "scaled_dot_product_attention",
    "sparse_attn_func",
    "sparsify_diffusers",
]

if _typing.TYPE_CHECKING or not (_startup.is_command_line() or _startup.is_before_comfyuis_torch()):
    from flash_attn_rocm._api import *  # noqa: F403
else:
    # `doctor` must start where importing torch or the extension raises, or kills the process.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module("flash_attn_rocm._api"), name)

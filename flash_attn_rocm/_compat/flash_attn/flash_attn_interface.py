"""The attention functions, the private passes, and the back end under them."""

from collections.abc import Callable
from typing import Any

import torch

from flash_attn_rocm import flash_attn_interface as _ours
from flash_attn_rocm._compat import flash_attn_2_cuda as flash_attn_gpu  # noqa: F401
from flash_attn_rocm._compat import torch_ops as _torch_ops  # noqa: F401
from flash_attn_rocm._compat.applied import applied
from flash_attn_rocm._native.layout import with_dense_channels
from flash_attn_rocm.flash_attn_interface import *  # noqa: F403
from flash_attn_rocm.flash_attn_interface import (  # noqa: F401
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _wrapped_flash_attn_backward,
    _wrapped_flash_attn_forward,
    _wrapped_flash_attn_varlen_backward,
    _wrapped_flash_attn_varlen_forward,
)

USE_TRITON_ROCM = False


def maybe_contiguous(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else with_dense_channels(x)


def round_multiple(x: int, m: int) -> int:
    return x + -x % m


def _as_class(function: Callable[..., Any]) -> Any:
    def apply(*arguments: Any) -> Any:
        """The function's arguments, and then whether gradients are wanted."""
        with torch.set_grad_enabled(bool(arguments[-1]) and torch.is_grad_enabled()):
            return function(*arguments[:-1])

    return applied(apply)


FlashAttnFunc = _as_class(_ours.flash_attn_func)
FlashAttnKVPackedFunc = _as_class(_ours.flash_attn_kvpacked_func)
FlashAttnQKVPackedFunc = _as_class(_ours.flash_attn_qkvpacked_func)
FlashAttnVarlenFunc = _as_class(_ours.flash_attn_varlen_func)
FlashAttnVarlenKVPackedFunc = _as_class(_ours.flash_attn_varlen_kvpacked_func)
FlashAttnVarlenQKVPackedFunc = _as_class(_ours.flash_attn_varlen_qkvpacked_func)

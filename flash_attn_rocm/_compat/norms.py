"""The two steps of all FlashAttention's fused norms: add to a residual stream, then normalise. Both work in fp32."""

import torch
from torch import Tensor
from torch.nn import functional

from flash_attn_rocm._functions import checks


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_shape(name: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def dropped(
    x: Tensor, dropout_p: float, rowscale: Tensor | None = None, keeps: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return x after its rows' scales and dropout, and which elements were kept: None without dropout."""
    x = widened(x)
    if rowscale is not None:
        x = x * rowscale.reshape(*x.shape[:-1], 1)
    if checks.dropout_chance(dropout_p) == 0:
        return x, None
    if keeps is None:
        keeps = torch.rand_like(x) >= dropout_p
    return x.where(keeps, 0) / (1 - dropout_p), keeps


def added(x: Tensor, **others: Tensor | None) -> Tensor:
    for name, other in others.items():
        if other is not None:
            _check_shape(name, other, x.shape)
            x = x + other
    return x


def stream_dtype(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    """A stream that has begun keeps its dtype."""
    return residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype


def normalised(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms: bool, zero_centered_weight: bool = False
) -> Tensor:
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            _check_shape(name, tensor, x.shape[-1:])
    x = widened(x)
    weight = weight.to(x.dtype) + 1 if zero_centered_weight else weight.to(x.dtype)
    if not is_rms:
        return functional.layer_norm(x, weight.shape, weight, None if bias is None else bias.to(x.dtype), eps)
    y = functional.rms_norm(x, list(weight.shape), weight, eps)
    return y if bias is None else y + bias

"""LayerNorm and RMSNorm of `dropout(x * rowscale) + dropout(x1) + residual`, along the last axis."""

import functools
from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._compat import norms
from flash_attn_rocm._compat.applied import applied


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Return the normalised sum, alone or followed by what is asked for.

    That is, in order: with `weight1`, the sum normalised by it and `bias1`; with `prenorm`, the sum itself; with
    `return_dropout_mask`, what was kept of x and of x1, or None for each. `out` and `residual_out` are overwritten with
    the first result and the sum. `zero_centered_weight` adds 1 to the weights.
    """
    stream, keeps = _sum(x, x1, residual, dropout_p, rowscale)
    y, *second = _normalised(stream, weight, bias, weight1, bias1, eps, is_rms_norm, zero_centered_weight)
    results: list[Tensor | None] = [y.to(out_dtype or x.dtype) if out is None else out.copy_(y.view_as(out)).view_as(x)]
    results += [each.to(out_dtype or x.dtype) for each in second]
    if residual_out is not None:
        stream = residual_out.copy_(stream.reshape_as(residual_out)).view_as(x)
    if prenorm:
        results.append(
            stream if residual_out is not None else stream.to(norms.stream_dtype(x, residual, residual_in_fp32))
        )
    if return_dropout_mask:
        results += keeps
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    return layer_norm_fn(
        *(x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32),
        *(zero_centered_weight, True, return_dropout_mask, out_dtype, out, residual_out),
    )


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """layer_norm_fn, and then a linear layer in x's dtype, or in autocast's."""
    options: dict[str, Any] = {"eps": eps, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    y, stream = layer_norm_fn(x, norm_weight, norm_bias, residual, prenorm=True, **options)
    linear_bias = None if linear_bias is None else linear_bias.to(y.dtype)
    out = torch.nn.functional.linear(y, linear_weight.to(y.dtype), linear_bias)
    return (out, stream) if prenorm else out


def _with_given_masks(
    is_rms: bool,
    /,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    zero_centered_weight: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
) -> Any:
    """layer_norm_fn with dropout's masks from the caller. `upcast` returns the sum in fp32."""
    stream, _ = _sum(x, x1, residual, dropout_p, rowscale, dropout_mask, dropout_mask1)
    normalised = _normalised(stream, weight, bias, weight1, bias1, eps, is_rms, zero_centered_weight)
    results = [y.to(x.dtype) for y in normalised]
    if prenorm:
        results.append(stream if upcast else stream.to(x.dtype))
    return results[0] if len(results) == 1 else tuple(results)


layer_norm_ref, rms_norm_ref = functools.partial(_with_given_masks, False), functools.partial(_with_given_masks, True)
LayerNormFn, LayerNormLinearFn = applied(layer_norm_fn), applied(layer_norm_linear_fn)


def _sum(
    x: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    dropout_p: float,
    rowscale: Tensor | None,
    keeps: Tensor | None = None,
    keeps1: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    if x1 is not None and rowscale is not None:
        raise ValueError("rowscale is given; with x1 it must be None")
    x, keeps = norms.dropped(x, dropout_p, rowscale, keeps)
    if x1 is not None:
        x1, keeps1 = norms.dropped(x1, dropout_p, None, keeps1)
    return norms.added(x, x1=x1, residual=residual), [keeps, keeps1]


def _normalised(
    stream: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    eps: float,
    is_rms: bool,
    zero_centered_weight: bool,
) -> list[Tensor]:
    if weight1 is None and bias1 is not None:
        raise ValueError("weight1 is None; bias1 needs it")
    pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
    return [norms.normalised(stream, *pair, eps, is_rms, zero_centered_weight) for pair in pairs]


class RMSNorm(torch.nn.Module):
    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.drop and self.training else 0.0
        return rms_norm_fn(
            *(x, self.weight, self.bias, residual, None, None, None, self.eps, dropout_p, None),
            *(prenorm, residual_in_fp32, self.zero_centered_weight),
        )

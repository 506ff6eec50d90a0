"""The functions that ops.layer_norm and ops.rms_norm each have under their own names. `is_rms` tells them apart.

Each normalises `dropout(x0) + residual`. With `prenorm` that sum is returned too, and with `return_dropout_mask` then
a uint8 mask of what was kept.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._compat import norms


def plain(
    is_rms: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`rowscale` has a factor for each row of x0, and `layerscale` one for each channel."""
    x, keeps = norms.dropped(x0, dropout_p, rowscale)
    stream = norms.added(x if layerscale is None else x * layerscale, residual=residual)
    outs = [norms.normalised(stream, weight, bias, epsilon, is_rms).to(x0.dtype)]
    return _results(outs, stream, [keeps], x0, residual, prenorm, residual_in_fp32, return_dropout_mask)


def subset(
    is_rms: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """For stochastic depth, where x0 and the output hold only some rows of the sum, and the output `out_numrows`.

    For each row of the sum, `x0_subset` and `out_subset` give its row in those two, counting from 1, or 0 for none.
    """
    x, keeps = norms.dropped(x0, dropout_p)
    x = x * (rowscale_const if layerscale is None else rowscale_const * norms.widened(layerscale))
    shape = (-1, *x0.shape[1:])
    if x0_subset is not None:
        x = torch.nn.functional.pad(x.flatten(0, -2), (0, 0, 1, 0)).index_select(0, x0_subset.flatten()).view(shape)
    stream = norms.added(x, residual=residual)
    out = norms.normalised(stream, weight, bias, epsilon, is_rms).to(x0.dtype)
    if out_subset is not None:
        rows = out.new_zeros(1 + out_numrows, out.shape[-1])
        out = rows.index_add(0, out_subset.flatten(), out.flatten(0, -2))[1:].view(shape)
    return _results([out], stream, [keeps], x0, residual, prenorm, residual_in_fp32, return_dropout_mask)


def parallel_residual(
    is_rms: bool,
    /,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Adds dropout(x1) too. There are always two outputs, the second None without `weight1`, and two masks."""
    x, keeps = norms.dropped(x0, dropout_p)
    x1, keeps1 = (None, None) if x1 is None else norms.dropped(x1, dropout_p)
    stream = norms.added(x, x1=x1, residual=residual)
    outs = [
        None if weight is None else norms.normalised(stream, weight, bias, epsilon, is_rms).to(x0.dtype)
        for weight, bias in ((weight0, bias0), (weight1, bias1))
    ]
    return _results(outs, stream, [keeps, keeps1], x0, residual, prenorm, residual_in_fp32, return_dropout_mask)


def _results(
    outs: list[Any],
    stream: Tensor,
    masks: list[Tensor | None],
    x0: Tensor,
    residual: Tensor | None,
    prenorm: bool,
    residual_in_fp32: bool,
    return_dropout_mask: bool,
) -> Any:
    if prenorm:
        outs.append(stream.to(norms.stream_dtype(x0, residual, residual_in_fp32)))
    if return_dropout_mask:
        outs += [torch.ones_like(x0, dtype=torch.uint8) if mask is None else mask.byte() for mask in masks]
    return outs[0] if len(outs) == 1 else tuple(outs)


class Module(torch.nn.Module):
    """`plain` with its parameters. An RMS norm has no bias."""

    _IS_RMS: bool
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None if self._IS_RMS else torch.nn.Parameter(torch.empty_like(self.weight)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        dropout_p = self.p if self.training else 0.0
        options = (dropout_p, self.eps, None, None, self.prenorm, self.residual_in_fp32)
        return plain(self._IS_RMS, x0, residual, self.weight, self.bias, *options)

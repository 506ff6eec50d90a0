"""LayerNorm, alone or after dropout and a residual."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from flash_attn_rocm._compat import dropout_add_norm, norms
from flash_attn_rocm._compat.applied import applied

dropout_add_layer_norm = partial(dropout_add_norm.plain, False)
dropout_add_layer_norm_subset = partial(dropout_add_norm.subset, False)
dropout_add_layer_norm_parallel_residual = partial(dropout_add_norm.parallel_residual, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return norms.normalised(x, weight, bias, epsilon, False).to(x.dtype)


class DropoutAddLayerNorm(dropout_add_norm.Module):
    _IS_RMS = False


def _as_class(function: Callable[..., Any], required: str) -> Any:
    """A class's `apply` takes the function's `required` arguments in an order of its own, and then four switches."""
    names = required.split()
    switches = ["residual_in_fp32", "prenorm", "is_rms", "return_dropout_mask"]

    def apply(*arguments: Any) -> Any:
        if not len(names) <= len(arguments) <= len(names + switches):
            raise TypeError(f"apply got {len(arguments)} arguments; it takes {names}, and then any of {switches}")
        named = dict(zip(names + switches, arguments, strict=False))
        return function(named.pop("is_rms", False), **named)

    return applied(apply)


DropoutAddLayerNormFn = _as_class(
    dropout_add_norm.plain, "x0 residual weight bias rowscale layerscale dropout_p epsilon"
)
DropoutAddLayerNormSubsetFn = _as_class(
    dropout_add_norm.subset,
    "x0 residual weight bias layerscale x0_subset out_subset dropout_p epsilon rowscale_const out_numrows",
)
DropoutAddLayerNormParallelResidualFn = _as_class(
    dropout_add_norm.parallel_residual, "x0 x1 residual weight0 bias0 weight1 bias1 dropout_p epsilon"
)

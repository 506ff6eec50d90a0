"""LayerNorm, alone or after dropout and a residual."""

from functools import partial

from torch import Tensor

from flash_attn_rocm._compat import dropout_add_norm, norms

dropout_add_layer_norm = partial(dropout_add_norm.plain, False)
dropout_add_layer_norm_subset = partial(dropout_add_norm.subset, False)
dropout_add_layer_norm_parallel_residual = partial(dropout_add_norm.parallel_residual, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return norms.normalised(x, weight, bias, epsilon, False).to(x.dtype)


class DropoutAddLayerNorm(dropout_add_norm.Module):
    _IS_RMS = False

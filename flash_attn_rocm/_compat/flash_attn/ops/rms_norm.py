"""RMSNorm, alone or after dropout and a residual."""

from functools import partial

import torch
from torch import Tensor

from flash_attn_rocm._compat import dropout_add_norm, norms

dropout_add_rms_norm = partial(dropout_add_norm.plain, True)
dropout_add_rms_norm_subset = partial(dropout_add_norm.subset, True)
dropout_add_rms_norm_parallel_residual = partial(dropout_add_norm.parallel_residual, True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return norms.normalised(x, weight, None, epsilon, True).to(x.dtype)


class RMSNorm(torch.nn.RMSNorm):
    eps: float

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DropoutAddRMSNorm(dropout_add_norm.Module):
    _IS_RMS = True

"""FlashAttention 2.8's compiled module, which xformers calls directly.

Its forward passes lay their output out like q, which is what xformers promises torch.compile.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._compat import passes
from flash_attn_rocm._compat.passes import bwd, fwd_kvcache, varlen_bwd

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]


def _laid_out_like_q(forward: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    @functools.wraps(forward)
    def laid_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
        result, *others = forward(q, k, v, out, *options)
        if out is None and result.shape == q.shape and torch.empty_like(q, device="meta").stride() != result.stride():
            result = torch.empty_like(q).copy_(result)
        return result, *others

    return laid_out


fwd, varlen_fwd = _laid_out_like_q(passes.fwd), _laid_out_like_q(passes.varlen_fwd)

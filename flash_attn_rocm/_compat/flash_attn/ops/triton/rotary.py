"""The rotation that programs call inside their own autograd.Function."""

import torch
from torch import Tensor

from flash_attn_rocm.layers.rotary import apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """apply_rotary_emb. `conjugate` turns the other way, which is the backward pass."""
    # Such a Function overwrites its input without mark_dirty, so autograd must not notice.
    target = x if torch.is_grad_enabled() else x.data
    sin = -sin if conjugate else sin
    rotated = apply_rotary_emb(target, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen)
    return x if inplace and not torch.is_grad_enabled() else rotated

"""The module of this name in flash_attn: the public functions, and the passes that ring attention drives itself."""

import torch
from torch import Tensor

from flash_attn_rocm._compat import passes
from flash_attn_rocm._functions.attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn_rocm._functions.kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return (out, lse, S_dmask, rng_state)."""
    scoring = (softmax_scale, causal, window_size_left, window_size_right, softcap)
    return passes.fwd(q, k, v, None, alibi_slopes, dropout_p, *scoring, return_softmax, None)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same on a varlen batch. Of its keys, sequence b uses those from leftpad_k[b] up to seqused_k[b]."""
    return passes.varlen_fwd(
        *(q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes),
        *(max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal),
        *(window_size_left, window_size_right, softcap, return_softmax, None),
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrite dq, dk and dv, and return each row's `dout . out`, shaped like the LSE.

    `out` and `softmax_lse` may be those of more keys than `k`; dq is then the share of these keys.
    """
    return passes.bwd(
        *(dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale, causal),
        *(window_size_left, window_size_right, softcap, deterministic, None, rng_state),
    )[3]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same on a varlen batch."""
    return passes.varlen_bwd(
        *(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes),
        *(max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal),
        *(window_size_left, window_size_right, softcap, deterministic, None, rng_state),
    )[3]


# These are for the inside of an autograd.Function, and record nothing.
_wrapped_flash_attn_forward = torch.no_grad()(_flash_attn_forward)
_wrapped_flash_attn_varlen_forward = torch.no_grad()(_flash_attn_varlen_forward)
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

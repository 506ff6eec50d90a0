"""The module of this name in flash_attn: the public functions, and the two passes that ring attention drives itself."""

import torch

from flash_attn_rocm import _checks, _dropout, _ops
from flash_attn_rocm._interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn_rocm._kvcache import flash_attn_with_kvcache
from flash_attn_rocm._options import Extras, Scoring

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _wrapped_flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    return_softmax: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (out, lse, S_dmask, rng_state). It is for the inside of an autograd.Function, and records nothing."""
    _checks.check_qkv(q, k, v)
    window_size = (window_size_left, window_size_right)
    scoring = Scoring(*_checks.scoring(q, k, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes))
    extras = Extras(*_dropout.draw(q, dropout_p))
    out, lse = _ops.attend((q.detach(), k.detach(), v.detach()), scoring, extras, False, True)
    rng_state = q.new_zeros(2, dtype=torch.int64) if extras.dropout_seed is None else extras.dropout_seed
    return out, lse, _ops.dropout_signs(q, k, extras) if return_softmax else q.new_empty(0), rng_state


def _wrapped_flash_attn_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """Overwrite dq, dk and dv, and return each row's `dout . out`, shaped like the LSE.

    `out` and `softmax_lse` may be those of more keys than `k`; dq is then the share of these keys.
    """
    _checks.check_qkv(q, k, v)
    _checks.check_differentiable(q, v)
    batch, queries, heads, _ = q.shape
    window_size = (window_size_left, window_size_right)
    scoring = Scoring(*_checks.scoring(q, k, batch, softmax_scale, causal, window_size, softcap, alibi_slopes))
    extras = Extras(_checks.dropout_chance(dropout_p))
    with torch.no_grad():
        for name, tensor in (("dout", dout), ("out", out)):
            _checks.check_exact(name, tensor, q, q.dtype, (batch, queries, heads, v.shape[3]))
        _checks.check_exact("softmax_lse", softmax_lse, q, torch.float32, (batch, heads, queries))
        for name, target, like in (("dq", dq, q), ("dk", dk, k), ("dv", dv, v)):
            if target is not None:
                _checks.check_exact(name, target, q, q.dtype, like.shape)
        if extras.dropout_p != 0:
            if rng_state is None:
                raise ValueError("rng_state is None; with dropout it must be the one that the forward pass returned")
            _checks.check_exact("rng_state", rng_state, q, torch.int64, (2,))
            extras = Extras(extras.dropout_p, rng_state)

        gradients = _ops.gradients(q, k, v, out, softmax_lse, None, None, dout, None, *scoring, *extras)
        for target, gradient in zip((dq, dk, dv), gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
        return (dout.float() * out).sum(3).transpose(1, 2)

"""The five passes of FlashAttention 2.8's compiled module, on our kernels.

Results are always repeatable, and tokens of no sequence always get zeros, which is all that `deterministic` and
`zero_tensors` ask for.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._functions import attention, checks, used_keys
from flash_attn_rocm._functions.kvcache import flash_attn_with_kvcache
from flash_attn_rocm._native.options import NO_BATCH, Options, changed
from flash_attn_rocm._passes import autograd, dropout, ops


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return (out, lse, S_dmask, rng_state), as flash_attn_func shapes them. An `out` that is given is overwritten."""
    checks.check_qkv(q, k, v)
    window_size = (window_size_left, window_size_right)
    options = checks.checked_options(
        q, k, q.shape[0], Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    )
    result, lse, rng_state = _forward(q, k, v, options, dropout_p, generator)
    signs = _signs(q, k, v, options, dropout_p, rng_state, return_softmax)
    return _deliver("out", out, result), lse, signs, rng_state


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`fwd` on a varlen batch. Of its keys, sequence b uses those from leftpad_k[b] up to seqused_k[b]."""
    checks.check_qkv(q, k, v, checks.VARLEN, checks.VARLEN if block_table is None else checks.PAGED)
    sequences = _sequences(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    batch, window_size = cu_seqlens_q.shape[0] - 1, (window_size_left, window_size_right)
    options = checks.checked_options(
        q,
        k,
        batch,
        changed(
            sequences,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
        ),
    )
    for name, counts in (("seqused_k", seqused_k), ("leftpad_k", leftpad_k)):
        if counts is not None:
            checks.check_indices(name, counts, q, batch)

    if not (block_table is None and seqused_k is None and leftpad_k is None):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            checks.refuse_gradient(name, tensor, "block_table, seqused_k and leftpad_k have no backward pass")

    served = options
    if block_table is not None:
        checks.check_pages(block_table, q, v, batch)
        for name, is_set in (("dropout_p", dropout_p != 0), ("leftpad_k", leftpad_k is not None)):
            if is_set:
                raise NotImplementedError(f"{name} is set; a block_table excludes it")
        served = changed(options, block_table=block_table)
        if seqused_k is not None:
            served = used_keys.first(served, k, seqused_k)
    elif seqused_k is not None or leftpad_k is not None:
        starts = cu_seqlens_k[:-1] if leftpad_k is None else cu_seqlens_k[:-1] + leftpad_k
        ends = cu_seqlens_k[1:] if seqused_k is None else cu_seqlens_k[:-1] + seqused_k
        served = used_keys.between(options, starts, ends)

    result, lse, rng_state = _forward(q, k, v, served, dropout_p, generator)
    signs = _signs(q, k, v, options, dropout_p, rng_state, return_softmax)
    return _deliver("out", out, result), lse, signs, rng_state


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv, overwriting those that are given, and each row's `dout . out`, shaped like the LSE.

    `out` and `softmax_lse` may be those of more keys than `k`; dq is then the share of these keys. Dropout is repeated
    from `rng_state`, so nothing is drawn from `generator`.
    """
    checks.check_qkv(q, k, v)
    window_size = (window_size_left, window_size_right)
    with torch.no_grad():
        options = checks.checked_options(
            q, k, q.shape[0], Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
        )
        return _backward((q, k, v), out, softmax_lse, dout, (dq, dk, dv), options, dropout_p, rng_state)


def varlen_bwd(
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
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """`bwd` on a varlen batch."""
    checks.check_qkv(q, k, v, checks.VARLEN, checks.VARLEN)
    sequences = _sequences(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    batch, window_size = cu_seqlens_q.shape[0] - 1, (window_size_left, window_size_right)
    with torch.no_grad():
        options = checks.checked_options(
            q,
            k,
            batch,
            changed(
                sequences,
                softmax_scale=softmax_scale,
                causal=causal,
                window_size=window_size,
                softcap=softcap,
                alibi_slopes=alibi_slopes,
            ),
        )
        return _backward((q, k, v), out, softmax_lse, dout, (dq, dk, dv), options, dropout_p, rng_state)


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """Return (out, lse) of flash_attn_with_kvcache."""
    result, lse = flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad),
        *(block_table, softmax_scale, causal, (window_size_left, window_size_right), softcap, rotary_interleaved),
        *(alibi_slopes, num_splits, True),
    )
    return _deliver("out", out, result), lse


def _sequences(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int) -> Options:
    offsets = Options(query_offsets=cu_seqlens_q, key_offsets=cu_seqlens_k, axes=NO_BATCH, out_axes=NO_BATCH)
    return checks.checked_varlen(q, changed(offsets, most_queries=max_seqlen_q, most_keys=max_seqlen_k))


def _deliver(name: str, target: Tensor | None, result: Tensor) -> Tensor:
    if target is None:
        return result
    checks.check_exact(name, target, result, result.dtype, result.shape)
    return target.copy_(result)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    dropout_p: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:
    chance = checks.dropout_chance(dropout_p)
    rng_state = q.new_zeros(2, dtype=torch.int64)
    if chance != 0:
        rng_state = dropout.draw_seed(q) if generator is None else rng_state.random_(generator=generator)
        options = changed(options, dropout_p=chance, dropout_seed=rng_state)
    out, lse = attention.attend_checked(q, k, v, options, True)[:2]
    return out, lse, rng_state


def _signs(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dropout_p: float, rng_state: Tensor, is_wanted: bool
) -> Tensor:
    seed = rng_state if is_wanted and dropout_p != 0 else None
    return ops.dropout_signs(q, k, v, changed(options, dropout_p=float(dropout_p), dropout_seed=seed))


def _backward(
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    targets: Sequence[Tensor | None],
    options: Options,
    dropout_p: float,
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    q, k, v = inputs
    checks.check_differentiable(q, v)
    *batch, queries, heads, _ = q.shape
    for name, tensor in (("dout", dout), ("out", out)):
        checks.check_exact(name, tensor, q, q.dtype, (*batch, queries, heads, v.shape[-1]))
    checks.check_exact("softmax_lse", lse, q, torch.float32, (*batch, heads, queries))
    chance = checks.dropout_chance(dropout_p)
    if chance != 0:
        if rng_state is None:
            raise ValueError("rng_state is None; with dropout it must be the one that the forward pass returned")
        checks.check_exact("rng_state", rng_state, q, torch.int64, (2,))
        options = changed(options, dropout_p=chance, dropout_seed=rng_state)

    deltas = (dout.float() * out).sum(-1).transpose(-1, -2)
    gradients: Sequence[Any] = autograd.gradients(q, k, v, _unrounded(q, k, v, out, lse, options), dout, None, options)[
        :3
    ]
    delivered = [_deliver(*each) for each in zip(("dq", "dk", "dv"), targets, gradients, strict=True)]
    return *delivered, deltas


def _unrounded(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return `out`, `lse` and what rounding took from each, without which a 16-bit dq can be wholly wrong.

    These signatures cannot carry that, so the forward pass is repeated. It may take another kernel than the caller's
    did, and differ in the last bits. A row that differs by more was merged from several passes, and stays as it is.
    """
    if q.dtype == torch.float32:
        return out, lse, None, None
    own_out, own_lse, of_out, of_lse = ops.forward(q, k, v, True, *options)
    step = torch.finfo(q.dtype).eps
    is_own = torch.isclose(own_lse, lse, rtol=1e-6, atol=step / 4)
    is_own &= ((own_out - out).abs().amax(-1) <= 2 * step * out.abs().amax(-1)).mT
    is_own = is_own[..., None]
    return own_out.where(is_own.transpose(-3, -2), out), lse, of_out.where(is_own, 0), of_lse.where(own_lse == lse, 0)

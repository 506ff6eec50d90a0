"""FlashAttention-2's functions, but for the one on KV caches. transformers reads their signatures."""

from typing import Any

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._native.options import Extras, Scoring
from flash_attn_rocm._passes import direct, dropout, ops
from flash_attn_rocm._passes.forward import forward

# (q, k, v), (q, kv, None) or (qkv, None, None).
_Inputs = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
) -> Any:
    """Compute exact attention, softmax(q @ k.T * softmax_scale) @ v, in linear memory.

    Query i sits at key position p = i + key_length - query_length. A query that sees no key gives zeros.

    Args:
        q: [batch, query_length, heads, head_size], fp16, bf16 or fp32; head_size is 1 to 1024 (256 with gradients).
        k: [batch, key_length, key_heads, head_size]. Query head h reads key head h // (heads // key_heads).
        v: [batch, key_length, key_heads, value_head_size], which may differ from head_size.
        dropout_p: The chance that a probability is dropped, below 1. It applies in evaluation too.
        softmax_scale: Any finite number; head_size ** -0.5 by default.
        causal: Keep the keys j <= p, which aligns the mask to the bottom right.
        window_size: (left, right) keeps p - left <= j <= p + right. A negative side, or one of key_length and above,
            is unlimited.
        softcap: If positive, scaled scores s become softcap * tanh(s / softcap).
        alibi_slopes: fp32, [heads] or [batch, heads]. Adds -slope * |p - j| after the softcap.
        deterministic: Has no effect: the results and the gradients are always repeatable.
        return_attn_probs: Also return the LSE.
        attn_mask: Broadcasts to [batch, heads, query_length, key_length]. Booleans keep a key where True; q's dtype
            or fp32 is added to the scores last, in fp32.

    Returns:
        The contiguous output, [batch, query_length, heads, value_head_size]. With return_attn_probs,
        (out, lse, S_dmask): lse is the fp32 natural log-sum-exp of each row's scores, [batch, heads, query_length],
        and +inf for a query that sees no key; S_dmask is empty without dropout, and otherwise
        [batch, heads, query_length, key_length] with both lengths rounded up to 128, negative where a key was dropped.
    """
    results = None
    if type(dropout_p) is not float:
        dropout_p = checks.dropout_chance(dropout_p)
    if attn_mask is None and alibi_slopes is None and dropout_p == 0:
        results = direct.try_forward(q, k, v, softmax_scale, softcap, causal, window_size, return_attn_probs)
    if results is None:
        checks.check_qkv(q, k, v)
        options = (softmax_scale, causal, window_size, softcap, alibi_slopes, attn_mask)
        scoring = checks.scoring(q, k, q.shape[0], *options)
        if dropout_p != 0 or _needs_gradients((q, k, v)) or ops.is_traced(q, k, v):
            return _attend((q, k, v), Scoring(*scoring), Extras(*dropout.draw(q, dropout_p)), return_attn_probs)
        results = forward(q, k, v, *scoring, return_attn_probs)
    return (*results, q.new_empty(0)) if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on `qkv`, [batch, tokens, 3, heads, head_size], whose gradient is written whole."""
    checks.check_stacked("qkv", qkv, checks.DENSE, 3)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_dense((qkv, None, None), dropout_p, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on `kv`, [batch, key_length, 2, key_heads, head_size], whose gradient is written whole."""
    checks.check_stacked("kv", kv, checks.DENSE, 2)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_dense((q, kv, None), dropout_p, options, return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """flash_attn_func on sequences of different lengths, laid end to end. Masks are aligned within each sequence.

    Args:
        q: [total_queries, heads, head_size].
        k: [total_keys, key_heads, head_size], or [pages, page_size, key_heads, head_size] with a block_table.
        v: Like k; its head size may differ.
        cu_seqlens_q: int32 [batch + 1], ascending. Sequence b is q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]], which may be
            empty. A query of no sequence gives zeros.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest sequence's number of queries. It is a hint for planning: a wrong one may cost time,
            but the output, the LSE and the gradients are right all the same.
        max_seqlen_k: The same for the keys.
        block_table: int32 [batch, pages_per_sequence]: each sequence's pages, whose size is a multiple of 16. It
            excludes gradients and dropout.

    Returns:
        The output, [total_queries, heads, value_head_size]. With return_attn_probs, (out, lse, S_dmask), where lse is
        [heads, total_queries] and S_dmask has the lengths max_seqlen_q and max_seqlen_k.
    """
    checks.check_qkv(q, k, v, checks.PACKED, checks.PACKED if block_table is None else checks.PAGED)
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_varlen((q, k, v), sequences, dropout_p, options, return_attn_probs, block_table)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on `qkv`, [total_tokens, 3, heads, head_size], whose gradient is written whole."""
    checks.check_stacked("qkv", qkv, checks.PACKED, 3)
    q, k, v = ops.unpack(qkv)
    checks.check_qkv(q, k, v, checks.PACKED, checks.PACKED)
    checks.check_offsets("cu_seqlens", cu_seqlens, q)
    most = checks.count("max_seqlen", max_seqlen)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_varlen(
        (qkv, None, None), (cu_seqlens, cu_seqlens, most, most), dropout_p, options, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on `kv`, [total_keys, 2, key_heads, head_size], whose gradient is written whole."""
    checks.check_stacked("kv", kv, checks.PACKED, 2)
    _, k, v = ops.unpack(q, kv)
    checks.check_qkv(q, k, v, checks.PACKED, checks.PACKED)
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_varlen((q, kv, None), sequences, dropout_p, options, return_attn_probs)


def _needs_gradients(inputs: _Inputs) -> bool:
    q, k, v = inputs
    return torch.is_grad_enabled() and (
        q.requires_grad or (k is not None and k.requires_grad) or (v is not None and v.requires_grad)
    )


def _attend(inputs: _Inputs, scoring: Scoring, extras: Extras, return_attn_probs: bool) -> Any:
    needs_gradients = _needs_gradients(inputs)
    if needs_gradients:
        checks.check_differentiable(inputs[0], inputs[0] if inputs[2] is None else inputs[2])
    out, lse = ops.attend(inputs, scoring, extras, needs_gradients, return_attn_probs)
    if not return_attn_probs:
        return out
    q, k, _ = ops.unpack(*inputs)
    return out, lse, ops.dropout_signs(q, k, extras)


def _attend_dense(inputs: _Inputs, dropout_p: Any, options: tuple[Any, ...], return_attn_probs: bool) -> Any:
    q, k, v = ops.unpack(*inputs)
    checks.check_qkv(q, k, v)
    scoring = Scoring(*checks.scoring(q, k, q.shape[0], *options))
    return _attend(inputs, scoring, Extras(*dropout.draw(q, dropout_p)), return_attn_probs)


def _as_batch_of_one(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.unsqueeze(0)


def _attend_varlen(
    inputs: _Inputs,
    sequences: tuple[torch.Tensor, torch.Tensor, Any, Any],
    dropout_p: Any,
    options: tuple[Any, ...],
    return_attn_probs: bool,
    block_table: torch.Tensor | None = None,
) -> Any:
    q, k, v = ops.unpack(*inputs)
    query_offsets, key_offsets, max_seqlen_q, max_seqlen_k = sequences
    checks.check_offsets("cu_seqlens_q", query_offsets, q)
    batch = query_offsets.shape[0] - 1
    checks.check_indices("cu_seqlens_k", key_offsets, q, batch + 1)
    most = checks.count("max_seqlen_q", max_seqlen_q), checks.count("max_seqlen_k", max_seqlen_k)
    scoring = Scoring(*checks.scoring(q, k, batch, *options))
    if block_table is None:
        first, second, third = inputs
        inputs = first.unsqueeze(0), _as_batch_of_one(second), _as_batch_of_one(third)
    else:
        checks.check_pages(block_table, q, v, batch)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            checks.refuse_gradient(name, tensor, "a paged cache has no backward pass")
        if dropout_p != 0:
            raise NotImplementedError(f"dropout_p is {dropout_p!r}; with a block_table it must be 0")
        inputs = q.unsqueeze(0), k, v

    extras = Extras(*dropout.draw(q, dropout_p), query_offsets, key_offsets, *most, block_table=block_table)
    results = _attend(inputs, scoring, extras, return_attn_probs)
    if not return_attn_probs:
        return results.squeeze(0)
    out, lse, signs = results
    return out.squeeze(0), lse.squeeze(0), signs

"""FlashAttention-2's functions, but for the one on KV caches. transformers reads their signatures."""

from typing import Any

import torch

from flash_attn_rocm._functions import checks, used_keys
from flash_attn_rocm._native.options import NO_BATCH, Options, changed
from flash_attn_rocm._native.passes import WANTS_LSE, Results
from flash_attn_rocm._passes import autograd, direct, dropout, ops
from flash_attn_rocm._passes.autograd import STACKED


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
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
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
        sinks: fp32, [heads]. One more logit in each row's softmax, with no value. It gets a gradient.
        block_mask: Booleans that broadcast to [batch, heads, ceil(query_length / 64), ceil(key_length / 64)]. Where
            one is False, those 64 queries do not see those 64 keys. flash_attn_rocm.block_masks makes some.

    Returns:
        The contiguous output, [batch, query_length, heads, value_head_size]. With return_attn_probs,
        (out, lse, S_dmask): lse is the fp32 natural log-sum-exp of each row's scores, [batch, heads, query_length],
        and +inf for a query that sees no key; S_dmask is empty without dropout, and otherwise
        [batch, heads, query_length, key_length] with both lengths rounded up to 128, negative where a key was dropped.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        attn_mask,
        dropout_p,
        sinks=sinks,
        block_mask=block_mask,
    )
    return attend(q, k, v, options, return_attn_probs)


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
    *,
    sinks: torch.Tensor | None = None,
) -> Any:
    """flash_attn_func on `qkv`, [batch, tokens, 3, heads, head_size], whose gradient is written whole."""
    checks.check_stacked("qkv", qkv, checks.DENSE, 3)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, None, dropout_p, sinks=sinks)
    return attend(qkv, None, None, options, return_attn_probs, STACKED)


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
    *,
    sinks: torch.Tensor | None = None,
) -> Any:
    """flash_attn_func on `kv`, [batch, key_length, 2, key_heads, head_size], whose gradient is written whole."""
    checks.check_stacked("kv", kv, checks.DENSE, 2)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, None, dropout_p, sinks=sinks)
    return attend(q, kv, None, options, return_attn_probs, STACKED)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor | None,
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
    *,
    sinks: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> Any:
    """flash_attn_func on sequences of different lengths, laid end to end. Masks are aligned within each sequence.

    Args:
        q: [total_queries, heads, head_size].
        k: [total_keys, key_heads, head_size], or [pages, page_size, key_heads, head_size] with a block_table.
        v: Like k; its head size may differ.
        cu_seqlens_q: int32 [batch + 1], ascending. Sequence b is q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]], which may be
            empty. A query of no sequence gives zeros.
        cu_seqlens_k: The same for the keys. With both a block_table and seqused_k it is not read, and may be None.
        max_seqlen_q: The longest sequence's number of queries. It is a hint for planning: a wrong one may cost time,
            but the output, the LSE and the gradients are right all the same.
        max_seqlen_k: The same for the keys.
        block_table: int32 [batch, pages_per_sequence]: each sequence's pages, whose size is a multiple of 16. It
            excludes gradients and dropout.
        seqused_k: int32 [batch]. Sequence b uses only its first seqused_k[b] keys, and its masks are aligned to those.
            The others are never read, and their gradients are zero.
        out: Shaped like the output, in q's dtype. The output is copied into it, and it is returned in its place.

    Returns:
        The output, [total_queries, heads, value_head_size]. With return_attn_probs, (out, lse, S_dmask), where lse is
        [heads, total_queries] and S_dmask has the lengths max_seqlen_q and max_seqlen_k.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        None,
        dropout_p,
        sinks=sinks,
        query_offsets=cu_seqlens_q,
        key_offsets=cu_seqlens_k,
        most_queries=max_seqlen_q,
        most_keys=max_seqlen_k,
        block_table=block_table,
        axes=NO_BATCH,
        out_axes=NO_BATCH,
    )
    if seqused_k is None and out is None:
        return attend(q, k, v, options, return_attn_probs)
    options, served = checked_varlen_call(q, k, v, options, seqused_k, out)
    result, lse = attend_checked(q, k, v, served, return_attn_probs)[:2]
    result = result if out is None else out.copy_(result)
    return (result, lse, ops.dropout_signs(q, k, v, options)) if return_attn_probs else result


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
    *,
    sinks: torch.Tensor | None = None,
) -> Any:
    """flash_attn_varlen_func on `qkv`, [total_tokens, 3, heads, head_size], whose gradient is written whole."""
    checks.check_stacked("qkv", qkv, checks.VARLEN, 3)
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        None,
        dropout_p,
        sinks=sinks,
        query_offsets=cu_seqlens,
        key_offsets=cu_seqlens,
        most_queries=max_seqlen,
        most_keys=max_seqlen,
        axes=NO_BATCH,
        out_axes=NO_BATCH,
    )
    return attend(qkv, None, None, options, return_attn_probs, STACKED)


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
    *,
    sinks: torch.Tensor | None = None,
) -> Any:
    """flash_attn_varlen_func on `kv`, [total_keys, 2, key_heads, head_size], whose gradient is written whole."""
    checks.check_stacked("kv", kv, checks.VARLEN, 2)
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        None,
        dropout_p,
        sinks=sinks,
        query_offsets=cu_seqlens_q,
        key_offsets=cu_seqlens_k,
        most_queries=max_seqlen_q,
        most_keys=max_seqlen_k,
        axes=NO_BATCH,
        out_axes=NO_BATCH,
    )
    return attend(q, kv, None, options, return_attn_probs, STACKED)


def attend(q: torch.Tensor, k: Any, v: Any, options: Options, return_attn_probs: bool, flags: int = 0) -> Any:
    """What the functions above return, for unchecked arguments."""
    results = direct.attend(q, k, v, options, flags | WANTS_LSE if return_attn_probs else flags)
    if results is None:
        query, key, value = ops.unstack(q, k, v) if flags & STACKED else (q, k, v)
        options = _checked(query, key, value, options, is_one_tensor=k is None)
        results = attend_checked(q, k, v, options, return_attn_probs)
    return (*results[:2], ops.dropout_signs(q, k, v, options)) if return_attn_probs else results[0]


def _checked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options, is_one_tensor: bool) -> Options:
    """Return the options as the ops take them, with dropout's seed."""
    if options.axes != NO_BATCH:
        checks.check_qkv(q, k, v)
        return dropout.with_seed(q, checks.checked_options(q, k, q.shape[0], options))

    offsets: Any = options.query_offsets
    checks.check_qkv(q, k, v, checks.VARLEN, checks.VARLEN if options.block_table is None else checks.PAGED)
    if is_one_tensor:  # That function has other names for them.
        checks.check_offsets("cu_seqlens", offsets, q)
        checks.count("max_seqlen", options.most_queries)
    options = checks.checked_varlen(q, options)
    batch = offsets.shape[0] - 1
    options = checks.checked_options(q, k, batch, options)
    if options.block_table is not None:
        checks.check_pages(options.block_table, q, v, batch)
        for name, tensor in (("q", q), ("k", k), ("v", v), ("sinks", options.sinks)):
            if tensor is not None:
                checks.refuse_gradient(name, tensor, "a paged cache has no backward pass")
        if options.dropout_p != 0:
            raise NotImplementedError(f"dropout_p is {options.dropout_p!r}; with a block_table it must be 0")
    return dropout.with_seed(q, options)


def checked_varlen_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    seqused_k: torch.Tensor | None,
    out: torch.Tensor | None,
) -> tuple[Options, Options]:
    """Return the checked options, and those that the passes are to get, which include seqused_k."""
    if options.key_offsets is None and options.block_table is not None and seqused_k is not None:
        options = changed(options, key_offsets=options.query_offsets)  # It stands in until seqused_k replaces it.
    options = _checked(q, k, v, options, is_one_tensor=False)
    if out is not None:
        checks.check_out(out, q, v)
    if seqused_k is None:
        return options, options
    offsets: Any = options.query_offsets
    checks.check_indices("seqused_k", seqused_k, q, offsets.shape[0] - 1)
    return options, used_keys.first(options, k, seqused_k)


def attend_checked(q: torch.Tensor, k: Any, v: Any, options: Options, wants_lse: bool) -> Results:
    """The head size is the last axis."""
    needs_gradients = torch.is_grad_enabled() and autograd.requires_gradients(q, k, v, options)
    if needs_gradients:
        checks.check_differentiable(q, q if v is None else v)
    return autograd.attend(q, k, v, options, needs_gradients, wants_lse)

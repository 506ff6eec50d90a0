"""FlashAttention-2's function for decoding, and the checks that only it needs."""

from typing import Any

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._native.options import NewTokens, Options, cache_room, changed
from flash_attn_rocm._native.passes import SPARE_ENTRIES, WANTS_LSE, Results
from flash_attn_rocm._passes import autograd, direct, ops
from flash_attn_rocm._torch.symbols import shapes_differ, surely

_NO_BACKWARD = "flash_attn_with_kvcache has no backward pass"


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: torch.Tensor | None = None,
) -> Any:
    """Append `k` and `v` to a cache in place, then attend to it as flash_attn_func does. There are no gradients.

    Args:
        q: [batch, query_length, heads, head_size].
        k_cache: [entries, room, key_heads, head_size], or [pages, page_size, key_heads, head_size] with a block_table.
            Slots that are not in use may hold anything.
        v_cache: Like k_cache; its head size may differ.
        k: [batch, new_tokens, key_heads, head_size], written to the cache from cache_seqlens on.
        v: Likewise.
        rotary_cos: [positions, rotary_size / 2] in q's dtype, covering the cache's room. The first rotary_size channels
            of `k` are rotated by their place in the cache. Query i is rotated by cache_seqlens, plus i if the call is
            causal or has a window.
        rotary_sin: Likewise.
        cache_seqlens: An int or int32 [batch]: where each sequence ends, before `k`. It is not changed. By default the
            cache is full.
        cache_batch_idx: int32 [batch]: each sequence's entry in the cache. Entries that are appended to must differ.
        cache_leftpad: int32 [batch]: where each sequence starts.
        block_table: int32 [batch, pages_per_sequence]: each sequence's pages, whose size is a multiple of 16.
        rotary_interleaved: Pair the channels 2i and 2i + 1, rather than i and i + rotary_size / 2.
        num_splits: On a GPU, at most how many parts a row's keys are split into; 0 chooses.
        return_softmax_lse: Also return the LSE.

    Returns:
        The output, [batch, query_length, heads, value_head_size], or (out, lse) with lse [batch, heads, query_length].
    """
    lengths: Any = cache_seqlens
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        sinks=sinks,
        key_starts=cache_leftpad,
        key_lengths=lengths,
        key_batches=cache_batch_idx,
        block_table=block_table,
        splits=num_splits,
    )
    has_none = k is None and v is None and rotary_cos is None and rotary_sin is None
    tokens = (k, v, rotary_cos, rotary_sin, rotary_interleaved)
    flags = SPARE_ENTRIES | WANTS_LSE if return_softmax_lse else SPARE_ENTRIES
    results = direct.attend(q, k_cache, v_cache, options, flags, new=None if has_none else tokens)
    if results is None:
        results = _attend_with_checks(q, k_cache, v_cache, options, tokens, return_softmax_lse)
    return tuple(results[:2]) if return_softmax_lse else results[0]


def _attend_with_checks(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    options: Options,
    tokens: tuple[Any, ...],
    wants_lse: bool,
) -> Results:
    k, v, rotary_cos, rotary_sin, rotary_interleaved = tokens
    cache_seqlens, cache_batch_idx, block_table = options.key_lengths, options.key_batches, options.block_table
    axes = checks.CACHE if block_table is None else checks.PAGED
    checks.check_qkv(q, k_cache, v_cache, checks.DENSE, axes, "k_cache", "v_cache")
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        checks.refuse_gradient(name, tensor, _NO_BACKWARD)
    batch = q.shape[0]
    options = checks.checked_options(q, k_cache, batch, options)
    if options.sinks is not None:
        checks.refuse_gradient("sinks", options.sinks, _NO_BACKWARD)
    splits = checks.count("num_splits", options.splits)
    _check_addressing(q, v_cache, cache_batch_idx, options.key_starts, block_table)
    if block_table is None and cache_batch_idx is None and not surely(k_cache.shape[0] == batch):
        if ops.is_traced(q, k_cache, v_cache):  # A slice would bind the sizes, and be appended to by way of a copy.
            cache_batch_idx = torch.arange(batch, dtype=torch.int32, device=q.device)
        else:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    room, new = cache_room(k_cache, block_table), None
    if k is not None and v is not None:
        new = NewTokens(k, v, rotary_cos, rotary_sin, bool(rotary_interleaved))
        _check_new_tokens(new, q, k_cache, v_cache, room)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; with k and v it must say where they go")
    elif k is not None or v is not None:
        raise ValueError(f"{'k' if k is None else 'v'} is None; k and v must be given together")
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError("k and v are None; rotary_cos and rotary_sin need them, since the cache is already rotated")

    appended = 0 if new is None else new.new_k.shape[1]
    lengths = None if cache_seqlens is None else _lengths(cache_seqlens, q, room - appended)
    options = changed(options, key_lengths=lengths, key_batches=cache_batch_idx, appended_keys=appended, splits=splits)
    if new is not None:
        q = ops.append_and_rotate(q, k_cache, v_cache, options, new)
    return autograd.attend(q, k_cache, v_cache, options, False, wants_lse)


def _lengths(cache_seqlens: Any, q: torch.Tensor, most: int) -> torch.Tensor:
    if isinstance(cache_seqlens, torch.Tensor):
        checks.check_indices("cache_seqlens", cache_seqlens, q, q.shape[0])
        return cache_seqlens
    return q.new_full((q.shape[0],), checks.count("cache_seqlens", cache_seqlens, most), dtype=torch.int32)


def _check_addressing(
    q: torch.Tensor,
    v_cache: torch.Tensor,
    cache_batch_idx: torch.Tensor | None,
    cache_leftpad: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> None:
    batch, entries = q.shape[0], v_cache.shape[0]
    for name, indices in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if indices is not None:
            checks.check_indices(name, indices, q, batch)
            if block_table is not None:
                raise ValueError(f"{name} is given; with a block_table it must be None")
    least = batch if cache_batch_idx is None else 1
    if block_table is not None:
        checks.check_pages(block_table, q, v_cache, batch)
    elif surely(entries < least):
        raise ValueError(f"k_cache and v_cache have {entries} entries; this call needs at least {least}")


def _check_new_tokens(new: NewTokens, q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, room: int) -> None:
    checks.check_qkv(q, new.new_k, new.new_v)
    checks.check_limit("k's number of rows, over all tokens and heads,", new.new_k.numel() // new.new_k.shape[3])
    for name, tokens, cache in (("k", new.new_k, k_cache), ("v", new.new_v, v_cache)):
        checks.refuse_gradient(name, tokens, _NO_BACKWARD)
        (_, count, heads, size), shape, strides = tokens.shape, cache.shape, cache.stride()
        if surely((heads != shape[2]) | (size != shape[3]) | (count > room)):
            raise ValueError(
                f"{name} has shape {tuple(tokens.shape)}; it must have at most {room} tokens, and {name}_cache's "
                f"heads and head size, {tuple(shape[2:])}"
            )
        if surely((strides[3] != 1) & (shape[3] != 1)):
            raise ValueError(f"{name}_cache has strides {strides}; to be appended to, the last must be 1")
        if surely(strides[0] * strides[1] * strides[2] == 0) and any(
            surely((n > 1) & (step == 0)) for n, step in zip(shape, strides, strict=True)
        ):
            raise ValueError(f"{name}_cache has strides {strides}; an expanded tensor cannot be appended to")

    cos, sin = new.rotary_cos, new.rotary_sin
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError(f"rotary_{'cos' if cos is None else 'sin'} is None; the two tables must be given together")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.check_constant(name, table, q, q.dtype)
    checks.check_rotary_table(cos, q, room)
    if shapes_differ(sin.shape, cos.shape):
        raise ValueError(f"rotary_sin has shape {tuple(sin.shape)}; it must have rotary_cos's, {tuple(cos.shape)}")

"""The reference for varlen batches and KV caches. It finds each sequence's tokens; `attention` gets the options."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from flash_attn_rocm._reference.attention import Results, attention


def packed_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    **options: Any,
) -> Results:
    """flash_attn_varlen_func, whose two hints change no result. The results have a leading axis of 1."""
    total, heads, _ = q.shape
    out = q.new_zeros(1, total, heads, v.shape[-1], dtype=options.get("dtype"))
    lse = out.new_full((1, heads, total), math.inf)
    if (sinks := options.get("sinks")) is not None:  # A token of no sequence sees only that.
        lse[:] = sinks.masked_fill(sinks.isneginf(), math.inf)[:, None]
    rows = torch.arange(heads * total, device=q.device).view(1, heads, total)
    bounds = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    for sequence, ((first, end), (first_key, end_key)) in enumerate(zip(*bounds, strict=True)):
        keys: slice | tuple[torch.Tensor, torch.Tensor] = slice(first_key, end_key)
        if block_table is not None:
            keys = cache_slots(k, sequence, range(end_key - first_key), block_table)
        own: dict[str, Any] = {"alibi_slopes": _slopes_of(sequence, alibi_slopes), "rows": rows[:, :, first:end]}
        out[:, first:end], lse[:, :, first:end] = attention(
            q[None, first:end], k[keys][None], v[keys][None], most_keys=math.inf, **own, **options
        )
    return out, lse


def cached_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    ends: Sequence[int],
    cache_leftpad: torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    **options: Any,
) -> Results:
    """flash_attn_with_kvcache after its append."""
    room = k.shape[1] * (1 if block_table is None else block_table.shape[1])
    results = []
    for sequence, end in enumerate(ends):
        start = 0 if cache_leftpad is None else int(cache_leftpad[sequence])
        keys = cache_slots(k, sequence, range(start, end), block_table, cache_batch_idx)
        own: dict[str, Any] = {"alibi_slopes": _slopes_of(sequence, alibi_slopes), "most_keys": room}
        results.append(attention(q[sequence, None], k[keys][None], v[keys][None], **own, **options))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out, lse


def append(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: Sequence[int],
    queries_advance: bool,
    rotary: tuple[torch.Tensor, torch.Tensor, bool] | None = None,
    **addressing: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return q and copies of the caches as flash_attn_with_kvcache leaves them. `rotary` is (cos, sin, interleaved)."""
    q, k, k_cache, v_cache = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, k_cache, v_cache))
    for sequence, length in enumerate(lengths):
        if rotary:
            cos, sin, interleaved = rotary
            for x, count in ((k, k.shape[1]), (q, q.shape[1] if queries_advance else 1)):
                x[sequence] = rotate(x[sequence], cos[length:][:count], sin[length:][:count], interleaved)
        slots = cache_slots(k_cache, sequence, range(length, length + k.shape[1]), **addressing)
        k_cache[slots], v_cache[slots] = k[sequence], v[sequence]
    return q, k_cache, v_cache


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Turn pairs of channels of x, [..., tokens, heads, channels], by the angles [..., tokens, pairs]; round once."""
    pairs = cos.shape[-1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = torch.complex(cos.double(), sin.double())[..., None, :]
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def cache_slots(
    cache: torch.Tensor,
    sequence: int,
    span: range,
    block_table: torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the index of a `span` of a sequence's positions along the first two axes of a cache."""
    positions = torch.arange(span.start, span.stop, device=cache.device)
    if block_table is not None:
        return block_table[sequence, positions // cache.shape[1]].long(), positions % cache.shape[1]
    entry = sequence if cache_batch_idx is None else int(cache_batch_idx[sequence])
    return torch.full_like(positions, entry), positions


def _slopes_of(sequence: int, alibi_slopes: torch.Tensor | None) -> torch.Tensor | None:
    return alibi_slopes[sequence] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes

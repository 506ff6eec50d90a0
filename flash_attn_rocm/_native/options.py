"""What describes a pass beside q, k and v. The fields mean what they do in csrc/include/flash_attn_rocm.h.

Below the public functions q, k and v always have four axes: a packed batch is a batch of one, with offsets.
"""

import math
from typing import NamedTuple

import torch

from flash_attn_rocm._native.layout import ABSENT, TOKEN_MAJOR, dense_or_absent, with_dense_channels

DEFAULT_SCALE = math.inf  # Tells an op to work the scale out, so that a tracer need not fix the head size.


class Scoring(NamedTuple):
    """How scores come about. A plain inference call has nothing else."""

    alibi_slopes: torch.Tensor | None
    attn_mask: torch.Tensor | None
    softmax_scale: float
    softcap: float
    causal: bool
    window_left: int
    window_right: int


class Extras(NamedTuple):
    """Dropout, packed batches, KV caches, and what only SDPA asks for."""

    dropout_p: float = 0.0
    dropout_seed: torch.Tensor | None = None
    query_offsets: torch.Tensor | None = None
    key_offsets: torch.Tensor | None = None
    most_queries: int = 0  # Of one sequence in a packed batch. Both are only hints.
    most_keys: int = 0
    key_starts: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    key_batches: torch.Tensor | None = None
    block_table: torch.Tensor | None = None
    appended_keys: int = 0
    splits: int = 0
    top_left: bool = False  # The alignment of `causal`, for a dense batch. See _passes/top_left.py.
    out_order: int = TOKEN_MAJOR  # An index into _layout.ORDERS.


class NewTokens(NamedTuple):
    """What is appended to a KV cache."""

    new_k: torch.Tensor
    new_v: torch.Tensor
    rotary_cos: torch.Tensor | None
    rotary_sin: torch.Tensor | None
    rotary_interleaved: bool


def batch_size(q: torch.Tensor, extras: Extras) -> int:
    return q.shape[0] if extras.query_offsets is None else extras.query_offsets.shape[0] - 1


def has_no_heads(q: torch.Tensor, extras: Extras | None) -> bool:
    """Whether the batch is empty or has no heads. The core takes neither."""
    batch, _, heads, _ = q.shape
    offsets = None if extras is None else extras.query_offsets
    return not (batch and heads) or (offsets is not None and offsets.numel() == 1)


def cache_room(k: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """Return how many keys one sequence can have."""
    return k.shape[1] if block_table is None else block_table.shape[1] * k.shape[1]


def native_biases(
    alibi_slopes: torch.Tensor | None, attn_mask: torch.Tensor | None, batch: int, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both as the C ops take them: broadcast, and never None."""
    return (
        ABSENT if alibi_slopes is None else with_dense_channels(alibi_slopes).expand(batch, q.shape[2]),
        ABSENT if attn_mask is None else attn_mask.expand(batch, q.shape[2], q.shape[1], k.shape[1]),
    )


def native_cache_indices(extras: Extras) -> tuple[torch.Tensor, ...]:
    return (
        dense_or_absent(extras.key_starts),
        dense_or_absent(extras.key_lengths),
        dense_or_absent(extras.key_batches),
        ABSENT if extras.block_table is None else with_dense_channels(extras.block_table),
    )


def native_extras(extras: Extras) -> tuple[torch.Tensor | float, ...]:
    return (
        extras.dropout_p,
        dense_or_absent(extras.dropout_seed),
        dense_or_absent(extras.query_offsets),
        dense_or_absent(extras.key_offsets),
        extras.most_queries,
        extras.most_keys,
        *native_cache_indices(extras),
        extras.appended_keys,
        extras.splits,
    )

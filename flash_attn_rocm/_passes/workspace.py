"""Asks the planner how much memory a pass on a GPU borrows, and allocates it with torch."""

import torch

from flash_attn_rocm._native.extension import native
from flash_attn_rocm._native.layout import ABSENT
from flash_attn_rocm._native.options import Extras, batch_size, cache_room

_FAR_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


def new_workspace(
    backward: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    window_left: int,
    window_right: int,
    extras: Extras | None,
    tiling: int,
) -> torch.Tensor:
    """q, k and v are in aligned chunks, on an open GPU."""
    batch, query_length, heads, head_size = q.shape
    _, key_length, key_heads, value_head_size = v.shape
    more: tuple[int, ...] = ()
    if extras is not None:
        batch = batch_size(q, extras)
        query_length, key_length, more = _sizes_for_the_planner(q, k, extras)
    sizes = (batch, query_length, key_length, heads, key_heads, head_size, value_head_size)
    size = native.workspace(
        backward, q.get_device(), _FAR_DTYPES[q.dtype], *sizes, causal, window_left, window_right, tiling, *more
    )
    return q.new_empty(size // 4, dtype=torch.float32) if size else ABSENT


def _sizes_for_the_planner(q: torch.Tensor, k: torch.Tensor, extras: Extras) -> tuple[int, int, tuple[int, ...]]:
    """Return the query and key lengths that the C op will give the core, and native.workspace's optional arguments."""
    table = extras.block_table
    pages = (0, 0) if table is None else (k.shape[1], table.shape[1])
    if extras.query_offsets is None:
        return q.shape[1], cache_room(k, table), (extras.splits, *pages)
    totals = (q.shape[1], k.shape[1] if table is None else 0)
    return extras.most_queries, extras.most_keys, (extras.splits, *pages, True, *totals)

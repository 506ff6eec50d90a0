"""Varlen sequences that use only part of their keys, said in the plain offsets that the kernels take.

The offsets are computed on the device, so nothing waits for it, and no key is copied.
"""

from typing import Any

import torch

from flash_attn_rocm._native.options import Options, cache_room, changed
from flash_attn_rocm._passes import ops


def first(options: Options, k: torch.Tensor, seqused_k: torch.Tensor) -> Options:
    """Return the options under which sequence b sees its first seqused_k[b] keys.

    A count that is out of range becomes an offset that is, which a GPU answers with NaN for that sequence alone.
    """
    offsets: Any = options.key_offsets
    if options.block_table is not None:
        room = cache_room(k, options.block_table)
        fits = _fits(seqused_k, room, "the room in block_table")
        lengths = torch.nn.functional.pad(seqused_k.where(fits, room + 1), (1, 0))
        return changed(options, key_offsets=lengths.cumsum(0, dtype=torch.int32))
    starts = offsets[:-1]
    fits = _fits(seqused_k, offsets[1:] - starts, "the keys that cu_seqlens_k gives that sequence")
    return between(options, starts, (starts + seqused_k).where(fits, -1))


def between(options: Options, starts: torch.Tensor, ends: torch.Tensor) -> Options:
    """Return the options under which sequence b sees the keys from starts[b] to ends[b], which ascend.

    The unused keys before each sequence become a sequence without queries, so their gradients are zero.
    """
    query_offsets: Any = options.query_offsets
    key_offsets: Any = options.key_offsets
    slopes = options.alibi_slopes
    return changed(
        options,
        query_offsets=torch.stack((query_offsets, query_offsets), 1).flatten()[:-1],
        key_offsets=torch.cat((key_offsets[:1], torch.stack((starts, ends), 1).flatten())),
        alibi_slopes=slopes if slopes is None or slopes.ndim == 1 else torch.stack((slopes, slopes), 1).flatten(0, 1),
    )


def _fits(counts: torch.Tensor, room: torch.Tensor | int, what: str) -> torch.Tensor:
    fits = (counts >= 0) & (counts <= room)
    if counts.is_cpu and not ops.is_traced(counts, room) and not fits.all():  # The core would blame cu_seqlens_k.
        bad = int((~fits).nonzero()[0])
        most = room if isinstance(room, int) else int(room[bad])
        raise RuntimeError(f"seqused_k[{bad}] is {int(counts[bad])}; it must be from 0 to {most}, {what}")
    return fits

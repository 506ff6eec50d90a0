"""Dropout's seed, and the picture of its mask that FlashAttention calls S_dmask."""

import struct

import torch

from flash_attn_rocm._native import top_left
from flash_attn_rocm._native.options import Options, changed

_PADDING = 128  # FlashAttention rounds both lengths of S_dmask up to this.


def draw_seed(q: torch.Tensor) -> torch.Tensor:
    """Return two words from torch's generator. They stay on the device, so each replay of a graph draws new ones."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)


def with_seed(q: torch.Tensor, options: Options) -> Options:
    return options if options.dropout_p == 0 else changed(options, dropout_seed=draw_seed(q))


def new_signs(q: torch.Tensor, batch: int, queries: int, keys: int) -> torch.Tensor:
    padded = [(length + _PADDING - 1) // _PADDING * _PADDING for length in (queries, keys)]
    return q.new_zeros((batch, q.shape[2], *padded))


def signs(
    q: torch.Tensor,
    seed: torch.Tensor,
    dropout_p: float,
    query_offsets: torch.Tensor | None,
    batch: int,
    queries: int,
    keys: int,
) -> torch.Tensor:
    """Return [batch, heads, queries, keys], padded with zeros: 1 where common/dropout.h keeps a key, else -1."""
    _, tokens, heads, _ = q.shape
    entry, head, query = (torch.arange(count, device=q.device) for count in (batch, heads, queries))
    first_rows = entry * heads * tokens if query_offsets is None else query_offsets[:-1]
    rows = first_rows[:, None, None] + head[:, None] * tokens + query  # Indices into the LSE.

    bits = seed[0] + (seed[1] + rows[..., None]) * _signed(0x9E3779B97F4A7C15, 64)
    bits = _fold(bits, 30) * _signed(0xBF58476D1CE4E5B9, 64)
    bits = _fold(_fold(bits, 27) * _signed(0x94D049BB133111EB, 64), 31)
    start, salt = bits.int(), (bits >> 32).int()

    draws = start + torch.arange(keys, dtype=torch.int32, device=q.device) * _signed(0x9E3779B9, 32)
    draws = _fold(_fold(draws, 16) * 0x7FEB352D ^ salt, 15) * _signed(0x846CA68B, 32)
    threshold = int(struct.unpack("f", struct.pack("f", dropout_p))[0] * 2**32)
    kept = (draws ^ -(2**31)) >= threshold - 2**31  # As unsigned numbers.

    result = new_signs(q, batch, queries, keys)
    result[:, :, :queries, :keys].fill_(-1).masked_fill_(kept, 1)
    return result


def kept(q: torch.Tensor, k: torch.Tensor, options: Options) -> torch.Tensor:
    """Return booleans, [batch, heads, queries, keys], for a dense batch with either alignment of its causal mask."""
    found = []
    for rows, _, part in top_left.parts(q, k, options):
        assert part.dropout_seed is not None
        (batch, queries, _, _), keys = q[:, rows].shape, k.shape[1]
        drawn = signs(q[:, rows], part.dropout_seed, part.dropout_p, None, batch, queries, keys)
        found.append(drawn[:, :, :queries, :keys] > 0)
    return torch.cat(found, 2)


def _signed(constant: int, width: int) -> int:
    """torch has arithmetic only for signed words, which wrap around in the same way."""
    return constant - (1 << width)


def _fold(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """Return `bits ^ bits >> shift` of unsigned words."""
    return bits ^ ((bits >> shift) & ((1 << (8 * bits.itemsize - shift)) - 1))

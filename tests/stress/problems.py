"""Strategies for whole calls: the cases of cases.py and sequence_cases.py with random fields, in random layouts."""

import dataclasses
import itertools
import math
import random

import torch
from hypothesis import strategies as st
from support.cases import Case
from support.sequence_cases import CacheCase, PackedCase

# A layout is the caller's choice for these even in the C API, which takes the other tensors dense.
STRIDED_OPTIONS = ("attn_mask", "block_mask", "k", "v")
WIDEST_WITH_PAGES_OR_GRADIENTS = 256


@dataclasses.dataclass(frozen=True)
class Room:
    """What a back end can do in the time that an example may take."""

    head_sizes: tuple[int, int]  # The least and the most.
    length: int
    count: int  # Of sequences, and of key heads.
    scores: int  # Queries times keys, over all heads and sequences, at head sizes up to 64.
    any_strides: bool  # Whether there is Python in front of it, to copy what the C API would refuse.


@dataclasses.dataclass(frozen=True)
class Problem:
    case: Case
    backward: bool
    layout_seed: int  # 0 leaves the tensors as the case made them.
    any_strides: bool

    def inputs(self, dtype):
        """Return (q, k, v), the options, and for a backward pass the gradients of the output and the LSE."""
        tensors, options = self.case.inputs(dtype)
        gradients = self.case.result_gradients(dtype) if self.backward else ()
        chance = random.Random(self.layout_seed)

        def place(x, name=None):
            may_move = self.any_strides or name is None or name in STRIDED_OPTIONS
            if not (self.layout_seed and may_move and isinstance(x, torch.Tensor)):
                return x
            is_cache = isinstance(self.case, CacheCase) and name is None
            return _scatter(x, chance, name in ("attn_mask", "block_mask") or (self.any_strides and not is_cache))

        return (
            tuple(map(place, tensors)),
            {name: place(x, name) for name, x in options.items()},
            tuple(map(place, gradients, (None, "lse_gradient"))),
        )


def _scatter(x, chance, last_axis_too):
    """Copy x into a view with its axes in any order, gaps and an offset. All around it is NaN, or a bad index."""
    if x.ndim == 0 or x.numel() == 0 or 0 in x.stride():
        return x
    order = chance.sample(range(x.ndim - 1), x.ndim - 1)
    moves_last = last_axis_too and chance.random() < 0.25
    order.insert(chance.randrange(x.ndim) if moves_last else 0, x.ndim - 1)
    grain = chance.choice((1, 8, 8))  # A GPU reads views in place only if they are aligned.
    strides, span = [0] * x.ndim, chance.choice((1, 2)) if moves_last else 1
    for axis in order:
        strides[axis] = span
        span = span * x.shape[axis] + chance.choice((0, 0, 1, 3))
        span += -span % grain
    offset = grain * chance.randrange(4)
    filler = torch.nan if x.is_floating_point() else True if x.dtype == torch.bool else -(2**31)
    return x.new_full([offset + span + 64], filler).as_strided(x.shape, strides, offset).copy_(x)


def _sometimes(strategy, usual=None, one_in=3):
    return st.integers(1, one_in).flatmap(lambda turn: strategy if turn == one_in else st.just(usual))


def _lengths(most):
    """Tiles end at multiples of 16."""
    near_edges = st.builds(lambda tiles, off: 16 * tiles + off, st.integers(1, most // 16 + 1), st.integers(-1, 1))
    return st.one_of(st.integers(1, 9), near_edges, st.integers(0, most), st.integers(most // 2, most)).map(
        lambda length: min(length, most)
    )


def _head_sizes(draw, room, limit):
    least, most = room.head_sizes[0], min(room.head_sizes[1], limit)
    sizes = st.one_of(st.integers(least, min(most, max(least, 80))), st.integers(least, most))
    size = draw(sizes)
    return {"head_size": size, "value_head_size": draw(_sometimes(sizes, size))}


def _scoring(draw, keys):
    side = st.one_of(st.just(-1), st.integers(0, 40), st.integers(0, keys + 1))
    return {
        "data": draw(_sometimes(st.sampled_from(["outliers", "rising"]), "normal", 5)),
        "alibi": draw(_sometimes(st.sampled_from(["shared", "per_batch"]), one_in=5)),
        "softmax_scale": draw(_sometimes(st.sampled_from([0.3, 0.01, 0.0, -0.2]), one_in=5)),
        "causal": draw(st.booleans()),
        "window_size": draw(_sometimes(st.tuples(side, side), (-1, -1))),
        "softcap": draw(_sometimes(st.sampled_from([0.5, 4.0, 50.0]), 0.0, 5)),
    }


_page_sizes = st.sampled_from([16, 32, 48, 256])
_masks = st.tuples(
    st.sampled_from(
        [
            kind + end
            for kind in ("bool", "bias", "bias_fp32", "lowest", "lowest_fp32")
            for end in ("", "_padding", "_tiles")
        ]
    ),
    st.sampled_from(["k", "b11k", *map("".join, itertools.product("b1", "h1", "q1", "k")), "qk", "hqk"]),
)


def _dense(draw, queries, keys):
    return Case, {
        "batch": len(keys),
        "queries": queries[0],
        "keys": keys[0],
        "mask": draw(_sometimes(_masks, one_in=2)) if queries[0] and keys[0] else None,
        "blocks": draw(_sometimes(st.sampled_from(["bhqk", "qk", "h1k"]), one_in=4))
        if queries[0] and keys[0]
        else None,
        "prepares": draw(st.booleans()),
    }


def _packed(draw, queries, keys, page_size):
    return PackedCase, {
        "queries": queries,
        "keys": keys,
        "spare": draw(_sometimes(st.tuples(st.integers(0, 40), st.integers(0, 40)), (0, 0))),
        "slack": draw(_sometimes(st.integers(1, 300), 0)),
        "page_size": page_size,
    }


def _cached(draw, queries, keys, page_size, head_size):
    appended = draw(st.sampled_from([0, 1, queries[0], 19]))
    fields = {
        "queries": queries[0],
        "keys": keys,
        "appended": appended,
        "spare": draw(st.integers(0 if max(keys) else 1, 20)),
        "page_size": page_size,
        "splits": draw(_sometimes(st.sampled_from([1, 2, 3, 7, 200]), 0, 2)),
        "rotary_size": 2 * draw(_sometimes(st.integers(0, head_size // 2), 0, 2)) if appended else 0,
        "interleaved": draw(st.booleans()),
    }
    if not page_size:
        fields["leftpad"] = draw(_sometimes(st.tuples(*(st.integers(0, length) for length in keys))))
        fields["entries"] = draw(_sometimes(st.permutations(range(len(keys) + 1)).map(lambda x: tuple(x[1:]))))
    return CacheCase, fields


@st.composite
def problems(draw, room, least=1):
    """There are at `least` so many sequences and query heads."""
    form = draw(st.sampled_from(["dense", "packed", "cached"]))
    wide = room.head_sizes[0] > WIDEST_WITH_PAGES_OR_GRADIENTS
    page_size = None if form == "dense" or wide else draw(_sometimes(_page_sizes))
    backward = form != "cached" and not page_size and not wide and draw(st.booleans())
    batch, key_heads = draw(st.integers(least, room.count)), draw(st.integers(1, room.count))
    heads = max(key_heads * draw(st.sampled_from([1, 2, 1, 3, 5])), least)
    fields = _head_sizes(draw, room, WIDEST_WITH_PAGES_OR_GRADIENTS if backward or page_size else math.inf)

    scores = room.scores * 64 // (max(64, *fields.values()) * batch * heads * (3 if backward else 1))
    queries = draw(st.tuples(*[_lengths(min(room.length, scores // 12 + 1))] * batch))
    queries = queries if form == "packed" else queries[:1] * batch
    keys = draw(st.tuples(*[_lengths(min(5 * room.length, scores // max(*queries, 12) + 1))] * batch))
    keys = keys[:1] * batch if form == "dense" else keys

    fields |= _scoring(draw, max(keys))
    if form == "dense":
        kind, own = _dense(draw, queries, keys)
    elif form == "packed":
        kind, own = _packed(draw, queries, keys, page_size)
    else:
        kind, own = _cached(draw, queries, keys, page_size, fields["head_size"])
    if form != "cached" and not page_size:
        own["dropout_p"] = draw(_sometimes(st.sampled_from([0.1, 0.5]), 0.0, 4))
    name = str(draw(st.integers(0, 999)))  # It seeds the values.
    case = kind(name, heads=heads, key_heads=key_heads, lse_gradient=backward and draw(st.booleans()), **fields, **own)
    return Problem(case, backward, draw(st.integers(0, 9999)), room.any_strides)

"""LDS bank conflicts, from the addresses that a kernel's lanes use on the simulator.

LDS has 32 banks of 4 bytes, and serves an instruction in phases of 128 bytes. A phase takes as many cycles as it has
different words in one bank. Its lanes are neighbours, except in 16-byte loads before RDNA4, where four lanes go with
four of the next sixteen. That was measured on gfx942, gfx1100 and gfx1201 (nod-ai/amd-shark-ai, docs/empirical-lds).
"""

import contextlib
import ctypes
from typing import NamedTuple

import numpy as np

BANKS, WORD_BYTES = 32, 4
ACCESS = np.dtype([(name, np.int64) for name in ("barriers", "place", "thread", "offset", "bytes", "store")])
_ROOM = 2**21


class Cost(NamedTuple):
    phases: int
    cycles: int


@contextlib.contextmanager
def traced(hip):
    """Yield a list that, after the block, holds the array of its LDS accesses."""
    trace, result = np.empty(_ROOM, ACCESS), []
    start, room, length = (ctypes.c_size_t.in_dll(hip.library, f"sim_lds_trace{x}") for x in ("", "_room", "_length"))
    start.value, room.value, length.value = trace.ctypes.data, _ROOM, 0
    try:
        yield result
    finally:
        start.value = 0
    assert 0 < length.value <= _ROOM
    result.append(trace[: length.value])


def accesses_so_far(hip):
    return ctypes.c_size_t.in_dll(hip.library, "sim_lds_trace_length").value


def _numbered(*columns):
    """Give each distinct row a number."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, ranks = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + ranks, return_inverse=True)[1]
    return numbers


def _earlier_repeats(numbers):
    order = np.argsort(numbers, kind="stable")
    repeats = np.empty_like(numbers)
    repeats[order] = np.arange(len(numbers)) - np.searchsorted(numbers[order], numbers[order])
    return repeats


def costs(trace, *, crossed_loads):
    """Return a Cost for each kind of access, such as ("load", 16), in a trace.

    Between two barriers, the n-th visits of a wave's lanes to one place are one instruction. No phase has more than 32
    lanes, so the wave's size does not matter.
    """
    thread, size, store = trace["thread"], trace["bytes"], trace["store"]
    place = _numbered(trace["barriers"], trace["place"])
    visit = _earlier_repeats(_numbered(place, thread))
    crossed = crossed_loads & (size == 16) & (store == 0)
    slot = np.where(crossed, thread // 8 % 2 * 8 + (thread // 4 + thread // 16) % 2 * 16 + thread // 32 * 32, thread)
    phase = _numbered(place, visit, slot // (BANKS * WORD_BYTES // np.maximum(size, WORD_BYTES)))

    # Accesses are aligned to their size, so those that share their first bank share all.
    word = trace["offset"] // WORD_BYTES
    distinct = np.unique(_numbered(phase, word), return_index=True)[1]
    cycles = np.zeros(phase.max() + 1, np.int64)
    np.maximum.at(cycles, phase[distinct], 1 + _earlier_repeats(_numbered(phase[distinct], word[distinct] % BANKS)))

    result = {}
    for stores, each_size in sorted(set(zip(store.tolist(), size.tolist(), strict=True))):
        phases = np.unique(phase[(store == stores) & (size == each_size)])
        result["store" if stores else "load", each_size] = Cost(len(phases), int(cycles[phases].sum()))
    return result

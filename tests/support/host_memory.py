"""Measures what calls leave behind on the host, to the byte."""

import ctypes
import gc
import sys

import pytest

needs_heap_figures = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33"
)
_SMALLEST_BLOCK = 16  # Of either allocator.


class _Heap(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _bytes_in_use():
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Heap
    _, _, _, _, mapped, _, _, used, _, _ = mallinfo2().figures
    return used + mapped + _SMALLEST_BLOCK * sys.getallocatedblocks()


def growth(call, count):
    before = _bytes_in_use()
    for _ in range(count):
        call()
    return _bytes_in_use() - before


def assert_flat(call, count):
    """Caches fill at first, and other threads allocate now and then. Only a leak grows in every round."""
    gc.freeze()  # Collecting torch's own objects would take longer than the calls.
    try:
        assert any(growth(call, count) < count * _SMALLEST_BLOCK / 2 for _ in range(4)), "each call leaks"
    finally:
        gc.unfreeze()

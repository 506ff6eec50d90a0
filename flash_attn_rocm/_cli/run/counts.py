"""The table in which all of a program's processes count their calls. Its rows are csrc/base/shared_counts.c's."""

import contextlib
import mmap
import os
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator

from flash_attn_rocm.integrations import tally
from flash_attn_rocm.integrations.tally import FALLBACK

PATCHED = "patched process"  # A name beside those of kernels and fallbacks.

_ROW = struct.Struct("=Q8x112s")
_BYTES = 1024 * _ROW.size


@contextlib.contextmanager
def new_table() -> Iterator[tuple[str, mmap.mmap]]:
    """Yield the name by which other processes open it, and the table."""
    if sys.platform == "win32":  # It cannot delete a file that a worker still maps, but has memory with a name.
        name = f"flash_attn_rocm-run-{os.urandom(8).hex()}"
        yield name, open_table(name)
    else:
        with tempfile.NamedTemporaryFile(prefix="flash_attn_rocm-run-") as file:
            file.write(bytes(_BYTES))  # With holes, a full disk would kill the process that counts.
            file.flush()
            yield file.name, open_table(file.name)


def open_table(name: str) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, _BYTES, tagname=name)
    with open(name, "r+b") as file:
        return mmap.mmap(file.fileno(), _BYTES)


def describe(table: mmap.mmap) -> str:
    kernels, fallbacks = Counter[str](), Counter[str]()
    for count, padded in _ROW.iter_unpack(table[:]):
        name = padded.rstrip(b"\0").decode(errors="replace")
        (fallbacks if name.startswith(FALLBACK) else kernels)[name.removeprefix(FALLBACK)] += count
    if not kernels.pop(PATCHED, 0):
        return "nothing was patched: no Python that `run` reached has loaded both torch and our kernels"
    line = tally.describe(kernels, fallbacks)
    return line if kernels.total() or fallbacks else f'{line}. If the program has a choice of attention, choose "sdpa"'

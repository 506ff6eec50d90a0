"""Whether a GPU that has a loop of its own runs that one, or the loop that all GPUs share."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import gpus, variables

VARIABLE = "FLASH_ATTN_ROCM_LOOP"
_TILINGS = {"auto": 0, "shared": -1}  # As the C API names each loop's default tiles.

_open_blocks: list[None] = []  # Those of two threads need not nest, and a list counts them without a lock.


def has_own_loops(device: torch.device) -> bool:
    family = manifest.family_of(gpus.describe(device.index or 0).target) if device.type == "cuda" else None
    return family is not None and family.has_own_loops


def default_tiling() -> int:
    """Return the tiling of a GPU call that has no tuned one."""
    return _TILINGS["shared"] if _open_blocks else _from_variable()


@functools.cache
def _from_variable() -> int:
    return _TILINGS[variables.read_keyword(VARIABLE, _TILINGS, "auto")]


@contextlib.contextmanager
def shared_loop() -> Iterator[None]:
    """In the block, calls run the shared loop. That holds for every thread, since autograd has its own."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()

"""Which of our kernels some calls ran."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

import flash_attn_rocm


@contextlib.contextmanager
def recorded() -> Iterator[list[str]]:
    """The list gets their names when the block ends."""
    names: list[str] = []
    before = collections.Counter(flash_attn_rocm.kernel_calls())
    yield names
    names += collections.Counter(flash_attn_rocm.kernel_calls()) - before


def any_sparse(names: Iterable[str]) -> bool:
    """False where sparse_attn_func found that it would not pay, and ran exact attention."""
    return any("sparse" in name for name in names)


def any_int8(names: Iterable[str]) -> bool:
    """The same for a call that asked for 8 bits."""
    return any("int8" in name for name in names)

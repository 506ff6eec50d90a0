"""Small helpers that several test files share."""

import collections
import concurrent.futures
import contextlib
import shutil
import sys
import threading

import pytest
import torch

from flash_attn_rocm import kernel_calls

IS_HOPPER = bool(torch.version.cuda) and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason='torch sees no GPU; where it does, run pytest -k "gpu or cuda or hopper"'
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@contextlib.contextmanager
def kernels_run():
    """Yield a dict that, after the block, holds the kernel calls made inside it."""
    before, ran = collections.Counter(kernel_calls()), {}
    yield ran
    ran.update(collections.Counter(kernel_calls()) - before)


def at_once(function, arguments):
    """Return function(argument) for each, from threads that start together."""
    barrier = threading.Barrier(len(arguments))

    def run(argument):
        barrier.wait()
        return function(argument)

    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(run, arguments))


def c_compiler():
    """The command of the system's C compiler, or else of the pinned one."""
    return ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]

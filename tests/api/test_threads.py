"""Threads, worker processes and long runs. tests/fake_rocm/rocm_branch.py has those that need a ROCm torch."""

import ctypes
import mmap
import multiprocessing
import subprocess
from pathlib import Path

import pytest
import torch
from support import cases
from support.common import at_once, c_compiler, linux_only
from support.host_memory import assert_flat, needs_heap_figures

import flash_attn_rocm
from flash_attn_rocm import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, kernel_calls
from flash_attn_rocm.integrations import routing

SHARED = cases.Case("enough-for-threads", 128, 128, heads=2)
BEFORE_THE_FORK = SHARED.inputs(torch.float32)[0]
PATIENCE = 120  # Seconds, after which a worker has hung.


def in_a_worker(method, job):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(job).get(PATIENCE)


# ---- Workers ----


def first_calls():
    assert not kernel_calls()
    torch.set_num_threads(2)
    dtypes = [torch.float16, torch.float32] * 4
    inputs = [SHARED.inputs(dtype)[0] for dtype in dtypes]
    outputs = at_once(lambda tensors: flash_attn_func(*tensors), inputs)
    for dtype, out in zip(dtypes, outputs, strict=True):
        SHARED.check(out, None, dtype)
    return kernel_calls()


def test_eight_threads_make_a_spawned_workers_first_calls():
    assert sorted(in_a_worker("spawn", first_calls).values()) == [4, 4]


def attend_on_two_threads():
    """Return bytes: torch's own arithmetic, and its sharing of tensors, may hang in a forked worker."""
    torch.set_num_threads(2)
    return flash_attn_func(*BEFORE_THE_FORK).numpy().tobytes()


@linux_only
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_worker_forked_after_torchs_threads_have_run():
    """The pool's threads do not exist there, and GNU OpenMP would wait for them."""
    threads = torch.get_num_threads()
    try:
        expected = attend_on_two_threads()
        assert in_a_worker("fork", attend_on_two_threads) == expected
    finally:
        torch.set_num_threads(threads)


def count_a_fallback():
    routing.count_fallback("fork", "a test")
    return flash_attn_rocm.fallback_calls()["fork"]


@linux_only
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_worker_forked_while_a_fallback_is_counted():
    with routing._lock:
        assert in_a_worker("fork", count_a_fallback) == 1


# ---- One of each kind of call ----


def tiny():
    return torch.ones(1, 4, 1, 8)


def forward(x):
    flash_attn_func(x, x, x)


def with_options(x):
    flash_attn_func(x, x, x, 0.1, alibi_slopes=torch.ones(1), attn_mask=torch.ones(4), return_attn_probs=True)


def packed(x):
    offsets = torch.tensor([0, 1, 4], dtype=torch.int32)
    flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 3, 3)


def backward(x):
    q = tiny().requires_grad_()
    flash_attn_func(q, q, q).backward(x)


def append(x):
    flash_attn_with_kvcache(tiny(), tiny(), tiny(), x, x, cache_seqlens=0)


def refused_by_the_core(x):
    with pytest.raises(RuntimeError, match="key_lengths"):
        flash_attn_with_kvcache(x, x, x, cache_seqlens=torch.tensor([9], dtype=torch.int32))


CALLS = (forward, with_options, packed, backward, append)


@needs_heap_figures
@pytest.mark.parametrize("call", [*CALLS, refused_by_the_core])
def test_host_memory_stays_flat(call):
    x = tiny()
    assert_flat(lambda: call(x), 500)


@linux_only
def test_the_gil_is_released_while_the_cpu_works(tmp_path):
    source, library = Path(__file__).with_name("gil_watch.c"), tmp_path / "gil_watch.so"
    subprocess.run([*c_compiler(), "-shared", "-fPIC", source, "-o", library], check=True)
    watcher, page = ctypes.CDLL(library), mmap.mmap(-1, mmap.PAGESIZE)
    x = torch.frombuffer(page, dtype=torch.float32, count=tiny().numel()).view_as(tiny())

    def holds_the_gil(call):
        watcher.watch(ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(len(page)))
        call(x)
        return ctypes.c_int.in_dll(watcher, "held_the_gil").value

    assert holds_the_gil(lambda _: page[0]) == 1
    assert [holds_the_gil(call) for call in CALLS] == [0] * len(CALLS)

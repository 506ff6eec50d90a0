"""The speed of sparse attention over exact attention, timed as `bench` times."""

import functools
from collections.abc import Callable, Sequence

import torch

import flash_attn_rocm
from benchmarks.sparse.results import Speed, Speeds
from flash_attn_rocm._cli.bench import kernels, report
from flash_attn_rocm._cli.bench.measure import Stopwatch, Timer, own_stream
from flash_attn_rocm._cli.bench.workloads import Workload
from flash_attn_rocm._selection.loop import has_own_loops, shared_loop


def measure(
    workload: Workload, keeps: Sequence[float], device: torch.device, rounds: int, int8: bool = False
) -> Speeds:
    """Both run the loop that AMD's GPUs run, even on a GPU that has its own."""
    with own_stream(device):
        stopwatch, (inputs, _) = Stopwatch(device), workload.inputs_on(device)
        exact = functools.partial(flash_attn_rocm.flash_attn_func, *inputs)
        sparse = [functools.partial(flash_attn_rocm.sparse_attn_func, *inputs, keep=keep, int8=int8) for keep in keeps]
        with shared_loop():
            timers = [_timer(stopwatch, call) for call in (exact, *sparse)]
            ran_exact = list(map(_runs_exact, sparse))
        if has_own_loops(device):
            timers.append(_timer(stopwatch, exact))
        exact_seconds, *seconds = stopwatch.median_seconds(timers, rounds)
    own_loop_ms = seconds.pop() * 1e3 if has_own_loops(device) else None
    rows = list(map(Speed, keeps, (exact_seconds / each for each in seconds), ran_exact))
    shape = f"{workload.keys:,} tokens x {workload.heads} heads x {workload.head_size}"
    data = f"{shape}, {str(workload.dtype).removeprefix('torch.')}, synthetic video" + ", with int8=True" * int8
    return Speeds(data, report.describe(device), exact_seconds * 1e3, own_loop_ms, rows)


def _timer(stopwatch: Stopwatch, call: Callable[[], torch.Tensor]) -> Timer:
    timer, (out,) = stopwatch.prepare(lambda: (call(),))
    if not out.isfinite().all():
        raise ValueError("a timed call's result is not finite")
    return timer


def _runs_exact(call: Callable[[], torch.Tensor]) -> bool:
    with kernels.recorded() as ran:
        call()
    return not kernels.any_sparse(ran)

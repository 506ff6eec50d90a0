"""Times and weighs calls on one device."""

import contextlib
import ctypes
import math
import random
import re
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from flash_attn_rocm._torch import private

Call = Callable[[], Sequence[torch.Tensor]]
Timer = Callable[[], float]  # Times a call, and returns its seconds, which are above 0.

FLUSH_BYTES = 512 * 2**20  # Above any GPU's last-level cache.
_ENOUGH_SECONDS = {"cuda": 0.4, "cpu": 1.5}  # A slow call is steady, and sits out once it has been timed for this long.
_FEWEST_ROUNDS = 3
_MOST_FLUSHES = 32  # A call that waits for the GPU outlasts any number.
_MOST_FLUSHES_BEFORE_REPEATS = 256
_MOST_REPEATS = 2**14  # An empty kernel takes some microseconds.
_HOST_CALLS = 100  # Few enough to fit in a GPU's queue.

_failed_graphs: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point to them.


def least_seconds() -> float:
    """How long one timing must last. HIP's events on Windows are off by up to 2 ms, and may even run backwards."""
    return 0.02 if sys.platform == "win32" else 0.0


@contextlib.contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Everything must run in here: autograd runs a backward pass on the stream of its forward pass, so that has to
    be the stream that is captured, which the default one cannot be. It also makes the device current."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device.index), torch.cuda.stream(torch.cuda.Stream()):
        yield


def _capture(call: Call) -> tuple[torch.cuda.CUDAGraph, Sequence[torch.Tensor]]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream()):
            return graph, call()
    except Exception:
        # A capture that was invalidated leaves torch's allocator and generator believing that it goes on.
        _failed_graphs.append(graph)
        with contextlib.suppress(RuntimeError):
            private.end_allocating_to_pool(torch.cuda.current_device(), pool)
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device="cuda")  # Takes the runtime's last error, if that is still set.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            torch.zeros(1, device="cuda")
        raise


class Stopwatch:
    def __init__(self, device: torch.device, flush_bytes: int = FLUSH_BYTES) -> None:
        self.enough_seconds = _ENOUGH_SECONDS[device.type]
        self._least_seconds = least_seconds() if device.type == "cuda" else 0.0
        self._flush = torch.zeros(flush_bytes // 4, device=device) if device.type == "cuda" else None

    def prepare(self, call: Call) -> tuple[Timer, Sequence[torch.Tensor]]:
        """Warm the call up. Return its timer, and the results of the very work that it times."""
        if self._flush is None:
            return _cpu_timer(call), call()
        call()
        graph, results = _capture(call)
        for result in results:
            result.fill_(math.nan)  # Work that escaped the capture must not pass for fast.
        graph.replay()
        return _gpu_timer(graph.replay, self._flush), results

    def eager_timer(self, call: Call) -> Timer:
        """Spares a capture, which empties torch's allocator."""
        return _cpu_timer(call) if self._flush is None else _gpu_timer(call, self._flush)

    def median_seconds(self, timers: Sequence[Timer], rounds: int) -> list[float]:
        """Times the calls round after round, so that drifting clocks treat all alike.

        Each round has a new order: a power-hungry call lowers the clock for the next, which must not always be one.
        """
        samples: list[list[float]] = [[] for _ in timers]
        shuffler = random.Random(0)
        for round_ in range(rounds):
            for index in shuffler.sample(range(len(timers)), len(timers)):
                spent = sum(max(seconds, self._least_seconds) for seconds in samples[index])
                if round_ < _FEWEST_ROUNDS or spent < self.enough_seconds:
                    samples[index].append(timers[index]())
        return [statistics.median(times) for times in samples]


def _gpu_timer(launch: Callable[[], object], flush: torch.Tensor) -> Timer:
    """Launches while the GPU flushes its cache, so that neither host time nor an earlier run's data counts.

    A launch that outlasts the flushes, as autograd's can, is timed again behind twice as many. A reading that is too
    short to trust is taken again with more launches between the events.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    least, flushes, repeats = least_seconds(), 1, 1

    def read() -> tuple[float, bool]:
        for _ in range(flushes):
            flush.sum()  # A read: zeroing would leave dirty lines for the timed call to write back.
        start.record()
        for _ in range(repeats):
            launch()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000, host_was_late

    def run() -> float:
        nonlocal flushes, repeats
        while True:
            seconds, host_was_late = read()
            if host_was_late and flushes < (_MOST_FLUSHES if repeats == 1 else _MOST_FLUSHES_BEFORE_REPEATS):
                flushes *= 2
                continue
            each = seconds / repeats
            if not seconds > least and repeats >= _MOST_REPEATS:
                raise RuntimeError(f"the GPU's clock is unusable: it gave {seconds:g} s for {repeats} calls")
            # A false reading may be near 0, so the count grows by bounded steps. It aims a little above the least.
            wanted = math.ceil(1.25 * least / each) if each > 0 else 2 * repeats
            repeats = max(1, min(wanted, 8 * repeats, _MOST_REPEATS))
            if seconds > least:
                return each

    return run


def _cpu_timer(call: Call) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return run


def host_timer(call: Callable[[], object], device: torch.device) -> Timer:
    """Times how long a call keeps the caller, without waiting for a GPU. On the CPU, that includes its work."""
    call()

    def run() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return timeit.timeit(call, number=_HOST_CALLS) / _HOST_CALLS

    return run


def _process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0])


def extra_bytes(call: Call, device: torch.device) -> int | None:
    """The peak memory of one call beyond its results, or None where the system cannot tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        results = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or the call would reuse pages that are already counted.
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")  # Resets the peak.
    except OSError:
        return None
    before = _process_bytes("VmRSS")
    results = call()
    return max(0, _process_bytes("VmHWM") - before - sum(result.nbytes for result in results))

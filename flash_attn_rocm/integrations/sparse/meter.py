"""Measures sparse calls against our exact kernel. Only `summary` waits for the GPU."""

import collections
import threading
import time
from collections.abc import Callable

import torch

_SAMPLED_ROWS = 64
_SAMPLED_SHARE = 1 / 8  # Of the calls.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall in step with no number of layers.

Exact = Callable[[torch.Tensor | slice], torch.Tensor]  # The call's exact result for some of its queries.


class Interval:
    """A device's time from now until `stop()`."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self._mark()

    def _mark(self) -> None:
        if self._stream is None:
            self._times.append(time.perf_counter())
        else:
            self._events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def stop(self) -> "Interval":
        self._mark()
        return self

    def has_ended(self) -> bool:
        return self._stream is None or self._events[1].query()

    def seconds(self) -> float:
        if self._stream is None:
            return self._times[1] - self._times[0]
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1])) / 1000


class Meter:
    def __init__(self) -> None:
        self.calls = 0
        self._lock = threading.Lock()  # Each GPU may have a thread.
        self._spent, self._spending = 0.0, collections.deque[Interval]()  # Measuring counts too.
        self._scores = collections.Counter[object]()  # By kernel and device.
        self._exact: dict[object, tuple[Interval, int]] = {}  # One whole exact call of each, with its scores.
        self._errors: list[torch.Tensor] = []

    def add(self, interval: Interval, q: torch.Tensor, out: torch.Tensor, approximated: range, exact: Exact) -> None:
        """Record a self-attention call that began `interval`, and has just been launched."""
        kind, scores = (q.device, q.dtype, q.shape[3]), q.shape[:3].numel() * q.shape[1]
        with self._lock:
            if kind not in self._exact or self.calls * _GOLDEN % 1 < _SAMPLED_SHARE:
                self._errors.append(_error(out, _sample(approximated, self.calls, q.device), exact))
            if kind not in self._exact:  # The sample has loaded the kernel.
                whole = Interval(q.device)
                exact(slice(None))
                self._exact[kind] = whole.stop(), scores
            self.calls += 1
            self._scores[kind] += scores
            self._spending.append(interval.stop())
            while self._spending and self._spending[0].has_ended():
                self._spent += self._spending.popleft().seconds()

    def summary(self) -> str:
        spent = self._spent + sum(interval.seconds() for interval in self._spending)
        exact = sum(whole.seconds() * self._scores[kind] / scores for kind, (whole, scores) in self._exact.items())
        errors = torch.stack(self._errors)  # Their copies ended within the intervals.
        return (
            f"{'saved' if exact >= spent else 'lost'} about {_seconds(abs(exact - spent))} "
            f"({_seconds(spent)} instead of {_seconds(exact)}); error {errors.mean():.1%}, "
            f"at worst {errors.max():.1%}, on {_SAMPLED_ROWS} rows in {len(errors)} of them"
        )


def _sample(rows: range, seed: int, device: torch.device) -> torch.Tensor:
    """One row from each equal part, off the grid's columns. It needs no generator, and no copy from the host."""
    part, parts = len(rows) // _SAMPLED_ROWS, torch.arange(_SAMPLED_ROWS, device=device)
    return rows.start + parts * part + (37 * parts * parts + seed) % part


def _error(out: torch.Tensor, rows: torch.Tensor, exact: Exact) -> torch.Tensor:
    """The relative L2 error, on its way to the host."""
    expected, norm = exact(rows).float(), torch.linalg.vector_norm
    error: torch.Tensor = norm(out[:, rows] - expected) / norm(expected).clamp(min=torch.finfo(torch.float32).tiny)
    return error.to("cpu", non_blocking=True)


def _seconds(seconds: float) -> str:
    return f"{seconds:.{0 if seconds >= 100 else 1 if seconds >= 1 else 3}f} s"

"""Checks and times the candidates for one class, and names the winners."""

import collections
import functools
import math
from collections.abc import Sequence

import torch

import flash_attn_rocm
from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._cli.bench import measure
from flash_attn_rocm._cli.bench.checks import GradientCheck, OutputCheck
from flash_attn_rocm._cli.bench.workloads import MASKS, Workload
from flash_attn_rocm._machine import gpus
from flash_attn_rocm._passes.availability import is_out_of_memory
from flash_attn_rocm._selection import choices, classes, self_check, store
from flash_attn_rocm._selection.verdict import INT8, SDPA, decide
from flash_attn_rocm.integrations import torch_backends

_ROUNDS = 15
_SDPA_MARGIN = 1.05  # Wider than a tiling's, since its layouts and masks vary more.


def workload_for(tuned: classes.Class, sample: classes.Sample, multiprocessors: int) -> Workload:
    kind, queries, heads = tuned.kind, sample.queries, sample.heads
    if not heads:
        rows = sample.fill * multiprocessors
        if not kind.causal:  # On a very small GPU, one head would be too much.
            queries = min(queries, max(rows, kind.least_queries))
        heads = sample.group * max(1, round(rows / queries / sample.group))
    return Workload(
        *(tuned.name, queries, sample.keys, tuned.head_size),
        heads=heads,
        key_heads=heads // sample.group,
        group=kind.name,
        dtype=tuned.dtype,
        causal=kind.causal,
        mask=MASKS[kind.mask] if kind.mask else None,
        backward=kind.training,
    )


class _Problem:
    """One timed shape on the device. In training a call is both passes, and its results are the gradients."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.inputs, self._options = workload.inputs_on(device)
        self.mask, self.causal = self._options.get("attn_mask"), workload.causal
        self._out_gradient = torch.randn_like(self.inputs[0]) if workload.backward else None
        self.check: OutputCheck | GradientCheck
        if self._out_gradient is None:
            self.check = OutputCheck(self.inputs, self._options)
        else:
            self.check = GradientCheck(self.inputs, self._options, self._out_gradient)
            for tensor in self.inputs:
                tensor.requires_grad_()

    def accepts(self, candidate: int, results: Sequence[torch.Tensor]) -> bool:
        if candidate == INT8 and isinstance(self.check, OutputCheck):
            return self.check.is_in_8_bits(*results)
        return self.check(*results)

    def run(self, candidate: int) -> Sequence[torch.Tensor]:
        if candidate == SDPA:
            out = torch_backends.attend(*self.inputs, self.mask, self.causal)
        elif candidate == INT8:
            out = flash_attn_rocm.int8_attn_func(*self.inputs, causal=self.causal, attn_mask=self.mask)
        else:
            out = flash_attn_rocm.flash_attn_func(*self.inputs, **self._options)
        return (out,) if self._out_gradient is None else torch.autograd.grad(out, self.inputs, self._out_gradient)


def _has_int8(tuned: classes.Class, index: int) -> bool:
    """Decoding is bound by reading K and V, which quantising would do once more."""
    family = manifest.family_of(gpus.describe(index).target)
    is_served = tuned.head_size <= max(manifest.INT8_HEAD_SIZES) and not tuned.kind.training
    return bool(family and family.int8_header) and is_served and tuned.kind.name != "decode"


class Contest:
    """Our candidates run as a user's call would once they had won: by flash_attn_func, from this process's choices."""

    def __init__(self, tuned: classes.Class, index: int, stopwatch: measure.Stopwatch) -> None:
        self._class, self._index, self._stopwatch = tuned, index, stopwatch
        self._tuning = choices.on_gpu(index)
        size, kind = tuned.head_size, tuned.kind
        self._backend = torch_backends.backend_for(
            index, torch_backends.Kind(tuned.dtype, size, size, bool(kind.mask), kind.causal, False, kind.training)
        )
        candidates = [*range(store.TILINGS), *([SDPA] if self._backend else []), *[INT8] * _has_int8(tuned, index)]
        self._seconds: dict[int, list[float]] = {candidate: [] for candidate in candidates}  # Of those still in.
        self.faults: dict[int, str] = {}

    def run(self) -> store.Choice | None:
        """Return None if none of our kernels is right. A lack of memory is raised, since it says nothing of them."""
        name, choice = self._class.name, None
        self._tuning.int8[name] = True
        try:
            for sample in self._class.kind.samples:
                self._time(workload_for(self._class, sample, self._tuning.multiprocessors))
            choice = decide(self._seconds, self._backend, SDPA in self.faults, _SDPA_MARGIN)
            if choice and INT8 in self.faults:
                choice = choice._replace(int8=False)
        finally:
            self._tuning.int8[name] = bool(choice and choice.int8)
            self._tuning.tilings[name] = choice.tiling if choice else 0  # A training class runs the forward winners.
        return choice

    def _time(self, workload: Workload) -> None:
        problem = _Problem(workload, torch.device("cuda", self._index))
        if SDPA in self._seconds and not torch_backends.fused_backend(*problem.inputs, problem.mask, problem.causal):
            del self._seconds[SDPA]
        seen = []
        for candidate in list(self._seconds):
            kernels = self._verify(candidate, problem)
            if kernels is None or kernels in seen:  # A kernel that lacks a tiling runs the default.
                del self._seconds[candidate]
            seen.append(kernels)
        calls = [functools.partial(self._call, candidate, problem) for candidate in self._seconds]
        timers = [self._stopwatch.eager_timer(call) for call in calls]
        medians = self._stopwatch.median_seconds(timers, _ROUNDS if len(timers) > 1 else 1)
        for seconds, median in zip(self._seconds.values(), medians, strict=True):
            seconds.append(median)

    def _call(self, candidate: int, problem: _Problem) -> Sequence[torch.Tensor]:
        self._tuning.tilings[self._class.name] = max(candidate, 0)
        return problem.run(candidate)

    def _verify(self, candidate: int, problem: _Problem) -> set[str] | None:
        """Return our kernels that the candidate ran, or note its fault and return None."""
        before = collections.Counter(flash_attn_rocm.kernel_calls())
        try:
            if candidate > 0:  # The call would hide a failure, and run the default.
                suite = "backward" if self._class.kind.training else "forward"
                sizes = (self._class.head_size,) * 2
                self_check.guard(self._index, self._class.dtype, *sizes, suite=suite, tiling=candidate)
            results = self._call(candidate, problem)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.faults[candidate] = choices.in_brief(error)
            return None
        is_right = problem.accepts(candidate, results)
        for result in results:
            result.fill_(math.nan)  # The next candidate gets this memory, and must not find the answer there.
        if not is_right:
            self.faults[candidate] = "wrong result"
            return None
        return set(collections.Counter(flash_attn_rocm.kernel_calls()) - before)

"""One sampling run: which calls are approximated, and the line that reports it."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._functions.attention import flash_attn_func
from flash_attn_rocm._functions.int8 import int8_attn_func
from flash_attn_rocm._functions.sparse import sparse_attn_func
from flash_attn_rocm._manifest import INT8_HEAD_SIZES, SPARSE_HEAD_SIZES
from flash_attn_rocm._native.extension import kernel_calls
from flash_attn_rocm._passes import availability
from flash_attn_rocm.integrations import host, routing
from flash_attn_rocm.integrations.sparse.meter import Interval, Meter
from flash_attn_rocm.integrations.sparse.padding import Padding
from flash_attn_rocm.integrations.sparse.settings import Settings
from flash_attn_rocm.integrations.sparse.tokens import Generated

FEWEST_KEYS = 4096  # The core runs no shorter call sparse. Knowing it here leaves those to the host's attention.
_LEAST_SKIPPED = 0.15  # Of a call's scores. The core's own estimate does not count protected tokens.
_NO_GAIN, _FAILED = "no gain at this size", "the kernel failed"
_logger = logging.getLogger("flash_attn_rocm")


class Run:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.meter = settings, Meter()
        self.exact_calls = collections.Counter[str]()  # By reason.
        self.refusals: dict[object, str | None] = {}  # What the core did with the first call of each kind.
        self.padding_was_right: dict[torch.device, torch.Tensor] = {}

    def describe(self) -> str:
        sparse, exact = self.meter.calls, self.exact_calls.total()
        reasons = ", ".join(f"{reason}: {calls}" for reason, calls in self.exact_calls.most_common())
        how = "sparse" if self.settings.preset.is_sparse else "in 8 bits"
        if not sparse:
            return f"nothing ran {how} ({reasons or 'no attention call of the model reached it'})"
        line = f"{sparse} of {sparse + exact} calls ran {how} and {self.meter.summary()}"
        return f"{line}; the others ran exact ({reasons})" if exact else line


@contextlib.contextmanager
def sampling(settings: Settings) -> Iterator[Run]:
    """A run that is interrupted logs nothing: its GPU may be unable to answer."""
    yield (run := Run(settings))
    if not all(run.padding_was_right.values()):
        raise RuntimeError(
            "sparse attention took a bias for padding, so this result is wrong: an additive mask was refilled within "
            'one call of the model. Give each mask a tensor of its own, or use the quality "8-bit"'
        )
    line = f"flash_attn_rocm sparse attention ({settings.quality}): {run.describe()}."
    # A script that has not set up logging is shown warnings only.
    _logger.log(logging.INFO if run.meter.calls and _logger.hasHandlers() else logging.WARNING, "%s", line)


@functools.cache
def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A run counts and measures, which compiled code cannot. As a decorator, this would import the compiler."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


class Pass:
    """One call of the model. `generated` is None if the model's tokens are unknown."""

    def __init__(self, run: Run, is_dense: bool, generated: Generated | None) -> None:
        self._run, self._is_dense, self._generated = run, is_dense, generated
        self._padding = Padding(run.padding_was_right)

    def note_exact(self, reason: str) -> None:
        self._run.exact_calls["dense start" if self._is_dense else reason] += 1

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, mask: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Take and return [batch, tokens, heads, head_size], or return None for the caller to attend exactly."""
        result = "dense start" if self._is_dense else self._attend(*routing.autocast(q, k, v, mask), scale)
        if isinstance(result, str):
            self.note_exact(result)
            return None
        return result

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None
    ) -> torch.Tensor | str:
        preset = self._run.settings.preset
        if refusal := _refuse(q, k, v, mask, scale, preset.is_sparse):
            return refusal
        tokens, keep = q.shape[1], preset.keep
        if not preset.is_sparse:
            return self._measure(
                functools.partial(int8_attn_func, q, k, v, scale, attn_mask=mask), "int8", range(tokens)
            )
        rows = None if self._generated is None else self._generated.within(tokens)
        if rows is None:
            return "unknown token layout"
        if (len(rows) / tokens) ** 2 * (1 - keep) < _LEAST_SKIPPED:
            return "mostly conditioning"
        if mask is not None and (mask := self._padding.kept_keys(mask, q, k)) is None:
            return "a mask other than padding"
        protected = [(start, stop) for start, stop in ((0, rows.start), (rows.stop, tokens)) if start < stop]
        call = functools.partial(sparse_attn_func, q, k, v, scale, keep=keep, attn_mask=mask, int8=preset.int8)
        return self._measure(
            functools.partial(call, protected_queries=protected, protected_keys=protected), "sparse", rows
        )

    def _measure(self, call: "functools.partial[torch.Tensor]", kernel: str, rows: range) -> torch.Tensor | str:
        """`kernel` is in the name of those that approximate. `rows` are the queries that they do that to."""
        (q, k, v, scale), mask = call.args, call.keywords["attn_mask"]
        kind = (q.device, q.dtype, q.shape, k.shape, scale, None if mask is None else (mask.shape, mask.stride()))
        refusals = self._run.refusals
        if refusal := refusals.get(kind):
            return refusal
        before, interval = None if kind in refusals else _count_kernels(kernel), Interval(q.device)
        try:
            out = call()
        except RuntimeError as error:
            if availability.is_out_of_memory(error):
                raise
            _logger.warning("flash_attn_rocm runs exact attention, since %s: %s", _FAILED, error)
            refusals[kind] = _FAILED
            return _FAILED
        if before is not None and before == _count_kernels(kernel):
            refusals[kind] = _NO_GAIN
            return _NO_GAIN  # The host attends once more, so this call gives what later ones will.
        refusals[kind] = None

        def exact(some: torch.Tensor | slice) -> torch.Tensor:
            part = mask if mask is None or mask.ndim < 2 or mask.shape[-2] == 1 else mask[..., some, :]
            result: torch.Tensor = flash_attn_func(q[:, some], k, v, softmax_scale=scale, attn_mask=part)
            return result

        self._run.meter.add(interval, q, out, rows, exact)
        return out


def _refuse(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None, is_sparse: bool
) -> str | None:
    tensors = [x for x in (q, k, v, mask, scale) if isinstance(x, torch.Tensor)]
    if host.standing_aside():
        return "switched off"
    if refusal := routing.refuse_tensors(tuple(tensors)) or routing.refuse_sizes(q, k, v):
        return refusal[0]
    if q.shape[1] != k.shape[1]:
        return "cross-attention"
    if k.shape[1] < (fewest := FEWEST_KEYS if is_sparse else routing.FEWEST_INT8_TOKENS):
        return f"under {fewest} tokens"
    if (
        q.shape[3] not in (SPARSE_HEAD_SIZES if is_sparse else range(max(INT8_HEAD_SIZES) + 1))
        or v.shape[3] != q.shape[3]
    ):
        return "head size"
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return "gradients"
    try:
        checks.check_qkv(q, k, v)
        if mask is not None and not is_sparse:
            checks.check_attn_mask(mask, q, k)
    except (TypeError, ValueError):
        return "arguments"
    if q.is_cuda and availability.gpu_problem(q.device.index, q.dtype, q.shape[3], q.shape[3]):
        return f"no kernels for {q.device}"
    return "graph capture" if q.is_cuda and torch.cuda.is_current_stream_capturing() else None


def _count_kernels(word: str) -> int:
    return sum(calls for name, calls in kernel_calls().items() if word in name)

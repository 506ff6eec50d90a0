"""One sampling run: which calls run sparse, and the line that reports it."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._functions.attention import flash_attn_func
from flash_attn_rocm._functions.sparse import sparse_attn_func
from flash_attn_rocm._manifest import SPARSE_HEAD_SIZES
from flash_attn_rocm._native.extension import kernel_calls
from flash_attn_rocm._passes import availability
from flash_attn_rocm.integrations import host, routing
from flash_attn_rocm.integrations.sparse.meter import Interval, Meter
from flash_attn_rocm.integrations.sparse.padding import Padding
from flash_attn_rocm.integrations.sparse.settings import Settings
from flash_attn_rocm.integrations.sparse.tokens import Generated

FEWEST_KEYS = 4096  # The core runs no shorter call sparse. Knowing it here leaves those to the host's attention.
_LEAST_SKIPPED = 0.15  # Of a call's scores. The core's own estimate does not count protected tokens.
_NO_GAIN, _FAILED = "no gain at this size", "the sparse kernel failed"
_logger = logging.getLogger("flash_attn_rocm")


class Run:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.meter = settings, Meter()
        self.exact_calls = collections.Counter[str]()  # By reason.
        self.refusals: dict[object, str | None] = {}  # What the core did with the first call of each kind.

    def describe(self) -> str:
        sparse, exact = self.meter.calls, self.exact_calls.total()
        reasons = ", ".join(f"{reason}: {calls}" for reason, calls in self.exact_calls.most_common())
        if not sparse:
            return f"nothing ran sparse ({reasons or 'no attention call of the model reached it'})"
        line = f"{sparse} of {sparse + exact} calls ran sparse and {self.meter.summary()}"
        return f"{line}; the others ran exact ({reasons})" if exact else line


@contextlib.contextmanager
def sampling(settings: Settings) -> Iterator[Run]:
    """A run that is interrupted logs nothing: its GPU may be unable to answer."""
    yield (run := Run(settings))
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
        self._run, self._is_dense, self._generated, self._padding = run, is_dense, generated, Padding()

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
        if refusal := _refuse(q, k, v, mask, scale):
            return refusal
        tokens, keep = q.shape[1], self._run.settings.preset.keep
        rows = None if self._generated is None else self._generated.within(tokens)
        if rows is None:
            return "unknown token layout"
        if (len(rows) / tokens) ** 2 * (1 - keep) < _LEAST_SKIPPED:
            return "mostly conditioning"
        if mask is not None and (mask := self._padding.kept_keys(mask, q, k)) is None:
            return "a mask other than padding"
        kind, refusals = (q.device, q.dtype, q.shape, k.shape, scale), self._run.refusals
        if refusal := refusals.get(kind):
            return refusal

        protected = [(start, stop) for start, stop in ((0, rows.start), (rows.stop, tokens)) if start < stop]
        before, interval = None if kind in refusals else _count_sparse_kernels(), Interval(q.device)
        try:
            out = sparse_attn_func(
                q, k, v, scale, keep=keep, attn_mask=mask, protected_queries=protected, protected_keys=protected
            )
        except RuntimeError as error:
            if availability.is_out_of_memory(error):
                raise
            _logger.warning("flash_attn_rocm runs exact attention, since %s: %s", _FAILED, error)
            refusals[kind] = _FAILED
            return _FAILED
        if before is not None and before == _count_sparse_kernels():
            refusals[kind] = _NO_GAIN
            self.note_exact(_NO_GAIN)
        else:
            refusals[kind] = None
            exact = functools.partial(flash_attn_func, k=k, v=v, softmax_scale=scale, attn_mask=mask)
            self._run.meter.add(interval, q, out, rows, exact)
        return out


def _refuse(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> str | None:
    tensors = [x for x in (q, k, v, mask, scale) if isinstance(x, torch.Tensor)]
    if host.standing_aside():
        return "switched off"
    if refusal := routing.refuse_tensors(tuple(tensors)) or routing.refuse_sizes(q, k, v):
        return refusal[0]
    if q.shape[1] != k.shape[1]:
        return "cross-attention"
    if k.shape[1] < FEWEST_KEYS:
        return f"under {FEWEST_KEYS} tokens"
    if q.shape[3] not in SPARSE_HEAD_SIZES or v.shape[3] != q.shape[3]:
        return "head size"
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return "gradients"
    try:
        checks.check_qkv(q, k, v)
    except (TypeError, ValueError):
        return "arguments"
    if q.is_cuda and availability.gpu_problem(q.device.index, q.dtype, q.shape[3], q.shape[3]):
        return f"no kernels for {q.device}"
    return "graph capture" if q.is_cuda and torch.cuda.is_current_stream_capturing() else None


def _count_sparse_kernels() -> int:
    return sum(calls for name, calls in kernel_calls().items() if "sparse" in name)

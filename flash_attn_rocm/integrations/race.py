"""Times SDPA and our tilings on a user's own call, the first of its class, and stores the winner as `tune` would."""

import functools
import logging
import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._native import passes
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import choices, loop, self_check, store
from flash_attn_rocm._selection.verdict import SDPA, decide
from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations import torch_backends

MOST_SECONDS = 1.0
_ROUNDS, _SECONDS_PER_TIMING, _MOST_REPEATS = 5, 0.01, 100
_MOST_FLOPS = 40 * 10**9  # Of one call, per multiprocessor: some 30 ms on RDNA3.
_ROWS_PER_ROUND = 256  # Per multiprocessor. Every tile divides it.
_SPARE_BYTES = 2**26
_COMPARED_ROWS, _MOST_DIFFERENCE = 256, 0.03

_logger = logging.getLogger("flash_attn_rocm")
_lock = threading.Lock()  # Two races would time each other.
_tried: set[tuple[int, str]] = set()
_loaded: set[tuple[int, str]] = set()  # The classes whose candidates have run once.

_Mask = torch.Tensor | None


def is_due(index: int, name: str | None) -> bool:
    return name is not None and name not in choices.on_gpu(index).settled and (index, name) not in _tried


def allow_retries() -> None:
    """Call it between jobs only: a checkpointed backward pass must find the winners that its forward pass found."""
    _tried.clear()


def run(
    name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options, kind: torch_backends.Kind | None
) -> None:
    """Race a checked call, in flash_attn_func's layout. Without a `kind`, SDPA is no candidate, so nothing runs."""
    index = q.device.index
    if private.is_watched() or self_check.is_capturing(index):
        return
    with _lock:
        if not is_due(index, name):
            return
        _tried.add((index, name))
        key = choices.key_of(index)
        path = None if key is None else store.path_for(key)
        if kind is None or key is None or path is None or not (backend := torch_backends.backend_for(index, kind)):
            return
        if not torch_backends.fused_backend(q, k, v, options.attn_mask, kind.causal):
            return
        if availability.gpu_problem(index, kind.dtype, kind.head_size, kind.value_head_size) is not None:
            return
        try:
            # Checkpointing counts the tensors that are saved in its region.
            with torch.cuda.device(index), torch.autograd.graph.saved_tensors_hooks(_same, _same), torch.no_grad():
                race = _Race(*_leading_part(q, k, v, options.attn_mask, kind, key.multiprocessors), options, kind)
                choice = race.run(
                    backend, key.target, choices.on_gpu(index).tilings.get(name), (index, name) in _loaded
                )
        except RuntimeError as error:
            if not availability.is_out_of_memory(error):
                raise
            _logger.info("flash_attn_rocm puts off timing %s calls against SDPA: memory is short.", name)
            return
        _loaded.add((index, name))
        if choice is None:
            _logger.info("flash_attn_rocm puts off timing %s calls against SDPA: this try gave no result.", name)
            return
        choices.on_gpu(index).adopt(name, choice)
        try:
            store.make_room(path, key)
            store.save(path, key, {name: choice})
            fate = "That is stored with the tuning results."
        except OSError as error:
            fate = f"That cannot be stored in {path.parent}: {error.strerror}."
        _logger.info("flash_attn_rocm timed %s calls for %.2f s: %s. %s", name, race.spent(), _outcome(choice), fate)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _outcome(choice: store.Choice) -> str:
    ours = f"ours, in tiling {choice.tiling}," if choice.tiling else "ours"
    if choice.sdpa_ratio is None:
        return f"{ours} runs, since SDPA failed or gave another result"
    winner = ours if choice.winner == store.OURS else f"SDPA's {choice.winner} back end"
    return f"{winner} runs, since SDPA takes {choice.sdpa_ratio:.2f} times as long as ours"


def _leading_part(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: _Mask, kind: torch_backends.Kind, multiprocessors: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, _Mask]:
    """One call of a video model can outlast the race. Leave out batch entries, then heads, and only then queries."""
    (batch, queries, heads, head_size), (_, keys, key_heads, _) = q.shape, k.shape
    group = heads // key_heads
    weight = (14 if kind.needs_gradients else 4) * (4 if kind.dtype == torch.float32 else 1)
    room = _MOST_FLOPS * multiprocessors / (weight * queries * keys * head_size * group)  # In key heads.
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    batch, key_heads = min(batch, max(1, int(room / key_heads))), min(key_heads, max(1, int(room)))
    if room < 1 and kind.causal and queries > 1:
        queries = keys = math.ceil(queries * math.sqrt(room))
    elif room < 1:
        queries, whole = math.ceil(queries * room), _ROWS_PER_ROUND * multiprocessors
        queries = queries // whole * whole or queries
    q, k, v = q[:batch, :queries, : key_heads * group], k[:batch, :keys, :key_heads], v[:batch, :keys, :key_heads]
    return q.detach(), k.detach(), v.detach(), None if mask is None else mask[:batch, : key_heads * group, :queries]


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class _Race:
    """The clock is the host's, around a wait for the GPU: HIP's events on Windows are off by milliseconds."""

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: _Mask,
        options: Options,
        kind: torch_backends.Kind,
    ) -> None:
        self._inputs, self._kind, self._order = (q, k, v), kind, options.out_order
        self._options = Options(options.softmax_scale, kind.causal, attn_mask=mask)
        self._seconds: dict[int, list[float]] = {}  # The first of each may include loading a kernel.
        self._start = time.perf_counter()

    def spent(self) -> float:
        return time.perf_counter() - self._start

    def run(self, backend: str, target: str, tuned_tiling: int | None, is_loaded: bool) -> store.Choice | None:
        """Return None if it tells nothing. A tiling that `tune` chose on several shapes is not questioned."""
        (q, k, v), mask, kind = self._inputs, self._options.attn_mask, self._kind
        # The results, a copy in another layout, and SDPA's padded copy of the mask.
        needed = 2 * (q.nbytes + kind.needs_gradients * (2 * q.nbytes + k.nbytes + v.nbytes))
        if _free_bytes(q.device) < needed + (0 if mask is None else 2 * mask.numel() * q.itemsize) + _SPARE_BYTES:
            raise torch.OutOfMemoryError
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sdpa_launches = torch_backends.fused_kernel_launches(q.device, kind)  # Loading it is no part of the race.
        first = tuned_tiling or 0
        others = manifest.tilings(target, kind.needs_gradients, q.itemsize == 2, kind.head_size) if not first else []
        torch.cuda.synchronize(q.device)
        self._start = time.perf_counter()

        expected = self._try(first)
        if expected is None or not expected.isfinite().all():
            return None
        is_faulty = not sdpa_launches
        for candidate in [SDPA] * sdpa_launches + others:
            if self._has_time((3 + len(self._seconds)) * self._seconds[first][0]):
                found = self._try(candidate)
                if found is None or not (found - expected).norm() <= _MOST_DIFFERENCE * expected.norm():
                    self._seconds.pop(candidate, None)
                    is_faulty |= candidate == SDPA
        self._time_in_turns()

        seconds = {
            x: [statistics.median(times[1:] or times)] for x, times in self._seconds.items() if times[1:] or is_loaded
        }
        if first not in seconds or (SDPA not in seconds and not is_faulty):
            return None
        seconds[0] = seconds.pop(first)
        choice = decide(seconds, backend, is_faulty, sdpa_margin=1.0)
        return choice and choice._replace(tiling=first or choice.tiling, raced=not first)

    def _has_time(self, seconds: float) -> bool:
        return self.spent() + seconds < 0.9 * MOST_SECONDS

    def _try(self, candidate: int) -> torch.Tensor | None:
        """Run it once, and return some rows of its result, or None if it fails."""
        q, kind, results = self._inputs[0], self._kind, []
        try:
            if candidate != SDPA:
                suite, tiling = "backward" if kind.needs_gradients else "forward", candidate or loop.default_tiling()
                size = kind.head_size + -kind.head_size % manifest.GPU_HEAD_SIZE_STEP
                self_check.guard(q.device.index, q.dtype, size, size, suite, tiling)
            self._seconds[candidate] = [self._time(lambda: results.append(self._call(candidate)), 1)]
        except RuntimeError as error:
            if availability.is_out_of_memory(error):
                raise
            return None
        rows = results[0][:4, :: max(1, q.shape[1] // _COMPARED_ROWS)].cpu().float()
        results[0].fill_(math.nan)  # The next candidate gets this memory, and must not find the answer there.
        return rows

    def _time_in_turns(self) -> None:
        """Each round starts with another candidate: a power-hungry one lowers the clock for the next."""
        order = list(self._seconds)
        for _ in range(_ROUNDS):
            for candidate in order:
                times = self._seconds[candidate]
                repeats = min(math.ceil(_SECONDS_PER_TIMING / times[-1]), _MOST_REPEATS)
                if self._has_time(repeats * times[-1]):
                    times.append(self._time(functools.partial(self._call, candidate), repeats))
            order.append(order.pop(0))

    def _time(self, call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize(self._inputs[0].device)
        return (time.perf_counter() - start) / repeats

    def _call(self, candidate: int) -> torch.Tensor:
        """Return the output or, in training, dQ. There q serves as the output's gradient."""
        (q, k, v), options, default = self._inputs, self._options, loop.default_tiling()
        if candidate != SDPA and self._kind.needs_gradients:
            return passes.both(q, k, v, options, passes.uncounted(default, candidate or default), q)[0]
        if candidate != SDPA:
            out: torch.Tensor = passes.forward(q, k, v, options, passes.uncounted(candidate or default), 0)[0]
            return out
        rest = (options.attn_mask, options.causal, options.softmax_scale, self._order)
        if not self._kind.needs_gradients:
            return torch_backends.attend(q, k, v, *rest)
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            return torch.autograd.grad(torch_backends.attend(q, k, v, *rest), (q, k, v), q.detach())[0]

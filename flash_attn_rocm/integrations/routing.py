"""The decision that all integrations share: run our kernel, or hand the call back, count it and say why once."""

import collections
import functools
import logging
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._functions import checks
from flash_attn_rocm._native import layout
from flash_attn_rocm._native.extension import RefusedError, kernel_calls, native
from flash_attn_rocm._native.options import INT8_IF_FASTER, MERGED_HEADS, Options, changed, needs
from flash_attn_rocm._native.passes import ONLY_INT8, Choice, Chooser, MaskFacts, Sizes, Use
from flash_attn_rocm._passes import autograd, availability, direct, dropout, replay
from flash_attn_rocm._selection import choices, classes, loop, self_check, store
from flash_attn_rocm._torch import private
from flash_attn_rocm._torch.symbols import run_while_tracing, surely
from flash_attn_rocm.integrations import host, race, tally, torch_backends

_Result = TypeVar("_Result")

NOT_PLAIN = "tensor type", "nested and sparse tensors, and subclasses, bring their own attention"
_TUNED = "tuning", "SDPA was timed as faster for them on this GPU"
_KEYS_THAT_HIDE_A_COPY = 2048
FEWEST_INT8_TOKENS = 1024  # For host.policy.int8. Text encoders have fewer, and stay exact.
_INT8_SUPPORTS = manifest.PATHS["int8"]
# Per multiprocessor. SDPA does not cut its launches as we do, and Windows resets a GPU that is busy for two seconds.
_MOST_SDPA_FLOPS = 250 * 10**9 if sys.platform == "win32" else None
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, *private.TRACERS_TENSORS)
_SDPA_SUPPORTS = manifest.PATHS["sdpa"]
_logger = logging.getLogger("flash_attn_rocm")
_counts: collections.Counter[str] = collections.Counter()
_lock = threading.Lock()
if sys.platform != "win32":  # A fork may leave the lock's holder behind.
    os.register_at_fork(after_in_child=lambda: _lock.release() if _lock.locked() else None)


def fallback_calls() -> dict[str, int]:
    """Return how many calls the integrations have handed to PyTorch in this process, by reason.

    Compiled code counts when it is traced, and a captured graph at capture.
    """
    with _lock:
        return dict(_counts)


def count_calls() -> int:
    """Return a number that grows with every call that reaches us."""
    return sum(kernel_calls().values()) + sum(fallback_calls().values())


@run_while_tracing
def count_fallback(reason: str, explanation: str) -> None:
    """Record a call that goes to PyTorch. `reason` is a key of fallback_calls(); both must be constants to a tracer."""
    with _lock:
        _counts[reason] += 1
        first = _counts[reason] == 1
    native.add_shared_count(tally.FALLBACK + reason)
    if first:
        _logger.warning("flash_attn_rocm leaves some attention calls to PyTorch (%s): %s", reason, explanation)


def hand_over(fallback: Callable[[], _Result], reason: str, explanation: str) -> _Result:
    """Count the call and run it without us, even if it ends in a function that we have replaced."""
    count_fallback(reason, explanation)
    return host.call_aside(host.HANDED_OVER, fallback)


def stand_aside(fallback: Callable[[], _Result]) -> _Result:
    """Run a call for which host.standing_aside() holds."""
    if host.standing_aside() == host.HANDED_OVER:
        return fallback()
    return hand_over(fallback, "switched off", "a node asks for another attention")


def is_plain(tensor: object) -> bool:
    """Whether this is a dense tensor with no behaviour of its own, which an adapter may take views of."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


# ---- Calls that are surely ours ----


def choose(use: Use, sizes: Sizes, mask: MaskFacts, order: int = -1) -> Choice:
    """A chooser that refuses wherever `attend` might decide against our kernels, or race them."""
    index, training = use[1], use[6]
    if index < 0:
        return choose_without_sdpa(use, sizes, mask, order)
    tuning, races, tiling = choices.on_gpu(index), host.policy.races, loop.default_tiling()
    if use[5] & choices.INT8:  # No race times them.
        if choices.class_of(use, sizes, mask, False) in tuning.int8_behind_sdpa:
            raise RefusedError
        return choose_without_sdpa(use, sizes, mask, order)
    if not races and (use, tiling) in tuning.routine:
        return tiling, private.current_stream(index), 1, False, order
    name = choices.class_of(use, sizes, mask, bool(training)) if tuning.winners or races else None
    winner = tuning.winners.get(name or "")
    if winner != store.OURS and (winner or torch_backends.is_cdna(index) or (races and race.is_due(index, name))):
        raise RefusedError
    choice = choose_without_sdpa(use, sizes, mask, order)
    if not (races or training or tuning.winners or tuning.tilings or self_check.is_capturing(index)):
        tuning.routine.add((use, tiling))
    return choice


def choose_without_sdpa(use: Use, sizes: Sizes, mask: MaskFacts, order: int = -1) -> Choice:
    """The same for a caller that keeps a call with us even where SDPA is faster."""
    _, index, dtype, head_size, value_head_size, needed, training = use
    if needed & choices.INT8 and (min(sizes[3:5]) < FEWEST_INT8_TOKENS or not _int8_works(*use[1:5])):
        raise RefusedError
    if training and torch_backends.only_math_is_enabled():
        raise RefusedError
    if index >= 0 and availability.problems.get((index, dtype, head_size, value_head_size), "unknown") is not None:
        raise RefusedError
    return choices.choose(use, sizes, mask, order)


@run_while_tracing
@functools.cache
def _int8_works(index: int, dtype: torch.dtype, head_size: int, value_head_size: int) -> bool:
    if index < 0:
        return True
    if availability.gpu_problem(index, dtype, head_size, value_head_size) is not None:
        return False
    try:
        with private.without_dispatch_modes():
            self_check.guard(index, dtype, head_size, value_head_size, "int8", loop.default_tiling())
    except RuntimeError as error:
        if availability.is_out_of_memory(error):
            raise
        _logger.warning("flash_attn_rocm stays exact, since its 8-bit kernel failed: %s", choices.in_brief(error))
        return False
    return True


def attend_directly(
    q: Any, k: Any, v: Any, options: Options, flags: int = 0, chooser: Chooser = choose
) -> torch.Tensor | None:
    """Return the output, or None if the call needs `attend`'s care. The arguments may be anything."""
    if torch.compiler.is_compiling():
        return None
    if private.is_any_autocast_enabled():
        mask = options.attn_mask
        if not (type(q) is type(k) is type(v) is torch.Tensor and (mask is None or type(mask) is torch.Tensor)):
            return None
        q, k, v, cast = autocast(q, k, v, mask)
        options = options if cast is mask else changed(options, attn_mask=cast)
    results = None
    if host.policy.int8:
        results = direct.attend(q, k, v, changed(options, int8=INT8_IF_FASTER), flags | ONLY_INT8, chooser)
    results = results or direct.attend(q, k, v, options, flags, chooser)
    return None if results is None else results[0]


# ---- Any call ----


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    *,
    fallback: Callable[[], _Result],
    fallback_supports: int = _SDPA_SUPPORTS,
    fallback_is_sdpa: bool = True,
    fallback_is_fused: bool = True,
    finish: Callable[[torch.Tensor], _Result] | None = None,
    function: "type[autograd.Attention] | None" = None,
    is_prepared: bool = False,
) -> torch.Tensor | _Result:
    """Run our kernels on a dense batch, or return `fallback()` if we cannot or SDPA is faster.

    The options are unchecked. Autocast applies as it does to SDPA. Errors from running out of memory pass through.

    Args:
        fallback: Computes the result without us. What it returns is returned as it is.
        fallback_supports: Its features. A call that needs others raises an error where it would be handed over.
        fallback_is_sdpa: If not, the caller has reasons to avoid SDPA, and we keep the call even where that is faster.
        fallback_is_fused: If not, its shapes would lead SDPA to the math back end, so it is never called for speed.
        finish: Turns our output into the form of the fallback's.
        function: Records an eager call that needs gradients.
        is_prepared: The caller has been through attend_directly, refuse_tensors and autocast already.
    """
    chooser = choose if fallback_is_sdpa else choose_without_sdpa
    out, refusal = None if is_prepared else attend_directly(q, k, v, options, 0, chooser), None
    if out is None and not is_prepared:
        refusal = refuse_tensors((q, k, v) if options.attn_mask is None else (q, k, v, options.attn_mask))
        if refusal is None:
            q, k, v, mask = autocast(q, k, v, options.attn_mask)
            options = changed(options, attn_mask=mask)
    if out is None and refusal is None:
        out, refusal = _decide_and_attend(q, k, v, options, fallback_is_sdpa, fallback_is_fused, function)
    if refusal is None:
        assert out is not None
        return out if finish is None else finish(out)
    if lacking := needs(options) & ~fallback_supports:
        names = ", ".join(manifest.names_of(lacking)) or "an option"
        raise NotImplementedError(
            f"flash_attn_rocm cannot run this call ({refusal[1]}), and its fallback lacks {names}"
        )
    return hand_over(fallback, *refusal)


def _decide_and_attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    fallback_is_sdpa: bool,
    fallback_is_fused: bool,
    function: "type[autograd.Attention] | None",
) -> "tuple[torch.Tensor | None, tuple[str, str] | None]":
    """Return the output, or else count_fallback's arguments."""
    if not q.ndim == k.ndim == v.ndim == (3 if options.axes == MERGED_HEADS else 4):
        return None, ("arguments", "q, k and v do not have 4 dimensions")
    views, mask = layout.all_tokens_first(q, k, v, options), options.attn_mask
    # Checkpointing may run a call without gradients and then with them, and both must drop the same weights.
    drops, recording = bool(options.dropout_p != 0), torch.is_grad_enabled()
    needs_gradients = recording and autograd.requires_gradients(q, k, v, options)
    refusal = refuse_sizes(*views)
    if refusal is None and (drops or recording):
        refusal = refuse_gradients(views[0], views[2], options, drops or needs_gradients)
        if refusal is not None and drops:
            _note_switch()
    if refusal is not None:
        return None, refusal

    if needs_gradients and mask is not None and not torch.compiler.is_compiling() and mask.is_inference():
        options = changed(options, attn_mask=mask.clone())  # Autograd cannot save one that was cached in inference.
    try:
        checks.check_qkv(*views)
        options = checks.checked_options(views[0], views[1], views[0].shape[0], options)
    except (TypeError, ValueError) as error:  # PyTorch either allows more, or has its own words for the mistake.
        return None, ("arguments", "they are not valid here" if torch.compiler.is_compiling() else str(error))
    if host.policy.int8 and not needs_gradients and private.is_watched() and _suits_int8(*views, options):
        return autograd.attend(q, k, v, changed(options, int8=INT8_IF_FASTER), False, False, function)[0], None
    if q.is_cuda:
        training = drops or needs_gradients
        refusal = _refuse_on_a_gpu(*views, options, drops, training, fallback_is_sdpa, fallback_is_fused)
        if refusal is not None:
            return (_attend_by_sdpa(*views, options), None) if refusal == _TUNED else (None, refusal)
    return autograd.attend(q, k, v, dropout.with_seed(q, options), needs_gradients, False, function)[0], None


def _suits_int8(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> bool:
    """Of a call that is traced, and so has not been through attend_directly."""
    if needs(options) & ~_INT8_SUPPORTS or _is_wider(q, v, max(manifest.INT8_HEAD_SIZES)):
        return False
    if q.shape[1] < FEWEST_INT8_TOKENS or k.shape[1] < FEWEST_INT8_TOKENS:
        return False
    return not q.is_cuda or _int8_works(q.device.index, q.dtype, operator.index(q.shape[3]), operator.index(v.shape[3]))


def _refuse_on_a_gpu(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    drops: bool,
    training: bool,
    fallback_is_sdpa: bool,
    fallback_is_fused: bool,
) -> tuple[str, str] | None:
    (_, queries, heads, head_size), (_, keys, key_heads, value_head_size) = q.shape, v.shape
    index, causal, mask = q.device.index, bool(options.causal), options.attn_mask
    # operator.index and the conditional expressions make constants of a tracer's symbols.
    head_size, value_head_size = operator.index(head_size), operator.index(value_head_size)
    kind = (q.dtype, head_size, value_head_size, mask is not None, causal, not surely(heads == key_heads), training)
    is_known_to_sdpa = not needs(options) & ~_SDPA_SUPPORTS and not (causal and mask is not None)
    is_timed = not causal or surely(queries == keys) or (surely(queries == 1) and not options.top_left)
    sdpa_could = fallback_is_sdpa and is_known_to_sdpa and head_size <= host.policy.widest_sdpa_head
    tuned_class, suits_sdpa = None, False
    if (
        is_known_to_sdpa
        and is_timed
        and (count := _multiprocessors_if_tuned(index))
        and not drops
        and _has_a_class(q, k)
    ):
        tuned_class = classes.class_of_tensors(q, k, v, mask, causal, training, count)
        if sdpa_could and tuned_class is not None and _suits_sdpa(q, k, v, mask, training, count):
            suits_sdpa = True
        if host.policy.races and fallback_is_sdpa and tuned_class is not None and not torch.compiler.is_compiling():
            race.run(tuned_class, q, k, v, options, torch_backends.Kind(*kind) if suits_sdpa else None)
    fallback_could = True if sdpa_could and (is_timed or options.top_left) and fallback_is_fused else False  # noqa: SIM210
    return _refuse_gpu(index, fallback_could, tuned_class, suits_sdpa, *kind)


def _attend_by_sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> torch.Tensor:
    """The very call that won. The fallback might be another: on its own shapes, SDPA may take its math back end."""
    out = torch_backends.attend(q, k, v, options.attn_mask, options.causal, options.softmax_scale, options.out_order)
    count_fallback(*_TUNED)
    return layout.in_axes(out, options.out_axes)


@run_while_tracing
def _note_switch() -> None:
    replay.note_switch()


def autocast(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Cast them as autocast would for SDPA."""
    if not torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        return q, k, v, mask
    return _autocast(q), _autocast(k), _autocast(v), None if mask is None else _autocast(mask)


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    kind = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def refuse_tensors(tensors: tuple[torch.Tensor, ...]) -> tuple[str, str] | None:
    """Return count_fallback's arguments if our kernels cannot take these tensors now, whatever their sizes."""
    for tensor in tensors:
        if not is_plain(tensor):
            return NOT_PLAIN
        if not (tensor.is_cuda or tensor.is_cpu):
            return "device", f"there are no kernels for {tensor.device.type} tensors"
        if not private.is_transformed() and private.has_tangent(tensor):
            return "gradients", "forward-mode gradients are not carried"
    if torch.jit.is_tracing() or private.is_transformed():  # type: ignore[attr-defined, no-untyped-call]
        return "transform", "torch.jit.trace and torch.func know only PyTorch's own attention"
    return None


def refuse_gradients(q: torch.Tensor, v: torch.Tensor, options: Options, training: bool) -> tuple[str, str] | None:
    for option in options:
        if isinstance(option, torch.Tensor) and option.requires_grad and option is not options.sinks:
            return "gradients", "a mask, a bias or a scale requires a gradient, and only q, k and v get one"
    if not training:
        return None
    if _is_wider(q, v, manifest.MAX_BACKWARD_HEAD_SIZE):
        return "gradients", f"there is no backward pass for head sizes above {manifest.MAX_BACKWARD_HEAD_SIZE}"
    # PyTorch's fused kernels have no second derivatives either, so this is how callers ask for them.
    if not torch.compiler.is_compiling() and torch_backends.only_math_is_enabled():
        return "gradients", "only SDPA's math back end is enabled, which is taken as a wish for second derivatives"
    return None


def refuse_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[str, str] | None:
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return "dtype", f"there are no kernels for {q.dtype}"
    if surely(q.numel() * v.numel() == 0):
        return "empty", "there is nothing to compute"
    if _is_wider(q, v, manifest.MAX_HEAD_SIZE):
        return "head size", f"it is above {manifest.MAX_HEAD_SIZE}"
    return None


def _is_wider(q: torch.Tensor, v: torch.Tensor, head_size: int) -> bool:
    """Compiled code is traced again when the answer changes. An exported program cannot be, so its op checks."""
    wider = (q.shape[3] > head_size) | (v.shape[3] > head_size)
    return surely(wider) if torch.compiler.is_exporting() else bool(wider)


@run_while_tracing
def _multiprocessors_if_tuned(index: int) -> int:
    """An exported program is for other machines too, and for lengths of any class."""
    tuning = choices.on_gpu(index)
    return tuning.multiprocessors if (tuning.winners or host.policy.races) and not torch.compiler.is_exporting() else 0


def _has_a_class(q: torch.Tensor, k: torch.Tensor) -> bool:
    """A size that comes from data has none. A tracer knows of every other whether it is above 1."""
    return not torch.compiler.is_compiling() or all(surely(n > 1) or surely(n <= 1) for n in (*q.shape, *k.shape))


def _suits_sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    needs_gradients: bool,
    multiprocessors: int,
) -> bool:
    """Whether SDPA will fare as well with this call as with those of its class that were timed."""
    (batch, queries, heads, head_size), keys = q.shape, k.shape[1]
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, q.dtype):
        return False
    # Its output would be head-major like q, and ours is not. A host that races would pay for that copy without us too.
    is_head_major = not host.policy.races and queries > 1 and heads > 1 and q.stride(1) < q.stride(2)
    if is_head_major and keys < _KEYS_THAT_HIDE_A_COPY:
        return False
    flops = (10 if needs_gradients else 4) * batch * heads * queries * keys * head_size
    return _MOST_SDPA_FLOPS is None or flops <= _MOST_SDPA_FLOPS * multiprocessors


@run_while_tracing
def _refuse_gpu(
    index: int, fallback_could: bool, tuned_class: str | None, suits_sdpa: bool, *fields: Any
) -> tuple[str, str] | None:
    kind = torch_backends.Kind(*fields)
    winner = None if tuned_class is None else choices.on_gpu(index).winners.get(tuned_class)
    if suits_sdpa and winner not in (None, store.OURS) and winner == torch_backends.backend_for(index, kind):
        return _TUNED
    if fallback_could and winner != store.OURS and torch_backends.is_ahead(index, kind):
        return "cdna", "on this GPU it has kernels that AMD has tuned, and ours are untuned"
    problem = availability.gpu_problem(index, kind.dtype, kind.head_size, kind.value_head_size)
    return None if problem is None else (f"cuda:{index}", problem)

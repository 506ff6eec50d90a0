"""The decision that all integrations share: run our kernel, or hand the call back, count it and say why once."""

import collections
import logging
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from flash_attn_rocm._functions import checks
from flash_attn_rocm._functions.attention import flash_attn_func
from flash_attn_rocm._passes import availability, replay
from flash_attn_rocm._selection import choices, classes, store
from flash_attn_rocm._torch.symbols import run_while_tracing, surely
from flash_attn_rocm.integrations import torch_backends

_Result = TypeVar("_Result")

NOT_PLAIN = "tensor type", "nested and sparse tensors, and subclasses, bring their own attention"
_TUNED = "tuning", "`tune` found SDPA faster for them on this GPU"
_KEYS_THAT_HIDE_A_COPY = 2048
# Per multiprocessor. SDPA does not cut its launches as we do, and Windows resets a GPU that is busy for two seconds.
_MOST_SDPA_FLOPS = 250 * 10**9 if sys.platform == "win32" else None
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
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


@run_while_tracing
def count_fallback(reason: str, explanation: str) -> None:
    """Record a call that goes to PyTorch. `reason` is a key of fallback_calls(); both must be constants to a tracer."""
    with _lock:
        _counts[reason] += 1
        first = _counts[reason] == 1
    if first:
        _logger.warning("flash_attn_rocm leaves some attention calls to PyTorch (%s): %s", reason, explanation)


def is_plain(tensor: object) -> bool:
    """Whether this is a dense tensor with no behaviour of its own, which an adapter may take views of."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    fallback: Callable[[], _Result],
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    fallback_is_sdpa: bool = True,
    fallback_is_fused: bool = True,
    finish: Callable[[torch.Tensor], _Result] | None = None,
    run_kernel: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], _Result] | None = None,
) -> torch.Tensor | _Result:
    """Run flash_attn_func on [batch, tokens, heads, head_size] tensors, or return `fallback()` if we cannot.

    The options are flash_attn_func's, so `causal` is aligned to the bottom right. Autocast applies as it does to SDPA.
    Errors from running out of memory pass through.

    Args:
        fallback: Computes the result without us. What it returns is returned as it is.
        fallback_is_sdpa: If not, the caller has reasons to avoid SDPA, and we keep the call even where that is faster.
        fallback_is_fused: If not, its shapes would lead SDPA to the math back end, so it is never called for speed.
        finish: Turns our output into the form of the fallback's. It is not applied to the latter.
        run_kernel: Takes q, k, v and the mask in place of flash_attn_func. What it returns is not finished again.
            Its caller has been through _refuse_tensors and autocast already.
    """
    refusal = None
    if run_kernel is None:
        refusal = _refuse_tensors((q, k, v) if attn_mask is None else (q, k, v, attn_mask))
        if refusal is None:
            q, k, v, attn_mask = autocast(q, k, v, attn_mask)
    if refusal is None:
        # Checkpointing may run a call without gradients and then with them, and both must drop the same weights.
        drops, recording = bool(dropout_p != 0), torch.is_grad_enabled()
        training = drops or (recording and (q.requires_grad or k.requires_grad or v.requires_grad))
        refusal = _refuse_sizes(q, k, v)
        if refusal is None and (drops or recording):
            refusal = _refuse_gradients(q, v, attn_mask, training, scale, softcap, dropout_p)
            if refusal is not None and drops:
                _note_switch()
    if refusal is None and q.is_cuda:
        causal = bool(causal)
        sdpa_has_options = softcap == 0 and window_size == (-1, -1)
        if causal:
            aligns_alike = surely((q.shape[1] == 1) | (q.shape[1] == k.shape[1]))
            sdpa_has_options = sdpa_has_options and attn_mask is None and aligns_alike
        index, sdpa_could = q.device.index, fallback_is_sdpa and sdpa_has_options
        tuned_class, suits_sdpa = None, False
        if sdpa_could and (multiprocessors := _multiprocessors_if_tuned(index)) and not drops and _has_a_class(q, k):
            tuned_class = classes.class_of(q, k, v, attn_mask, causal, training, multiprocessors)
            if tuned_class is not None and _suits_sdpa(q, k, v, attn_mask, training, multiprocessors):
                suits_sdpa = True
        (_, _, heads, head_size), (_, _, key_heads, value_head_size) = q.shape, v.shape
        # operator.index and the conditional expression make constants of a tracer's symbols.
        refusal = _refuse_gpu(
            index,
            True if sdpa_could and fallback_is_fused else False,  # noqa: SIM210
            tuned_class,
            suits_sdpa,
            q.dtype,
            operator.index(head_size),
            operator.index(value_head_size),
            attn_mask is not None,
            causal,
            not surely(heads == key_heads),
            training,
        )
    if refusal is None or refusal == _TUNED:
        if training and attn_mask is not None and not torch.compiler.is_compiling() and attn_mask.is_inference():
            attn_mask = attn_mask.clone()  # Autograd cannot save a mask that a model cached during inference.
        try:
            if refusal is not None:
                out = _attend_by_sdpa(q, k, v, attn_mask, scale, causal)
            elif run_kernel is not None:
                return run_kernel(q, k, v, attn_mask)
            else:
                out = flash_attn_func(q, k, v, dropout_p, scale, causal, window_size, softcap, attn_mask=attn_mask)
        except (TypeError, ValueError) as error:  # PyTorch either allows more, or has its own words for the mistake.
            refusal = "arguments", "they are not valid here" if torch.compiler.is_compiling() else str(error)
        else:
            return out if finish is None else finish(out)
    count_fallback(*refusal)
    return fallback()


def _attend_by_sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attn_mask: torch.Tensor | None, scale: float | None, causal: bool
) -> torch.Tensor:
    """The very call that won. The fallback might be another: on its own shapes, SDPA may take its math back end."""
    checks.check_qkv(q, k, v)
    if attn_mask is not None:
        checks.check_attn_mask(attn_mask, q, k)
    out = torch_backends.attend(q, k, v, attn_mask, causal, scale)
    count_fallback(*_TUNED)
    return out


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


def _refuse_tensors(tensors: tuple[torch.Tensor, ...]) -> tuple[str, str] | None:
    """Return count_fallback's arguments if our kernels cannot take these tensors now, whatever their sizes."""
    for tensor in tensors:
        if not is_plain(tensor):
            return NOT_PLAIN
        if not (tensor.is_cuda or tensor.is_cpu):
            return "device", f"there are no kernels for {tensor.device.type} tensors"
    if forward_ad._current_level >= 0:
        return "gradients", "forward-mode gradients are not carried"
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[attr-defined, no-untyped-call]
        return "transform", "torch.jit.trace and torch.func know only PyTorch's own attention"
    return None


def _refuse_gradients(
    q: torch.Tensor, v: torch.Tensor, attn_mask: torch.Tensor | None, training: bool, *numbers: object
) -> tuple[str, str] | None:
    for option in (attn_mask, *numbers):
        if isinstance(option, torch.Tensor) and option.requires_grad:
            return "gradients", "a mask, a bias or a scale requires a gradient, and only q, k and v get one"
    if not training:
        return None
    if _is_wider(q, v, checks.MAX_BACKWARD_HEAD_SIZE):
        return "gradients", f"there is no backward pass for head sizes above {checks.MAX_BACKWARD_HEAD_SIZE}"
    # PyTorch's fused kernels have no second derivatives either, so this is how callers ask for them.
    if not torch.compiler.is_compiling() and torch_backends.only_math_is_enabled():
        return "gradients", "only SDPA's math back end is enabled, which is taken as a wish for second derivatives"
    return None


def _refuse_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[str, str] | None:
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return "dtype", f"there are no kernels for {q.dtype}"
    if not q.ndim == k.ndim == v.ndim == 4:
        return "arguments", "q, k and v do not have 4 dimensions"
    if surely(q.numel() * v.numel() == 0):
        return "empty", "there is nothing to compute"
    if _is_wider(q, v, checks.MAX_HEAD_SIZE):
        return "head size", f"it is above {checks.MAX_HEAD_SIZE}"
    return None


def _is_wider(q: torch.Tensor, v: torch.Tensor, head_size: int) -> bool:
    """Compiled code is traced again when the answer changes. An exported program cannot be, so its op checks."""
    wider = (q.shape[3] > head_size) | (v.shape[3] > head_size)
    return surely(wider) if torch.compiler.is_exporting() else bool(wider)


@run_while_tracing
def _multiprocessors_if_tuned(index: int) -> int:
    """An exported program is for other machines too, and for lengths of any class."""
    tuning = choices.on_gpu(index)
    return tuning.multiprocessors if tuning.winners and not torch.compiler.is_exporting() else 0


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
    if queries > 1 and heads > 1 and q.stride(1) < q.stride(2) and keys < _KEYS_THAT_HIDE_A_COPY:
        return False  # Its output would be head-major like q, and ours is not.
    flops = (10 if needs_gradients else 4) * batch * heads * queries * keys * head_size
    return _MOST_SDPA_FLOPS is None or flops <= _MOST_SDPA_FLOPS * multiprocessors


@run_while_tracing
def _refuse_gpu(
    index: int,
    fallback_could: bool,
    tuned_class: str | None,
    suits_sdpa: bool,
    dtype: torch.dtype,
    head_size: int,
    value_head_size: int,
    masked: bool,
    causal: bool,
    grouped: bool,
    needs_gradients: bool,
) -> tuple[str, str] | None:
    kind = torch_backends.Kind(dtype, head_size, value_head_size, masked, causal, grouped, needs_gradients)
    winner = None if tuned_class is None else choices.on_gpu(index).winners.get(tuned_class)
    if suits_sdpa and winner not in (None, store.OURS) and winner == torch_backends.backend_for(index, kind):
        return _TUNED
    if fallback_could and winner != store.OURS and torch_backends.is_ahead(index, kind):
        return "cdna", "on this GPU it has kernels that AMD has tuned, and ours are untuned"
    problem = availability.gpu_problem(index, dtype, head_size, value_head_size)
    return None if problem is None else (f"cuda:{index}", problem)

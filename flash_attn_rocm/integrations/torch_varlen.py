"""torch.nn.attention.varlen on our kernels, through PyTorch's registry of flash attention implementations."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.attention as registry

from flash_attn_rocm._functions import attention, checks
from flash_attn_rocm._native.options import NO_BATCH, Options, changed
from flash_attn_rocm._native.passes import FOR_GRADIENTS
from flash_attn_rocm._passes import autograd, availability, ops
from flash_attn_rocm._torch import varlen_ops
from flash_attn_rocm.integrations import routing, torch_backends

NAME = "rocm_fa"
HAS_REGISTRY = hasattr(registry, "register_flash_attention_impl")
_replacements: weakref.WeakSet[varlen_ops.Replacement] = weakref.WeakSet()  # The registry keeps its own alive.


def register() -> None:
    """Let `activate_flash_attention_impl(NAME)` find us. That changes nothing until it is called."""
    if HAS_REGISTRY:
        registry.register_flash_attention_impl(NAME, register_fn=_replace_kernels)


def activate() -> None:
    """Make varlen_attn run on our kernels, unless this torch has no registry or an implementation is active."""
    if HAS_REGISTRY and registry.current_flash_attention_impl() is None:
        register()
        registry.activate_flash_attention_impl(NAME)


def _replace_kernels() -> varlen_ops.Replacement:
    for earlier in _replacements:  # torch 2.11 activates again without removing what is active.
        earlier.remove()
    kernels: dict[str, varlen_ops.Kernel] = {
        varlen_ops.FORWARD: _forward,
        varlen_ops.FORWARD_INTO: _forward_into,
        varlen_ops.BACKWARD: _backward,
    }
    _replacements.add(replacement := varlen_ops.Replacement(kernels))
    return replacement


def _forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **arguments: Any) -> Any:
    if (options := _accept(query, key, value, **arguments)) is None:
        return NotImplemented
    out, lse = attention.attend_checked(query, key, value, options, True)[:2]
    unused_rng_state = query.new_zeros(2, dtype=torch.uint64)
    return _laid_out_like(query, out), _as_torch_shapes_it(lse, arguments), unused_rng_state


def _forward_into(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **arguments: Any) -> Any:
    if (options := _accept(query, key, value, **arguments)) is None:
        return NotImplemented
    out, lse = attention.attend_checked(query, key, value, options, True)[:2]
    arguments["out"].copy_(out)
    return _as_torch_shapes_it(lse, arguments)


def _backward(
    grad_out: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **arguments: Any
) -> Any:
    """torch has not saved what rounding took from `out` and `lse`, so the forward pass is repeated."""
    del arguments["out"], arguments["lse"], arguments["rng_state"]
    if (options := _accept(query, key, value, **arguments)) is None:
        return NotImplemented
    checks.check_differentiable(query, value)
    results = ops.run_forward(query, key, value, options, FOR_GRADIENTS)
    gradients = autograd.gradients(query, key, value, results, grad_out, None, options)[:3]
    return tuple(map(_laid_out_like, (query, key, value), gradients))


def _accept(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seq_q: torch.Tensor,
    cu_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: Sequence[int] | None = None,
    enable_gqa: bool = False,  # varlen_attn has checked the heads against it.
    seqused_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    num_splits: int | None = None,
    out: torch.Tensor | None = None,
    **unknown: object,
) -> Options | None:
    """Return the call's options, or count it as one for PyTorch. A call that is not valid raises an error."""
    if unknown:
        routing.count_fallback("arguments", f"varlen_attn's {', '.join(unknown)} is newer than this flash_attn_rocm")
        return None
    sequences = Options(query_offsets=cu_seq_q, key_offsets=cu_seq_k, most_queries=max_q, most_keys=max_k)
    options = changed(
        sequences,
        softmax_scale=scale,
        causal=is_causal,
        window_size=(-1, -1) if window_size is None else window_size,
        block_table=block_table,
        splits=checks.count("num_splits", num_splits or 0),
        axes=NO_BATCH,
        out_axes=NO_BATCH,
    )
    _, options = attention.checked_varlen_call(q, k, v, options, seqused_k, out)
    if v.shape[-1] != q.shape[-1]:  # torch tells compiled code that the output is shaped like the query.
        raise ValueError(f"value has head size {v.shape[-1]}; in varlen_attn it must be the query's, {q.shape[-1]}")
    is_plain = seqused_k is None and block_table is None and options.window_size in ((-1, -1), (-1, 0))
    if q.is_cuda and (refusal := _refuse_gpu(q, k, is_causal, is_plain)):
        routing.count_fallback(*refusal)
        return None
    return options


def _refuse_gpu(q: torch.Tensor, k: torch.Tensor, causal: bool, is_plain: bool) -> tuple[str, str] | None:
    """The answer must be the same for a forward pass and its backward pass."""
    index, size = q.device.index, q.shape[-1]
    kind = torch_backends.Kind(q.dtype, size, size, False, causal, q.shape[-2] != k.shape[-2], False)
    if is_plain and torch_backends.is_ahead(index, kind) and torch_backends.backend_for(index, kind) == "flash":
        return "cdna", "on this GPU its varlen_attn has kernels that AMD has tuned, and ours are untuned"
    problem = availability.gpu_problem(index, q.dtype, size, size)
    return None if problem is None else (f"cuda:{index}", problem)


def _laid_out_like(model: torch.Tensor, result: Any) -> Any:
    """Compiled code expects the strides of `empty_like`. The result is contiguous."""
    if model.is_contiguous() or torch.empty_like(model, device="meta").is_contiguous():
        return result
    return torch.empty_like(model).copy_(result)


def _as_torch_shapes_it(lse: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    if not varlen_ops.has_padded_lse():
        return lse
    offsets = arguments["cu_seq_q"]
    tokens = offsets[:-1, None] + torch.arange(arguments["max_q"], device=lse.device)
    tokens = tokens.where(tokens < offsets[1:, None], lse.shape[1]).clamp(0, lse.shape[1])
    return torch.nn.functional.pad(lse, (0, 1), value=torch.inf)[:, tokens].transpose(0, 1).contiguous()

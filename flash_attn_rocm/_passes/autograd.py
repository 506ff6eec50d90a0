"""The passes as autograd sees them.

The op and the eager Function save the same tensors, in the caller's axes. So activation checkpointing may take one way
first and the other when it recomputes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from flash_attn_rocm._native import passes
from flash_attn_rocm._native.extension import RefusedError, native
from flash_attn_rocm._native.options import HEADS_FIRST, NAMES, Options
from flash_attn_rocm._passes import ops
from flash_attn_rocm._passes.ops import unstack
from flash_attn_rocm._selection import choices
from flash_attn_rocm._torch import private

STACKED = 1 << 8  # A flag beside those of _native/passes.py: k or v is None, as in ops.py.
_AS_OP = 1 << 9  # Only for Attention, which must then show its pass to whoever is watching.
_SINKS = NAMES.index("sinks")
_TENSOR_FIELDS = tuple(i for i, name in enumerate(NAMES) if Options.__annotations__[name] == torch.Tensor | None)


def requires_gradients(q: Any, k: Any, v: Any, options: Options) -> bool:
    """Of checked arguments."""
    return any(x is not None and x.requires_grad for x in (q, k, v, options.sinks))


def plain_tensors_require_gradients(q: Any, k: Any, v: Any, options: Options) -> bool:
    """Of unchecked ones. A subclass or a tracer's proxy must not see the question."""
    plain, sinks = ops.PLAIN_TYPES, options.sinks
    return bool(  # A loop takes twice as long.
        (type(q) in plain and q.requires_grad)
        or (type(k) in plain and k.requires_grad)
        or (type(v) in plain and v.requires_grad)
        or (sinks is not None and type(sinks) in plain and sinks.requires_grad)
    )


def attend(
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    options: Options,
    needs_gradients: bool,
    wants_lse: bool,
    function: "type[Attention] | None" = None,
) -> passes.Results:
    """Return at least the output and the LSE of a checked call, by the cheapest way that serves whoever is watching.

    An eager call that needs gradients is recorded as `function`, which is Attention by default.
    """
    if ops.is_traced(q, k, v, *options):
        if function is not None and not torch.compiler.is_compiling():
            return function.apply(q, k, v, options.sinks, options, None, _AS_OP)  # type: ignore[no-any-return, no-untyped-call]
        return ops.forward(q, k, v, needs_gradients, *options)  # type: ignore[no-any-return]
    if needs_gradients and not torch.is_inference_mode_enabled():
        return (function or Attention).apply(q, k, v, options.sinks, options, None, passes.FOR_GRADIENTS)  # type: ignore[no-any-return, no-untyped-call]
    return ops.run_forward(q, k, v, options, passes.WANTS_LSE if wants_lse else 0)


def gradients(
    q: torch.Tensor,
    k: Any,
    v: Any,
    results: passes.Results,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    options: Options,
) -> Sequence[torch.Tensor | None]:
    """Return the gradients of q, k, v and the sinks, with None for None, by an op where one is needed.

    Under create_graph the op records itself, and so can refuse. `once_differentiable` would give a silent zero wherever
    out_gradient is a constant.
    """
    is_recorded = torch.is_grad_enabled()
    if not (is_recorded or private.is_watched() or private.count_function_modes()):
        # A gradient that is laid out like its view needs no copy on its way to the base.
        is_view = options.axes == HEADS_FIRST
        found = [
            torch.empty_like(x) if is_view or x.is_contiguous() else x.new_empty(x.shape)
            for x in (q, k, v)
            if x is not None
        ]
        if out_gradient.stride(-1) == 0:  # That of a sum.
            out_gradient = out_gradient.contiguous()
        try:
            query, key, value = unstack(q, k, v)
            incoming = (results, out_gradient, lse_gradient)
            shares = native.backward(
                query, key, value, options, choices.choose, passes.UNCHECKED, *incoming, unstack(*found)
            )
        except RefusedError:
            pass
        else:
            return *[*found, None, None][:3], passes.per_head(shares)
        del found
    as_op = is_recorded or ops.is_traced(q, k, v, *results, out_gradient, lse_gradient, *options)
    computed = (ops.backward if as_op else ops.run_backward)(q, k, v, *results, out_gradient, lse_gradient, *options)
    return [None if x is None else gradient for x, gradient in zip((q, k, v, options.sinks), computed, strict=True)]


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "flash_attn_rocm has no second derivatives: a gradient that passed through attention cannot be differentiated"
    )


def _save(ctx: Any, tensors: Sequence[Any], options: Options) -> None:
    """Tensors among the options are saved like the others, so that autograd notices a later change to one."""
    ctx.tensor_fields = given = [position for position in _TENSOR_FIELDS if options[position] is not None]
    if given:
        tensors = (*tensors, *[options[position] for position in given])
        options = Options._make(None if position in given else value for position, value in enumerate(options))
    ctx.options = options
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> tuple[Sequence[Any], passes.Results, Options]:
    """Return q, k and v, the results, and the options."""
    tensors, options = ctx.saved_tensors, ctx.options
    if ctx.tensor_fields:
        given = dict(zip(ctx.tensor_fields, tensors[7:], strict=True))
        options = Options._make(given.get(position, value) for position, value in enumerate(options))
    return tensors[:3], tensors[3:7], options


def _differentiate(
    ctx: Any, out_gradient: torch.Tensor | None, lse_gradient: torch.Tensor | None, is_complete: bool = True
) -> Sequence[torch.Tensor | None]:
    """Results that lack their remainders are computed again: vmap and an export's examples may hide the need."""
    if out_gradient is None and lse_gradient is None:
        return None, None, None, None
    (q, k, v), results, options = saved(ctx)
    if not is_complete:
        with torch.no_grad():
            results = ops.forward(q, k, v, True, *options)
    if out_gradient is None:
        out_gradient = torch.zeros_like(results[0])
    return gradients(q, k, v, results, out_gradient, lse_gradient, options)


class Attention(torch.autograd.Function):
    """With a chooser the arguments are unchecked, and a refusal passes through."""

    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, v: Any, _sinks: Any, options: Options, choose: passes.Chooser | None, flags: int
    ) -> tuple[torch.Tensor, ...]:
        if choose is None:
            as_op = flags & _AS_OP
            results = ops.forward(q, k, v, True, *options) if as_op else ops.run_forward(q, k, v, options, flags)
        else:
            query, key, value = unstack(q, k, v) if flags & STACKED else (q, k, v)
            results = native.forward(query, key, value, options, choose, flags)
        _save(ctx, (q, k, v, *ops.with_tensors_only(q, results)), options)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[torch.Tensor | None, ...]:
        return *_differentiate(ctx, *result_gradients), None, None, None


def _save_for_the_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    q, k, v, ctx.is_complete, *fields = inputs
    for position in _TENSOR_FIELDS:  # An exported program comes here without the checks.
        if position != _SINKS and fields[position] is not None and fields[position].requires_grad:
            raise NotImplementedError(f"{NAMES[position]} requires a gradient, but gets none; detach it")
    _save(ctx, (q, k, v, *output), Options(*fields))
    ctx.mark_non_differentiable(*output[2:])


def _differentiate_the_op(
    ctx: Any, out_gradient: Any, lse_gradient: Any, *_: object
) -> tuple[torch.Tensor | None, ...]:
    *of_inputs, of_sinks = _differentiate(ctx, out_gradient, lse_gradient, ctx.is_complete)
    return *of_inputs, None, *(of_sinks if name == "sinks" else None for name in NAMES)


ops.forward.register_autograd(_differentiate_the_op, setup_context=_save_for_the_op)
ops.backward.register_autograd(_refuse_second_derivative)

"""The passes as autograd and tracers see them.

Tracers get ops that allocate their own results, since pointers, streams and workspaces do not exist while they run.
Eager calls go around those ops, which cost tens of microseconds.

So that a packed tensor's gradient is written as one buffer, it stays whole: where `v` is None, `k` is
[batch, tokens, 2, heads, head_size], and where `k` is None too, `q` is [batch, tokens, 3, heads, head_size].
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._library.custom_ops import CustomOpDef
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.utils import _python_dispatch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._native.layout import new_lse, new_out, new_remainders
from flash_attn_rocm._native.options import DEFAULT_SCALE, Extras, NewTokens, Scoring, batch_size, cache_room
from flash_attn_rocm._passes import dropout, top_left
from flash_attn_rocm._passes.append import append
from flash_attn_rocm._passes.backward import backward
from flash_attn_rocm._passes.forward import forward

_SCHEMA_TYPES = {torch.Tensor: "Tensor", torch.Tensor | None: "Tensor?", float: "float", int: "SymInt", bool: "bool"}


def _schema_of(*groups: type) -> str:
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]} {name}" for group in groups for name, kind in group.__annotations__.items()
    )


# Every op ends with these, which its Python function receives as `options`.
_OPTIONS = _schema_of(Scoring, Extras)
_OPTION_NAMES = (*Scoring._fields, *Extras._fields)


def _op(name: str, schema: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return torch.library.custom_op(
        f"flash_attn_rocm::{name}", mutates_args=mutates, device_types=("cpu", "cuda"), schema=schema
    )


def group(q: torch.Tensor, options: Sequence[Any]) -> tuple[Scoring, Extras]:
    """Turn an op's flat options into records, and settle what a tracer had to leave open."""
    scoring, extras = Scoring._make(options[: len(Scoring._fields)]), Extras._make(options[len(Scoring._fields) :])
    if scoring.softmax_scale == DEFAULT_SCALE:
        scoring = scoring._replace(softmax_scale=q.shape[-1] ** -0.5)
    if scoring.window_left < -1 or scoring.window_right < -1:
        scoring = scoring._replace(window_left=max(scoring.window_left, -1), window_right=max(scoring.window_right, -1))
    for array in (extras.key_starts, extras.key_lengths, extras.key_batches, extras.block_table):
        if array is not None and array.numel() == 0 and (batch := batch_size(q, extras)):  # C would take it for None.
            raise ValueError(
                f"one of cache_leftpad, cache_seqlens, cache_batch_idx and block_table is empty; the batch is {batch}"
            )
    return scoring, extras


def is_traced(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether something other than plain eager execution must see the call as one op."""
    return (
        torch.compiler.is_compiling()
        or not (type(q) is type(k) is type(v) is torch.Tensor)
        or q.is_meta
        or _len_torch_dispatch_stack() > 0
        or (_python_dispatch._is_in_torch_dispatch_mode and _len_torch_dispatch_stack_pre_dispatch() > 0)
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def unpack(q: torch.Tensor, k: torch.Tensor | None = None, v: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
    if k is None:
        return q.unbind(-3)
    return (q, *k.unbind(-3)) if v is None else (q, k, v)


# ---- Attention ----


def _attend(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *options: Any) -> tuple[torch.Tensor, ...]:
    q, k, v = unpack(q, k, v)
    scoring, extras = group(q, options)
    if extras.top_left:
        return top_left.attend(functools.partial(_run_forward, for_gradients), q, k, v, scoring, extras)
    return _run_forward(for_gradients, q, k, v, scoring, extras)


def _run_forward(
    for_gradients: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring, extras: Extras
) -> tuple[torch.Tensor, ...]:
    remainders = new_remainders(q, v, for_gradients)
    return *forward(q, k, v, *scoring, True, False, extras, remainders), *remainders


traceable_forward = _op(
    "forward", f"(Tensor q, Tensor? k, Tensor? v, bool for_gradients, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)"
)(_attend)


@traceable_forward.register_fake
def _describe_results(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *options: Any) -> tuple[torch.Tensor, ...]:
    q, k, v = unpack(q, k, v)
    return new_out(q, v, options[_OPTION_NAMES.index("out_order")]), new_lse(q), *new_remainders(q, v, for_gradients)


def attend(
    inputs: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    scoring: Scoring,
    extras: Extras,
    needs_gradients: bool,
    return_lse: bool,
    function: "type[_Attention] | None" = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the LSE by the cheapest way that serves whoever is watching.

    An eager call that needs gradients is recorded as `function`, which is _Attention by default.
    """
    q, k, v = inputs
    if is_traced(q, q if k is None else k, q if v is None else v):
        out, lse, _, _ = traceable_forward(q, k, v, needs_gradients, *scoring, *extras)
    elif needs_gradients:
        out, lse, _, _ = (function or _Attention).apply(q, k, v, True, *scoring, *extras)  # type: ignore[no-untyped-call]
    elif extras.top_left:
        out, lse, _, _ = _attend(q, k, v, False, *scoring, *extras)
    else:
        q, k, v = unpack(q, k, v)
        return forward(q, k, v, *scoring, return_lse, False, extras)
    return out, lse


# ---- Its gradients ----


def _new_gradients(q: torch.Tensor, k: Any, v: Any, *_: Any) -> tuple[torch.Tensor, ...]:
    """There are always three, since vmap cannot loop over an op that returns a list."""
    return tuple(q.new_empty(0 if x is None else x.shape) for x in (q, k, v))


def _has_no_memory(gradient: torch.Tensor) -> bool:
    """Such are some zeros, and the batches of a vectorised Jacobian. The dispatcher makes plain tensors of both."""
    return gradient._is_zerotensor() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def _count_inputs(k: torch.Tensor | None, v: torch.Tensor | None) -> int:
    return 1 if k is None else 2 if v is None else 3


def _compute_gradients(
    q: torch.Tensor,
    k: Any,
    v: Any,
    out: torch.Tensor,
    lse: torch.Tensor,
    out_remainder: torch.Tensor | None,
    lse_remainder: torch.Tensor | None,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    *options: Any,
) -> tuple[torch.Tensor, ...]:
    results = _new_gradients(q, k, v)
    targets = unpack(*results[: _count_inputs(k, v)])
    q, k, v = unpack(q, k, v)
    scoring, extras = group(q, options)
    run = top_left.differentiate if extras.top_left else backward
    run(q, k, v, scoring, extras, out, lse, (out_remainder, lse_remainder), out_gradient, lse_gradient, targets)
    return results


traceable_backward = _op(
    "backward",
    "(Tensor q, Tensor? k, Tensor? v, Tensor out, Tensor lse, Tensor? out_remainder, Tensor? lse_remainder, "
    f"Tensor out_gradient, Tensor? lse_gradient, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)(_compute_gradients)
traceable_backward.register_fake(_new_gradients)


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "flash_attn_rocm has no second derivatives: a gradient that passed through attention cannot be differentiated"
    )


traceable_backward.register_autograd(_refuse_second_derivative)


def gradients(
    q: torch.Tensor,
    k: Any,
    v: Any,
    out: torch.Tensor,
    lse: torch.Tensor,
    out_remainder: torch.Tensor | None,
    lse_remainder: torch.Tensor | None,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    *options: Any,
) -> Sequence[torch.Tensor]:
    """Return the gradient of each of q, k and v that is not None, by an op where one is needed.

    Under create_graph the op records itself, and so can refuse. `once_differentiable` would give a silent zero wherever
    out_gradient is a constant.
    """
    as_op = (
        torch.is_grad_enabled()
        or is_traced(q, out, out_gradient)
        or _has_no_memory(out_gradient)
        or (lse_gradient is not None and _has_no_memory(lse_gradient))
    )
    compute = traceable_backward if as_op else _compute_gradients
    results = compute(q, k, v, out, lse, out_remainder, lse_remainder, out_gradient, lse_gradient, *options)
    return results[: _count_inputs(k, v)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    """Tensors among the options are saved like the others, so that autograd notices a later change to one."""
    q, k, v, _, *options = inputs
    for name, option in zip(("alibi_slopes", "attn_mask"), options, strict=False):
        if option is not None and option.requires_grad:  # An exported program comes here without the checks.
            raise NotImplementedError(f"{name} requires a gradient, but only q, k and v get one; detach it")
    ctx.scalars = [None if isinstance(option, torch.Tensor) else option for option in options]
    ctx.save_for_backward(q, k, v, *output, *(x if isinstance(x, torch.Tensor) else None for x in options))
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> tuple[Sequence[torch.Tensor], list[Any]]:
    """Return the forward op's q, k, v and results, and its options."""
    tensors, first_option = ctx.saved_tensors, -len(ctx.scalars)
    pairs = zip(ctx.scalars, tensors[first_option:], strict=True)
    return tensors[:first_option], [scalar if tensor is None else tensor for scalar, tensor in pairs]


def _differentiate(
    ctx: Any, out_gradient: torch.Tensor | None, lse_gradient: torch.Tensor | None, *_: object
) -> tuple[torch.Tensor | None, ...]:
    (q, k, v, out, lse, out_remainder, lse_remainder), options = saved(ctx)
    if out_gradient is None:
        out_gradient = torch.zeros_like(out)
    results = gradients(q, k, v, out, lse, out_remainder, lse_remainder, out_gradient, lse_gradient, *options)
    return *results, *[None] * (4 + len(options) - len(results))


traceable_forward.register_autograd(_differentiate, setup_context=_save)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results = _attend(*inputs)
        _save(ctx, inputs, results)
        return results

    backward = staticmethod(_differentiate)


# ---- Appending to a cache ----


def _append(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *arguments: Any) -> torch.Tensor:
    new, options = NewTokens._make(arguments[: len(NewTokens._fields)]), arguments[len(NewTokens._fields) :]
    scoring, extras = group(q, options)
    if new.rotary_cos is not None:  # A tracer may have left this open, and a GPU would use the last row over again.
        checks.check_rotary_table(new.rotary_cos, q, cache_room(k_cache, extras.block_table))
    rotated_q = append(q, k_cache, v_cache, scoring, extras, new)
    return q.new_empty(0) if new.rotary_cos is None else rotated_q  # An op may not return its input.


traceable_append = _op(
    "append",
    f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_schema_of(NewTokens)}, {_OPTIONS}) -> Tensor",
    mutates=("k_cache", "v_cache"),
)(_append)


@traceable_append.register_fake
def _describe_rotated_q(q: torch.Tensor, _k_cache: Any, _v_cache: Any, *arguments: Any) -> torch.Tensor:
    return q.new_empty(0 if NewTokens._make(arguments[: len(NewTokens._fields)]).rotary_cos is None else q.shape)


def append_and_rotate(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, scoring: Scoring, extras: Extras, new: NewTokens
) -> torch.Tensor:
    if not is_traced(q, k_cache, v_cache):
        return append(q, k_cache, v_cache, scoring, extras, new)
    rotated_q: torch.Tensor = traceable_append(q, k_cache, v_cache, *new, *scoring, *extras)
    return q if new.rotary_cos is None else rotated_q


# ---- S_dmask ----

# An op, because a compiler need not let signed words wrap around.
traceable_signs = _op(
    "dropout_signs",
    "(Tensor q, Tensor seed, float dropout_p, Tensor? query_offsets, SymInt batch, SymInt queries, SymInt keys) "
    "-> Tensor",
)(dropout.signs)


@traceable_signs.register_fake
def _describe_signs(q: torch.Tensor, _seed: Any, _dropout_p: float, _offsets: Any, *sizes: int) -> torch.Tensor:
    return dropout.new_signs(q, *sizes)


def dropout_signs(q: torch.Tensor, k: torch.Tensor, extras: Extras) -> torch.Tensor:
    """Return FlashAttention's S_dmask, which is empty without dropout."""
    if extras.dropout_seed is None:
        return q.new_empty(0)
    offsets = extras.query_offsets
    if offsets is None:
        sizes = (q.shape[0], q.shape[1], k.shape[1])
    else:
        sizes = (offsets.shape[0] - 1, extras.most_queries, extras.most_keys)
    compute = traceable_signs if is_traced(q, k, k) else dropout.signs
    return compute(q.detach(), extras.dropout_seed, extras.dropout_p, offsets, *sizes)

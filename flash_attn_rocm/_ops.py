"""The passes as autograd and tracers see them.

Tracers get ops that allocate their own results, since pointers, streams and workspaces do not exist while they run.
Eager calls go around those ops, which cost tens of microseconds.

So that a packed tensor's gradient is written as one buffer, it stays whole: where `v` is None, `k` is
[batch, tokens, 2, heads, head_size], and where `k` is None too, `q` is [batch, tokens, 3, heads, head_size].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from flash_attn_rocm import _dropout
from flash_attn_rocm._append import append
from flash_attn_rocm._backward import backward
from flash_attn_rocm._forward import forward
from flash_attn_rocm._layout import new_lse, new_out, new_remainders
from flash_attn_rocm._options import Extras, NewTokens, Scoring

_SCHEMA_TYPES = {torch.Tensor: "Tensor", torch.Tensor | None: "Tensor?", float: "float", int: "SymInt", bool: "bool"}


def _schema_of(*groups: type) -> str:
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]} {name}" for group in groups for name, kind in group.__annotations__.items()
    )


# Every op ends with these, which its Python function receives as `options`.
_OPTIONS = _schema_of(Scoring, Extras)


def _op(name: str, schema: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return torch.library.custom_op(
        f"flash_attn_rocm::{name}", mutates_args=mutates, device_types=("cpu", "cuda"), schema=schema
    )


def _group(options: Sequence[Any]) -> tuple[Scoring, Extras]:
    return Scoring._make(options[: len(Scoring._fields)]), Extras._make(options[len(Scoring._fields) :])


def is_traced(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether something other than plain eager execution must see the call as one op."""
    return (
        torch.compiler.is_compiling()
        or not (type(q) is type(k) is type(v) is torch.Tensor)
        or q.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def unpack(q: torch.Tensor, k: torch.Tensor | None = None, v: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
    if k is None:
        return q.unbind(-3)
    return (q, *k.unbind(-3)) if v is None else (q, k, v)


# ---- Attention ----


def _attend(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *options: Any) -> tuple[torch.Tensor, ...]:
    q, k, v = unpack(q, k, v)
    scoring, extras = _group(options)
    remainders = new_remainders(q, v, for_gradients)
    return *forward(q, k, v, *scoring, True, False, extras, remainders), *remainders


traceable_forward = _op(
    "forward", f"(Tensor q, Tensor? k, Tensor? v, bool for_gradients, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)"
)(_attend)


@traceable_forward.register_fake
def _describe_results(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *_: Any) -> tuple[torch.Tensor, ...]:
    q, k, v = unpack(q, k, v)
    return new_out(q, v), new_lse(q), *new_remainders(q, v, for_gradients)


def attend(
    inputs: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    scoring: Scoring,
    extras: Extras,
    needs_gradients: bool,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the LSE by the cheapest way that serves whoever is watching."""
    q, k, v = inputs
    if is_traced(q, q if k is None else k, q if v is None else v):
        out, lse, _, _ = traceable_forward(q, k, v, needs_gradients, *scoring, *extras)
    elif needs_gradients:
        out, lse, _, _ = _Attention.apply(q, k, v, True, *scoring, *extras)  # type: ignore[no-untyped-call]
    else:
        q, k, v = unpack(q, k, v)
        return forward(q, k, v, *scoring, return_lse, False, extras)
    return out, lse


# ---- Its gradients ----


def _new_gradients(q: torch.Tensor, k: Any, v: Any, *_: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v) if x is not None]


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
) -> list[torch.Tensor]:
    results = _new_gradients(q, k, v)
    q, k, v = unpack(q, k, v)
    remainders = (out_remainder, lse_remainder)
    backward(q, k, v, *_group(options), out, lse, remainders, out_gradient, lse_gradient, unpack(*results))
    return results


traceable_backward = _op(
    "backward",
    "(Tensor q, Tensor? k, Tensor? v, Tensor out, Tensor lse, Tensor? out_remainder, Tensor? lse_remainder, "
    f"Tensor out_gradient, Tensor? lse_gradient, {_OPTIONS}) -> Tensor[]",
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
    *rest: Any,
) -> list[torch.Tensor]:
    """_compute_gradients, as an op where one is needed.

    Under create_graph the op records itself, and so can refuse. `once_differentiable` would give a silent zero wherever
    out_gradient is a constant.
    """
    as_op = torch.is_grad_enabled() or is_traced(q, out, out_gradient)
    compute = traceable_backward if as_op else _compute_gradients
    return compute(q, k, v, out, lse, out_remainder, lse_remainder, out_gradient, *rest)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    """Tensors among the options are saved like the others, so that autograd notices a later change to one."""
    q, k, v, _, *options = inputs
    ctx.scalars = [None if isinstance(option, torch.Tensor) else option for option in options]
    ctx.save_for_backward(q, k, v, *output, *(x if isinstance(x, torch.Tensor) else None for x in options))
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, out_gradient: torch.Tensor | None, lse_gradient: torch.Tensor | None, *_: object
) -> tuple[torch.Tensor | None, ...]:
    q, k, v, out, lse, out_remainder, lse_remainder, *tensors = ctx.saved_tensors
    options = [scalar if tensor is None else tensor for scalar, tensor in zip(ctx.scalars, tensors, strict=True)]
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
    rotated_q = append(q, k_cache, v_cache, *_group(options), new)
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
)(_dropout.signs)


@traceable_signs.register_fake
def _describe_signs(q: torch.Tensor, _seed: Any, _dropout_p: float, _offsets: Any, *sizes: int) -> torch.Tensor:
    return _dropout.new_signs(q, *sizes)


def dropout_signs(q: torch.Tensor, k: torch.Tensor, extras: Extras) -> torch.Tensor:
    """Return FlashAttention's S_dmask, which is empty without dropout."""
    if extras.dropout_seed is None:
        return q.new_empty(0)
    offsets = extras.query_offsets
    if offsets is None:
        sizes = (q.shape[0], q.shape[1], k.shape[1])
    else:
        sizes = (offsets.shape[0] - 1, extras.most_queries, extras.most_keys)
    compute = traceable_signs if is_traced(q, k, k) else _dropout.signs
    return compute(q.detach(), extras.dropout_seed, extras.dropout_p, offsets, *sizes)

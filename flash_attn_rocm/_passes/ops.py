"""The passes as ops, which is how tracers see them: pointers, streams and workspaces do not exist while those run.

Eager calls go around these ops, which cost tens of microseconds. Each op ends with the fields of Options.

So that a stacked tensor's gradient is written as one buffer, it stays whole: where `v` is None, `k` is
[..., tokens, 2, heads, head_size], and where `k` is None too, `q` is [..., tokens, 3, heads, head_size].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flash_attn_rocm._native import layout, passes
from flash_attn_rocm._native.options import HEADS_FIRST, NewTokens, Options
from flash_attn_rocm._passes import dropout, replay
from flash_attn_rocm._selection.choices import choose
from flash_attn_rocm._torch import private

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SCHEMA_TYPES: dict[object, str] = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "SymInt",
    tuple[int, int]: "SymInt[]",
    bool: "bool",
}


def _schema_of(record: type) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in record.__annotations__.items())


_OPTIONS = _schema_of(Options)


def _op(name: str, schema: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    return torch.library.custom_op(
        f"flash_attn_rocm::{name}", mutates_args=mutates, device_types=("cpu", "cuda"), schema=schema
    )


def is_traced(*values: object) -> bool:
    """Whether a call with these tensors, among any other values, must be one op."""
    if private.is_tracing() or private.has_function_modes():
        return True
    return any(
        type(x) not in PLAIN_TYPES or x.is_meta or private.has_no_memory(x)
        for x in values
        if isinstance(x, torch.Tensor)
    )


def _refuse_tangents(*values: object) -> None:
    """For what comes without the checks: an exported program's inputs, and gradients. An op would drop a tangent."""
    if private.forward_ad._current_level < 0:
        return
    if any(isinstance(x, torch.Tensor) and private.has_tangent(x) for x in values):
        raise NotImplementedError("a tensor has a forward-mode gradient, which flash_attn_rocm cannot carry; detach it")


def unstack(q: torch.Tensor, k: torch.Tensor | None = None, v: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
    if k is None:
        return q.unbind(-3)
    return (q, *k.unbind(-3)) if v is None else (q, k, v)


# ---- Attention ----


def run_forward(q: torch.Tensor, k: Any, v: Any, options: Options, flags: int) -> passes.Results:
    if options.dropout_seed is not None:
        replay.note_dropout()
    q, k, v = unstack(q, k, v)
    return passes.forward(q, k, v, options, choose, flags)


def with_tensors_only(q: torch.Tensor, results: passes.Results) -> tuple[torch.Tensor, ...]:
    """An op cannot return None, so a remainder that is not kept is empty."""
    out, lse, of_out, of_lse = results
    return out, lse, q.new_empty(0) if of_out is None else of_out, lse.new_empty(0) if of_lse is None else of_lse


@_op("forward", f"(Tensor q, Tensor? k, Tensor? v, bool for_gradients, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)")
def forward(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *options: Any) -> tuple[torch.Tensor, ...]:
    _refuse_tangents(q, k, v, *options)
    flags = passes.FOR_GRADIENTS if for_gradients else passes.WANTS_LSE
    return with_tensors_only(q, run_forward(q, k, v, Options(*options), flags))


@forward.register_fake  # type: ignore[untyped-decorator]
def _describe_results(q: torch.Tensor, k: Any, v: Any, for_gradients: bool, *fields: Any) -> tuple[torch.Tensor, ...]:
    options, (q, k, v) = Options(*fields), unstack(q, k, v)
    q, _, v = layout.all_tokens_first(q, k, v, options)
    out = layout.new_out(q, v, options.out_axes, options.out_order)
    return with_tensors_only(q, (out, *layout.new_per_row(q, v, options.out_axes, for_gradients)))


private.check_before_autograd(forward, _refuse_tangents)


# ---- Its gradients ----


def _new_gradients(q: torch.Tensor, k: Any, v: Any, options: Options) -> list[torch.Tensor]:
    """They are token-major, and empty for None."""
    if options.axes == HEADS_FIRST:
        return [torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device) for x in (q, k, v)]
    return [q.new_empty(0 if x is None else x.shape) for x in (q, k, v)]


def _describe_gradients(q: torch.Tensor, k: Any, v: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """There are always four, since vmap cannot loop over an op that returns a list."""
    options = Options(*arguments[-len(Options._fields) :])
    of_sinks = q.new_empty(0 if options.sinks is None else options.sinks.shape, dtype=torch.float32)
    return *_new_gradients(q, k, v, options), of_sinks


def run_backward(
    q: torch.Tensor,
    k: Any,
    v: Any,
    out: torch.Tensor,
    lse: torch.Tensor,
    out_remainder: torch.Tensor | None,
    lse_remainder: torch.Tensor | None,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    *fields: Any,
) -> tuple[torch.Tensor, ...]:
    _refuse_tangents(out_gradient, lse_gradient)
    options = Options(*fields)
    gradients = _new_gradients(q, k, v, options)
    targets = unstack(*(gradient for gradient, x in zip(gradients, (q, k, v), strict=True) if x is not None))
    q, k, v = unstack(q, k, v)
    results = (out, lse, out_remainder, lse_remainder)
    of_sinks = passes.backward(q, k, v, options, choose, results, out_gradient, lse_gradient, targets)
    return *gradients, lse.new_empty(0) if of_sinks is None else of_sinks


backward = _op(
    "backward",
    "(Tensor q, Tensor? k, Tensor? v, Tensor out, Tensor lse, Tensor? out_remainder, Tensor? lse_remainder, "
    f"Tensor out_gradient, Tensor? lse_gradient, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
)(run_backward)
backward.register_fake(_describe_gradients)
private.check_before_autograd(backward, _refuse_tangents)


# ---- Appending to a cache ----


def _split(arguments: Sequence[Any]) -> tuple[NewTokens, Options]:
    count = len(NewTokens._fields)
    return NewTokens(*arguments[:count]), Options(*arguments[count:])


@_op(
    "append",
    f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_schema_of(NewTokens)}, {_OPTIONS}) -> Tensor",
    mutates=("k_cache", "v_cache"),
)
def _append(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _refuse_tangents(q, *arguments)
    new, options = _split(arguments)
    rotated_q = passes.append(q, k_cache, v_cache, options, choose, new)
    return q.new_empty(0) if new.rotary_cos is None else rotated_q  # An op may not return its input.


@_append.register_fake  # type: ignore[untyped-decorator]
def _describe_rotated_q(q: torch.Tensor, _k_cache: Any, _v_cache: Any, *arguments: Any) -> torch.Tensor:
    return q.new_empty(0 if _split(arguments)[0].rotary_cos is None else q.shape)


def _refuse_derivatives(*values: object) -> None:
    """For an exported program's append, which comes without the checks. Autograd cannot follow it into the cache."""
    _refuse_tangents(*values)
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values):
        raise NotImplementedError(
            "a tensor requires a gradient, but flash_attn_with_kvcache has no backward pass; "
            "detach it, or use torch.no_grad()"
        )


private.check_before_autograd(_append, _refuse_derivatives)


def append_and_rotate(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, options: Options, new: NewTokens
) -> torch.Tensor:
    if not is_traced(q, k_cache, v_cache, *new, *options):
        return passes.append(q, k_cache, v_cache, options, choose, new)
    rotated_q: torch.Tensor = _append(q, k_cache, v_cache, *new, *options)
    return q if new.rotary_cos is None else rotated_q


# ---- S_dmask ----

# An op, because a compiler need not let signed words wrap around.
_signs = _op(
    "dropout_signs",
    "(Tensor q, Tensor seed, float dropout_p, Tensor? query_offsets, SymInt batch, SymInt queries, SymInt keys) "
    "-> Tensor",
)(dropout.signs)


@_signs.register_fake  # type: ignore[untyped-decorator]
def _describe_signs(q: torch.Tensor, _seed: Any, _dropout_p: float, _offsets: Any, *sizes: int) -> torch.Tensor:
    return dropout.new_signs(q, *sizes)


def dropout_signs(q: torch.Tensor, k: Any, v: Any, options: Options) -> torch.Tensor:
    """Return FlashAttention's S_dmask, which is empty without dropout."""
    if options.dropout_seed is None:
        return q.new_empty(0)
    q, k, v = unstack(q, k, v)
    q, k, _ = layout.all_tokens_first(q, k, v, options)
    offsets = options.query_offsets
    if offsets is None:
        sizes = (q.shape[0], q.shape[1], k.shape[1])
    else:
        sizes = (offsets.shape[0] - 1, options.most_queries, options.most_keys)
    compute = _signs if is_traced(q) else dropout.signs
    return compute(q.detach(), options.dropout_seed, options.dropout_p, offsets, *sizes)

"""Sparse attention, an approximation for inference."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._functions.attention import attend_checked
from flash_attn_rocm._functions.int8 import refuse_gradients
from flash_attn_rocm._native.options import INT8_IF_FASTER, NO_INT8, Options, changed

Protected = Sequence[tuple[int, int]] | torch.Tensor | None
_LEAST_KEEP = 2.0**-126  # Less is 0 to the core, which means exact attention.


def sparse_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    *,
    keep: float = 0.15,
    attn_mask: torch.Tensor | None = None,
    protected_queries: Protected = None,
    protected_keys: Protected = None,
    int8: bool = False,
) -> torch.Tensor:
    """Approximate flash_attn_func(q, k, v), for inference on long sequences.

    Each head's similar tokens are grouped into blocks. A query attends exactly to the best `keep` share of the key
    blocks, and to summaries of the others. The result repeats bit for bit. A call that would gain nothing, would
    need more memory than q, k and v take, or whose head sizes are not both 64 or both 128, runs exact attention;
    kernel_calls() shows which ran.

    Args:
        q: [batch, query_length, heads, head_size], fp16, bf16 or fp32.
        k: [batch, key_length, key_heads, head_size]. Query head h reads key head h // (heads // key_heads).
        v: Like k.
        softmax_scale: head_size ** -0.5 by default.
        keep: Above 0, and at most 1. More is slower and more accurate.
        attn_mask: Key padding: booleans that broadcast to [batch, 1, 1, key_length], and keep a key where True.
        protected_queries: Queries that attend exactly to all keys: ranges (start, stop) that count as in slices, or
            booleans of [query_length].
        protected_keys: The same for keys to which all queries attend exactly. They do not count towards `keep`.
        int8: Also take the products in 8 bits where that is faster, as int8_attn_func does.

    Returns:
        The contiguous output, [batch, query_length, heads, head_size].
    """
    checks.check_qkv(q, k, v)
    refuse_gradients(q, k, v, "sparse")
    options = checks.checked_options(q, k, q.shape[0], Options(softmax_scale, attn_mask=attn_mask))
    if attn_mask is not None:
        _check_padding(attn_mask, q, k)
    options = changed(
        options,
        keep=checked_keep(keep),
        int8=INT8_IF_FASTER if int8 else NO_INT8,
        protected_queries=_marks("protected_queries", protected_queries, q),
        protected_keys=_marks("protected_keys", protected_keys, k),
    )
    out: torch.Tensor = attend_checked(q, k, v, options, False)[0]
    return out


def checked_keep(keep: Any) -> float:
    share = checks.finite_float("keep", keep)
    if not 0 < share <= 1:
        raise ValueError(f"keep is {share}; it must be above 0 and at most 1")
    return max(share, _LEAST_KEEP)


def _check_padding(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> None:
    if mask.dtype != torch.bool:
        raise TypeError(f"attn_mask has dtype {mask.dtype}; for sparse attention it must be torch.bool")
    full = (q.shape[0], 1, 1, k.shape[1])
    if not checks.may_broadcast(mask.shape, full):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; for sparse attention it must broadcast to "
            f"[batch, 1, 1, keys], {full}"
        )


def _marks(name: str, protected: Protected, x: torch.Tensor) -> torch.Tensor | None:
    """Return a boolean for each token of x. Fills can be captured in a graph, where a copy from the host could not."""
    if isinstance(protected, torch.Tensor):
        checks.check_exact(name, protected, x, torch.bool, (x.shape[1],))
        return protected
    try:
        ranges = [(_position(start), _position(stop)) for start, stop in (() if protected is None else protected)]
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {protected!r}; it must be a list of ranges, such as [(0, 256)]") from None
    if not ranges:
        return None
    marks = torch.zeros(x.shape[1], dtype=torch.bool, device=x.device)
    for start, stop in ranges:
        if torch.compiler.is_compiling():  # A slice would bind the length.
            onwards = _from(0 if start is None else start, marks)
            marks |= onwards if stop is None else onwards & ~_from(stop, marks)
        else:
            marks[start:stop].fill_(True)
    return marks


def _from(start: int, marks: torch.Tensor) -> torch.Tensor:
    """Mark what `marks[start:]` holds, without asking for the sign of `start`."""
    positions = torch.arange(marks.shape[0], device=marks.device)
    first = positions.new_full((), start)
    return positions >= first.where(first >= 0, first + marks.shape[0])


def _position(value: Any) -> Any:
    return value if value is None or isinstance(value, (int, torch.SymInt)) else operator.index(value)

"""SDPA's causal mask, where query i sees the keys up to i, made of passes whose masks are aligned to the bottom right.

How it divides depends on which length is greater, so this happens inside the ops, where that is known. Tensors are
TOKENS_FIRST. A call with any other mask is one part.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flash_attn_rocm._native.options import Options, changed


def divides(q: torch.Tensor, k: torch.Tensor, options: Options) -> bool:
    return options.top_left and options.causal and q.shape[1] != k.shape[1]


def parts(q: torch.Tensor, k: torch.Tensor, options: Options) -> list[tuple[slice, slice, Options]]:
    """Return the queries, keys and options of the square, and of any queries that see every key."""
    if not divides(q, k, options):
        return [(slice(None), slice(None), options)]
    square = slice(min(q.shape[1], k.shape[1]))
    other_seed = None if options.dropout_seed is None else options.dropout_seed.flip(0)
    rest = (slice(square.stop, None), square, changed(options, causal=False, dropout_seed=other_seed))
    return [(square, square, options), *([rest] if q.shape[1] > square.stop else [])]


def attend(
    run: Callable[..., Sequence[Any]], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
) -> tuple[Any, ...]:
    """Return the outputs of the parts, and then the results that are [batch, heads, queries, ...] or None."""
    found = [run(q[:, rows], k[:, keys], v[:, keys], part) for rows, keys, part in parts(q, k, options)]
    outs, *others = zip(*found, strict=True)
    return outs, *(each[0] if each[0] is None or len(each) == 1 else torch.cat(each, 2) for each in others)


def differentiate(
    run: Callable[..., None],
    inputs: Sequence[torch.Tensor],
    options: Options,
    per_row: Sequence[torch.Tensor | None],
    gradients: Sequence[torch.Tensor],
) -> None:
    """`inputs` are q, k, v, the output and its gradient."""
    (q, k, v, out, out_gradient), (q_gradient, *key_gradients) = inputs, gradients
    if divides(q, k, options):
        for gradient in key_gradients:
            gradient[:, q.shape[1] :] = 0
    for index, (rows, keys, part) in enumerate(parts(q, k, options)):
        shares = [torch.empty_like(x) if index else x[:, keys] for x in key_gradients]
        own = (q[:, rows], k[:, keys], v[:, keys], out[:, rows], out_gradient[:, rows])
        run(own, part, [x if x is None else x[:, :, rows] for x in per_row], (q_gradient[:, rows], *shares))
        if index:
            for gradient, share in zip(key_gradients, shares, strict=True):
                gradient.add_(share)

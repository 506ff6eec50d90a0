"""SDPA's causal mask, where query i sees the keys up to i, made of passes whose masks are aligned to the bottom right.

How it divides depends on which length is greater, so this happens inside the ops, where that is known.
"""

from collections.abc import Callable, Sequence

import torch

from flash_attn_rocm._native.layout import new_out
from flash_attn_rocm._native.options import Extras, Scoring
from flash_attn_rocm._passes import dropout
from flash_attn_rocm._passes.backward import backward

_Results = tuple[torch.Tensor, ...]  # The output, and then tensors that are [batch, heads, queries, ...] or empty.


def _parts(q: torch.Tensor, k: torch.Tensor, scoring: Scoring, extras: Extras) -> list[tuple[slice, Scoring, Extras]]:
    """Return the queries of the square, and any that see every key. Keys beyond the last query are seen by none."""
    queries, keys = q.shape[1], k.shape[1]
    if queries <= keys:
        return [(slice(None), scoring, extras)]
    other_seed = None if extras.dropout_seed is None else extras.dropout_seed.flip(0)
    rest = (slice(keys, None), scoring._replace(causal=False), extras._replace(dropout_seed=other_seed))
    return [(slice(keys), scoring, extras), rest]


def attend(
    run: Callable[..., _Results], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring, extras: Extras
) -> _Results:
    seen = slice(q.shape[1])
    parts = [run(q[:, rows], k[:, seen], v[:, seen], *options) for rows, *options in _parts(q, k, scoring, extras)]
    if len(parts) == 1:
        return parts[0]
    outs, *others = zip(*parts, strict=True)
    out = torch.cat(outs, 1, out=new_out(q, v, extras.out_order))
    return out, *(torch.cat(pair, 2) if pair[0].ndim > 1 else pair[0] for pair in others)


def differentiate(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    extras: Extras,
    out: torch.Tensor,
    lse: torch.Tensor,
    remainders: Sequence[torch.Tensor | None],
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
) -> None:
    """_backward.backward for such a mask."""
    seen, (q_gradient, *key_gradients) = slice(q.shape[1]), gradients
    for gradient in key_gradients:
        gradient[:, seen.stop :] = 0
    for index, (rows, part_scoring, part_extras) in enumerate(_parts(q, k, scoring, extras)):
        *by_row, of_lse = (x if x is None or x.ndim == 1 else x[:, :, rows] for x in (*remainders, lse_gradient))
        shares = [torch.empty_like(x) if index else x[:, seen] for x in key_gradients]
        backward(
            *(q[:, rows], k[:, seen], v[:, seen], part_scoring, part_extras, out[:, rows], lse[:, :, rows], by_row),
            *(out_gradient[:, rows], of_lse, (q_gradient[:, rows], *shares)),
        )
        if index:
            for gradient, share in zip(key_gradients, shares, strict=True):
                gradient.add_(share)


def kept_by_dropout(q: torch.Tensor, k: torch.Tensor, scoring: Scoring, extras: Extras) -> torch.Tensor:
    """Return booleans, [batch, heads, queries, keys], for a dense batch with either alignment."""
    kept = []
    for rows, _, part in _parts(q, k, scoring, extras) if extras.top_left else [(slice(None), scoring, extras)]:
        assert part.dropout_seed is not None
        (batch, queries, _, _), keys = q[:, rows].shape, k.shape[1]
        signs = dropout.signs(q[:, rows], part.dropout_seed, part.dropout_p, None, batch, queries, keys)
        kept.append(signs[:, :, :queries, :keys] > 0)
    return torch.cat(kept, 2)

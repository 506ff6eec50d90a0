"""What a program can tell about the back end that PyTorch's SDPA would have taken, and may rely on.

    Back end      The result lies    The backward pass needs these unchanged
    flash, cudnn  like the query     q, k, v, the result, and an additive mask
    efficient     token-major        the same, but the mask only if its rows are aligned
    math          contiguously       at most v

Only the math back end has second derivatives.
"""

import functools
import operator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flash_attn_rocm._native.layout import CHANNEL_STEP, HEAD_MAJOR, ORDERS, TOKEN_MAJOR
from flash_attn_rocm._passes import ops, top_left
from flash_attn_rocm._torch.symbols import run_while_tracing, surely
from flash_attn_rocm.integrations import routing, torch_backends

MATH = "math"
_MASK_ALIGNMENT = 8  # Of the efficient back end, in elements.


def predict(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    needs_gradients: bool,
) -> str:
    """Name the back end for tensors that need no broadcast. PyTorch is asked once for each kind of call."""
    (_, heads, queries, head_size), (_, key_heads, keys, value_head_size) = query.shape, value.shape
    if surely((query.stride()[3] != 1) | (key.stride()[3] != 1) | (value.stride()[3] != 1)):
        return MATH
    if query.is_cuda:
        if mask is not None and mask.ndim > 0 and surely(mask.stride(-1) != 1):
            return MATH
        head_size, value_head_size = operator.index(head_size), operator.index(value_head_size)
    elif dropout_p != 0 or surely(head_size != value_head_size) or (mask is not None and mask.ndim not in (2, 4)):
        return MATH
    else:
        head_size = value_head_size = CHANNEL_STEP  # Any will do, and a tracer's stays free.
    grouped, oblong = not surely(heads == key_heads), is_causal and not surely(queries == keys)
    kind = (query.dtype, head_size, value_head_size, mask is not None, is_causal, grouped, needs_gradients)
    return _ask(query.device, oblong, *kind)


@run_while_tracing
def _ask(device: torch.device, oblong: bool, *kind: Any) -> str:
    return _answer(device, oblong, kind, torch_backends._enabled_backends())


@functools.cache
def _answer(device: torch.device, oblong: bool, fields: tuple[Any, ...], _enabled: tuple[bool, ...]) -> str:
    kind = torch_backends.Kind(*fields)
    if not kind.dtype.is_floating_point:
        return MATH
    with _disable_current_modes():
        q, k, v, mask = torch_backends._stand_ins(torch.empty, device, kind)
        q = q[:, :, : q.shape[2] // 2] if oblong else q
        q, k, v = (x.requires_grad_(kind.needs_gradients).transpose(1, 2) for x in (q, k, v))
        return torch_backends.fused_backend(q, k, v, mask, kind.causal) or MATH


def result_order(backend: str, query: torch.Tensor) -> int:
    """Return the index in ORDERS of the result's layout."""
    if backend == "efficient":
        return TOKEN_MAJOR
    if backend == MATH or (query.is_cuda and surely(query.shape[3] % CHANNEL_STEP != 0)):  # flash pads such a query.
        return HEAD_MAJOR
    batch_stride, head_stride, token_stride, _ = query.stride()
    if surely((batch_stride > head_stride) & (head_stride > token_stride) & (token_stride > 0)):
        return HEAD_MAJOR
    if surely((batch_stride > token_stride) & (token_stride > head_stride) & (head_stride > 0)):
        return TOKEN_MAJOR
    # As in empty_like, an expanded axis keeps its place, and the others are sorted around it.
    batch, heads, tokens = zip((0, 2, 1), query.stride()[:3], query.shape[:3], strict=True)
    axes = [batch, tokens, heads] if query.is_cuda and backend == "flash" else [batch, heads, tokens]
    for outer, inner in ((0, 1), (0, 2), (1, 2)):
        (_, step, size), (_, inner_step, inner_size) = axes[outer], axes[inner]
        in_order = (step == 0) | (step > inner_step) | ((step == inner_step) & (size >= inner_size))
        if not surely(in_order) and surely(step <= inner_step):
            axes[outer], axes[inner] = axes[inner], axes[outer]
    return ORDERS.index((axes[0][0], axes[1][0], axes[2][0]))


def mask_to_save(backend: str, mask: torch.Tensor) -> torch.Tensor:
    """Return a copy if the caller is free to refill the mask before the backward pass. It broadcasts to the mask."""
    is_read_in_place = backend != "efficient" or mask.ndim == 0 or surely(mask.shape[-1] % _MASK_ALIGNMENT == 0)
    if backend != MATH and mask.is_floating_point() and is_read_in_place:
        return mask
    for axis, (size, step) in enumerate(zip(mask.shape, mask.stride(), strict=True)):
        if surely((step == 0) & (size > 1)):
            mask = mask.narrow(axis, 0, 1)
    return mask.clone()


class _NoView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: torch.Tensor) -> torch.Tensor:
        return view.detach()  # It shares the version counter, so autograd still notices a change.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def as_no_view(out: torch.Tensor) -> torch.Tensor:
    """No back end's result is a view, and autograd limits what may be done to one in place."""
    return out if torch.compiler.is_compiling() else _NoView.apply(out)  # type: ignore[no-untyped-call]


class TwiceDifferentiable(ops._Attention):
    """Under create_graph, PyTorch's operators compute the gradients, so that they can be differentiated."""

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor | None, *others: Any) -> tuple[torch.Tensor | None, ...]:
        if out_gradient is None or not torch.is_grad_enabled():
            return ops._Attention.backward(ctx, out_gradient, *others)
        routing.count_fallback("gradients", "a backward pass with create_graph may lead to second derivatives")
        (q, k, v, *_), options = ops.saved(ctx)
        wanted = [x for x in (q, k, v) if x.requires_grad]
        found = iter(
            torch.autograd.grad(_attend_by_operators(q, k, v, options), wanted, out_gradient, create_graph=True)
        )
        return *(next(found) if x.requires_grad else None for x in (q, k, v)), *[None] * (1 + len(options))


def _attend_by_operators(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: list[Any]) -> torch.Tensor:
    scoring, extras = ops.group(q, options)
    (_, queries, heads, _), (_, keys, key_heads, _) = q.shape, k.shape
    all_k, all_v = (x.float().repeat_interleave(heads // key_heads, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), all_k) * scoring.softmax_scale
    mask = scoring.attn_mask
    if scoring.causal:
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(0 if extras.top_left else keys - queries)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else torch.where(mask, scores, -torch.inf)
    weights = torch._safe_softmax(scores, -1)
    if extras.dropout_seed is not None:
        weights = weights * top_left.kept_by_dropout(q, k, scoring, extras) / (1 - extras.dropout_p)
    return torch.einsum("bhqk,bkhd->bqhd", weights, all_v).to(q.dtype)

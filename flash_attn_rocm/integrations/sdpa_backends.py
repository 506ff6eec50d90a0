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

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._manifest import GPU_HEAD_SIZE_STEP
from flash_attn_rocm._native import layout
from flash_attn_rocm._native.extension import RefusedError
from flash_attn_rocm._native.layout import HEAD_MAJOR, LIKE_QUERY, ORDERS, TOKEN_MAJOR
from flash_attn_rocm._native.options import Options, needs
from flash_attn_rocm._native.passes import Choice, MaskFacts, Sizes, Use
from flash_attn_rocm._passes import autograd, dropout
from flash_attn_rocm._torch import private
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
    if mask is not None and mask.requires_grad and not (query.is_cuda or needs_gradients):
        return MATH  # Even under no_grad. With gradients, the call is PyTorch's anyway.
    if query.is_cuda:
        if mask is not None and mask.ndim > 0 and surely(mask.stride(-1) != 1):
            return MATH
        head_size, value_head_size = operator.index(head_size), operator.index(value_head_size)
    elif dropout_p != 0 or _is_beyond_the_cpus_flash(head_size, value_head_size, None if mask is None else mask.ndim):
        return MATH
    else:
        head_size = value_head_size = GPU_HEAD_SIZE_STEP  # Any will do, and a tracer's stays free.
    grouped, oblong = not surely(heads == key_heads), is_causal and not surely(queries == keys)
    kind = (query.dtype, head_size, value_head_size, mask is not None, is_causal, grouped, needs_gradients)
    return _ask(query.device, oblong, *kind)


def _is_beyond_the_cpus_flash(head_size: int, value_head_size: int, mask_axes: int | None) -> bool:
    return surely(head_size != value_head_size) or mask_axes not in (None, 2, 4)


def choose(use: Use, sizes: Sizes, mask: MaskFacts) -> Choice:
    """routing.choose with `predict` and `result_order`, for a call that the marshaller has taken as it is."""
    _, heads, key_heads, queries, _, keys = sizes
    order = _order_for(use, heads != key_heads, queries != keys, mask[0], mask[3], torch_backends.enabled_backends())
    if order is None:
        raise RefusedError
    return routing.choose(use, sizes, mask, order)


@functools.lru_cache(1024)
def _order_for(
    use: Use, grouped: bool, oblong: bool, mask_axes: int, key_stride: int, enabled: tuple[bool, ...]
) -> int | None:
    """Return None for a call that needs more of the math back end's ways than its layout."""
    _, index, dtype, head_size, value_head_size, needed, training = use
    masked, causal = (bool(needed & manifest.features(names)) for names in ("key_mask row_mask", "causal"))
    if (masked and key_stride != 1) or min(head_size, value_head_size) == 1:  # Their true strides are not known.
        return None
    backend = MATH
    if index >= 0 or not _is_beyond_the_cpus_flash(head_size, value_head_size, mask_axes if masked else None):
        kind = (dtype, head_size, value_head_size, masked, causal, grouped, bool(training))
        backend = _answer(
            torch.device("cuda", index) if index >= 0 else torch.device("cpu"), causal and oblong, kind, enabled
        )
    if backend == MATH:
        return None if training else HEAD_MAJOR
    return TOKEN_MAJOR if backend == "efficient" else LIKE_QUERY


@run_while_tracing
def _ask(device: torch.device, oblong: bool, *kind: Any) -> str:
    return _answer(device, oblong, kind, torch_backends.enabled_backends())


@functools.cache
def _answer(device: torch.device, oblong: bool, fields: tuple[Any, ...], _enabled: tuple[bool, ...]) -> str:
    kind = torch_backends.Kind(*fields)
    if not kind.dtype.is_floating_point:
        return MATH
    with private.without_dispatch_modes():
        q, k, v, mask = torch_backends._stand_ins(torch.empty, device, kind)
        q = q[:, :, : q.shape[2] // 2] if oblong else q
        q, k, v = (x.requires_grad_(kind.needs_gradients).transpose(1, 2) for x in (q, k, v))
        return torch_backends.fused_backend(q, k, v, mask, kind.causal) or MATH


def result_order(backend: str, query: torch.Tensor) -> int:
    """Return the index in ORDERS of the result's layout."""
    if backend == "efficient":
        return TOKEN_MAJOR
    if backend == MATH or (
        query.is_cuda and surely(query.shape[3] % GPU_HEAD_SIZE_STEP != 0)
    ):  # flash pads such a query.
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


def mask_to_save(mask: torch.Tensor, like_math: bool) -> torch.Tensor:
    """Return a copy if the caller may refill the mask before the backward pass. It broadcasts to the mask."""
    is_read_in_place = not mask.is_cuda or mask.ndim == 0 or surely(mask.shape[-1] % _MASK_ALIGNMENT == 0)
    if not like_math and mask.is_floating_point() and is_read_in_place:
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
    if torch.compiler.is_compiling() or not private.is_view(out):
        return out
    return _NoView.apply(out) if out.requires_grad else out.detach()  # type: ignore[no-untyped-call]


class TwiceDifferentiable(autograd.Attention):
    """Where the gradients are to be differentiated, in either mode, PyTorch's operators compute them."""

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[torch.Tensor | None, ...]:
        out_gradient, is_recorded = result_gradients[0], torch.is_grad_enabled()
        if out_gradient is None or not (is_recorded or private.has_tangent(out_gradient)):
            return autograd.Attention.backward(ctx, *result_gradients)
        routing.count_fallback(
            "gradients", "a backward pass with create_graph or a tangent may lead to second derivatives"
        )
        (q, k, v), _, options = autograd.saved(ctx)
        with torch.enable_grad():
            out = _attend_by_operators(*layout.all_tokens_first(q, k, v, options), options)
            out = layout.in_axes(out, options.out_axes)
        wanted = [x for x in (q, k, v) if x.requires_grad]
        found = iter(torch.autograd.grad(out, wanted, out_gradient, create_graph=is_recorded))
        return *(next(found) if x.requires_grad else None for x in (q, k, v)), *[None] * (len(ctx.needs_input_grad) - 3)


def _attend_by_operators(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> torch.Tensor:
    if lacking := needs(options) & ~manifest.PATHS["sdpa"]:
        raise NotImplementedError(f"flash_attn_rocm has no second derivatives with {manifest.names_of(lacking)}")
    (_, queries, heads, head_size), (_, keys, key_heads, _) = q.shape, k.shape
    all_k, all_v = (x.float().repeat_interleave(heads // key_heads, 2) for x in (k, v))
    scale = head_size**-0.5 if options.softmax_scale is None else options.softmax_scale
    scores, mask = torch.einsum("bqhd,bkhd->bhqk", q.float(), all_k) * scale, options.attn_mask
    if options.causal:
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(0 if options.top_left else keys - queries)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else torch.where(mask, scores, -torch.inf)
    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    if options.dropout_seed is not None:
        weights = weights * dropout.kept(q, k, options) / (1 - options.dropout_p)
    return torch.einsum("bhqk,bkhd->bqhd", weights, all_v).to(q.dtype)

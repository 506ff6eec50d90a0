"""The three passes on checked arguments, in any layout. What the marshaller cannot take as it is, is copied first."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flash_attn_rocm._manifest import GPU_HEAD_SIZE_STEP
from flash_attn_rocm._native import devices, layout, top_left
from flash_attn_rocm._native.extension import RefusedError, native
from flash_attn_rocm._native.options import NO_BATCH, TOKENS_FIRST, NewTokens, Options, changed
from flash_attn_rocm._torch import private

# The flags of csrc/python/views.h.
WANTS_LSE, FOR_GRADIENTS, UNCHECKED, RECORDING, UNGROUPED, SPARE_ENTRIES, ONLY_INT8 = (1 << bit for bit in range(7))
FORWARD, BACKWARD, APPEND = range(3)

# What C tells a chooser about a valid call, and what that answers. See _C.pyi.
Use = tuple[int, int, torch.dtype, int, int, int, int]
Sizes = tuple[int, int, int, int, int, int]
MaskFacts = tuple[int, int, int, int]
Choice = tuple[int, int, int, bool, int] | tuple[int, int, int, bool, int, int]
Chooser = Callable[[Use, Sizes, MaskFacts], Choice]
Results = tuple[Any, ...]  # The output, the LSE, and the remainders of each. What was not asked for is None.


def uncounted(tiling: int = 0, backward_tiling: int | None = None) -> Chooser:
    """For a pass that is itself part of a check: it is neither guarded nor tuned, and kernel_calls() leaves it out."""

    def choose(use: Use, *_: object) -> Choice:
        if (index := use[1]) < 0:
            return 0, 0, torch.get_num_threads(), True, -1
        devices.open_gpu(index)
        chosen = backward_tiling if use[0] == BACKWARD and backward_tiling is not None else tiling
        return chosen, private.current_stream(index), 1, True, -1

    return choose


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    is_profiled = private.profiler._is_profiler_enabled
    label = torch.profiler.record_function(f"flash_attn_rocm::{function.__name__}") if is_profiled else None
    with private.without_function_modes(), label or contextlib.nullcontext():
        return function(*arguments)


def _has_no_heads(q: torch.Tensor, options: Options) -> bool:
    """Whether the batch is empty or has no heads. The core takes neither."""
    batch, _, heads, _ = q.shape
    return not (batch and heads) or (options.query_offsets is not None and options.query_offsets.numel() == 1)


def _for_copies(q: torch.Tensor, options: Options) -> Options:
    """Return the options for tensors that are TOKENS_FIRST and may be padded, with tensors that kernels can read."""
    arrays = {
        name: value.resolve_neg() if name.endswith("mask") or value.ndim == 0 else layout.with_dense_channels(value)
        for name, value in options._asdict().items()
        if isinstance(value, torch.Tensor)
    }
    scale = q.shape[3] ** -0.5 if options.softmax_scale is None and q.shape[3] else options.softmax_scale
    return changed(options, **arrays, softmax_scale=scale, axes=TOKENS_FIRST, heads=0, out_axes=TOKENS_FIRST)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return layout.in_aligned_chunks(tensor) if tensor.is_cuda else layout.with_dense_channels(tensor)


# ---- Forward ----


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options, choose: Chooser, flags: int = WANTS_LSE
) -> Results:
    with contextlib.suppress(RefusedError):
        return _call(native.forward, q, k, v, options, choose, flags)  # type: ignore[no-any-return]

    q, k, v = layout.all_tokens_first(q, k, v, options)
    axes, order, plain = options.out_axes, options.out_order, _for_copies(q, options)
    if _has_no_heads(q, options):
        lse, *remainders = layout.new_per_row(q, v, axes, bool(flags & FOR_GRADIENTS))
        alone = (
            torch.inf
            if options.sinks is None
            else options.sinks.masked_fill(options.sinks.isneginf(), torch.inf)[:, None]
        )
        lse[:] = alone
        return layout.new_out(q, v, axes, order).zero_(), lse, *remainders

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> Results:
        return _call(native.forward, *map(_readable, (q, k, v)), options, choose, flags)  # type: ignore[no-any-return]

    size, is_divided = v.shape[3], top_left.divides(q, k, plain)
    if not is_divided and not (q.is_cuda and size % GPU_HEAD_SIZE_STEP):
        return run(q, k, v, changed(plain, out_axes=axes))
    outs, *per_row = top_left.attend(run, q, k, v, plain)
    out = layout.new_out(q, v, axes, order)
    for part, share in zip(
        outs, layout.tokens_first(out, axes, size).split([x.shape[1] for x in outs], 1), strict=True
    ):
        share.copy_(part[..., :size])
    return out, *(x[0] if axes == NO_BATCH and x is not None else x for x in per_row)


# ---- Backward ----


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    choose: Chooser,
    results: Results,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
) -> torch.Tensor | None:
    """Overwrite `gradients`, which are shaped like q, k and v. Return the sinks' gradient, if there are any."""
    with contextlib.suppress(RefusedError):
        return per_head(
            _call(native.backward, q, k, v, options, choose, 0, results, out_gradient, lse_gradient, gradients)
        )

    shares = []

    def run(
        inputs: Sequence[torch.Tensor], options: Options, per_row: Results, targets: Sequence[torch.Tensor]
    ) -> None:
        q, k, v, out, out_gradient, *written = map(_readable, (*inputs, *targets))
        lse, *remainders, lse_gradient = (x if x is None else x.resolve_neg().contiguous() for x in per_row)
        shares.append(
            _call(
                native.backward,
                q,
                k,
                v,
                options,
                choose,
                0,
                (out, lse, *remainders),
                out_gradient,
                lse_gradient,
                written,
            )
        )
        for target, result in zip(targets, written, strict=True):
            if result is not target:
                target.copy_(result[..., : target.shape[3]])

    q, k, v = layout.all_tokens_first(q, k, v, options)
    if _has_no_heads(q, options):
        for gradient in gradients:
            gradient.zero_()
        if options.sinks is None or lse_gradient is None:
            return None if options.sinks is None else torch.zeros_like(options.sinks)
        return per_head(lse_gradient * results[1].isfinite())
    out, out_gradient = (layout.tokens_first(x, options.out_axes, v.shape[3]) for x in (results[0], out_gradient))
    per_row = [None if x is None or x.numel() == 0 else x for x in (*results[1:], lse_gradient)]
    per_row = [x[None] if options.out_axes == NO_BATCH and x is not None else x for x in per_row]
    targets = layout.all_tokens_first(gradients[0], gradients[1], gradients[2], options)
    top_left.differentiate(run, (q, k, v, out, out_gradient), _for_copies(q, options), per_row, targets)
    return None if options.sinks is None else per_head(torch.cat(shares, 2))


def per_head(shares: torch.Tensor | None) -> torch.Tensor | None:
    """Add up what is shaped like the LSE."""
    return None if shares is None else shares.sum((0, 2) if shares.ndim == 3 else 1)


def both(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options, choose: Chooser, out_gradient: torch.Tensor
) -> list[torch.Tensor]:
    """Return the gradients of q, k and v, for the check on first use."""
    gradients = [x.new_empty(x.shape) for x in (q, k, v)]
    results = forward(q, k, v, options, choose, FOR_GRADIENTS)
    backward(q, k, v, options, choose, results, out_gradient, None, gradients)
    return gradients


# ---- Append ----


def append(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, options: Options, choose: Chooser, new: NewTokens
) -> torch.Tensor:
    """Write the new tokens into the caches themselves. Return q, rotated if there is a rotary table."""
    if _has_no_heads(q, options):
        return q.new_empty(q.shape)
    tokens = map(layout.with_dense_channels, new[:2])
    tables = (x if x is None else x.resolve_neg().contiguous() for x in (new.rotary_cos, new.rotary_sin))
    arguments = (_for_copies(q, options), choose, (*tokens, *tables, new.rotary_interleaved))
    rotated_q = _call(native.append, layout.with_dense_channels(q), k_cache, v_cache, *arguments)
    torch.autograd.graph.increment_version((k_cache, v_cache))
    return q if rotated_q is None else rotated_q

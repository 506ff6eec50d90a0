"""Argument checks. Each error names the argument, what it was and what is allowed.

What a tracer's symbolic sizes leave open is checked by the marshaller, when the op runs.
"""

import math
import operator
from typing import Any

import torch

from flash_attn_rocm._manifest import (
    MASK_BLOCK,
    MAX_BACKWARD_HEAD_SIZE,
    MAX_EXTENT,
    MAX_HEAD_SIZE,
    MAX_PAGED_HEAD_SIZE,
    PAGE_SIZE_STEP,
)
from flash_attn_rocm._native.options import Options, changed
from flash_attn_rocm._torch import private
from flash_attn_rocm._torch.symbols import shapes_differ, surely

_MAX_ROWS = 2 * MAX_EXTENT
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FLOAT32_MAX = torch.finfo(torch.float32).max
_BELOW_ONE_IN_FLOAT32 = 1 - 2**-24
_INT64_MAX = 2**63 - 1

# The axes that q, k and v may have.
Axes = tuple[str, ...]
DENSE = ("batch", "tokens", "heads", "head_size")
VARLEN = ("total_tokens", "heads", "head_size")
CACHE = ("entries", "room", "heads", "head_size")
PAGED = ("pages", "page_size", "heads", "head_size")


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor; it must be dense")
    if private.has_tangent(tensor):
        raise NotImplementedError(f"{name} has a forward-mode gradient, which flash_attn_rocm cannot carry; detach it")


def _wrong_axes(name: str, tensor: torch.Tensor, axes: Axes) -> ValueError:
    return ValueError(
        f"{name} has shape {tuple(tensor.shape)}; it must have {len(axes)} dimensions, [{', '.join(axes)}]"
    )


def check_stacked(name: str, tensor: torch.Tensor, axes: Axes, count: int) -> None:
    """Check a tensor that holds `count` of q, k and v along an axis before the heads."""
    _check_dense(name, tensor)
    if tensor.ndim != len(axes) + 1 or surely(tensor.shape[-3] != count):
        raise _wrong_axes(name, tensor, (*axes[:-2], str(count), *axes[-2:]))


def check_qkv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_axes: Axes = DENSE,
    key_axes: Axes = DENSE,
    k_name: str = "k",
    v_name: str = "v",
) -> None:
    for name, tensor, axes in (("q", q, query_axes), (k_name, k, key_axes), (v_name, v, key_axes)):
        _check_dense(name, tensor)
        if tensor.ndim != len(axes):
            raise _wrong_axes(name, tensor, axes)

    device, dtype = q.device, q.dtype
    if not (q.is_cuda or q.is_cpu or q.is_meta):
        raise ValueError(f"q is on {device}; it must be on a cuda (ROCm or NVIDIA) device or the cpu")
    if dtype not in _DTYPES:
        raise TypeError(f"q has dtype {dtype}; it must be {' or '.join(map(str, _DTYPES))}")
    for name, tensor in ((k_name, k), (v_name, v)):
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {device}")
        if tensor.dtype != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must have q's dtype, {dtype}")
    _check_shapes(q.shape, k.shape, v.shape, key_axes == DENSE, k_name, v_name)
    if surely(q.numel() + k.numel() > MAX_EXTENT):
        _check_limits(q, k, v, key_axes, k_name)


def check_limit(what: str, count: int, most: int = MAX_EXTENT) -> None:
    """The core has the same limits, but would refuse only after the outputs and any copies were allocated."""
    if surely(count > most):
        raise ValueError(f"{what} is {count}; it must be at most {most}")


def _check_limits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, key_axes: Axes, k_name: str) -> None:
    check_limit("q's number of tokens", q.shape[-3])
    check_limit(f"{k_name}'s number of tokens", k.shape[-3])
    check_limit("the batch size times q's heads", math.prod(q.shape[:-3]) * q.shape[-2])
    check_limit("q's number of rows, over all tokens and heads,", math.prod(q.shape[:-1]), _MAX_ROWS)
    if key_axes in (CACHE, PAGED):
        check_limit(f"{k_name}'s number of {key_axes[0]}", k.shape[0])
    elif torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        check_limit(
            "with gradients, k's number of rows, over all tokens and heads,", math.prod(k.shape[:-1]), _MAX_ROWS
        )


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, same_batch: bool, k_name: str, v_name: str) -> None:
    heads, head_size, key_heads = q[-2], q[-1], k[-2]
    if surely(heads == 0):
        raise ValueError(f"q has shape {tuple(q)}; its number of heads must be at least 1")
    for name, size in (("q", head_size), (v_name, v[-1])):
        if surely((size < 1) | (size > MAX_HEAD_SIZE)):
            raise ValueError(f"{name} has head size {size}; it must be from 1 to {MAX_HEAD_SIZE}")
    if same_batch and surely(k[0] != q[0]):
        raise ValueError(f"{k_name} has shape {tuple(k)}; it must have q's batch size, {q[0]}")
    if surely(k[-1] != head_size):
        raise ValueError(f"{k_name} has shape {tuple(k)}; it must have q's head size, {head_size}")
    if surely((v[0] != k[0]) | (v[1] != k[1]) | (v[-2] != key_heads)):
        raise ValueError(f"{v_name} has shape {tuple(v)}; up to the head size it must be {k_name}'s, {tuple(k[:-1])}")
    if surely(key_heads == 0) or surely(heads % key_heads != 0):
        raise ValueError(f"{k_name} and {v_name} have {key_heads} heads; that must divide q's {heads} heads")


def check_differentiable(q: torch.Tensor, v: torch.Tensor) -> None:
    for name, size in (("q", q.shape[-1]), ("v", v.shape[-1])):
        if surely(size > MAX_BACKWARD_HEAD_SIZE):
            raise NotImplementedError(
                f"{name} has head size {size}, and an input requires a gradient; the backward pass goes up to "
                f"{MAX_BACKWARD_HEAD_SIZE}. For inference, use torch.no_grad() or torch.inference_mode()"
            )


def refuse_gradient(name: str, tensor: torch.Tensor, reason: str = "only q, k, v and sinks get one") -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} requires a gradient, but {reason}; detach it, or use torch.no_grad()")


def check_constant(name: str, tensor: torch.Tensor, q: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """Check what all tensors other than q, k and v have in common."""
    _check_dense(name, tensor)
    refuse_gradient(name, tensor)
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {dtype}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {q.device}")


def check_offsets(name: str, offsets: torch.Tensor, q: torch.Tensor) -> None:
    check_constant(name, offsets, q, torch.int32)
    if offsets.ndim != 1 or surely((entries := offsets.numel()) == 0):
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; it must be [batch + 1]")
    check_limit("the batch size times q's heads", (entries - 1) * q.shape[-2])


def check_exact(name: str, tensor: torch.Tensor, q: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    check_constant(name, tensor, q, dtype)
    if shapes_differ(tensor.shape, shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def check_indices(name: str, indices: torch.Tensor, q: torch.Tensor, count: int) -> None:
    check_exact(name, indices, q, torch.int32, (count,))


def check_pages(table: torch.Tensor, q: torch.Tensor, v: torch.Tensor, batch: int) -> None:
    check_constant("block_table", table, q, torch.int32)
    if table.ndim != 2 or surely((table.shape[0] != batch) | (table.shape[1] == 0)):
        raise ValueError(f"block_table has shape {tuple(table.shape)}; it must be ({batch}, at least one page)")
    pages, page_size, _, value_head_size = v.shape
    if surely((pages == 0) | (page_size == 0) | (page_size % PAGE_SIZE_STEP != 0)):
        raise ValueError(
            f"the cache has {pages} pages of {page_size} tokens; it must have at least one page, and their size "
            f"must be a multiple of {PAGE_SIZE_STEP}"
        )
    check_limit("the room in block_table, in tokens,", table.shape[1] * page_size)
    for size in (q.shape[-1], value_head_size):
        if surely(size > MAX_PAGED_HEAD_SIZE):
            raise ValueError(f"the cache has head size {size}; with a block_table the most is {MAX_PAGED_HEAD_SIZE}")


def check_rotary_table(cos: torch.Tensor, q: torch.Tensor, room: int) -> None:
    most = q.shape[3] // 2
    if cos.ndim != 2 or surely((cos.shape[0] < room) | (cos.numel() == 0) | (cos.shape[1] > most)):
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; it must have a row for each of the cache's {room} positions, "
            f"and from 1 to {most} columns"
        )
    check_limit("rotary_cos's number of positions", cos.shape[0])


def check_alibi_slopes(slopes: torch.Tensor, q: torch.Tensor, batch: int) -> None:
    check_constant("alibi_slopes", slopes, q, torch.float32)
    heads = q.shape[-2]
    if shapes_differ(slopes.shape, (heads,) if slopes.ndim == 1 else (batch, heads)):
        raise ValueError(f"alibi_slopes has shape {tuple(slopes.shape)}; it must be ({heads},) or ({batch}, {heads})")


def check_sinks(sinks: torch.Tensor, q: torch.Tensor) -> None:
    _check_dense("sinks", sinks)
    check_exact("sinks", sinks.detach(), q, torch.float32, (q.shape[-2],))


def check_out(out: torch.Tensor, q: torch.Tensor, v: torch.Tensor) -> None:
    _check_dense("out", out)
    check_exact("out", out.detach(), q, q.dtype, (*q.shape[:-1], v.shape[-1]))
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError("out is a leaf that requires a gradient; it must be a tensor that may be overwritten")


def may_broadcast(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    if len(shape) > len(full):
        return False
    for axis, size in enumerate(shape, len(full) - len(shape)):
        if surely((size != 1) & (size != full[axis])):
            return False
    return True


def check_attn_mask(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> None:
    check_constant("attn_mask", mask, q)
    if mask.dtype not in (torch.bool, q.dtype, torch.float32):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; it must be torch.bool, torch.float32 or q's, {q.dtype}")
    batch, queries, heads, _ = q.shape
    full = (batch, heads, queries, k.shape[1])
    if not may_broadcast(mask.shape, full):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to [batch, heads, queries, keys], {full}"
        )


def check_block_mask(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> None:
    check_constant("block_mask", mask, q, torch.bool)
    batch, queries, heads, _ = q.shape
    full = (batch, heads, (queries + MASK_BLOCK - 1) // MASK_BLOCK, (k.shape[1] + MASK_BLOCK - 1) // MASK_BLOCK)
    if not may_broadcast(mask.shape, full):
        raise ValueError(
            f"block_mask has shape {tuple(mask.shape)}; it must broadcast to "
            f"[batch, heads, ceil(queries / {MASK_BLOCK}), ceil(keys / {MASK_BLOCK})], {full}"
        )


def finite_float(name: str, value: Any, least: float = -_FLOAT32_MAX, most: float = _FLOAT32_MAX) -> float:
    """Return any real number, numpy's and a one-element tensor included, as a float that fp32 can hold."""
    if not isinstance(value, (float, int)):
        if not hasattr(value, "__float__") or (isinstance(value, torch.Tensor) and value.numel() != 1):
            raise TypeError(f"{name} is {value!r}; it must be a number")
        if isinstance(value, torch.Tensor):
            _check_dense(name, value)
            refuse_gradient(name, value)
        value = float(value)
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it must be a finite number from {least:g} to {most:.8g}")
    return float(value)


def window_sides(window_size: Any) -> tuple[int, int]:
    """Return the sides as the core takes them: -1 for one that is surely negative."""
    try:
        left, right = window_size
        if not (isinstance(left, (int, torch.SymInt)) and isinstance(right, (int, torch.SymInt))):
            left, right = operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; it must be two integers, (left, right)") from None
    if surely((left > _INT64_MAX) | (right > _INT64_MAX)):
        raise ValueError(f"window_size is {window_size!r}; each side must be negative (unlimited) or up to 2**63 - 1")
    return -1 if surely(left < 0) else left, -1 if surely(right < 0) else right


def dropout_chance(value: Any) -> float:
    return finite_float("dropout_p", value, 0.0, _BELOW_ONE_IN_FLOAT32)


def count(name: str, value: Any, most: int = MAX_EXTENT) -> int:
    """Return any integer, numpy's and a one-element tensor included, as an int."""
    if not isinstance(value, (int, torch.SymInt)):
        is_tensor = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_floating_point()
        try:
            value = value.item() if is_tensor else operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if surely((value < 0) | (value > most)):
        raise ValueError(f"{name} is {value}; it must be from 0 to {most}")
    return value  # type: ignore[no-any-return]


def checked_options(q: torch.Tensor, k: torch.Tensor, batch: int, options: Options) -> Options:
    """Check the options that all functions have, and return them in the types that the ops take."""
    dropout_p = dropout_chance(options.dropout_p)
    if options.alibi_slopes is not None:
        check_alibi_slopes(options.alibi_slopes, q, batch)
    if options.sinks is not None:
        check_sinks(options.sinks, q)
    if options.attn_mask is not None:
        check_attn_mask(options.attn_mask, q, k)
    if options.block_mask is not None:
        check_block_mask(options.block_mask, q, k)
    cap, scale = finite_float("softcap", options.softcap, 0.0), options.softmax_scale
    if scale is not None:
        scale = finite_float("softmax_scale", scale)
    elif type(head_size := q.shape[-1]) is int and not torch.compiler.is_dynamo_compiling():  # A tracer's stays free.
        scale = head_size**-0.5
    if cap != 0 and scale is not None and abs(scale) > cap * _FLOAT32_MAX:
        raise ValueError(f"softcap is {cap}; softmax_scale / softcap must be finite in fp32")
    window = window_sides(options.window_size)
    return changed(
        options, softmax_scale=scale, causal=bool(options.causal), window_size=window, softcap=cap, dropout_p=dropout_p
    )


def checked_varlen(q: torch.Tensor, options: Options) -> Options:
    query_offsets: Any = options.query_offsets
    key_offsets: Any = options.key_offsets
    check_offsets("cu_seqlens_q", query_offsets, q)
    if key_offsets is None:
        raise TypeError("cu_seqlens_k is None; it must be a torch.Tensor, unless there are a block_table and seqused_k")
    check_indices("cu_seqlens_k", key_offsets, q, query_offsets.shape[0])
    most = count("max_seqlen_q", options.most_queries), count("max_seqlen_k", options.most_keys)
    return changed(options, most_queries=most[0], most_keys=most[1])

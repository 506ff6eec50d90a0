"""SDPA's broadcasting, from any number of dimensions to the four of our kernels."""

import math

import torch

from flash_attn_rocm._functions.checks import may_broadcast
from flash_attn_rocm._torch.symbols import differ, surely

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]  # q, k, v and the mask.


def needs_no_broadcast(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    """Whether they are four-dimensional and fit together as they are, which PyTorch's fused kernels need."""
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    (batch, heads, _, _), (key_batch, key_heads, _, _) = query.shape, key.shape
    value_batch, value_heads, _, _ = value.shape
    fits = (batch == key_batch) & (batch == value_batch) & (key_heads == value_heads)
    if surely(fits if enable_gqa else fits & (heads == key_heads)):
        return True
    pairs = [(batch, key_batch), (batch, value_batch), (key_heads, value_heads)]
    pairs += [] if enable_gqa else [(heads, key_heads)]
    return not any(surely(one == 1) != surely(other == 1) or differ(one, other) for one, other in pairs)


def leading_shape(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, enable_gqa: bool
) -> tuple[int, ...] | None:
    """Return the result's [..., heads], or None if the shapes do not broadcast."""
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        return None
    leading = list(query.shape[:-2])
    for tensor in (key, value):
        sizes = list(tensor.shape[:-2])
        if enable_gqa:
            if surely(sizes[-1] == 0) or differ(leading[-1] % sizes[-1], 0):
                return None
            sizes[-1] = 1
        leading = [1] * (len(sizes) - len(leading)) + leading
        for axis, size in enumerate(sizes, len(leading) - len(sizes)):
            if surely(leading[axis] == 1):
                leading[axis] = size
            elif not surely(size == 1) and differ(size, leading[axis]):
                return None
    if mask is not None and not may_broadcast(mask.shape, (*leading, query.shape[-2], key.shape[-2])):
        return None
    return tuple(leading)


def as_four_dimensions(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, leading: tuple[int, ...]
) -> Tensors:
    """Return q, k and v as [batch, heads, tokens, head_size], and the mask as [batch, heads, queries, keys].

    They are views, unless several batch axes cannot be merged into one.
    """
    *batch, heads = leading or (1,)

    def merge_batch(x: torch.Tensor) -> torch.Tensor:
        inner = (1, 1, 1, *x.shape)[-3:]
        if len(batch) < 2:
            return x.expand(math.prod(batch), *inner)
        if all(surely(size == 1) for size in x.shape[:-3]):
            return x[(0,) * (x.ndim - 3)].expand(math.prod(batch), *inner)
        x = x.expand(*batch, *inner)
        if not torch.compiler.is_compiling():
            return x.flatten(0, -4)
        # Whether a view will do depends on the sizes, and merging only some axes would rule out an empty batch.
        return x.clone(memory_format=torch.contiguous_format).view(x.numel()).view(math.prod(batch), *inner)

    q, k, v = merge_batch(query).expand(-1, heads, -1, -1), merge_batch(key), merge_batch(value)
    if not surely(k.shape[1] == v.shape[1]):  # PyTorch groups the two separately.
        k, v = (
            x[:, :, None].expand(-1, -1, heads // torch.sym_max(x.shape[1], 1), -1, -1).flatten(1, 2) for x in (k, v)
        )
    return q, k, v, None if mask is None else merge_batch(mask)

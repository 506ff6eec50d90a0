"""Views between a caller's axes and ours, the layouts that kernels can read, and the layouts of the results."""

import itertools

import torch

from flash_attn_rocm._manifest import GPU_HEAD_SIZE_STEP
from flash_attn_rocm._native.options import HEADS_FIRST, MERGED_HEADS, NO_BATCH, Options

_ALIGNMENT = 16  # On a GPU, rows start on multiples of this many bytes.

# How an output's batch, token and head axes may lie in memory, outermost first. `out_order` is an index into this.
ORDERS = tuple(itertools.permutations(range(3)))
TOKEN_MAJOR, HEAD_MAJOR = ORDERS.index((0, 1, 2)), ORDERS.index((0, 2, 1))
LIKE_QUERY = len(ORDERS)  # Only a chooser may ask for it.

# ---- Axes ----


def tokens_first(tensor: torch.Tensor, axes: int, head_size: int = 0) -> torch.Tensor:
    """View it as [batch, tokens, heads, head_size]. Only MERGED_HEADS needs the head size."""
    if axes == HEADS_FIRST:
        return tensor.transpose(1, 2)
    if axes == MERGED_HEADS:
        return torch.unflatten(tensor, 2, (tensor.shape[2] // head_size, head_size))
    return tensor.unsqueeze(0) if axes == NO_BATCH else tensor


def in_axes(tensor: torch.Tensor, axes: int) -> torch.Tensor:
    """The inverse of tokens_first."""
    if axes == HEADS_FIRST:
        return tensor.transpose(1, 2)
    return tensor.flatten(2) if axes == MERGED_HEADS else tensor.squeeze(0) if axes == NO_BATCH else tensor


def in_order(tensor: torch.Tensor, order: int) -> torch.Tensor:
    """Return a TOKENS_FIRST tensor, or a copy, that lies in memory as ORDERS[order] says."""
    axes = (*ORDERS[order], 3)
    return tensor.permute(axes).contiguous().permute([axes.index(axis) for axis in range(4)])


def all_tokens_first(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    size = q.shape[2] // options.heads if options.axes == MERGED_HEADS else 0
    if options.block_table is None:
        k, v = tokens_first(k, options.axes, size), tokens_first(v, options.axes, size)
    return tokens_first(q, options.axes, size), k, v


# ---- What kernels can read ----


def with_dense_channels(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself if a CPU kernel can read it, else a copy."""
    tensor = tensor.resolve_neg()
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def in_aligned_chunks(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself if a GPU kernel can read it, else a copy with its channels padded by zeros."""
    batch, tokens, heads, channels = tensor.shape
    if channels % GPU_HEAD_SIZE_STEP == 0:
        batch_stride, token_stride, head_stride, channel_stride = tensor.stride()
        steps = (batch > 1 and batch_stride) | (tokens > 1 and token_stride) | (heads > 1 and head_stride)
        aligned = channel_stride == 1 and (tensor.data_ptr() | steps * tensor.itemsize) % _ALIGNMENT == 0
        return tensor if aligned and not tensor.is_neg() else tensor.clone(memory_format=torch.contiguous_format)
    padded = tensor.new_zeros((batch, tokens, heads, channels + -channels % GPU_HEAD_SIZE_STEP))
    padded[..., :channels] = tensor
    return padded


# ---- The results, as csrc/python/passes.c allocates them. q and v are TOKENS_FIRST. ----


def new_out(q: torch.Tensor, v: torch.Tensor, axes: int, order: int) -> torch.Tensor:
    (batch, tokens, heads, _), size = q.shape, v.shape[3]
    if axes == MERGED_HEADS:
        return q.new_empty(batch, tokens, heads * size)
    if axes == NO_BATCH:
        return q.new_empty(tokens, heads, size)
    places = (0, 2, 1) if axes == HEADS_FIRST else (0, 1, 2)
    shape = [(batch, tokens, heads)[place] for place in places]
    physical = [places[axis] for axis in ORDERS[order]]
    return torch.empty_permuted((*shape, size), (*physical, 3), dtype=q.dtype, device=q.device)


def new_per_row(
    q: torch.Tensor, v: torch.Tensor, axes: int, for_gradients: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Return room for the LSE, and for what rounding takes from the output and from the LSE if that is kept."""
    batch, tokens, heads, _ = q.shape
    rows = (heads, tokens) if axes == NO_BATCH else (batch, heads, tokens)
    channels = v.shape[3] + (-v.shape[3] % GPU_HEAD_SIZE_STEP if q.is_cuda else 0)
    return (
        q.new_empty(rows, dtype=torch.float32),
        q.new_empty(*rows, channels) if for_gradients and q.dtype != torch.float32 else None,
        q.new_empty(rows, dtype=torch.float32) if for_gradients else None,
    )

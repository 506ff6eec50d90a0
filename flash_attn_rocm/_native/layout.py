"""The memory layouts that the C ops accept, and copies for the tensors that have another."""

import itertools

import torch

CHANNEL_STEP = 8  # GPU head sizes are multiples of this,
_ALIGNMENT = 16  # and rows start on multiples of this many bytes.

# How an output's batch, token and head axes may lie in memory, outermost first. Ops take an index into this.
ORDERS = tuple(itertools.permutations(range(3)))
TOKEN_MAJOR, HEAD_MAJOR = ORDERS.index((0, 1, 2)), ORDERS.index((0, 2, 1))

with torch.inference_mode(False):
    ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")  # The C ops' None.


def dense_or_absent(tensor: torch.Tensor | None) -> torch.Tensor:
    return ABSENT if tensor is None else tensor.contiguous()


def with_dense_channels(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself if a CPU kernel can read it, else a copy."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def in_aligned_chunks(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself if a GPU kernel can read it, else a copy with its channels padded by zeros."""
    batch, tokens, heads, channels = tensor.shape
    if channels % CHANNEL_STEP == 0:
        batch_stride, token_stride, head_stride, channel_stride = tensor.stride()
        steps = (batch > 1 and batch_stride) | (tokens > 1 and token_stride) | (heads > 1 and head_stride)
        aligned = channel_stride == 1 and (tensor.data_ptr() | steps * tensor.itemsize) % _ALIGNMENT == 0
        return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)
    padded = tensor.new_zeros((batch, tokens, heads, channels + -channels % CHANNEL_STEP))
    padded[..., :channels] = tensor
    return padded


def new_out(q: torch.Tensor, v: torch.Tensor, order: int = TOKEN_MAJOR) -> torch.Tensor:
    batch, tokens, heads, _ = q.shape
    if order == TOKEN_MAJOR:
        return q.new_empty(batch, tokens, heads, v.shape[3])  # torch takes longer to parse a tuple.
    return torch.empty_permuted((batch, tokens, heads, v.shape[3]), (*ORDERS[order], 3), dtype=q.dtype, device=q.device)


def new_lse(q: torch.Tensor) -> torch.Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty(batch, heads, tokens, dtype=torch.float32)


def new_remainders(q: torch.Tensor, v: torch.Tensor, wanted: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return room for what rounding takes from the output and from the LSE. Either is empty where it is not kept."""
    batch, tokens, heads, _ = q.shape
    channels = v.shape[3] + (-v.shape[3] % CHANNEL_STEP if q.is_cuda else 0)
    of_out = q.new_empty(batch, heads, tokens, channels) if wanted and q.dtype != torch.float32 else q.new_empty(0)
    return of_out, new_lse(q) if wanted else q.new_empty(0, dtype=torch.float32)

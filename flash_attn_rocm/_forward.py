"""The forward pass on checked arguments: lay the tensors out, allocate with torch, call the C op."""

import torch

from flash_attn_rocm import _devices
from flash_attn_rocm._extension import native
from flash_attn_rocm._layout import ABSENT, CHANNEL_STEP, in_aligned_chunks, new_lse, new_out, with_dense_channels
from flash_attn_rocm._options import Extras, batch_size, cache_room, native_biases, native_extras
from flash_attn_rocm._tuning import choices

_FAR_DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
# `_op` is all that calling the overload does, less a Python frame.
_forward_out = torch.ops.flash_attn_rocm.forward_out.default._op
_extended_forward_out = torch.ops.flash_attn_rocm.extended_forward_out.default._op


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    alibi_slopes: torch.Tensor | None,
    attn_mask: torch.Tensor | None,
    softmax_scale: float,
    softcap: float,
    causal: bool,
    window_left: int,
    window_right: int,
    return_lse: bool,
    uncounted: bool = False,
    extras: Extras | None = None,
    lse_remainder: torch.Tensor = ABSENT,
    tiling: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the LSE; without `return_lse`, the second is a shared empty tensor.

    An `uncounted` call is itself part of a check: it is neither guarded nor tuned, but takes `tiling`, and
    kernel_calls() leaves it out. `lse_remainder` is filled if it is given, which needs `extras`.

    Small calls are bound by this function's time, so it reads few attributes of tensors: each costs 0.1 microseconds.
    """
    batch, query_length, heads, head_size = q.shape
    _, key_length, key_heads, value_head_size = v.shape
    slopes = mask = workspace = ABSENT
    stream = threads = value_padding = 0
    if extras is not None:
        batch = batch_size(q, extras)
    if q.is_cuda:
        index, dtype = q.get_device(), q.dtype
        _devices.open_gpu(index)
        stream = _devices.current_stream(index)
        q, k, v = in_aligned_chunks(q), in_aligned_chunks(k), in_aligned_chunks(v)
        value_padding = -value_head_size % CHANNEL_STEP
        head_size += -head_size % CHANNEL_STEP
        value_head_size += value_padding
        if not uncounted:
            suite = "forward" if extras is None else _suite_for(extras)
            scoring = (alibi_slopes, attn_mask, softmax_scale, softcap, causal, window_left, window_right)
            tiling = choices.tiling_for(forward, suite, index, q, k, v, scoring, extras)
        more: tuple[int, ...] = ()
        if extras is not None:
            query_length, key_length, more = _sizes_for_the_planner(q, k, extras)
        sizes = (batch, query_length, key_length, heads, key_heads, head_size, value_head_size)
        workspace_bytes = native.forward_workspace(
            index, _FAR_DTYPES[dtype], *sizes, causal, window_left, window_right, tiling, *more
        )
        if workspace_bytes:
            workspace = q.new_empty(workspace_bytes // 4, dtype=torch.float32)
    else:
        q, k, v = with_dense_channels(q), with_dense_channels(k), with_dense_channels(v)
        threads = torch.get_num_threads()

    if alibi_slopes is not None or attn_mask is not None:
        slopes, mask = native_biases(alibi_slopes, attn_mask, batch, q, k)
    out, lse = new_out(q, v), new_lse(q) if return_lse else ABSENT
    arguments = (q, k, v, slopes, mask, softmax_scale, softcap, causal, window_left, window_right, out, lse, workspace)
    if extras is None:
        _forward_out(*arguments, tiling, stream, threads, uncounted)
    else:
        _extended_forward_out(*arguments, lse_remainder, *native_extras(extras), tiling, stream, threads, uncounted)
    if value_padding:
        out = out[..., :-value_padding].clone(memory_format=torch.contiguous_format)
    return out, lse


def _suite_for(extras: Extras) -> str:
    if extras.block_table is not None:
        return "paged"
    arrays = (extras.dropout_seed, extras.query_offsets, extras.key_starts, extras.key_lengths, extras.key_batches)
    return "forward" if all(array is None for array in arrays) else "sequences"


def _sizes_for_the_planner(q: torch.Tensor, k: torch.Tensor, extras: Extras) -> tuple[int, int, tuple[int, ...]]:
    """Return the query and key lengths that the C op will give the core, and forward_workspace's optional arguments."""
    room, page_size = cache_room(k, extras.block_table), 0 if extras.block_table is None else k.shape[1]
    if extras.query_offsets is None:
        return q.shape[1], room, (extras.splits, page_size)
    most_keys, total_keys = (min(extras.most_keys, room), 0) if page_size else (extras.most_keys, k.shape[1])
    return extras.most_queries, most_keys, (extras.splits, page_size, True, q.shape[1], total_keys)

"""Appending to a KV cache on checked arguments: lay the new tokens out and call the C op."""

import torch

from flash_attn_rocm._native import devices
from flash_attn_rocm._native.layout import ABSENT, dense_or_absent, with_dense_channels
from flash_attn_rocm._native.options import Extras, NewTokens, Scoring, has_no_heads, native_cache_indices
from flash_attn_rocm._selection import self_check

_append_out = torch.ops.flash_attn_rocm.append_out.default
_CHECKED_HEAD_SIZES = (44, 27)  # One kernel serves them all.


def append(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    scoring: Scoring,
    extras: Extras,
    new: NewTokens,
    uncounted: bool = False,
) -> torch.Tensor:
    """Write the new tokens into the caches themselves. Return q, rotated if there is a rotary table."""
    if has_no_heads(q, extras):
        return q.new_empty(q.shape)
    stream, threads = 0, 0
    if q.is_cuda:
        index = q.get_device()
        devices.open_gpu(index)
        stream = devices.current_stream(index)
        if not uncounted:
            self_check.guard(append, index, q.dtype, *_CHECKED_HEAD_SIZES, suite="append")
    else:
        threads = torch.get_num_threads()

    rotated_q = ABSENT if new.rotary_cos is None else q.new_empty(q.shape)
    _append_out(
        *(with_dense_channels(q), k_cache, v_cache, with_dense_channels(new.new_k), with_dense_channels(new.new_v)),
        *(dense_or_absent(new.rotary_cos), dense_or_absent(new.rotary_sin), new.rotary_interleaved, rotated_q),
        *(scoring.causal, scoring.window_left, scoring.window_right, *native_cache_indices(extras)),
        *(extras.appended_keys, stream, threads, uncounted),
    )
    torch.autograd.graph.increment_version((k_cache, v_cache))  # An op registered through the C shim does not.
    return q if new.rotary_cos is None else rotated_q

"""The forward pass on checked arguments: lay the tensors out, allocate with torch, call the C op."""

import torch

from flash_attn_rocm._native import devices
from flash_attn_rocm._native.layout import (
    ABSENT,
    CHANNEL_STEP,
    TOKEN_MAJOR,
    in_aligned_chunks,
    new_lse,
    new_out,
    with_dense_channels,
)
from flash_attn_rocm._native.options import Extras, batch_size, has_no_heads, native_biases, native_extras
from flash_attn_rocm._passes import replay
from flash_attn_rocm._passes.workspace import new_workspace
from flash_attn_rocm._selection import choices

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
    remainders: tuple[torch.Tensor, torch.Tensor] = (ABSENT, ABSENT),
    tiling: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the LSE; without `return_lse`, the second is a shared empty tensor.

    An `uncounted` call is itself part of a check: it is neither guarded nor tuned, but takes `tiling`, and
    kernel_calls() leaves it out. `remainders`, from new_remainders, are filled if given, which needs `extras`.

    Small calls are bound by this function's time, so it reads few attributes of tensors: each costs 0.1 microseconds.
    """
    order = TOKEN_MAJOR if extras is None else extras.out_order
    if has_no_heads(q, extras):
        return new_out(q, v, order).zero_(), new_lse(q).fill_(torch.inf) if return_lse else ABSENT
    if extras is not None and extras.dropout_seed is not None and not uncounted:
        replay.note_dropout()

    slopes = mask = workspace = ABSENT
    stream = threads = value_padding = 0
    if q.is_cuda:
        index = q.get_device()
        devices.open_gpu(index)
        stream = devices.current_stream(index)
        value_padding = -v.shape[3] % CHANNEL_STEP
        q, k, v = in_aligned_chunks(q), in_aligned_chunks(k), in_aligned_chunks(v)
        if not uncounted:
            suite = "forward" if extras is None else _suite_for(extras)
            scoring = (alibi_slopes, attn_mask, softmax_scale, softcap, causal, window_left, window_right)
            tiling = choices.tiling_for(forward, suite, index, q, k, v, scoring, extras)
        workspace = new_workspace(False, q, k, v, causal, window_left, window_right, extras, tiling)
    else:
        q, k, v = with_dense_channels(q), with_dense_channels(k), with_dense_channels(v)
        threads = torch.get_num_threads()

    if alibi_slopes is not None or attn_mask is not None:
        batch = q.shape[0] if extras is None else batch_size(q, extras)
        slopes, mask = native_biases(alibi_slopes, attn_mask, batch, q, k)
    out, lse = new_out(q, v, order), new_lse(q) if return_lse else ABSENT
    arguments = (q, k, v, slopes, mask, softmax_scale, softcap, causal, window_left, window_right, out, lse, workspace)
    if extras is None:
        _forward_out(*arguments, tiling, stream, threads, uncounted)
    else:
        _extended_forward_out(*arguments, *remainders, *native_extras(extras), tiling, stream, threads, uncounted)
    if value_padding:
        unpadded = out[..., :-value_padding]
        out = new_out(q, unpadded, order).copy_(unpadded)
    return out, lse


def _suite_for(extras: Extras) -> str:
    if extras.block_table is not None:
        return "paged"
    arrays = (extras.dropout_seed, extras.query_offsets, extras.key_starts, extras.key_lengths, extras.key_batches)
    return "forward" if all(array is None for array in arrays) else "sequences"

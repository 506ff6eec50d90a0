"""The backward pass on checked arguments: lay the tensors out, allocate with torch, call the C op."""

from collections.abc import Sequence

import torch

from flash_attn_rocm._native import devices
from flash_attn_rocm._native.layout import (
    ABSENT,
    dense_or_absent,
    in_aligned_chunks,
    new_remainders,
    with_dense_channels,
)
from flash_attn_rocm._native.options import Extras, Scoring, batch_size, has_no_heads, native_biases, native_extras
from flash_attn_rocm._passes.forward import forward
from flash_attn_rocm._passes.workspace import new_workspace
from flash_attn_rocm._selection import choices, loop

_backward_out = torch.ops.flash_attn_rocm.backward_out.default


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    extras: Extras,
    out: torch.Tensor,
    lse: torch.Tensor,
    remainders: Sequence[torch.Tensor | None],
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
    uncounted: bool = False,
    tiling: int = 0,
) -> None:
    """Overwrite `gradients`, which are shaped like q, k and v. `uncounted` and `tiling` are as in the forward pass."""
    if has_no_heads(q, extras):
        for gradient in gradients:
            gradient.zero_()
        return
    lay_out = in_aligned_chunks if q.is_cuda else with_dense_channels
    q, k, v, out, out_gradient, *written = map(lay_out, (q, k, v, out, out_gradient, *gradients))
    workspace, stream, threads = ABSENT, 0, 0
    if q.is_cuda:
        index = q.get_device()
        devices.open_gpu(index)
        stream = devices.current_stream(index)
        if not uncounted:
            tiling = choices.tiling_for(run_both_passes, "backward", index, q, k, v, scoring, extras)
        workspace = new_workspace(
            True, q, k, v, scoring.causal, scoring.window_left, scoring.window_right, extras, tiling
        )
    else:
        threads = torch.get_num_threads()

    _backward_out(
        *(q, k, v, *native_biases(scoring.alibi_slopes, scoring.attn_mask, batch_size(q, extras), q, k), *scoring[2:]),
        *(out, lse.contiguous(), *map(dense_or_absent, remainders), out_gradient, dense_or_absent(lse_gradient)),
        *(*written, workspace, *native_extras(extras), tiling, stream, threads, uncounted),
    )
    for gradient, result in zip(gradients, written, strict=True):
        if result is not gradient:
            gradient.copy_(result[..., : gradient.shape[3]])


def run_both_passes(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    extras: Extras,
    out_gradient: torch.Tensor,
    tiling: int = 0,
) -> list[torch.Tensor]:
    """Return the gradients of q, k and v, for the check on first use."""
    remainders = new_remainders(q, v, True)
    out, lse = forward(q, k, v, *scoring, True, True, extras, remainders, loop.default_tiling() if q.is_cuda else 0)
    gradients = [x.new_empty(x.shape) for x in (q, k, v)]
    backward(q, k, v, scoring, extras, out, lse, remainders, out_gradient, None, gradients, True, tiling)
    return gradients

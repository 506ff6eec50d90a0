"""Cross-entropy in fp32 that never holds an fp32 copy of all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from flash_attn_rocm._compat.norms import widened
from flash_attn_rocm._functions import checks

from ...utils.distributed import all_gather_raw

_LOGITS_PER_CHUNK = 2**24


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: "distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the part of it that is `lse_square_scale * lse ** 2`, which has no gradient.

    Args:
        logits: [rows, classes]. They are multiplied by `logit_scale` first.
        labels: [rows]. A row whose label is `ignore_index` has a loss of 0.
        precomputed_lse: [rows], the log-sum-exp of the logits as given. It saves a pass if `logit_scale` is 1.
        inplace_backward: Write the gradient over the logits.
        process_group: Its ranks hold equal shares of the classes, in order, and all get the whole loss.
    """
    if logits.ndim != 2:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it must be [rows, classes]")
    for name, tensor in (("labels", labels), ("precomputed_lse", precomputed_lse)):
        if tensor is not None and tensor.shape != logits.shape[:1]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({logits.shape[0]},)")
    if labels.is_floating_point():
        raise TypeError(f"labels has dtype {labels.dtype}; it must hold integers")
    options = (
        checks.finite_float("label_smoothing", label_smoothing, 0.0, 1.0),
        checks.finite_float("logit_scale", logit_scale),
        checks.finite_float("lse_square_scale", lse_square_scale),
        *(ignore_index, inplace_backward, process_group),
    )
    return CrossEntropyLoss.apply(logits, labels, precomputed_lse, *options)  # type: ignore[no-any-return, no-untyped-call]


def _chunks(logits: Tensor, *per_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _LOGITS_PER_CHUNK // max(1, logits.shape[1]))
    return zip(*(tensor.split(rows) for tensor in (logits, *per_row)), strict=True)


class CrossEntropyLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        precomputed_lse: Tensor | None = None,
        smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        ignore_index: int = -100,
        inplace_backward: bool = False,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> tuple[Tensor, Tensor]:
        rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
        share = logits.shape[1]
        ignored = labels == ignore_index
        stray = ~ignored & ((labels < 0) | (labels >= share * ranks))
        if labels.is_cpu and stray.any():
            raise IndexError(
                f"labels holds {labels[stray][0]}; each must be from 0 to {share * ranks - 1}, or {ignore_index}"
            )
        columns = (labels.long() - rank * share)[:, None]
        is_here = (columns >= 0) & (columns < share)
        columns = columns.clamp(0, share - 1)

        # The loss is the LSE less the mean of the logits under the smoothed labels.
        mean = widened(logits.gather(1, columns)).where(is_here, 0)[:, 0] * ((1 - smoothing) * logit_scale)
        if smoothing:
            sums = torch.cat([widened(x).sum(1) for (x,) in _chunks(logits)])
            mean += sums * (smoothing * logit_scale / (share * ranks))
        if precomputed_lse is not None and logit_scale == 1:
            lse = widened(precomputed_lse)
        else:
            lse = torch.cat([(widened(x) * logit_scale).logsumexp(1) for (x,) in _chunks(logits)])
        if process_group is not None:
            lses, means = all_gather_raw(torch.stack((lse, mean))[None], process_group)[0].unbind(1)
            lse, mean = lses.logsumexp(0), means.sum(0)
        lse = lse.masked_fill(stray, torch.nan)  # A GPU could raise only after a wait.

        z_losses = (lse_square_scale * lse.square()).masked_fill(ignored, 0)
        ctx.mark_non_differentiable(z_losses)
        ctx.save_for_backward(logits, lse[:, None], ignored[:, None], columns, is_here)
        ctx.options = smoothing, share * ranks, logit_scale, lse_square_scale, inplace_backward
        return (lse - mean + z_losses).masked_fill(ignored, 0), z_losses

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("cross_entropy_loss has no second derivatives; create_graph must be False")
        logits, *per_row = ctx.saved_tensors
        smoothing, classes, logit_scale, lse_square_scale, inplace_backward = ctx.options
        # The layer before may have saved the logits, and then autograd rightly objects to this change.
        gradients = logits.detach() if inplace_backward else torch.empty_like(logits)
        for x, target, factor, lse, ignored, columns, is_here in _chunks(
            logits, gradients, loss_gradients[:, None] * logit_scale, *per_row
        ):
            slopes = (widened(x) * logit_scale).sub_(lse).exp_().mul_(1 + 2 * lse_square_scale * lse)
            slopes.scatter_add_(1, columns, is_here.to(slopes.dtype) * (smoothing - 1)).sub_(smoothing / classes)
            target.copy_(slopes.mul_(factor).masked_fill_(ignored, 0))
        return gradients, *[None] * 8

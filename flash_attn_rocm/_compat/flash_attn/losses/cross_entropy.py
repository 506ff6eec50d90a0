"""The loss as a module."""

import torch
from torch import Tensor

from ..ops.triton.cross_entropy import cross_entropy_loss


class CrossEntropyLoss(torch.nn.Module):
    """cross_entropy_loss, reduced. A mean is over the rows that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise NotImplementedError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
        self.ignore_index, self.reduction, self.return_z_loss = ignore_index, reduction, return_z_loss
        self.label_smoothing, self.logit_scale, self.lse_square_scale = label_smoothing, logit_scale, lse_square_scale
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        loss, z_loss = cross_entropy_loss(
            *(input, target, precomputed_lse, self.label_smoothing, self.logit_scale, self.lse_square_scale),
            *(self.ignore_index, self.inplace_backward, self.process_group),
        )
        if self.reduction != "none":
            rows = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / rows, z_loss.sum() / rows
        return (loss, z_loss) if self.return_z_loss else loss

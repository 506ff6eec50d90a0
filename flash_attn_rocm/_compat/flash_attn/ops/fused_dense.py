"""Linear layers and a two-layer MLP. PyTorch picks the matrix kernels, so `heuristic` has nothing to choose."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from flash_attn_rocm._compat.applied import applied

from .activations import gelu_fwd, sqrelu_fwd

_ACTIVATIONS: dict[str, Any] = {"gelu_approx": gelu_fwd, "relu": torch.relu, "sqrelu": sqrelu_fwd}


def _refuse_group(process_group: object) -> None:
    if process_group is not None:
        raise NotImplementedError("process_group is given; these layers have no tensor parallelism, so it must be None")


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: object = None,
    sequence_parallel: bool = True,
) -> Any:
    _refuse_group(process_group)
    out = functional.linear(x, weight, bias)
    return (out, x) if return_residual else out


class FusedDense(torch.nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: object = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: int | str = 0,
    process_group: object = None,
    sequence_parallel: bool = True,
) -> Any:
    """With a `checkpoint_lvl`, or without `save_pre_act`, the backward pass computes the hidden layer again."""
    _refuse_group(process_group)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {', '.join(_ACTIVATIONS)}")

    def layers(x: Tensor) -> Tensor:
        return functional.linear(_ACTIVATIONS[activation](functional.linear(x, weight1, bias1)), weight2, bias2)

    recomputes = torch.is_grad_enabled() and (checkpoint_lvl or not save_pre_act)
    out = checkpoint(layers, x, use_reentrant=False) if recomputes else layers(x)
    return (out, x) if return_residual else out


def _mlp_by_layer(x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, *others: Any) -> Any:
    return fused_mlp_func(x, weight1, weight2, bias1, *others)


FusedDenseFunc, FusedMLPFunc = applied(fused_dense_func), applied(_mlp_by_layer)


class FusedMLP(torch.nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        self.fc1 = torch.nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = torch.nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: object = None) -> Any:
        return fused_mlp_func(
            *(x, self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias, self.activation, True),
            *(self.return_residual, self.checkpoint_lvl, self.heuristic, process_group),
        )

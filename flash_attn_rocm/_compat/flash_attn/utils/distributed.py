"""Collectives along the first axis. The `_raw` forms return (result, handle) and have no gradient."""

from __future__ import annotations  # Some Windows builds of torch have no ProcessGroup.

from typing import Any

import torch
from torch import Tensor, distributed

from flash_attn_rocm._compat.applied import applied


def all_gather_raw(
    input_: Tensor, process_group: distributed.ProcessGroup, async_op: bool = False
) -> tuple[Tensor, Any]:
    whole = input_.new_empty(len(input_) * distributed.get_world_size(process_group), *input_.shape[1:])
    return whole, distributed.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(
    input_: Tensor, process_group: distributed.ProcessGroup, async_op: bool = False
) -> tuple[Tensor, Any]:
    ranks = distributed.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"input_ has {len(input_)} rows; that must be a multiple of the group's {ranks} ranks")
    share = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return share, distributed.reduce_scatter_tensor(share, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(
    input_: Tensor, process_group: distributed.ProcessGroup, async_op: bool = False
) -> tuple[Tensor, Any]:
    """A contiguous input is overwritten."""
    total = input_.contiguous()
    return total, distributed.all_reduce(total, group=process_group, async_op=async_op)


# Each rank goes on to the same loss from a sum, so a sum's gradient passes as it is.
_ADJOINTS = {all_gather_raw: reduce_scatter_raw, reduce_scatter_raw: all_gather_raw, all_reduce_raw: None}


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, raw: Any, group: distributed.ProcessGroup) -> Any:
        ctx.adjoint, ctx.group = _ADJOINTS[raw], group
        return raw(x, group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.adjoint is None else ctx.adjoint(gradient, ctx.group)[0], None, None


_apply: Any = _Collective.apply


def all_gather(input_: Tensor, process_group: distributed.ProcessGroup) -> Any:
    return _apply(input_, all_gather_raw, process_group)


def reduce_scatter(input_: Tensor, process_group: distributed.ProcessGroup) -> Any:
    return _apply(input_, reduce_scatter_raw, process_group)


def all_reduce(input_: Tensor, process_group: distributed.ProcessGroup) -> Any:
    return _apply(input_, all_reduce_raw, process_group)


AllGatherFunc, ReduceScatterFunc, AllReduceFunc = applied(all_gather), applied(reduce_scatter), applied(all_reduce)


def _marked(model: torch.nn.Module, mark: str) -> list[torch.nn.Parameter]:
    """By name, since every rank must take them in one order."""
    return [value for _, value in sorted(model.named_parameters()) if getattr(value, mark, False)]


def sync_shared_params(model: torch.nn.Module, process_group: distributed.ProcessGroup) -> None:
    """Copy the parameters marked `_shared_params` from the group's first rank to the others."""
    for parameter in _marked(model, "_shared_params"):
        distributed.broadcast(parameter.detach(), group=process_group, group_src=0)


def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: distributed.ProcessGroup) -> None:
    """Sum the gradients of the parameters marked `_sequence_parallel` over the group."""
    for parameter in _marked(model, "_sequence_parallel"):
        distributed.all_reduce(parameter.grad, group=process_group)


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """Return a rank's share when `dim` is dealt out in turn, `multiple_of` at a time."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of

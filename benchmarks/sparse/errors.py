"""The error of sparse attention against exact attention, on layers from any source."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

import flash_attn_rocm
from benchmarks.sparse.results import Errors, PictureError
from flash_attn_rocm._cli.bench import kernels, report

Layer = Sequence[torch.Tensor]  # q, k and v as flash_attn_func takes them, for the default scale.


def measure(
    pictures: Iterable[tuple[str, Iterable[Layer]]], keeps: Sequence[float], data: str, int8: bool = False
) -> Errors:
    """Each picture has a name and its layers, which may come one at a time. `data` describes them for the caption."""
    rows, device = [], None
    for picture, layers in pictures:
        by_layer = []
        for q, k, v in layers:
            device = q.device
            by_layer.append(list(_of_layer(q, k, v, keeps, int8)))
        if not by_layer:
            raise ValueError(f"{picture} has no layers")
        for keep, found in zip(keeps, zip(*by_layer, strict=True), strict=True):
            errors, ran_exact = zip(*found, strict=True)
            if not all(map(math.isfinite, errors)):
                raise ValueError(f"{picture}: at keep {keep:g} the layers' errors are {errors}")
            rows.append(PictureError(picture, keep, list(errors), sum(ran_exact)))
    if device is None:
        raise ValueError("there are no pictures")
    return Errors(data, report.describe(device), rows)


@torch.no_grad()
def _of_layer(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keeps: Sequence[float], int8: bool
) -> Iterator[tuple[float, bool]]:
    """For each keep, the error over all rows and heads, and whether the call ran exact."""
    exact = flash_attn_rocm.flash_attn_func(q, k, v).double()
    for keep in keeps:
        with kernels.recorded() as ran:
            out = flash_attn_rocm.sparse_attn_func(q, k, v, keep=keep, int8=int8)
        yield float((out - exact).norm() / exact.norm()), not kernels.any_sparse(ran)

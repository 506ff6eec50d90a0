"""The rivals other than SDPA: the packages that are installed, and attention in slices."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Attention = Callable[..., Tensor]  # Of q, k and v. All four are [batch, tokens, heads, head_size].

_SLICE_BYTES = 2**28  # Of scores. The softmax needs as much again.


@functools.cache
def _installed(package: str, name: str) -> Attention | None:
    """Our own stand-ins for these packages are no rivals."""
    try:
        function: Attention = getattr(importlib.import_module(package), name)
        return None if function.__module__.startswith("flash_attn_rocm.") else function
    except Exception as error:  # These fail in many ways on a GPU that they were not built for.
        if not (isinstance(error, ModuleNotFoundError) and error.name == package):
            print(f"{package} is installed but unusable: {error}", end="\n\n")
        return None


def flash_attentions(causal: bool) -> Iterator[tuple[str, Attention]]:
    for package in ("flash_attn", "aiter"):
        if function := _installed(package, "flash_attn_func"):
            yield package, functools.partial(function, causal=causal)


def of_comfyui(mask: Tensor | None) -> Iterator[tuple[str, Attention]]:
    """They get the arguments that ComfyUI gives them, so none is causal or groups its heads."""
    if kitchen := _installed("comfy_kitchen", "int8_attention"):
        yield "comfy-kitchen", functools.partial(_heads_first, functools.partial(kitchen, attn_mask=mask))
    if sage := _installed("sageattention", "sageattn"):
        yield "sageattention", functools.partial(_sage, sage, mask)
    yield "sliced", functools.partial(_heads_first, functools.partial(_sliced, mask))


def _heads_first(function: Attention, *inputs: Tensor) -> Tensor:
    return function(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _sage(sageattn: Attention, mask: Tensor | None, *inputs: Tensor) -> Tensor:
    if mask is not None and "attn_mask" not in inspect.signature(sageattn).parameters:
        raise RuntimeError("not tried: it would ignore the mask")
    masked = {} if mask is None else {"attn_mask": mask}
    # With smooth_k, version 1 overwrites k, which the other contenders share.
    return sageattn(*inputs, tensor_layout="NHD", smooth_k=False, **masked)


def _sliced(mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Two matrix products and a softmax for each slice of the queries, head-major. The mask is added."""
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    out = q.new_empty(batch, heads, queries, v.shape[3])
    dtype = q.dtype if q.is_cuda else torch.float32  # Most CPUs have no 16-bit products.
    q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
    step = max(1, _SLICE_BYTES // (batch * heads * keys * dtype.itemsize))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = (q[:, :, rows] * size**-0.5) @ k.mT
        if mask is not None:
            scores += mask.expand(batch, heads, queries, keys)[:, :, rows]
        out[:, :, rows] = scores.softmax(-1) @ v
        del scores  # Before the next slice's are made.
    return out

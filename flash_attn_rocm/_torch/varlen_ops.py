"""The private ops behind torch.nn.attention.varlen, whose arguments grow from one torch to the next.

Each has one kernel for all devices. So one for the CPU and for GPUs overrides nothing, and may be registered before
that module, which takes seconds to import, has defined the op. ATen's own flash ops, which also serve SDPA and nested
tensors, stay as they are.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

FORWARD, FORWARD_INTO, BACKWARD = "_varlen_attn", "_varlen_attn_out", "_varlen_attn_backward"

# It takes the op's arguments by name, less the last ones that have their defaults. NotImplemented leaves it to torch.
Kernel = Callable[..., Any]


class Replacement:
    """The kernels are in force until `remove()`, or until this is collected."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self.library: torch.library.Library | None = torch.library.Library("torch_attn", "IMPL")
        for name, kernel in kernels.items():
            for key in ("CPU", "CUDA"):
                self.library.impl(name, functools.partial(_call, name, kernel), key, with_keyset=True)

    def remove(self) -> None:
        if self.library is not None:
            self.library._destroy()
            self.library = None


def _op(name: str) -> Any:
    return getattr(torch.ops.torch_attn, name).default


@functools.cache
def _argument_names(name: str) -> list[str]:
    return [argument.name for argument in _op(name)._schema.arguments]


def _call(name: str, kernel: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    result = kernel(**dict(zip(_argument_names(name), args, strict=False)), **kwargs)
    if result is NotImplemented:  # Any device that we leave alone still has torch's kernel.
        return torch.library.get_kernel(_op(name), "XPU").call_boxed(keys, *args, **kwargs)
    return result


@functools.cache
def has_padded_lse() -> bool:
    """Whether compiled code expects the LSE as [batch, heads, max_q], as it does in ROCm's torch 2.11."""
    tokens, offsets = torch.empty(1, 1, 8, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    return bool(_op(FORWARD)(tokens, tokens, tokens, offsets, offsets, 1, 1)[1].ndim == 3)

from collections.abc import Sequence
from typing import Any

import torch

from flash_attn_rocm._native.options import Options
from flash_attn_rocm._native.passes import Chooser, Results

def bind(objects: object, /) -> None:
    """Take the attributes that csrc/python/bound.h lists, and open the CPU."""

def leave_torch_threads() -> None:
    """Make the CPU back end start threads of its own from now on. No call may be running."""

def open_gpu(index: int, target: str, multiprocessors: int, code_object_directory: bytes, /) -> None:
    """Let the passes run on torch's device `index`."""

def forward(q: Any, k: Any, v: Any, options: Options, choose: Chooser, flags: int, new: object = None, /) -> Results:
    """Append the `new` tokens, if any, and attend. Like the other passes, it is memory-safe for any arguments.

    A RefusedError means that nothing was written. Before it allocates, each pass calls `choose(use, sizes, mask)`:

        use    (the pass, the GPU's index or -1, dtype, both head sizes, the features needed, FOR_GRADIENTS or 0)
        sizes  (batch, heads, key heads, queries, keys, the keys that k has room for)
        mask   (its number of axes, and its strides along the heads, queries and keys: 0 where it is broadcast)

    That returns (tiling, stream, threads, whether the call is uncounted, the output's order or -1), or raises. A sixth
    element settles a call that asks for 8 bits if they are faster, and is a value of Options.int8.
    """

def backward(
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    choose: Chooser,
    flags: int,
    results: Results,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
    /,
) -> torch.Tensor | None:
    """Overwrite the gradients of q, k and v. With sinks, return each row's share of their gradient."""

def append(q: Any, k: Any, v: Any, options: Options, choose: Chooser, new: object, /) -> torch.Tensor | None:
    """Return the rotated queries, if there is a rotary table."""

def kernel_calls(index: int, /) -> tuple[str, int] | None:
    """Return the name and the call count of the index-th kernel used so far, or None past the last."""

def share_counts(owner: object, address: int, size: int, /) -> None:
    """Also count each kernel's calls in the table at `address`, which `owner` keeps mapped. Call it once at most."""

def add_shared_count(name: str, /) -> None:
    """Add one to that name in the table, if there is one."""

"""Loads torch, then the C extension. Every failure is an ImportError, the only one that ComfyUI survives."""

import functools
import itertools
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

from flash_attn_rocm._machine import PACKAGE, advice, build_info, checkout


class RefusedError(RuntimeError):
    """The extension cannot take a call as it is, and has written nothing."""


def _objects_to_bind() -> object:
    from flash_attn_rocm._native import options

    return SimpleNamespace(
        **{kind.__name__.capitalize(): kind for kind in (float, int, bool, tuple, list)},
        RefusedError=RefusedError,
        Tensor=torch.Tensor,
        Parameter=torch.nn.Parameter,
        true_=True,
        none=None,
        empty_like=torch.empty_like,
        new_empty=torch.Tensor.new_empty,
        new_empty_strided=torch.Tensor.new_empty_strided,
        new_floats=functools.partial(torch.Tensor.new_empty, dtype=torch.float32),
        dtypes=(torch.float16, torch.bfloat16, torch.float32, torch.bool, torch.int32, torch.int64),
        option_names=options.NAMES,
        option_defaults=options.DEFAULTS,
    )


def _refuse_truncated(module: Path) -> None:
    """Linux would map a module that a full disk cut short, and then kill the process. Windows refuses it itself."""
    with module.open("rb") as file:
        sections_offset, section_bytes, sections = struct.unpack("<40xQ10xHH", file.read(62))
    if module.stat().st_size < sections_offset + section_bytes * sections:
        raise OSError(f"{module} is cut short")


if checkout.is_unbuilt():
    raise ImportError(
        f"flash_attn_rocm was imported from its source folder, {checkout.SOURCE_FOLDER}, and is neither built there "
        'nor installed for this Python. In that folder, run "python -m pip install ." (add -e to work on the source).'
    )

try:
    import torch
except Exception as error:
    _cure = build_info.for_failed_torch(str(error))
    raise ImportError(
        f"flash_attn_rocm needs PyTorch 2.7 or later, and importing it failed: {error}. {_cure}"
    ) from error

try:
    for _module in PACKAGE.glob("_C.*so"):
        _refuse_truncated(_module)
    import flash_attn_rocm._C as native  # noqa: N811

    if torch.__version__ < "2.7":
        raise ImportError("2.7 or later is needed")
    native.bind(_objects_to_bind())
except Exception as error:
    _cure = advice.for_blocked_file(str(error)) or build_info.describe()
    raise ImportError(
        f"flash_attn_rocm cannot load its extension under torch {torch.__version__}: {error}. {_cure}"
    ) from error

if sys.platform != "win32":  # A fork leaves the threads of torch's pool behind, and GNU OpenMP would wait for them.
    os.register_at_fork(after_in_child=native.leave_torch_threads)

__all__ = ["RefusedError", "kernel_calls", "native"]


def kernel_calls() -> dict[str, int]:
    """Return how often each kernel has been called in this process, by names like `gfx1100/forward_plain_fp16_d128`.

    A captured graph counts once, at capture.
    """
    loaded = filter(None, itertools.takewhile(bool, map(native.kernel_calls, itertools.count())))
    return {name: calls for name, calls in loaded if calls}

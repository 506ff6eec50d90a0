"""What torch knows about a GPU, handed to the extension on the GPU's first use."""

import functools
import os

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import PACKAGE, build_info
from flash_attn_rocm._machine import advice as _advice
from flash_attn_rocm._machine import gpus as _gpus
from flash_attn_rocm._native.extension import native

CODE_OBJECTS = PACKAGE / "code_objects"


@functools.cache
def open_gpu(index: int) -> None:
    """Prepare torch's GPU `index`, or raise an error that says why it cannot be used."""
    gpu = _gpus.describe(index)
    where = f"q is on cuda:{index} ({gpu.name}, {gpu.target})"
    if advice := _advice.for_zluda(gpu):
        raise RuntimeError(f"{where}. {advice}")
    if not (CODE_OBJECTS / gpu.target).is_dir():
        raise RuntimeError(_explain_absence(where, gpu))
    native.open_gpu(index, gpu.target, gpu.multiprocessors, os.fsencode(CODE_OBJECTS))


def _explain_absence(where: str, gpu: _advice.Gpu) -> str:
    gpus = _gpus.visible()
    is_smaller = any(other.multiprocessors > gpu.multiprocessors for other in gpus)
    other_gpu = f"{advice} " if is_smaller and (advice := _advice.for_smaller_gpus(gpus)) else ""
    if not manifest.family_of(gpu.target):
        return (
            f"{where}, which flash_attn_rocm does not support. {other_gpu}It supports the CPU, "
            f"{', '.join(manifest.AMD_TARGETS)}, and NVIDIA's sm_{manifest.OLDEST_NVIDIA} and later."
        )
    return (
        f"{where}, but this installation of flash_attn_rocm has no kernels for it. {other_gpu}{build_info.describe()} "
        f"To add them, run: {build_info.rebuild_command(gpu.target)}"
    )


def current_stream(index: int) -> int:
    """Return the raw handle of torch's current stream, without the microseconds that a Stream object costs."""
    return torch._C._cuda_getCurrentRawStream(index)

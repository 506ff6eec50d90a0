"""What torch knows about a GPU, handed to the extension on the GPU's first use."""

import functools
import os

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import PACKAGE, advice, build_info, gpus
from flash_attn_rocm._native.extension import native

CODE_OBJECTS = PACKAGE / "code_objects"


@functools.cache
def open_gpu(index: int) -> None:
    """Prepare torch's GPU `index`, or raise an error that says why it cannot be used."""
    gpu = gpus.describe(index)
    where = f"q is on cuda:{index} ({gpu.name}, {gpu.target})"
    if cure := advice.for_zluda(gpu):
        raise RuntimeError(f"{where}. {cure}")
    if not (CODE_OBJECTS / gpu.target).is_dir():
        raise RuntimeError(_explain_absence(where, gpu))
    native.open_gpu(index, gpu.target, gpu.multiprocessors, os.fsencode(CODE_OBJECTS))


def _explain_absence(where: str, gpu: advice.Gpu) -> str:
    visible = gpus.visible()
    is_smaller = any(other.multiprocessors > gpu.multiprocessors for other in visible)
    other_gpu = f"{cure} " if is_smaller and (cure := advice.for_smaller_gpus(visible)) else ""
    if not manifest.family_of(gpu.target):
        return (
            f"{where}, which flash_attn_rocm does not support. {other_gpu}It supports the CPU, "
            f"{', '.join(manifest.AMD_TARGETS)}, and NVIDIA's sm_{manifest.OLDEST_NVIDIA} and later."
        )
    return (
        f"{where}, but this installation of flash_attn_rocm has no kernels for it. {other_gpu}{build_info.describe()} "
        f"{build_info.for_missing_kernels(gpu.target)}"
    )

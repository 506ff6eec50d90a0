"""torch's GPUs. This needs no extension, so `doctor` can list them where that does not load."""

import torch

from flash_attn_rocm._machine.advice import Gpu


def describe(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    target = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Gpu(gpu.name, target, gpu.multi_processor_count)


def visible() -> list[Gpu]:
    return [describe(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]

"""A Radeon's kernels and plans on the first NVIDIA GPU, with torch's memory and stream."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import c_api

from build_tools import toolchain
from flash_attn_rocm._native.devices import CODE_OBJECTS
from simulator import build
from simulator.stand_in import GPUS

DEVICE = "cuda:0"
# The others run fp32 with gfx1030's code.
TARGETS = {"fp16": ("gfx1030", "gfx1100", "gfx1201"), "bf16": ("gfx1030", "gfx1100", "gfx1201"), "fp32": ("gfx1030",)}

needed = pytest.mark.skipif(
    not (torch.version.cuda and torch.cuda.is_available() and toolchain.find_nvcc()),
    reason="needs an NVIDIA GPU and nvcc; with both, run pytest tests/hardware",
)


class TorchMemory(contextlib.nullcontext):
    """What c_api.Device needs of tensors that are on the GPU already."""

    torch_device = DEVICE
    address = staticmethod(torch.Tensor.data_ptr)
    finish = staticmethod(torch.cuda.synchronize)

    @property
    def stream(self):
        return torch.cuda.current_stream(DEVICE).cuda_stream


@functools.cache
def machine():
    major, minor = torch.cuda.get_device_capability(DEVICE)
    return build.Nvidia(f"sm_{major}{minor}")


def build_at_once(code_objects, kernels=build.KERNELS):
    """Build each (target, source, dtype, size). On demand, test workers would wait for each other."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda variant: build.code_object(machine(), *variant, kernels=kernels), code_objects))


def open_hopper(multiprocessors):
    """The package's own kernels, planned for a smaller GPU."""
    torch.zeros(1, device=DEVICE)  # Loads the driver.
    return c_api.Device("sm_90", CODE_OBJECTS, None, 0, multiprocessors)


def open_target(target, kernels=build.KERNELS):
    return build.Device(machine(), target, build.hip_on_cuda(), GPUS[target], kernels)

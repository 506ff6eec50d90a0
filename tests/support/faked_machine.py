"""A whole ROCm machine, as far as the integrations and `doctor` look at one. It cannot be undone."""

import shutil

import torch
from simulator import build
from simulator.fake_rocm import FakeRocm
from simulator.stand_in import SimulatedHip


def install(code_objects, target):
    """Give `target` the code object for fp16 at head size 64."""
    (code_objects / target).mkdir(parents=True, exist_ok=True)
    return shutil.copy(build.code_object(build.Host(), target, "forward", "fp16", 64), code_objects / target)


def boot(*targets):
    hip = SimulatedHip()
    for index, target in enumerate(targets):
        hip.plug_in(index, target, 32)
    rocm = FakeRocm(hip)
    torch.cuda.is_available = lambda: bool(targets)
    torch.cuda.device_count = lambda: len(targets)
    torch.cuda.current_device = rocm.current_device
    return rocm

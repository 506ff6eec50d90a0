"""is_available, and how the integrations choose between our kernels and PyTorch on a faked ROCm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.child_pytest import Child
from support.common import on_each_device

from flash_attn_rocm import is_available

ON_ROCM = Child(Path(__file__).with_name("routing_on_rocm.py"))


@on_each_device
def test_a_working_device_is_available(device):
    assert is_available(device) is is_available(torch.device(device)) is True


def test_other_devices_are_not():
    assert is_available() == torch.cuda.is_available()
    assert is_available("meta") is is_available("cuda:99") is is_available(99) is False


def test_a_cpu_whose_kernels_cannot_run_is_not():
    command = [sys.executable, "-c", "import flash_attn_rocm; print(flash_attn_rocm.is_available('cpu'))"]
    assert subprocess.check_output(command, env=os.environ | {"FLASH_ATTN_ROCM_CPU_ISA": "z80"}).strip() == b"False"


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ROCM.names)
def test_routing_on_rocm(tmp_path_factory, name):
    ON_ROCM.check(name, tmp_path_factory)

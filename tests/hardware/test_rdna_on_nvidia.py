"""The RDNA kernel sources on an NVIDIA GPU, with a Radeon's plans: full sizes, and waves that really run at once."""

import contextlib
import sys

import pytest
import torch
from support import c_api_cases, int8_cases
from support.common import kernels_run
from support.hip_runtime import Hip

from flash_attn_rocm._manifest import DTYPES, code_objects

if sys.platform != "linux":
    pytest.skip("needs Linux", allow_module_level=True)

from simulator import build, on_nvidia, probes
from simulator.on_nvidia import DEVICE, TARGETS, TorchMemory

pytestmark = on_nvidia.needed

CODE_OBJECTS = [
    (target, source, dtype, size)
    for target in TARGETS["fp16"]
    for source, dtype, size in code_objects(target)
    if target in TARGETS[dtype]
]
CASES = [case for each in (c_api_cases, int8_cases) for case in (*each.FULL, *each.MEDIUM, *each.OTHER_SMALL)]


@pytest.fixture(scope="module")
def devices(request):
    selected = (item.callspec.params for item in request.session.items if item.function is test_every_kernel)
    on_nvidia.build_at_once([params[name] for name in ("target", "source", "dtype", "size")] for params in selected)
    with contextlib.ExitStack() as stack:
        yield {target: stack.enter_context(on_nvidia.open_target(target)) for target in TARGETS["fp16"]}


def run_and_check(devices, case, dtype, targets):
    for target in targets:
        try:
            first = c_api_cases.run_and_check(devices[target], TorchMemory(), case, dtype)
        except AssertionError as error:
            raise AssertionError(f"{target}: {error}") from error
        second = c_api_cases.run(devices[target], TorchMemory(), case, dtype)
        assert c_api_cases.same_bits(first, second), f"{target}: a second run differs"


@pytest.mark.parametrize("dtype", probes.INPUTS)
@pytest.mark.parametrize("family", ["rdna3", "rdna4"])
def test_wmma_follows_amds_tables(family, dtype):
    registers, expected = (x.to(DEVICE) for x in probes.matrix_registers(family, probes.INPUTS[dtype]))
    torch.cuda.synchronize()
    probes.run(Hip(build.hip_on_cuda()), on_nvidia.machine(), "gfx1100", f"{family}_{dtype}", registers.data_ptr(), 32)
    assert torch.equal(registers, expected)


@pytest.mark.parametrize(("target", "source", "dtype", "size"), CODE_OBJECTS)
def test_every_kernel(devices, target, source, dtype, size):
    with kernels_run() as ran:
        for case in c_api_cases.every_kernel(source, size):
            run_and_check(devices, case, dtype, [target])
    c_api_cases.assert_reached(ran, target, source, dtype, size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy(devices, case, dtype):
    run_and_check(devices, case, dtype, TARGETS[dtype])

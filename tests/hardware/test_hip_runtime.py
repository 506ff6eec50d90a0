"""The installed code objects through the C launcher and a real HIP runtime, on a card or an emulator.

    FLASH_ATTN_ROCM_TEST_HIP_LIBRARY=/opt/rocm/lib/libamdhip64.so pytest tests/hardware/test_hip_runtime.py

It takes the first device (see HIP_VISIBLE_DEVICES) of ROCm 6 or later, and any build of torch.
FLASH_ATTN_ROCM_TEST_HIP_MEDIUM=1 adds the larger cases, which are too slow for an emulator. There, `-k smallest`
reaches every kernel of the manifest at the least cost.
"""

import functools
import os

import pytest
from support import c_api, c_api_cases, int8_cases
from support.c_api_cases import NAMED, Gradients
from support.cases import Case
from support.common import kernels_run
from support.gradient_properties import PROPERTIES
from support.hip_runtime import LIBRARY, Hip, Mirror, needs_library
from support.sequence_cases import PackedCase

from flash_attn_rocm._machine import build_info
from flash_attn_rocm._manifest import DTYPES, code_objects, family_of
from flash_attn_rocm._native import devices

WITH_MEDIUM = os.environ.get("FLASH_ATTN_ROCM_TEST_HIP_MEDIUM") == "1"
CASES = [case for each in (c_api_cases, int8_cases) for case in each.OTHER_SMALL + each.MEDIUM * WITH_MEDIUM]
REPEATS = int(os.environ.get("FLASH_ATTN_ROCM_TEST_HIP_REPEATS", "2"))
VARLEN = PackedCase("varlen", (33, 2), (20, 19), 128, causal=True)

pytestmark = needs_library


@functools.cache
def runtime():
    hip = Hip(LIBRARY)
    hip.wait_without_spinning()
    return hip


def pytest_generate_tests(metafunc):
    if "code_object" in metafunc.fixturenames:
        target = runtime().properties(0)[0].partition(":")[0] if LIBRARY else ""
        metafunc.parametrize("code_object", code_objects(target), ids=lambda each: "{}_{}_d{}".format(*each))


@pytest.fixture(scope="module")
def hip():
    return runtime()


@pytest.fixture(scope="module")
def device(hip):
    with hip.open(0, devices.CODE_OBJECTS) as device:
        if device.target not in build_info.built_targets():
            pytest.fail(f"no kernels for {device.target}; run: {build_info.rebuild_command(device.target)}")
        yield device


@pytest.mark.parametrize("cases_for", [c_api_cases.smallest, c_api_cases.every_kernel], ids=["smallest", "many-tiles"])
def test_every_kernel(hip, device, code_object, cases_for):
    source, dtype, size = code_object
    with kernels_run() as ran:
        for case in cases_for(source, size):
            c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    c_api_cases.assert_reached(ran, device.target, *code_object)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", [VARLEN, Gradients(VARLEN)], ids=str)
def test_the_smallest_varlen_batch(hip, device, case, dtype):
    c_api_cases.run_and_check(device, Mirror(hip), case, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy(hip, device, case, dtype):
    with kernels_run() as ran:
        c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    assert {name.partition("/")[0] for name in ran} <= {device.target}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("check", "case"), PROPERTIES, ids=[str(case) for _, case in PROPERTIES])
def test_gradient_properties(hip, device, check, case, dtype):
    check(case, c_api.DTYPE_NAMED[dtype], "cpu", functools.partial(device.gradients, Mirror(hip)))


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("case", c_api_cases.FAULTS, ids=str)
def test_a_bad_value_leads_no_kernel_out_of_bounds(hip, device, case, dtype):
    c_api_cases.run_with_fault(device, Mirror(hip), case, dtype)


@pytest.mark.parametrize("name", ["outliers", "wide-causal", "split-decode-many", "gradients-packed-dropout"])
def test_a_second_run_changes_no_bit(hip, device, name):
    assert c_api_cases.same_bits(*(c_api_cases.run(device, Mirror(hip), NAMED[name], "fp16") for _ in range(2)))


def test_the_split_backward_pass_writes_only_its_results(hip, device):
    """The output, the LSE and their remainders are inputs here. A race may need many runs to show."""
    queries = 131 if family_of(device.target).unit == "vector" else 67  # More than one step has.
    case = Gradients(Case("split", queries, 37, 96, softcap=3.0, alibi="shared", dropout_p=0.17), splits=2)
    memory = Mirror(hip)
    with kernels_run() as ran:
        first = c_api_cases.run_and_check(device, memory, case, "fp16")
    assert all(any(f"_{entry}_fp16" in name for name in ran) for entry in ("keys_general", "merge"))
    for run in range(REPEATS):
        gradients = c_api_cases.run(device, memory, case, "fp16")
        *results, workspace = memory.changed
        assert [x.data_ptr() for x in results] == [x.data_ptr() for x in gradients], f"run {run} changed an input"
        assert workspace.ndim == 1
        assert c_api_cases.same_bits(first, gradients), f"run {run} differs"

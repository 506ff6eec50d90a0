"""The installed code objects through the C launcher and a real HIP runtime, on a card or an emulator.

    FLASH_ATTN_ROCM_TEST_HIP_LIBRARY=/opt/rocm/lib/libamdhip64.so pytest tests/hardware/test_hip_runtime.py

It takes the first device (see HIP_VISIBLE_DEVICES) of ROCm 6 or later, and any build of torch.
FLASH_ATTN_ROCM_TEST_HIP_MEDIUM=1 adds the larger cases, which are too slow for an emulator. There, `-k tiny` reaches
each kind of kernel at the least cost.
"""

import os
import re

import pytest
from support import c_api_cases
from support.c_api_cases import NAMED, Gradients
from support.cases import Case
from support.common import kernels_run
from support.hip_runtime import Hip, Mirror
from support.sequence_cases import CacheCase, PackedCase

from flash_attn_rocm._machine import build_info
from flash_attn_rocm._manifest import DTYPES, SOURCES, code_objects
from flash_attn_rocm._native import devices

LIBRARY = os.environ.get("FLASH_ATTN_ROCM_TEST_HIP_LIBRARY")
CASES = c_api_cases.OTHER_SMALL + (
    c_api_cases.MEDIUM if os.environ.get("FLASH_ATTN_ROCM_TEST_HIP_MEDIUM") == "1" else ()
)
_OPTIONS = {"softcap": 3.0, "alibi": "shared", "causal": True, "dropout_p": 0.17}
_PACKED = PackedCase("packed", (33, 2), (20, 19), 128, causal=True)
# Each with the entries that it reaches on a matrix unit. 35 rows are just more than a decode tile holds.
TINY = {
    Case("plain", 35, 139, 128): ["forward_plain"],
    Case("key-mask", 35, 75, 128, mask=("bias", "k")): ["forward_key_mask"],
    Case("general", 35, 41, 128, **_OPTIONS): ["forward_general"],
    Case("decode", 1, 171, 128): ["forward_decode", "forward_merge"],
    _PACKED: ["forward_plain"],
    Case("wide-plain", 35, 41, 512): ["wide_plain"],
    Case("wide-general", 35, 41, 512, **_OPTIONS): ["wide_general"],
    CacheCase("paged-rows", 35, (41,), 128, page_size=16, causal=True): ["forward_paged"],
    CacheCase("paged-append", 1, (31,), 128, page_size=16, appended=2, rotary_size=32): [
        "append_general",
        "forward_paged_decode",
    ],
    CacheCase("cache-append", 1, (19,), 128, appended=1, leftpad=(3,), entries=(1,)): [
        "append_general",
        "forward_decode",
    ],
    Gradients(Case("plain", 19, 37, 128)): ["backward_deltas", "backward_queries_plain", "backward_keys_plain"],
    Gradients(Case("general", 19, 37, 128, **_OPTIONS)): ["backward_queries_general", "backward_keys_general"],
    Gradients(Case("d32", 19, 37, 32, heads=2, key_heads=1)): ["backward_queries_plain", "backward_keys_plain"],
    Gradients(Case("plain", 131, 19, 128), 2): ["backward_keys_plain", "backward_merge"],
    Gradients(Case("general", 131, 133, 128, **_OPTIONS), 2): ["backward_keys_general", "backward_merge"],
    Gradients(_PACKED): ["backward_queries_plain", "backward_keys_plain"],
}
BLOCKING_SYNC = 4  # hipDeviceScheduleBlockingSync

pytestmark = pytest.mark.skipif(not LIBRARY, reason="needs HIP; set FLASH_ATTN_ROCM_TEST_HIP_LIBRARY to its library")


@pytest.fixture(scope="module")
def hip():
    hip = Hip(LIBRARY)
    hip.call("hipSetDeviceFlags", BLOCKING_SYNC)  # Waiting by spinning would take a core from an emulator.
    return hip


@pytest.fixture(scope="module")
def device(hip):
    with hip.open(0, devices.CODE_OBJECTS) as device:
        if device.target not in build_info.built_targets():
            pytest.fail(f"no kernels for {device.target}; run: {build_info.rebuild_command(device.target)}")
        yield device


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", TINY, ids=str)
def test_tiny(hip, device, case, dtype):
    with kernels_run() as ran:
        c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    expected = TINY[case]
    if ("forward", dtype, 128) not in code_objects(device.target):  # The vector kernels have fewer entries.
        expected = [re.sub("plain|key_mask", "general", entry) for entry in expected]
        expected = [
            re.sub("forward|wide", "vector", entry).replace("backward", "vector_backward") for entry in expected
        ]
    assert {f"{device.target}/{entry}" for entry in expected} <= {name.partition(f"_{dtype}_")[0] for name in ran}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy(hip, device, case, dtype):
    with kernels_run() as ran:
        c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    assert {name.partition("/")[0] for name in ran} <= {device.target}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("source", "size"), [(source, size) for source in SOURCES for size in SOURCES[source].head_sizes]
)
def test_every_kernel(hip, device, source, size, dtype):
    if (source, dtype, size) not in code_objects(device.target):
        pytest.skip("this GPU has no such code object")
    with kernels_run() as ran:
        for case in c_api_cases.every_kernel(source, size):
            c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    assert c_api_cases.of_source(ran, source) == device.kernels_in(source, dtype, size)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("case", c_api_cases.FAULTS, ids=str)
def test_a_bad_value_leads_no_kernel_out_of_bounds(hip, device, case, dtype):
    c_api_cases.run_with_fault(device, Mirror(hip), case, dtype)


@pytest.mark.parametrize("name", ["outliers", "wide-causal", "split-decode-many", "gradients-packed-dropout"])
def test_a_second_run_changes_no_bit(hip, device, name):
    assert c_api_cases.same_bits(*(c_api_cases.run(device, Mirror(hip), NAMED[name], "fp16") for _ in range(2)))

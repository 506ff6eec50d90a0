"""Hopper's own loops, planned for a few multiprocessors: small cases then get large tiles, and many to a workgroup."""

import sys

import pytest
import torch
from support import c_api_cases
from support.c_api_cases import HOPPER_MULTIPROCESSORS, Gradients
from support.cases import Case
from support.common import IS_HOPPER, kernels_run
from support.sequence_cases import CacheCase

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._manifest import HALF_DTYPES, code_objects
from flash_attn_rocm._selection.loop import shared_loop

if sys.platform != "linux":
    pytest.skip("needs Linux", allow_module_level=True)

from simulator.on_nvidia import TorchMemory, open_hopper

pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU; on one, run pytest -k hopper")

_SHAPES = (
    Case("single-steps", 900, 50, heads=3),
    Case("single-steps-d256", 900, 50, 256, heads=3),
    Case("packed-heads", 45, 300, 128, batch=2, heads=32, key_heads=1, causal=True),
    Case("half-packed-heads", 77, 300, 80, heads=12, key_heads=2, window_size=(140, 9), layout="sliced"),
    Case("decode", 2, 1300, 128, batch=3, heads=12, key_heads=3, causal=True),
    Case("shared-with-empty-pieces", 2100, 2000, causal=True, layout="sliced"),
    Case("shared-padding", 150, 4000, 96, mask=("lowest_padding", "k")),
    Case("scores-around-the-fold", 190, 700, heads=2, softmax_scale=12.0),
)
_HALF_EMPTY = CacheCase("mostly-empty-cache", 16, (700,), 128, heads=8, key_heads=2, spare=20000, causal=True)
CASES = (_HALF_EMPTY, *c_api_cases.OTHER_SMALL, *c_api_cases.MEDIUM, *_SHAPES, *map(Gradients, _SHAPES[:6]))

# Each has one key head.
FEW_ROWS = (
    Case("most-rows", 1, 5001, 128, heads=16, key_heads=1),
    Case("most-tokens", 16, 2100, 256, causal=True),
    Case("more-queries-than-keys", 9, 5, causal=True),
    Case("two-sided-window", 5, 9000, 96, heads=3, key_heads=1, window_size=(4500, 2), layout="sliced"),
    Case("narrow", 1, 700, 24, value_head_size=8),
    Case("peaked", 1, 4700, 128, heads=5, key_heads=1, softmax_scale=12.0),
    CacheCase("empty", 2, (0,), spare=9000),
    CacheCase("left-padded", 1, (5000,), 160, heads=2, key_heads=1, leftpad=(37,), appended=1),
    CacheCase("many-page-lookups", 1, (40001,), 128, heads=4, key_heads=1, page_size=16),
    CacheCase("paged-window", 3, (9000,), heads=2, key_heads=1, page_size=80, window_size=(4990, 0)),
)


def is_plain(case):
    case = c_api_cases.forward_of(case)
    return not (case.alibi or case.softcap or case.dropout_p or max(c_api_cases.sizes(case)) > 256)


def run_twice(device, case, dtype):
    first = c_api_cases.run_and_check(device, TorchMemory(), case, dtype)
    assert c_api_cases.same_bits(first, c_api_cases.run(device, TorchMemory(), case, dtype))


@pytest.mark.parametrize(("source", "dtype", "size"), [x for x in code_objects("sm_90") if x[0].startswith("hopper")])
def test_every_kernel(source, dtype, size):
    with open_hopper(HOPPER_MULTIPROCESSORS[source]) as device, kernels_run() as ran:
        for case in c_api_cases.every_kernel(source, size):
            run_twice(device, case, dtype)
    c_api_cases.assert_reached(ran, device.target, source, dtype, size)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("case", list(filter(is_plain, CASES)), ids=str)
def test_accuracy(case, dtype):
    for multiprocessors in (1, 7, 132):
        with open_hopper(multiprocessors) as device:
            run_twice(device, case, dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("case", FEW_ROWS, ids=str)
def test_clusters_of_every_size(case, dtype):
    for multiprocessors in (2, 4, 6, 7, 8, 10, 132):
        with open_hopper(multiprocessors) as device, kernels_run() as ran:
            run_twice(device, case, dtype)
        assert {"hopper_cluster" in name for name in c_api_cases.of_source(ran, "hopper_cluster")} == {True}


def test_the_shared_loop_can_be_chosen():
    def sources():
        q = torch.randn(1, 300, 2, 64, device="cuda", dtype=torch.float16, requires_grad=True)
        with kernels_run() as ran:
            flash_attn_func(q, q, q).sum().backward()
        return {name.partition("_")[2].partition("_")[0] for name in ran}

    assert sources() == {"90/hopper"}
    with shared_loop():
        assert sources() == {"90/forward", "90/backward"}

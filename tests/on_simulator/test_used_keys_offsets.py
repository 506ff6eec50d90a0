"""The GPU kernels on the offsets into which seqused_k is turned."""

import dataclasses
import sys
from unittest import mock

import pytest
import torch
from support.hip_runtime import Mirror
from support.rules import ExpectedGradients
from support.sequence_cases import PackedCase, in_slots

from flash_attn_rocm._functions import used_keys
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._passes import ops

if sys.platform != "linux":
    pytest.skip("the lane simulator needs Linux", allow_module_level=True)

from simulator.stand_in import SimulatedHip

CASE = PackedCase("used", (20, 0, 23, 4), (40, 9, 23, 0), 32, heads=2, key_heads=1, causal=True, spare=(3, 2))
on_two_loops = pytest.mark.parametrize(("target", "dtype"), [("gfx1100", torch.float16), ("gfx1030", torch.float32)])


def with_plain_offsets(tensors, options):
    options = dict(options)
    given = Options(
        query_offsets=options["cu_seqlens_q"],
        key_offsets=options["cu_seqlens_k"],
        block_table=options.get("block_table"),
    )
    with mock.patch.object(ops, "is_traced", return_value=True):  # As on a GPU, nothing may read the counts.
        served = used_keys.first(given, tensors[1], options.pop("seqused_k"))
    return tensors, options | {"cu_seqlens_q": served.query_offsets, "cu_seqlens_k": served.key_offsets}


@on_two_loops
def test_unused_keys_get_zero_gradients(target, dtype):
    tensors, options, places = in_slots(CASE, dtype)
    hip, seeds = SimulatedHip(), CASE.result_gradients(dtype)
    with hip.open_target(target) as device:
        dq, dk, dv = device.gradients(Mirror(hip), *with_plain_offsets(tensors, options), *seeds)
    CASE.expect(ExpectedGradients, dtype, "cpu", *seeds).check((dq, dk[places], dv[places]))
    assert not torch.stack((dk, dv))[:, tensors[1].isnan()].any()


@on_two_loops
@pytest.mark.parametrize("count", [-1, 97, 2**31 - 1])
@pytest.mark.parametrize("case", [CASE, dataclasses.replace(CASE, name="paged", page_size=16)], ids=str)
def test_a_count_out_of_range_spoils_its_sequence_alone(target, dtype, case, count):
    tensors, options, _ = in_slots(case, dtype)
    hip = SimulatedHip()
    with hip.open_target(target) as device:
        expected, lse = device.attention(Mirror(hip), *with_plain_offsets(tensors, options))
        case.check(expected, lse, dtype)
        for sequence, rows in ((0, slice(3, 23)), (2, slice(23, 46))):
            counts = options["seqused_k"].index_fill(0, torch.tensor(sequence), count)
            out, _ = device.attention(Mirror(hip), *with_plain_offsets(tensors, options | {"seqused_k": counts}))
            spoilt = expected.clone()
            spoilt[rows] = torch.nan
            torch.testing.assert_close(out, spoilt, rtol=0, atol=0, equal_nan=True)

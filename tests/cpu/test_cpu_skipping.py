"""The CPU back end leaves out what masks hide, and gives the same results.

A weight of 0 times NaN is NaN, so a NaN in v shows whether its tile was computed.
"""

import pytest
import torch
from support import torch_api
from support.cases import BLOCK_MASKS, Case
from support.rules import Expected, ExpectedGradients

from flash_attn_rocm import flash_attn_func

pytestmark = pytest.mark.usefixtures("each_isa")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def check_both_passes(case, dtype, **masks):
    tensors, options = case.inputs(dtype)
    options, seeds = options | masks, case.result_gradients(dtype)
    Expected(*tensors, **options).check(*torch_api.attention(case, tensors, options))
    gradients = torch_api.gradients(case, tensors, options, *seeds)
    ExpectedGradients(*tensors, *seeds, **options).check(gradients)


def both_passes(case, tensors, options):
    seeds = case.result_gradients(tensors[0].dtype)
    return *torch_api.attention(case, tensors, options), *torch_api.gradients(case, tensors, options, *seeds)


@pytest.mark.parametrize("case", [case for case in BLOCK_MASKS if case.head_size <= 256], ids=str)
def test_block_masked_results_do_not_depend_on_the_thread_count(case, assert_same_for_any_threads):
    assert_same_for_any_threads(lambda: both_passes(case, *case.inputs(torch.bfloat16)))


@pytest.mark.parametrize("queries", [1, 192])
def test_a_head_computes_only_its_own_blocks(queries):
    """Of the two heads that share k and v, only the first sees the block that holds NaN."""
    case = Case("two-heads", queries, 300, 40, heads=2, key_heads=1 if queries > 1 else 2)
    (q, k, v), options = case.inputs(torch.float32)
    options["block_mask"] = torch.tensor([[[1, 1, 0, 1, 1]], [[1, 0, 1, 0, 1]]], dtype=torch.bool)
    clean = both_passes(case, (q, k, v), options)
    k[:, 64:128] = v[:, 64:128] = torch.nan
    out, _, dq, *_ = both_passes(case, (q, k, v), options)
    assert out[:, :, 0].isnan().all()
    assert torch.equal(out[:, :, 1], clean[0][:, :, 1])
    assert torch.equal(dq[:, :, 1], clean[2][:, :, 1])


HIDING = [False, -torch.inf, "lowest", -1e4]


def as_mask(visible, hiding, dtype):
    if hiding is False:
        return visible
    value = torch.finfo(dtype).min if hiding == "lowest" else hiding
    return torch.full(visible.shape, -0.0, dtype=dtype).masked_fill(~visible, value)


@pytest.mark.parametrize("hiding", ["bool", "lowest"])
def test_masked_results_do_not_depend_on_the_thread_count(hiding, assert_same_for_any_threads):
    """Under the window some rows see only hidden keys, and so need the tiles that their neighbours skip."""
    case = Case("threads", 401, 500, 40, heads=2, key_heads=1, window_size=(150, 7), mask=(f"{hiding}_tiles", "qk"))
    tensors, options = case.inputs(torch.bfloat16)
    assert_same_for_any_threads(lambda: both_passes(case, tensors, options))


@each_dtype
@pytest.mark.parametrize("hiding", HIDING, ids=str)
@pytest.mark.parametrize("by_row", [True, False])
def test_hidden_tiles_are_not_computed(by_row, hiding, dtype):
    """The last 64 rows do not see the first and the last 192 keys. If the mask varies by row, the others do."""
    case = Case("ends", 128, 576, 40, heads=2, key_heads=2)
    (q, k, v), options = case.inputs(dtype)
    middle = torch.arange(576) // 192 == 1
    options["attn_mask"] = as_mask(middle | (torch.arange(128)[:, None] < 64) if by_row else middle, hiding, dtype)
    clean = both_passes(case, (q, k, v), options)
    v[:, ~middle] = torch.nan
    out, _, dq, *_ = both_passes(case, (q, k, v), options)
    assert torch.equal(out[:, 64:], clean[0][:, 64:])
    assert torch.equal(dq[:, 64:], clean[2][:, 64:])
    assert out[:, :64].isnan().all() == by_row


def test_a_few_rows_do_not_compute_hidden_keys():
    (q, k, v), _ = Case("few-rows", 2, 200, 40).inputs(torch.float32)
    mask = torch.arange(200) < torch.tensor([[70], [96]])
    clean = flash_attn_func(q, k, v, attn_mask=mask)
    v[:, 96:] = torch.nan
    assert torch.equal(flash_attn_func(q, k, v, attn_mask=mask), clean)


@pytest.mark.parametrize("hiding", HIDING, ids=str)
@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("place", [(0, 96), (63, 191), (69, 202)], ids=str)
def test_one_element_makes_a_tile_count(place, kept, hiding):
    case = Case("one-element", 70, 203, 24)
    visible = (torch.arange(203) < 96).repeat(70, 1) | kept
    visible[place] = not kept
    check_both_passes(case, torch.float32, attn_mask=as_mask(visible, hiding, torch.float32))


@each_dtype
def test_a_row_of_the_lowest_value_among_others_averages_v(dtype):
    case = Case("lowest", 70, 400, 24)
    visible = (torch.arange(400) // 96 == 1).repeat(70, 1)
    visible[37] = False
    mask = as_mask(visible, "lowest", dtype)
    check_both_passes(case, dtype, attn_mask=mask)
    (q, k, v), _ = case.inputs(dtype)
    torch.testing.assert_close(flash_attn_func(q, k, v, attn_mask=mask)[:, 37], v.mean(1))


@pytest.mark.parametrize("cause", ["query", "key", "negative-scale", "negative-slope"])
def test_a_score_can_outweigh_a_faint_bias(cause):
    """Row 5 gives all its weight to key 0, despite a bias of -2000."""
    case = Case("outweighed", 40, 288, 16, heads=1, key_heads=1)
    (q, k, v), options = case.inputs(torch.float32)
    options["attn_mask"] = as_mask(torch.arange(288).expand(40, 288) >= 192, -2000.0, torch.float32)
    if cause == "negative-slope":
        options["alibi_slopes"] = torch.tensor([-30.0])
    else:
        q[..., 0] = k[..., 0] = 0
        q[0, 5, 0, 0], k[0, 0, 0, 0] = {"query": (4000, 4), "key": (4, 4000), "negative-scale": (-128, 128)}[cause]
        options["softmax_scale"] = -0.25 if cause == "negative-scale" else 0.25
    out, *_, dv = both_passes(case, (q, k, v), options)
    torch.testing.assert_close(out[:, 5], v[:, 0])
    assert dv[:, 0].abs().max() > 0.1


def test_a_nan_key_under_a_finite_bias_still_spoils_its_rows():
    (q, k, v), _ = Case("nan", 40, 288, 16).inputs(torch.float32)
    k[:, 200] = torch.nan
    assert flash_attn_func(q, k, v, attn_mask=as_mask(torch.arange(288) < 96, "lowest", q.dtype)).isnan().all()

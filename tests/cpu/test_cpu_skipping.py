"""The CPU back end leaves out what masks hide, and gives the same results.

A weight of 0 times NaN is NaN, so a NaN in v shows whether its tile was computed.
"""

import pytest
import torch
from support import torch_api
from support.cases import Case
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


def random_blocks(case, axes):
    sizes = {"b": case.batch, "h": case.heads, "q": -(-case.queries // 64), "k": -(-case.keys // 64), "1": 1}
    shape = [sizes[axis] for axis in axes]
    return torch.rand(shape[::-1], generator=torch.Generator().manual_seed(2)).permute(*range(len(shape))[::-1]) < 0.55


BLOCK_CASES = [
    (Case("plain", 200, 333, 40, batch=2, heads=2, key_heads=2), "bhqk"),
    (Case("shared-by-a-group", 150, 333, 40, heads=6, key_heads=2, causal=True), "qk"),
    (Case("each-of-a-group", 213, 280, 40, heads=6, key_heads=2, causal=True, alibi="per_batch"), "hqk"),
    (Case("window", 300, 300, 24, heads=2, key_heads=1, window_size=(90, 31), dropout_p=0.2), "hqk"),
    (Case("with-a-mask", 140, 270, 40, batch=2, heads=4, key_heads=2, mask=("bias_padding", "bhqk")), "b1qk"),
    (Case("with-a-key-mask", 140, 270, 40, batch=2, heads=2, key_heads=1, mask=("bias_padding", "b11k")), "h1k"),
    (Case("whole-rows", 270, 130, 40, heads=2, key_heads=1, softcap=5.0), "hq1"),
    (Case("split-keys", 9, 1700, 40, heads=3, key_heads=1), "hqk"),
    (Case("few-rows", 3, 1700, 40, batch=2, heads=6, key_heads=2, causal=True, dropout_p=0.2), "bhqk"),
    (Case("few-rows-with-a-mask", 2, 333, 40, heads=2, key_heads=2, mask=("bias_padding", "qk")), "hqk"),
]


@each_dtype
@pytest.mark.parametrize(("case", "axes"), BLOCK_CASES, ids=str)
def test_a_block_mask_is_exact(case, axes, dtype):
    check_both_passes(case, dtype, block_mask=random_blocks(case, axes))


@pytest.mark.parametrize(("case", "axes"), BLOCK_CASES, ids=str)
def test_block_masked_results_do_not_depend_on_the_thread_count(case, axes, assert_same_for_any_threads):
    tensors, options = case.inputs(torch.bfloat16)
    assert_same_for_any_threads(lambda: both_passes(case, tensors, options | {"block_mask": random_blocks(case, axes)}))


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

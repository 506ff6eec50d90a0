import pytest
import torch
from support.common import kernels_run, on_each_device

from flash_attn_rocm import flash_attn_func, flash_attn_with_kvcache
from flash_attn_rocm._manifest import SOURCES
from flash_attn_rocm.integrations.tally import describe


@pytest.mark.parametrize(
    ("kernels", "fallbacks", "line"),
    [
        ({}, {}, "no attention call ran on our kernels; none went to PyTorch"),
        ({"cpu/a": 0}, {"dtype": 0}, "no attention call ran on our kernels; none went to PyTorch"),
        ({"cpu/a": 1}, {}, "1 attention call ran on the CPU (a: 1); none went to PyTorch"),
        (
            {"cpu/a": 2, "gfx1100/a": 60, "gfx1100/b": 1140},
            {"dtype": 1, "head size": 2},
            (
                "1200 attention calls ran on gfx1100 (b: 1140, a: 60); 2 attention calls ran on the CPU (a: 2); "
                "3 went to PyTorch (head size: 2, dtype: 1)"
            ),
        ),
        (
            {f"gfx1030/k{n}": n for n in range(1, 8)},
            {},
            "28 attention calls ran on gfx1030 (k7: 7, k6: 6, k5: 5, k4: 4, 3 others: 6); none went to PyTorch",
        ),
    ],
)
def test_line(kernels, fallbacks, line):
    assert describe(kernels, fallbacks) == line


def test_a_pass_of_several_kernels_counts_once():
    names = "forward_key_mask forward_merge backward_deltas backward_queries_plain backward_keys_plain append_general"
    line = describe({f"gfx1100/{name}_fp16_d64": 5 for name in names.split()}, {})
    assert line.startswith("10 attention calls ran on gfx1100 (backward_queries_plain_fp16_d64: 5, forward_key_mask")


@pytest.mark.parametrize(
    "names",
    [
        "survey_cells survey_reaches survey_visits int8_centres int8_quantise int8_masked",
        " ".join(f"sparse_{entry.name}" for entry in SOURCES["sparse"].entries),
    ],
    ids=["int8", "sparse"],
)
def test_stages_that_prepare_do_not_count(names):
    assert describe({f"gfx1100/{name}_fp16_d64": 5 for name in names.split()}, {}).startswith("5 attention calls")


@on_each_device
def test_real_passes_count_once(device):
    q, k = (torch.ones(1, tokens, 1, 64, dtype=torch.float16, device=device) for tokens in (1, 5000))
    with kernels_run() as ran:
        flash_attn_with_kvcache(q, k, k.clone(), q, q, cache_seqlens=4000, num_splits=4)
        flash_attn_func(k.requires_grad_(), q, q).sum().backward()
    assert describe(ran, {}).startswith("3 attention calls ran on ")

"""What the CPU back end promises beyond accuracy, for gradients, varlen batches and KV caches."""

import re

import pytest
import torch
from support import torch_api
from support.cases import Case
from support.sequence_cases import CacheCase, PackedCase

from flash_attn_rocm import flash_attn_varlen_func, flash_attn_with_kvcache


# One thread takes a head whole, and more cut it up.
@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case("one-head", 333, 401, 72, heads=3, key_heads=1, window_size=(150, 7), dropout_p=0.2),
        Case("several-row-blocks", 601, 450, 136, value_head_size=40, causal=True, softcap=4.0),
        Case("key-mask", 200, 401, 40, batch=2, mask=("bias_padding", "b11k"), lse_gradient=True),
        PackedCase("one-long", (9, 500, 0, 70), (30, 450, 5, 0), 40, heads=2, key_heads=1, causal=True),
    ],
    ids=str,
)
def test_gradients_do_not_depend_on_the_thread_count(case, dtype, assert_same_for_any_threads):
    arguments = (case, *case.inputs(dtype), *case.result_gradients(dtype))
    assert_same_for_any_threads(lambda: torch_api.gradients(*arguments))


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    "case",
    [
        PackedCase("every-method", (1, 300, 0, 20, 2), (2500, 300, 9, 1500, 40), heads=4, key_heads=2, dropout_p=0.2),
        CacheCase("step", 1, (3000, 0, 900), heads=6, key_heads=3, appended=1, page_size=16, rotary_size=32),
        CacheCase("chunk", 200, (90, 7), heads=4, key_heads=2, appended=200, causal=True, rotary_size=64),
    ],
    ids=str,
)
def test_ragged_results_do_not_depend_on_the_thread_count(case, assert_same_for_any_threads):

    def results_and_caches():
        tensors, options = case.inputs(torch.float32)
        return *torch_api.attention(case, tensors, options), *tensors[1:]

    assert_same_for_any_threads(results_and_caches)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("cu_seqlens_q", 0, -1), "cu_seqlens_q[0] is -1; it must be from 0 to 119"),
        (("cu_seqlens_q", 2, 39), "cu_seqlens_q[2] is 39; it must be from 40 to 119"),
        (("cu_seqlens_k", 3, 120), "cu_seqlens_k[3] is 120; it must be from 110 to 119"),
    ],
)
def test_a_bad_offset_is_named(fault, message):
    tensors, options = PackedCase("bad", (40, 70, 9), (70, 40, 9), 8, fault=fault).inputs(torch.float32)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        flash_attn_varlen_func(*tensors, **options)


def test_a_sequence_that_outgrows_its_pages_is_named():
    case = PackedCase("bad", (4, 7), (30, 9), 8, page_size=16, fault=("cu_seqlens_k", 2, 79))
    tensors, options = case.inputs(torch.float32)
    with pytest.raises(RuntimeError, match="gives sequence 1 a length of 49; block_table has room for 48"):
        flash_attn_varlen_func(*tensors, **options)


@pytest.mark.parametrize(
    ("fields", "fault", "message"),
    [
        ({}, ("cache_seqlens", 1, 98), "cache_seqlens[1] is 98; it must be from 0 to 97"),
        ({"leftpad": (3, 0)}, ("cache_leftpad", 1, 50), "cache_leftpad[1] is 50; it must be from 0 to 49"),
        ({"entries": (1, 0)}, ("cache_batch_idx", 1, 3), "cache_batch_idx[1] is 3; it must be from 0 to 2"),
        ({"page_size": 16}, ("block_table", (1, 0), -1), "block_table[1, 0] is -1; it must be from 0 to 11"),
        (
            {"page_size": 16, "window_size": (0, 0)},  # The page is written, though no query sees it.
            ("block_table", (1, 2), 12),
            "block_table[1, 2] is 12; it must be from 0 to 11",
        ),
    ],
)
def test_a_bad_cache_value_is_named_before_any_entry_is_appended_to(fields, fault, message):
    tensors, options = CacheCase("bad", 1, (90, 47), 8, appended=2, fault=fault, **fields).inputs(torch.float32)
    before = [x.clone() for x in tensors]
    with pytest.raises(RuntimeError, match=re.escape(message)):
        flash_attn_with_kvcache(*tensors, **options)
    assert all(map(torch.equal, tensors, before))


def test_a_query_may_not_be_rotated_beyond_the_table():
    case = CacheCase("rotary", 9, (3, 20), 8, appended=1, spare=0, rotary_size=8, causal=True)
    tensors, options = case.inputs(torch.float32)

    def with_positions(count):
        return options | {name: options[name][:count] for name in ("rotary_cos", "rotary_sin")}

    with pytest.raises(RuntimeError, match=r"cache_seqlens\[1\] is 20, .* position 28; .* have 28 positions"):
        flash_attn_with_kvcache(*tensors, **with_positions(28))
    assert tensors[1][0, 3].isnan().all()
    assert flash_attn_with_kvcache(*tensors, **with_positions(29)).isfinite().all()


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_behind_the_window_may_be_freed(queries):
    case = CacheCase("freed", queries, (230 + queries,), page_size=16, window_size=(21, 0))
    tensors, options = case.inputs(torch.bfloat16)
    expected = flash_attn_with_kvcache(*tensors, **options)
    options["block_table"][0, : (230 - 21) // 16] = 2**31 - 1
    assert torch.equal(flash_attn_with_kvcache(*tensors, **options), expected)


@pytest.mark.usefixtures("each_isa")
def test_rows_without_keys_add_nothing_to_gradients(assert_same_for_any_threads):
    case = Case("empty-rows", 75, 40, 24, causal=True, lse_gradient=True)
    (tensors, options), (of_out, of_lse) = case.inputs(torch.bfloat16), case.result_gradients(torch.bfloat16)
    clean = torch_api.gradients(case, tensors, options, of_out, of_lse)
    tensors[0][:, :35] = of_out[:, :35] = of_lse[..., :35] = torch.nan
    assert all(map(torch.equal, torch_api.gradients(case, tensors, options, of_out, of_lse), clean))

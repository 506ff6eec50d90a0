"""The way around torch's dispatcher: which calls take it, and that the others lose nothing by it."""

import functools
import gc
import math
import sys

import pytest
import torch
from support.cases import Case
from support.common import at_once, kernels_run, on_each_device
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_rocm as far
from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._native import passes
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._native.passes import WANTS_LSE
from flash_attn_rocm._passes import direct
from flash_attn_rocm._selection import loop
from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations.comfyui.attention import ModelOverride

PLAIN = Case("plain", 20, 30, batch=2, heads=4, key_heads=2)
FLOAT32_MAX = torch.finfo(torch.float32).max


def with_each_replaced(replace):
    tensors, _ = PLAIN.inputs(torch.float32)
    return [[replace(x) if x is chosen else x for x in tensors] for chosen in tensors]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        PLAIN,
        Case("split", 1, 3000, heads=4, key_heads=2),
        Case("options", 40, 90, 40, value_head_size=24, softcap=9.0, window_size=(7, 3), layout="bhnd"),
        Case("views", 70, 70, batch=2, heads=2, causal=True, layout="mixed"),
    ],
    ids=str,
)
def test_it_gives_the_ops_bits(device, dtype, case):
    tensors, options = case.inputs(dtype, device)[0], Options(0.2, case.causal, case.window_size, case.softcap)
    with kernels_run() as ran:
        found = direct.attend(*tensors, options, WANTS_LSE)
    with kernels_run() as ran_by_the_op:
        by_the_op = torch.ops.flash_attn_rocm.forward(*tensors, False, *options)
    torch.testing.assert_close(found[:2], by_the_op[:2], rtol=0, atol=0, check_stride=True)
    assert ran == ran_by_the_op


def calls_as_programs_make_them(device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 32, 4, 16, device=device).half()
    heads_first, merged, flat = (
        [change(x) for x in (q, k, v)]
        for change in (lambda x: x.transpose(1, 2), lambda x: x.flatten(2), lambda x: x.flatten(0, 1))
    )
    mask, slopes = torch.rand(2, 1, 32, 32, device=device) < 0.8, torch.rand(4, device=device)
    offsets, lengths, table = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 9, 64], [5, 20], [[1], [0]])
    )
    cos, sin = torch.rand(2, 32, 4, device=device).half()
    sdpa, comfyui = far.scaled_dot_product_attention, functools.partial(ModelOverride(None), pytest.fail)

    def decode(**options):
        caches = k.clone(), v.clone()
        return far.flash_attn_with_kvcache(q[:, :1], *caches, **options), *caches

    def train(attend, *inputs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        return torch.autograd.grad(attend(*leaves).sum(), leaves)

    def under(context, attend, *inputs):
        with context:
            return attend(*inputs)

    new = {"k": k[:, :1], "v": v[:, :1], "rotary_cos": cos, "rotary_sin": sin}
    varlen = functools.partial(
        far.flash_attn_varlen_func, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=55, max_seqlen_k=55
    )
    return {
        "decode": lambda: far.flash_attn_func(q[:, :1], k[:, :9], v[:, :9], causal=True),
        "options": lambda: far.flash_attn_func(q, k, v, 0, 1, False, [3, 4], 9, slopes, False, True, attn_mask=mask),
        "stacked": lambda: far.flash_attn_qkvpacked_func(torch.stack((q, k, v), 2)),
        "default-device": lambda: under(torch.device(device), far.flash_attn_func, q, k, v),
        "varlen": lambda: varlen(*flat, causal=True, return_attn_probs=True),
        "cache": lambda: decode(cache_seqlens=lengths),
        "cache-append": lambda: decode(cache_seqlens=lengths, **new),
        "cache-one-length": lambda: decode(cache_seqlens=7, causal=True, window_size=(9, 0), **new),
        "cache-pages": lambda: decode(cache_seqlens=11, block_table=table, **new),
        "cache-spare-entries": lambda: far.flash_attn_with_kvcache(q[:1], k, v, return_softmax_lse=True),
        "sdpa": lambda: sdpa(*heads_first),
        "sdpa-head-major": lambda: sdpa(q, k, v, is_causal=True),
        "sdpa-sequence-first": lambda: sdpa(*(x.permute(1, 2, 0, 3) for x in (q, k, v))),
        "sdpa-mask": lambda: sdpa(*heads_first, mask),
        "sdpa-top-left": lambda: sdpa(heads_first[0][:, :, :5], *heads_first[1:], is_causal=True),
        "sdpa-grouped": lambda: sdpa(heads_first[0], *(x[:, :2] for x in heads_first[1:]), enable_gqa=True),
        "sdpa-autocast": lambda: under(torch.autocast(device, torch.float16), sdpa, q.float(), k, v),
        "comfyui": lambda: comfyui(*merged, 4, mask[:, 0]),
        "comfyui-heads-first": lambda: comfyui(*heads_first, 4, skip_reshape=True, skip_output_reshape=True),
        "train": lambda: train(far.flash_attn_func, q, k, v),
        "train-stacked": lambda: train(far.flash_attn_kvpacked_func, q, torch.stack((k, v), 2)),
        "train-varlen": lambda: train(varlen, *flat),
        "train-sdpa": lambda: train(functools.partial(sdpa, attn_mask=mask), *heads_first),
        "train-comfyui": lambda: train(functools.partial(comfyui, heads=4), *merged),
    }


@on_each_device
@pytest.mark.parametrize("name", calls_as_programs_make_them("cpu"))
def test_the_calls_that_programs_make_go_straight_to_the_marshaller(device, name, monkeypatch):
    """They give what the checked way gives, in the same layout."""
    call = calls_as_programs_make_them(device)[name]
    with monkeypatch.context() as patch:
        patch.setattr(private, "is_watched", lambda: True)
        expected = call()
    call()  # The check on first use takes the checked way, and the two ways may need different checks.
    monkeypatch.setattr(passes, "_call", pytest.fail)
    found = call()
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-9 if "cache" in name else 0)
    if isinstance(found, torch.Tensor):
        assert [step for step, n in zip(found.stride(), found.shape, strict=True) if n > 1] == [
            step for step, n in zip(expected.stride(), found.shape, strict=True) if n > 1
        ]
        assert found._base is None


@pytest.mark.parametrize("attend", [flash_attn_func, far.scaled_dot_product_attention])
def test_a_checkpoint_may_recompute_by_the_other_way(attend):
    """With as many heads as tokens, autograd could not tell if one way saved its tensors in other axes."""
    leaves = torch.randn(3, 2, 4, 4, 8).requires_grad_().unbind()
    expected = torch.autograd.grad(attend(*leaves).square().sum(), leaves)
    with FlopCounterMode(display=False):
        out = checkpoint(attend, *leaves, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), leaves), expected, rtol=0, atol=0)


def test_a_call_keeps_no_reference():
    calls = calls_as_programs_make_them("cpu")
    x = torch.ones(1, 2, 2, 8)
    calls["refused"] = lambda: flash_attn_func(x, x, x.mT.contiguous().mT, window_size=(1, 1))
    held = (x, torch.float16, torch.float32, passes.RefusedError)

    def counts():
        for call in [*calls.values()] * 20:
            call()
        sys._clear_type_cache()  # It keeps the names of attributes alive, and takes thousands of calls to fill.
        gc.collect()
        return [
            *map(sys.getrefcount, held),
            sum(type(each) is torch.Tensor for each in gc.get_objects()),
        ], sys.getallocatedblocks()

    counts()
    (before, blocks_before), (after, blocks_after) = counts(), counts()
    assert after == before
    assert blocks_after - blocks_before < 20  # Less than one for each time that any call ran.


def test_a_negated_view_keeps_its_sign():
    for tensors in with_each_replaced(torch._neg_view):
        assert torch.equal(flash_attn_func(*tensors), flash_attn_func(*(x.resolve_neg() for x in tensors)))


@pytest.mark.parametrize(
    "without_memory",
    [
        lambda x: torch._efficientzerotensor((2, *x.shape))[1],
        lambda x: torch._to_functional_tensor(torch.stack([x, x])[1]),
    ],
    ids=["zeros", "functional"],
)
def test_an_offset_into_no_memory_is_not_an_address(without_memory):
    for tensors in with_each_replaced(without_memory):
        assert direct.attend(*tensors, Options()) is None


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: torch.nested.nested_tensor(list(x))],
    ids=["coo", "csr", "nested"],
)
def test_another_layout_is_refused_without_a_word_from_libtorch(convert, capfd):
    for tensors in with_each_replaced(convert):
        with pytest.raises(TypeError, match="it must be dense"):
            flash_attn_func(*tensors)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "options",
    [{"softcap": 1e-60}, {"softcap": -1e-60}, {"softmax_scale": math.nextafter(FLOAT32_MAX, math.inf)}],
    ids=str,
)
def test_a_bad_number_that_fp32_would_round_to_a_good_one(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        flash_attn_func(*PLAIN.inputs(torch.float32)[0], **options)


def test_a_declined_iterator_is_not_used_up():
    tensors, _ = PLAIN.inputs(torch.float32)
    expected = flash_attn_func(*tensors, window_size=(3, 1))
    assert torch.equal(flash_attn_func(*tensors, window_size=iter((3, 1))), expected)


def test_a_function_mode_sees_the_op():
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, (tensors, _) = [], PLAIN.inputs(torch.float32)
    with Recorder():
        flash_attn_func(*tensors)
    assert torch.ops.flash_attn_rocm.forward.default in seen


# ---- The choice of loop. tests/fake_rocm/rocm_branch.py follows it to the launch. ----


@pytest.fixture
def set_loop(monkeypatch):
    loop._from_variable.cache_clear()
    yield lambda value: monkeypatch.setenv(loop.VARIABLE, value)
    loop._from_variable.cache_clear()


@pytest.mark.parametrize(("value", "tiling"), [("", 0), ("auto", 0), (" Auto", 0), ("shared", -1), ("\tSHARED ", -1)])
def test_the_loop_variable_is_read_once(set_loop, value, tiling):
    set_loop(value)
    assert loop.default_tiling() == tiling
    set_loop("auto" if tiling else "shared")
    assert loop.default_tiling() == tiling


def test_a_bad_loop_variable(set_loop):
    set_loop("own")
    with pytest.raises(RuntimeError, match='FLASH_ATTN_ROCM_LOOP is "own"; it must be auto or shared'):
        loop.default_tiling()


def test_shared_loop_holds_on_every_thread_until_the_last_block_ends(set_loop):
    set_loop("auto")
    with loop.shared_loop():
        with pytest.raises(KeyError), loop.shared_loop():
            raise KeyError
        assert at_once(lambda _: loop.default_tiling(), range(2)) == [-1, -1]
    assert loop.default_tiling() == 0

"""The way around torch's dispatcher: which calls take it, and that the others lose nothing by it."""

import math

import pytest
import torch
from support.cases import Case
from support.common import at_once, kernels_run, on_each_device
from torch.overrides import TorchFunctionMode

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._passes import direct as _direct
from flash_attn_rocm._passes import forward
from flash_attn_rocm._selection import loop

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
    tensors, _ = case.inputs(dtype, device)
    with kernels_run() as ran:
        direct = _direct.try_forward(*tensors, 0.2, case.softcap, case.causal, case.window_size, True)
    with kernels_run() as ran_by_the_op:
        by_the_op = forward.forward(*tensors, None, None, 0.2, case.softcap, case.causal, *case.window_size, True)
    torch.testing.assert_close(direct, by_the_op, rtol=0, atol=0, check_stride=True)
    assert ran == ran_by_the_op


@on_each_device
def test_decoding_never_reaches_the_op(device, monkeypatch):
    (q, k, v), _ = Case("decode", 1, 1100, heads=4, key_heads=2).inputs(torch.float16, device)
    calls = [(q, k[:, :keys], v[:, :keys]) for keys in (1, 2, 63, 1099, 1100)]
    expected = [forward.forward(*call, None, None, 0.125, 0.0, True, -1, -1, False)[0] for call in calls]
    flash_attn_func(q, k, v)  # The self-check uses the op.
    monkeypatch.delattr(forward, "_forward_out")
    torch.testing.assert_close([flash_attn_func(*call, causal=True) for call in calls], expected, rtol=0, atol=0)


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
        assert _direct.try_forward(*tensors, None, 0.0, False, (-1, -1), False) is None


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
    assert torch.ops.flash_attn_rocm.forward_out.default in seen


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

"""int8_attn_func. The cases with a limit on the error are in support/int8_cases.py, for every tier."""

import ctypes
import functools

import pytest
import torch
from support import c_api
from support.common import kernels_run, needs_gpu, on_each_device
from support.int8_cases import GAUSSIAN_ERROR, HARD_ERROR, Int8Case, SparseInt8Case
from support.rules import ExpectedOfBytes
from support.runners import on_each_runner

from flash_attn_rocm import flash_attn_func, int8_attn_func, sparse_attn_func
from flash_attn_rocm._selection.loop import shared_loop

X = torch.ones(2, 5, 2, 64)


@on_each_runner
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("spoilt", range(3), ids="qkv".__getitem__)
@pytest.mark.parametrize("kind", [Int8Case, SparseInt8Case])
def test_a_spoilt_head_leaves_the_others_alone(run, kind, spoilt, value):
    case = kind("spoilt", 40, 7 * 32, heads=2)
    tensors, options = case.inputs(run.dtype)
    clean = run(case, [x[:, :, 1:] for x in tensors], options)
    tensors[spoilt][:, ::7, 0, 3] = value
    out = run(case, tensors, options)
    assert torch.equal(out[:, :, 1:], clean)
    assert value == 1e30 or not out[:, :, 0].isfinite().all(), "it was lost in plausible numbers"


@on_each_runner
def test_a_nan_in_one_query_stays_in_its_row(run):
    case = Int8Case("one-query", 70, 150)
    (q, k, v), options = case.inputs(run.dtype)
    q[0, 9, 0, 3] = torch.nan
    out, others = run(case, (q, k, v), options), torch.arange(70) != 9
    assert out[0, 9].isnan().all()
    ExpectedOfBytes(q[:, others], k, v, GAUSSIAN_ERROR).check(out[:, others])


def additive(is_shown, value):
    return torch.where(is_shown, 0, value)


MASKS = {
    "bool": lambda shown: shown,
    "infinite": lambda shown: additive(shown, -torch.inf),
    "lowest": lambda shown: additive(shown, torch.finfo(torch.float32).min),
    "rows": lambda shown: shown.repeat(40, 1),
    "finite-rows": lambda shown: additive(shown.repeat(40, 1), -1e4),
}


@on_each_runner
@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize(("keys", "first", "end"), [(200, 0, 77), (700, 291, 700), (1100, 500, 520)])
def test_what_padding_holds_does_not_matter(run, form, keys, first, end):
    case, shown = Int8Case("padding", 40, keys), (torch.arange(keys) >= first) & (torch.arange(keys) < end)
    (q, k, v), options = case.inputs(run.dtype)
    k[..., :4] += 100
    v[:, first] *= 50
    expected = ExpectedOfBytes(q, k[:, shown], v[:, shown], HARD_ERROR)
    k[:, ~shown], v[:, ~shown] = 300, -1e4
    expected.check(run(case, (q, k, v), options | {"attn_mask": MASKS[form](shown)}))


@on_each_runner
def test_a_large_key_that_few_rows_see_keeps_its_size(run):
    """No witness sees it, but it is no padding."""
    case, mask = Int8Case("seldom-seen", 70, 150, heads=2, key_heads=1), torch.ones(2, 70, 150, dtype=torch.bool)
    (q, k, v), options = case.inputs(run.dtype)
    k[0, 20, 0], mask[:, :, 20] = 4 * q[0, 45, 1], False
    mask[1, 45, 20], options["softmax_scale"] = True, 0.03
    expected = ExpectedOfBytes(q, k, v, HARD_ERROR, softmax_scale=0.03, attn_mask=mask)
    expected.check(run(case, (q, k, v), options | {"attn_mask": mask}))


@on_each_runner
@pytest.mark.parametrize("keys", [3, 10, 40])
def test_a_large_value_that_no_row_heeds_moves_no_centre(run, keys):
    case = Int8Case("few-keys", 40, keys)
    (q, k, v), options = case.inputs(run.dtype)
    v[:, 0] *= 1000
    options["attn_mask"] = additive(torch.arange(keys) > 0, -30.0)
    ExpectedOfBytes(q, k, v, HARD_ERROR, attn_mask=options["attn_mask"]).check(run(case, (q, k, v), options))


@on_each_runner
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("bias", [-2e8, -1e9, -1e10, -1e12, -1e30])
def test_a_row_that_a_huge_bias_hides_wholly_averages_its_values(run, bias, rows):
    case = Int8Case("hidden", 40, 300)
    (q, k, v), options = case.inputs(run.dtype)
    out = run(case, (q, k, v), options | {"attn_mask": torch.full((rows, 300), bias)})
    ExpectedOfBytes(q * 0, k, v, HARD_ERROR).check(out)


# ---- The public function ----


@pytest.fixture
def gaining(device, request):
    """Inputs on which 8 bits gain. Hopper's own loops would leave them nothing to gain."""
    case = Int8Case("long", 512, 1024, 128) if device == "cpu" else Int8Case("long", 32768, 32768, 128, heads=4)
    if device == "cpu":
        request.getfixturevalue("cpu_runs_8_bits")
    with shared_loop():
        yield case.inputs(torch.float16, device)[0]


def in_8_bits(function, *arguments):
    with kernels_run() as ran:
        out = function(*arguments)
    assert any("int8" in name for name in ran)
    return out


@on_each_device
def test_a_long_call_runs_in_8_bits_and_leaves_its_inputs(gaining):
    before = [x.clone() for x in gaining]
    out, exact = in_8_bits(int8_attn_func, *gaining).float(), flash_attn_func(*gaining).float()
    assert (out - exact).norm() <= GAUSSIAN_ERROR * exact.norm()
    assert all(map(torch.equal, gaining, before))


@on_each_device
@pytest.mark.parametrize(("queries", "keys", "size"), [(60, 60, 64), (1, 4096, 128), (1024, 1024, 136), (4, 0, 64)])
def test_a_call_that_would_not_gain_is_exact(device, queries, keys, size):
    q, k, v = (torch.randn(1, tokens, 1, size, device=device).half() for tokens in (queries, keys, keys))
    with kernels_run() as ran:
        out = int8_attn_func(q, k, v, 0.1, True)
    assert not any("int8" in name for name in ran)
    assert torch.equal(out, flash_attn_func(q, k, v, softmax_scale=0.1, causal=True))


@on_each_device
def test_it_is_compiled(gaining):
    compiled = torch.compile(int8_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(in_8_bits(compiled, *gaining), int8_attn_func(*gaining))


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "function", [int8_attn_func, functools.partial(sparse_attn_func, int8=True)], ids=["dense", "sparse"]
)
def test_a_gpu_captures_it_in_no_more_memory_than_its_inputs(gaining, function):
    q, k, v = gaining
    expected = in_8_bits(function, q.flip(1), k, v)
    torch.cuda.reset_peak_memory_stats()
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(q, k, v)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= q.nbytes + k.nbytes + v.nbytes
    q.copy_(q.flip(1))
    graph.replay()
    assert torch.equal(out, expected)


def test_it_has_no_gradients():
    leaf = X.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="k requires a gradient, but 8-bit attention has no backward pass"):
        int8_attn_func(X, leaf, X)
    with pytest.raises(NotImplementedError, match="attn_mask requires a gradient"):
        int8_attn_func(X, X, X, attn_mask=torch.zeros(5, requires_grad=True))
    with torch.no_grad():
        assert int8_attn_func(X, leaf, X).equal(X)


@pytest.mark.parametrize(("field", "value"), [("keep", 0.5), ("int8", 1)])
@pytest.mark.parametrize("function", ["far_backward", "far_append"])
def test_the_c_api_approximates_only_in_the_forward_pass(function, field, value):
    results = X.clone(), torch.zeros(2, 2, 5)
    forward = c_api.forward_args(X, X, X, *results, torch.Tensor.data_ptr, window_size=(-1, -1), **{field: value})
    kind = c_api.BackwardArgs if function == "far_backward" else c_api.AppendArgs
    args = kind(ctypes.sizeof(kind), ctypes.pointer(forward))
    with c_api.Device("cpu") as device, pytest.raises(c_api.FarError, match=f"{field} is {value}; .* attention has no"):
        c_api.call(function, device.handle, ctypes.byref(args))

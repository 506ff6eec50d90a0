"""int8_attn_func. The cases with a limit on the error are in support/int8_cases.py, for every tier."""

import ctypes
import functools

import pytest
import torch
from support import c_api
from support.common import CPU_GAINS_FROM_8_BITS, kernels_run, needs_gpu, on_each_device
from support.int8_cases import GAUSSIAN_ERROR, Int8Case, SparseInt8Case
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


@on_each_runner
@pytest.mark.parametrize("hidden", [False, -torch.inf], ids=["bool", "additive"])
def test_what_padding_holds_does_not_matter(run, hidden):
    case, is_padding = Int8Case("padding", 40, 200), torch.arange(200) >= 77
    (q, k, v), options = case.inputs(run.dtype)
    options["attn_mask"] = torch.where(is_padding, hidden, hidden is False)
    expected = ExpectedOfBytes(q, k[:, :77].clone(), v[:, :77].clone(), GAUSSIAN_ERROR)
    k[:, is_padding], v[:, is_padding] = 1e4, -1e4
    expected.check(run(case, (q, k, v), options))


# ---- The public function ----


@pytest.fixture
def gaining(device):
    """Inputs on which 8 bits gain. Hopper's own loops, and a CPU without VNNI, leave them nothing to gain."""
    queries, keys, heads = (1024, 256, torch.get_num_threads()) if device == "cpu" else (32768, 32768, 4)
    case = Int8Case("long", queries, keys, 128, heads=heads)
    with shared_loop():
        yield case.inputs(torch.float16, device)[0]


def in_8_bits(function, *arguments, **keywords):
    with kernels_run() as ran:
        out = function(*arguments, **keywords)
    assert any("int8" in name for name in ran) or not (out.is_cuda or CPU_GAINS_FROM_8_BITS)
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

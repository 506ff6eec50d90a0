"""sparse_attn_func. The cases whose result is known exactly are in support/sparse_cases.py, for every tier."""

import dataclasses

import pytest
import torch
from support.common import kernels_run, needs_gpu, on_each_device
from support.rules import Expected
from support.runners import on_each_runner
from support.sparse_cases import SparseCase

from flash_attn_rocm import flash_attn_func, sparse_attn_func

ROUGH = SparseCase("rough", 200, 500, structure="none")  # No summary suits it.


def relative_error(out, tensors):
    exact = Expected(*tensors).out
    return (out - exact).norm() / exact.norm()


@on_each_runner
def test_the_keys_that_are_not_kept_are_only_summarised(run):
    case = SparseCase("too-few", 512, 1024, structure="topics", keep=0.1)
    tensors, options = case.inputs(run.dtype)
    assert relative_error(run(case, tensors, options), tensors) > 0.2


@on_each_runner
def test_protected_rows_are_exact(run):
    case = dataclasses.replace(ROUGH, heads=2, key_heads=1, protected_queries=70)
    (q, k, v), options = case.inputs(run.dtype)
    out, marks = run(case, (q, k, v), options), options["protected_queries"]
    Expected(q[:, marks], k, v).check(out[:, marks])
    assert relative_error(out, (q, k, v)) > 0.1


@on_each_runner
@pytest.mark.parametrize("protected", [1, 333])
def test_protected_keys_are_exact_and_come_on_top_of_the_kept_ones(run, protected):
    """The other keys are all the same, so their summaries are exact."""
    case = SparseCase("on-top", 40, 700, keep=0.01, structure="none", protected_keys=protected)
    (q, k, v), options = case.inputs(run.dtype)
    k[:, ~options["protected_keys"]] = 1
    Expected(q, k, v).check(run(case, (q, k, v), options))


@on_each_runner
def test_hidden_keys_are_as_if_absent(run):
    case = dataclasses.replace(ROUGH, queries=40, batch=2, hidden=(0, 41))
    (q, k, v), options = case.inputs(run.dtype)
    out, visible = run(case, (q, k, v), options), options.pop("attn_mask")[1].flatten()
    assert torch.equal(out[1:], run(case, (q[1:], k[1:, visible], v[1:, visible]), options))


@on_each_runner
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("spoilt", range(3), ids="qkv".__getitem__)
def test_a_spoilt_head_leaves_the_others_alone(run, spoilt, value):
    case = dataclasses.replace(ROUGH, queries=130, keys=330, heads=2)
    tensors, options = case.inputs(run.dtype)
    clean = run(case, [x[:, :, 1:] for x in tensors], options)
    tensors[spoilt][:, ::7, 0, 3] = value
    assert torch.equal(run(case, tensors, options)[:, :, 1:], clean)


# ---- The public function ----


def long_enough(device):
    case = SparseCase("long", 2048, 4096) if device == "cpu" else SparseCase("long", 16384, 16384, 128, heads=8)
    return dataclasses.replace(case, structure="none").inputs(torch.bfloat16, device)[0]


def sparse_result(function, *arguments, **keywords):
    with kernels_run() as ran:
        out = function(*arguments, **keywords)
    assert any("sparse" in name for name in ran)
    return out


@on_each_device
def test_ranges_count_as_in_slices(device):
    q, k, v = long_enough(device)
    queries, keys = (torch.arange(x.shape[1], device=device) for x in (q, k))
    marks = {"protected_queries": (queries < 5) | (queries >= len(queries) - 9), "protected_keys": keys // 100 == 3}
    ranges = {"protected_queries": [(None, 5), (-9, 10**9), (7, 7)], "protected_keys": ((300, 380), [350, 400])}
    out = sparse_result(sparse_attn_func, q, k, v, **ranges)
    assert torch.equal(out, sparse_attn_func(q, k, v, **marks))
    compiled = torch.compile(lambda *x: sparse_attn_func(*x, **ranges), fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(out, compiled(q, k, v))
    assert not torch.equal(out, sparse_attn_func(q, k, v))


@on_each_device
@pytest.mark.parametrize(
    ("tokens", "sizes", "keywords"),
    [(300, (64, 64), {}), (4096, (64, 64), {"keep": 1}), (4096, (8, 8), {}), (4096, (64, 8), {}), (0, (64, 64), {})],
)
def test_a_call_that_would_not_gain_is_exact(device, tokens, sizes, keywords):
    q, k, v = (torch.randn(1, tokens, 1, size, device=device) for size in (sizes[0], *sizes))
    with kernels_run() as ran:
        out = sparse_attn_func(q, k, v, protected_keys=[(0, 3)], **keywords)
    assert not any("sparse" in name for name in ran)
    assert torch.equal(out, flash_attn_func(q, k, v))


@on_each_device
def test_it_is_compiled(device):
    def attend(q, k, v):
        return sparse_attn_func(q, k, v, 0.1, keep=0.2, protected_queries=[(0, 3)], protected_keys=[(-70, None)])

    tensors = long_enough(device)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(sparse_result(compiled, *tensors), attend(*tensors))


@needs_gpu
def test_a_gpu_captures_it_in_no_more_memory_than_its_inputs():
    q, k, v = long_enough("cuda")
    keywords = {"protected_keys": [(0, 77)], "attn_mask": torch.arange(k.shape[1], device="cuda") < 16001}
    expected = sparse_result(sparse_attn_func, q.flip(1), k, v, **keywords)
    torch.cuda.reset_peak_memory_stats()
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparse_attn_func(q, k, v, **keywords)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= q.nbytes + k.nbytes + v.nbytes
    q.copy_(q.flip(1))
    graph.replay()
    assert torch.equal(out, expected)


X = torch.ones(2, 5, 2, 64)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        *(({"keep": keep}, ValueError, "keep is") for keep in (0, -0.1, 15, float("nan"))),
        ({"keep": "fast"}, TypeError, "keep is 'fast'; it must be a number"),
        ({"attn_mask": torch.zeros(5)}, TypeError, "for sparse attention it must be torch.bool"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.bool)}, ValueError, r"broadcast to \[batch, 1, 1, keys\]"),
        ({"protected_keys": (0, 3)}, TypeError, r"protected_keys is \(0, 3\); it must be a list of ranges"),
        ({"protected_queries": [(0.5, 3)]}, TypeError, "protected_queries is"),
        ({"protected_queries": torch.ones(4, dtype=torch.bool)}, ValueError, r"protected_queries has shape \(4,\)"),
    ],
)
def test_bad_arguments_are_refused(keywords, kind, message):
    with pytest.raises(kind, match=message):
        sparse_attn_func(X, X, X, **keywords)


def test_it_has_no_gradients():
    leaf = X.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="v requires a gradient, but sparse attention has no backward pass"):
        sparse_attn_func(X, X, leaf)
    with torch.no_grad():
        assert sparse_attn_func(X, X, leaf).equal(X)

"""flash_attn_varlen_func's seqused_k and out."""

import dataclasses

import pytest
import torch
from support import torch_api
from support.common import needs_gpu, on_each_device
from support.rules import ExpectedGradients
from support.sequence_cases import PackedCase, in_slots

from flash_attn_rocm import flash_attn_varlen_func

CASE = PackedCase("used", (50, 0, 23, 4), (70, 9, 23, 0), 40, heads=14, key_heads=2, causal=True, spare=(3, 2))
PAGED = dataclasses.replace(CASE, name="paged", page_size=16)
CASES = [
    CASE,
    dataclasses.replace(CASE, name="window", causal=False, window_size=(20, 5), alibi="per_batch", softcap=9.0),
    dataclasses.replace(CASE, name="dropout", dropout_p=0.25),
]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_unused_keys_count_for_nothing(device, dtype, case):
    tensors, options, places = in_slots(case, dtype, device)
    case.check(*torch_api.attention(case, tensors, options), dtype, device)

    seeds = case.result_gradients(dtype, device)
    dq, dk, dv = torch_api.gradients(case, tensors, options, *seeds)
    case.expect(ExpectedGradients, dtype, device, *seeds).check((dq, dk[places], dv[places]))
    unused = tensors[1].isnan()
    assert unused.any()
    assert not dk[unused].any()
    assert not dv[unused].any()


@on_each_device
@pytest.mark.parametrize("offsets", ["none", "zeros"])
def test_with_pages_it_replaces_the_offsets(device, offsets):
    tensors, options, _ = in_slots(PAGED, torch.float16, device)
    if offsets == "zeros":
        options["cu_seqlens_k"] = torch.zeros_like(options["cu_seqlens_q"])
    PAGED.check(*torch_api.attention(PAGED, tensors, options), torch.float16, device)


def test_the_dropout_mask_has_one_entry_a_sequence():
    def signs(tensors, options):
        torch.manual_seed(0)
        return flash_attn_varlen_func(*tensors, **options, dropout_p=0.5, return_attn_probs=True)[2]

    same(signs(*in_slots(CASE, torch.float32)[:2]), signs(*CASE.inputs(torch.float32)))


@on_each_device
def test_no_sequences(device):
    q, offsets = torch.ones(3, 2, 8, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    out = torch.ones_like(q)
    flash_attn_varlen_func(q, q, q, offsets, offsets, 0, 0, seqused_k=offsets[:0], out=out)
    assert not out.any()


@on_each_device
def test_out_may_be_a_view_or_the_query(device):
    (q, k, v), options = CASE.inputs(torch.float16, device)
    expected = flash_attn_varlen_func(q, k, v, **options)
    buffer = q.new_full((*q.shape, 2), 7.0)
    for out in (buffer[..., 0], q):
        assert flash_attn_varlen_func(q, k, v, **options, out=out, return_attn_probs=True)[0] is out
        same(out, expected)
    assert buffer[..., 1].eq(7).all()


@on_each_device
def test_gradients_flow_through_out(device):
    tensors, options = CASE.inputs(torch.float32, device)
    seed, _ = CASE.result_gradients(torch.float32, device)
    leaves, buffer = torch_api.leaves(tensors), torch.zeros(2, *seed.shape, device=device)
    flash_attn_varlen_func(*leaves, **options, out=buffer[1])
    same(torch.autograd.grad(buffer[1], leaves, seed), torch_api.gradients(CASE, tensors, options, seed, None))


@on_each_device
@pytest.mark.parametrize("case", [CASE, PAGED], ids=str)
def test_one_compilation_serves_all_counts(device, case):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        flash_attn_varlen_func, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for each in (case, dataclasses.replace(case, name="other", queries=(9, 30, 8), keys=(11, 130, 0))):
        tensors, options, _ = in_slots(each, torch.float16, device)
        out = tensors[0].new_empty(tensors[0].shape)
        compiled(*(x.clone() for x in tensors), **options, out=out)
        each.check(out, None, torch.float16, device)
    assert len(graphs) == 1


@on_each_device
def test_compiled_gradients_and_export(device):
    tensors, options, _ = in_slots(CASE, torch.float32, device)
    counts = options.pop("seqused_k")

    class Model(torch.nn.Module):
        def forward(self, q, k, v, counts):
            return flash_attn_varlen_func(q, k, v, **options, seqused_k=counts, out=torch.empty_like(q))

    def results(model):
        leaves = torch_api.leaves(tensors)
        out = model(*leaves, counts // 2)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    torch.compiler.reset()
    same(results(torch.compile(Model(), fullgraph=True, backend="aot_eager")), results(Model()))
    same(
        results(torch.export.export(Model(), (*torch_api.leaves(tensors), counts), strict=False).module()),
        results(Model()),
    )


@pytest.mark.parametrize(
    ("changes", "error", "pattern"),
    [
        ({"seqused_k": [1, 2, 3, 4]}, TypeError, "seqused_k is a list"),
        ({"seqused_k": torch.ones(4, dtype=torch.int64)}, TypeError, "seqused_k has dtype torch.int64"),
        ({"seqused_k": torch.ones(5, dtype=torch.int32)}, ValueError, r"seqused_k has shape \(5,\); it must be \(4,\)"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k is None; .* a block_table and seqused_k"),
        ({"cu_seqlens_k": None, "seqused_k": None}, TypeError, "cu_seqlens_k is None"),
        ({"out": torch.empty(82, 14, 40).half()}, TypeError, "out has dtype torch.float16"),
        ({"out": torch.empty(2, 82, 14, 40)}, ValueError, r"out has shape .*; it must be \(82, 14, 40\)"),
        ({"out": torch.empty(82, 14, 40, device="meta")}, ValueError, "out is on meta"),
        ({"out": torch.empty(82, 14, 40, requires_grad=True)}, ValueError, "out is a leaf"),
    ],
)
def test_bad_arguments(changes, error, pattern):
    tensors, options, _ = in_slots(CASE, torch.float32)
    with pytest.raises(error, match=pattern):
        flash_attn_varlen_func(*tensors, **options | changes)


@pytest.mark.parametrize(("case", "count", "most"), [(CASE, -1, 14), (CASE, 15, 14), (PAGED, -1, 96), (PAGED, 97, 96)])
def test_the_cpu_refuses_a_count_out_of_range(case, count, most):
    tensors, options, _ = in_slots(case, torch.float32)
    options["seqused_k"][1] = count
    with pytest.raises(RuntimeError, match=rf"seqused_k\[1\] is {count}; it must be from 0 to {most}, "):
        flash_attn_varlen_func(*tensors, **options)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"cu_seqlens_k\[\d\] is"):
        torch.compile(flash_attn_varlen_func, fullgraph=True, backend="eager")(*tensors, **options)


@needs_gpu
@pytest.mark.parametrize("count", [-1, 97, 2**31 - 1])
@pytest.mark.parametrize("case", [CASE, PAGED], ids=str)
def test_a_gpu_gives_nan_for_a_count_out_of_range(case, count):
    tensors, options, _ = in_slots(case, torch.float16, "cuda")
    expected = flash_attn_varlen_func(*tensors, **options)
    expected[3:53] = torch.nan
    options["seqused_k"][0] = count
    torch.testing.assert_close(flash_attn_varlen_func(*tensors, **options), expected, rtol=0, atol=0, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize("case", [CASE, PAGED], ids=str)
def test_a_graph_follows_the_counts_on_a_gpu(case):
    """A wait would fail the capture."""
    tensors, options, _ = in_slots(case, torch.float16, "cuda")
    counts, out, graph = torch.zeros_like(options["seqused_k"]), torch.empty_like(tensors[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        flash_attn_varlen_func(*tensors, **options | {"seqused_k": counts}, out=out)
    counts.copy_(options["seqused_k"])
    graph.replay()
    case.check(out, None, torch.float16, "cuda")

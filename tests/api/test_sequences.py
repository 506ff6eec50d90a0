"""Varlen batches and KV caches as PyTorch's users meet them, and bad values on the device."""

import dataclasses

import numpy as np
import pytest
import torch
from support import torch_api
from support.common import kernels_run, needs_gpu, on_each_device
from support.rules import Expected
from support.sequence_cases import FAULTS, CacheCase, PackedCase, differentiable

from flash_attn_rocm import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn_rocm._native.options import Options

PACKED = PackedCase("documents", (50, 0, 23), (70, 9, 23), 40, heads=2, causal=True)
STEP = CacheCase("step", 1, (200, 0, 63), heads=4, key_heads=2, appended=1, rotary_size=32)
PAGED = dataclasses.replace(STEP, name="paged-step", page_size=16)


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def count_ops(function):
    function()  # The self-check has ops of its own.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.key: event.count for event in profile.key_averages() if "::" in event.key}


# ---- Varlen batches ----


@on_each_device
def test_the_host_does_the_same_for_any_number_of_sequences(device):
    def ops_for(count):
        case = PackedCase("many", (40,) * count, (40,) * count, 32)
        arguments = (case, *case.inputs(torch.float16, device), *case.result_gradients(torch.float16, device))
        return count_ops(lambda: torch_api.gradients(*arguments))

    ops = ops_for(2)
    assert ops == ops_for(50)
    assert not {"aten::item", "aten::copy_"} & set(ops)


@on_each_device
def test_a_nan_stays_in_its_sequence(device):
    tensors, options = PACKED.inputs(torch.bfloat16, device)
    out_gradient, _ = PACKED.result_gradients(torch.bfloat16, device)

    def first_sequence():
        gradients = torch_api.gradients(PACKED, tensors, options, out_gradient, None)
        return [x[:50] for x in (flash_attn_varlen_func(*tensors, **options), *gradients)]

    clean = first_sequence()
    for x, length in zip((*tensors, out_gradient), (50, 70, 70, 50), strict=True):
        x[length:] = torch.nan
    torch.testing.assert_close(first_sequence(), clean, rtol=0, atol=0)


@on_each_device
def test_ordinary_variants_of_the_lengths(device):
    tensors, options = PACKED.inputs(torch.float16, device)
    variants = {
        "cu_seqlens_q": options["cu_seqlens_q"].repeat_interleave(2)[::2],
        "max_seqlen_q": np.int64(50),
        "max_seqlen_k": options["cu_seqlens_k"].diff().max(),
    }
    expected = flash_attn_varlen_func(*tensors, **options)
    assert torch.equal(flash_attn_varlen_func(*tensors, **options | variants), expected)


@on_each_device
def test_one_compilation_serves_all_lengths(device):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        flash_attn_varlen_func, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for case in (PACKED, dataclasses.replace(PACKED, name="other", queries=(9, 30, 8, 4), keys=(11, 90, 0, 3))):
        tensors, options = case.inputs(torch.float16, device)
        case.check(compiled(*(x.clone() for x in tensors), **options), None, torch.float16, device)
    assert len(graphs) == 1


def test_max_seqlen_may_be_a_tensor_when_compiled():
    def attend(q, k, v, offsets):
        longest = offsets.diff().max()
        return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest)

    (q, _, _), options = PACKED.inputs(torch.float16)
    arguments = (q, q, q, options["cu_seqlens_q"])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments), attend(*arguments))


@needs_gpu
def test_a_graph_follows_the_offsets():
    tensors, options = PACKED.inputs(torch.float16, "cuda")
    offsets = {name: torch.zeros_like(options[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = torch_api.attention(PACKED, tensors, options | offsets)
    for name, static in offsets.items():
        static.copy_(options[name])
    graph.replay()
    PACKED.check(*results, torch.float16, "cuda")


# ---- KV caches ----


def decode_and_check(device, make_step):
    """Generate token by token into an empty paged cache. `make_step` turns a function without arguments into one."""
    q, k, v = torch.randn(3, 2, 40, 2, 32, generator=torch.Generator().manual_seed(0)).half().to(device)
    caches = q.new_full((2, 6, 16, 2, 32), torch.nan).unbind()
    table = torch.tensor([[4, 0, 2], [5, 3, 1]], dtype=torch.int32, device=device)
    lengths, token = table.new_zeros(2), q.new_zeros(3, 2, 1, 2, 32)

    def step():
        out = flash_attn_with_kvcache(token[0], *caches, *token[1:], cache_seqlens=lengths, block_table=table)
        lengths.add_(1)
        return out

    step, outs = make_step(step), []
    for i in range(40):
        token.copy_(torch.stack((q, k, v))[:, :, i, None])
        outs.append(step().clone())
    Expected(q, k, v, causal=True).check(torch.cat(outs, 1))


@on_each_device
def test_decoding_equals_causal_attention(device):
    decode_and_check(device, lambda step: step)


@needs_gpu
def test_decoding_in_a_graph():
    def capture(step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        return lambda: graph.replay() or out

    decode_and_check("cuda", capture)


@on_each_device
@pytest.mark.parametrize("case", [STEP, PAGED, dataclasses.replace(STEP, name="views", layout="bhnd")], ids=str)
def test_a_cache_is_never_copied(device, case):
    tensors, options = case.inputs(torch.float16, device)
    ops = count_ops(lambda: flash_attn_with_kvcache(*tensors, **options))
    assert ops["flash_attn_rocm::append"] == ops["flash_attn_rocm::forward"] == 1
    assert not {"aten::item", "aten::copy_", "aten::clone"} & set(ops)


@on_each_device
def test_only_an_append_changes_the_caches_version(device):
    (q, *caches), options = STEP.inputs(torch.float16, device)
    inputs = (q, options["k"], options["cache_seqlens"], *caches)
    before = [x._version for x in inputs]
    flash_attn_with_kvcache(q, *caches, cache_seqlens=options["cache_seqlens"])
    assert [x._version for x in inputs] == before
    flash_attn_with_kvcache(q, *caches, **options)
    assert [x._version > old for x, old in zip(inputs, before, strict=True)] == [False, False, False, True, True]


@on_each_device
def test_a_cache_made_in_inference_mode_with_spare_entries(device):
    with torch.inference_mode():
        (q, *caches), options = STEP.inputs(torch.float16, device)
        larger = [torch.cat((cache, torch.ones_like(cache))) for cache in caches]
        STEP.check(*torch_api.attention(STEP, (q, *larger), options), torch.float16, device)
    STEP.check_caches(*(cache[:3] for cache in larger), torch.float16, device)
    assert all(cache[3:].eq(1).all() for cache in larger)


@on_each_device
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_append(device, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=backend, dynamic=dynamic)
    for case in (PAGED, CacheCase("int", 2, (9, 9), appended=2, lengths_as="int")):
        tensors, options = case.inputs(torch.float16, device)
        case.check(*compiled(*tensors, **options, return_softmax_lse=True), torch.float16, device)
        case.check_caches(*tensors[1:], torch.float16, device)


@on_each_device
def test_opcheck_of_the_append(device):
    (q, *caches), options = PAGED.inputs(torch.float16, device)
    new = [options[name] for name in ("k", "v", "rotary_cos", "rotary_sin", "rotary_interleaved")]
    rest = Options(0.1, True, key_lengths=options["cache_seqlens"], block_table=options["block_table"], appended_keys=1)
    arguments = (q, *(x.nan_to_num() for x in caches), *new, *rest)
    assert set(torch.library.opcheck(torch.ops.flash_attn_rocm.append, arguments).values()) == {"SUCCESS"}


@needs_gpu
def test_num_splits_of_one_needs_no_merge():
    for splits, merges in ((1, False), (4, True)):
        tensors, options = CacheCase("splits", 1, (5000,), splits=splits).inputs(torch.float16, "cuda")
        with kernels_run() as ran:
            flash_attn_with_kvcache(*tensors, **options)
        assert any("merge" in name for name in ran) == merges


# ---- Bad values on the device ----


@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_the_cpu_refuses_a_bad_value_and_changes_nothing(case):
    tensors, options = case.inputs(torch.float16)
    before = [whole_storage(x).clone() for x in tensors]
    with kernels_run() as ran, pytest.raises(RuntimeError, match=rf"({case.fault[0]}|block_table)\[[\d, ]+\] is -?\d"):
        torch_api.attention(case, tensors, options)
    assert not ran
    torch.testing.assert_close([whole_storage(x) for x in tensors], before, rtol=0, atol=0, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_a_gpu_gives_nan_for_the_bad_sequence_alone(case, dtype):
    """Each tensor is surrounded by NaN. The simulator and compute-sanitizer see further."""
    tensors, options = case.inputs(dtype, "cuda")
    outside = [whole_storage(x).isnan() for x in tensors]
    both = ((tensors, options), dataclasses.replace(case, fault=None).inputs(dtype, "cuda"))
    case.check_fault(*(torch_api.attention(case, *inputs) for inputs in both))
    if isinstance(case, PackedCase) and differentiable([case]):
        seeds = case.result_gradients(dtype, "cuda")
        case.check_fault(*(torch_api.gradients(case, *inputs, *seeds) for inputs in both), backward=True)
    assert all(torch.equal(whole_storage(x).isnan(), nan) for x, nan in zip(tensors, outside, strict=True))

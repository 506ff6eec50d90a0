"""Gradients as PyTorch's users meet them: packed inputs, autocast, checkpointing, compilation and graphs."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch
from support import torch_api
from support.cases import Case
from support.common import kernels_run, needs_gpu, on_each_device
from support.rules import ExpectedGradients
from support.sequence_cases import PackedCase
from support.torch_api import leaves
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import flash_attn_rocm
from flash_attn_rocm import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from flash_attn_rocm._native.options import NO_BATCH, Options
from flash_attn_rocm.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward

OPTIONS = {"causal": True, "softcap": 9.0, "alibi": "shared", "window_size": (30, 0), "softmax_scale": 0.2}
DENSE = Case("train", 70, 70, 40, batch=2, heads=2, **OPTIONS)
PACKED = PackedCase("train-packed", (50, 0, 23), (50, 0, 23), 40, heads=2, **OPTIONS)
MASKED = Case("train-masked", 40, 90, 40, batch=2, heads=4, key_heads=2, mask=("lowest", "b1qk"), value_head_size=24)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_gradients(function, *tensors):
    """Return the function's result and its inputs' gradients, under a fixed seed."""
    torch.manual_seed(0)
    tensors = leaves(tensors)
    out = function(*tensors)
    return out.detach(), *torch.autograd.grad(out.float().sin().sum(), tensors)


def packed_variant(case, packing, tensors, options):
    """Return the function that takes `packing`, "qkv" or "kv", as one tensor; its tensors; and its options."""
    varlen = isinstance(case, PackedCase)
    function = getattr(flash_attn_rocm, f"flash_attn_{'varlen_' * varlen}{packing}packed_func")
    if varlen and packing == "qkv":
        shared = {"cu_seqlens": options["cu_seqlens_q"], "max_seqlen": options["max_seqlen_q"]}
        options = {name: value for name, value in options.items() if "seqlen" not in name} | shared
    return function, (*tensors[: -len(packing)], torch.stack(tensors[-len(packing) :], -3)), options


@on_each_device
@pytest.mark.parametrize("packing", ["qkv", "kv"])
@pytest.mark.parametrize("case", [DENSE, PACKED, dataclasses.replace(DENSE, name="odd", head_size=19)], ids=str)
def test_packed_inputs_give_the_same_results_and_gradients(device, case, packing):
    tensors, options = case.inputs(torch.float16, device)
    options["dropout_p"] = 0.2
    plain = flash_attn_varlen_func if case is PACKED else flash_attn_func
    out, *gradients = with_gradients(lambda *x: plain(*x, **options), *tensors)
    function, stacked, own_options = packed_variant(case, packing, tensors, options)
    results = with_gradients(lambda *x: function(*x, **own_options), *stacked)
    assert_identical(results, (out, *packed_variant(case, packing, gradients, options)[1]))

    torch.manual_seed(0)
    expected = plain(*tensors, **options, return_attn_probs=True)
    torch.manual_seed(0)
    assert_identical(function(*stacked, **own_options, return_attn_probs=True), expected)


@on_each_device
@pytest.mark.parametrize("packing", ["qkv", "kv"])
@pytest.mark.parametrize("case", [DENSE, PACKED], ids=str)
def test_a_packed_gradient_is_written_in_place(device, case, packing):
    function, stacked, options = packed_variant(case, packing, *case.inputs(torch.float16, device))
    stacked, (out_gradient, _) = leaves(stacked), case.result_gradients(torch.float16, device)
    torch.autograd.grad(function(*stacked, **options), stacked, out_gradient)  # The self-check makes copies.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(function(*stacked, **options), stacked, out_gradient)
    ops = {event.key for event in profile.key_averages()}
    assert "flash_attn_rocm::backward" in ops
    assert not ops & {"aten::copy_", "aten::clone", "aten::cat", "aten::stack", "aten::zero_", "aten::add"}


@on_each_device
def test_autograd_is_entered_only_when_needed(device):
    q, k, v = DENSE.inputs(torch.float16, device)[0]
    assert flash_attn_func(q, k, v, 0.1).grad_fn is None
    v = torch.nn.Parameter(v)
    with torch.no_grad():
        assert flash_attn_func(q, k, v).grad_fn is None
    flash_attn_func(q, k, v).sum().backward()  # The output's gradient has no strides.
    assert_identical(v.grad, torch_api.gradients(DENSE, (q, k, v), {}, torch.ones_like(q), None)[2])


@on_each_device
def test_a_loss_on_the_lse_alone(device):
    tensors, options = DENSE.inputs(torch.float32, device)
    lse_gradient = torch.ones(2, 2, 70, device=device)
    expected = torch_api.gradients(DENSE, tensors, options, torch.zeros_like(tensors[0]), lse_gradient)
    tensors = leaves(tensors)
    gradients = torch.autograd.grad(torch_api.attention(DENSE, tensors, options)[1].sum(), tensors)
    assert_identical(gradients, expected)
    assert [bool(x.any()) for x in gradients] == [True, True, False]


@on_each_device
def test_what_is_saved_is_linear(device):
    def saved_bytes(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            flash_attn_func(q, q, q, **options)
        return sum(sizes)

    q = torch.ones(1, 500, 2, 8, dtype=torch.float16, device=device, requires_grad=True)
    lse_bytes, keys = 500 * 2 * 4, torch.ones(500, device=device)
    plain = 5 * q.nbytes + 2 * lse_bytes  # The output and the LSE each have a remainder.
    assert saved_bytes() == plain
    assert saved_bytes(dropout_p=0.1) == plain + 16
    assert saved_bytes(attn_mask=keys.bool()) == plain + 500
    assert saved_bytes(attn_mask=keys) == plain + keys.nbytes


@pytest.mark.parametrize("name", ["cu_seqlens_k", "alibi_slopes"])
def test_an_option_that_changes_before_the_backward_pass_is_noticed(name):
    tensors, options = PACKED.inputs(torch.float32)
    out = flash_attn_varlen_func(*leaves(tensors), **options)
    options[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("loss", [torch.sum, lambda out: out.square().sum()], ids=["linear", "square"])
def test_second_derivatives_are_refused_rather_than_zero(loss):
    q, k, v = leaves(DENSE.inputs(torch.float32)[0])
    (gradient,) = torch.autograd.grad(loss(flash_attn_func(q, k, v)), q, create_graph=True)
    assert_identical(gradient, torch.autograd.grad(loss(flash_attn_func(q, k, v)), q)[0])
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        (gradient.square().sum() + q.sum()).backward()


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return flash_attn_func(q, k, v)


@on_each_device
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("how", ["export", "vmap"])
def test_gradients_that_were_not_foreseen_are_as_accurate(device, how):
    """Without what rounding took from the output, dQ is 30% wrong here."""
    torch.manual_seed(0)
    q, k, v, seed = ((torch.randn(1, 64, 2, 64) + offset).to(device, torch.bfloat16) for offset in (0, 6, 6, 0))
    attend = {
        "export": torch.export.export(Attention(), (q, k, v)).module(),
        "vmap": lambda *inputs: torch.vmap(flash_attn_func)(*(x[None] for x in inputs))[0],
    }[how]
    inputs = leaves((q, k, v))
    assert_identical(*(torch.autograd.grad(function(*inputs), inputs, seed) for function in (attend, flash_attn_func)))


@pytest.mark.parametrize("where", ["backward", "exported"])
def test_a_tangent_that_passes_the_checks_by_is_refused_rather_than_dropped(where):
    x = torch.ones(1, 5, 2, 8, requires_grad=True)
    out, exported = flash_attn_func(x, x, x), torch.export.export(Attention(), (x, x * 1, x * 2)).module()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        with pytest.raises(NotImplementedError, match="forward-mode gradient"):
            torch.autograd.grad(out, x, dual) if where == "backward" else exported(x.detach(), dual, x.detach())


class Decoding(torch.nn.Module):
    def forward(self, q, k, v, cos):
        caches = q.new_zeros(1, 9, 2, 8), q.new_zeros(1, 9, 2, 8)
        return flash_attn_rocm.flash_attn_with_kvcache(q, *caches, k, v, cos, cos, cache_seqlens=2)


def decoding_inputs(device):
    return [torch.randn(shape, device=device).half() for shape in [(1, 5, 2, 8)] * 3 + [(9, 4)]]


@on_each_device
@pytest.mark.parametrize("position", range(4), ids=["q", "k", "v", "table"])
def test_an_exported_append_refuses_gradients_as_the_eager_one_does(device, position):
    inputs = decoding_inputs(device)
    exported = torch.export.export(Decoding(), tuple(inputs)).module()
    inputs[position].requires_grad_()
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        exported(*inputs)
    with torch.no_grad():
        assert_identical(exported(*inputs), Decoding()(*inputs))


@on_each_device
@pytest.mark.parametrize("where", ["attention", "append", "backward"])
def test_torch_func_jvp_is_refused_only_where_its_tangent_would_be_dropped(device, where):
    q, k, v, cos = decoding_inputs(device)
    module, others = (Decoding(), [cos]) if where == "append" else (Attention(), [])
    exported = torch.export.export(module, (q, k, v, *others)).module()
    out = flash_attn_func(q, k, *(leaf := leaves([v])))

    def function(x):
        return torch.autograd.grad(out, leaf, x)[0] if where == "backward" else exported(q, k, x, *others)

    with pytest.raises(NotImplementedError, match="forward-mode gradient"):
        torch.func.jvp(function, (v,), (v,))
    if where == "attention":
        assert_identical(torch.func.jvp(lambda x: x * function(v), (q,), (k,))[1], k * out.detach())


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    inputs = leaves(DENSE.inputs(torch.float32)[0])
    with torch.inference_mode(), torch.enable_grad():
        out = flash_attn_func(*inputs)
    assert not out.requires_grad
    assert_identical(out, flash_attn_func(*inputs))


@on_each_device
def test_the_private_passes(device):
    tensors, options = DENSE.inputs(torch.float16, device)
    torch.manual_seed(0)
    expected = flash_attn_func(*(inputs := leaves(tensors)), 0.3, **options, return_attn_probs=True)
    out_gradient, _ = DENSE.result_gradients(torch.float16, device)

    torch.manual_seed(0)
    flat = (0.3, DENSE.softmax_scale, DENSE.causal, *DENSE.window_size, DENSE.softcap, options["alibi_slopes"])
    out, lse, signs, rng_state = _wrapped_flash_attn_forward(*inputs, *flat, True)
    assert_identical((out, lse, signs), expected)
    assert not out.requires_grad
    gradients = [torch.empty_like(x) for x in tensors]
    with pytest.raises(ValueError, match="rng_state is None"):
        _wrapped_flash_attn_backward(out_gradient, *inputs, out, lse, *gradients, *flat, False)
    deltas = _wrapped_flash_attn_backward(out_gradient, *inputs, out, lse, *gradients, *flat, False, rng_state)
    ExpectedGradients(*tensors, out_gradient, dropout_p=0.3, dropout_seed=rng_state, **options).check(gradients)
    torch.testing.assert_close(deltas, torch.einsum("bqhd,bqhd->bhq", out.double(), out_gradient.double()).float())


@on_each_device
def test_autocast(device):
    def block(x, weight, dtype):
        return flash_attn_qkvpacked_func((x.to(dtype) @ weight.to(dtype)).view(2, 50, 3, 2, 16), 0.1, causal=True)

    x, weight = torch.randn(2, 50, 32, device=device), torch.randn(32, 96, device=device) / 6
    with torch.autocast(device, torch.bfloat16):
        results = with_gradients(lambda *inputs: block(*inputs, torch.float32), x, weight)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.float32]
    assert_identical(results, with_gradients(lambda *inputs: block(*inputs, torch.bfloat16), x, weight))


def keep_attention():
    def policy(_, op, *_arguments, **_options):
        is_ours = op is torch.ops.flash_attn_rocm.forward.default
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@on_each_device
@pytest.mark.parametrize(
    ("how", "passes"),
    [
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False, "context_fn": keep_attention}, 1),
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_checkpointing_drops_the_same_keys_again(device, how, passes):
    def block(q, k, v):
        return flash_attn_func(q * 2, k, v, 0.3, causal=True).sin()

    def gradients(function):
        torch.manual_seed(0)
        tensors = leaves(DENSE.inputs(torch.float16, device)[0])
        function(*tensors).sum().backward()
        return [x.grad for x in tensors]

    with kernels_run() as ran:
        checkpointed = gradients(lambda *tensors: checkpoint(block, *tensors, **how))
    assert sum(calls for name, calls in ran.items() if "backward" not in name) == passes
    assert_identical(checkpointed, gradients(block))


@on_each_device
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile_with_gradients_and_without_graph_breaks(device, backend, dynamic):
    masked, masked_options = MASKED.inputs(torch.float16, device)
    function, (qkv,), options = packed_variant(PACKED, "qkv", *PACKED.inputs(torch.float16, device))

    def model(q, k, v, qkv):
        out, lse, signs = function(qkv, **options, dropout_p=0.2, return_attn_probs=True)
        return flash_attn_func(q, k, v, **masked_options), out, lse, signs

    def run(model):
        torch.manual_seed(0)
        tensors = leaves((*masked, qkv))
        results = model(*tensors)
        return *results, *torch.autograd.grad(sum(x.sin().sum() for x in results), tensors)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    with torch._inductor.config.patch(fallback_random=True):  # Draw the seed as eager code does.
        results = run(compiled)
    assert_identical(results, run(model))


@on_each_device
@pytest.mark.parametrize("form", ["masked", "packed-qkv"])
def test_opcheck(device, form):
    if form == "masked":
        tensors, options = MASKED.inputs(torch.float16, device)
        inputs, seed = leaves(tensors), torch.tensor([3, 4], device=device)
        rest = Options(None, True, (-1, -1), 0.0, options.get("alibi_slopes"), options.get("attn_mask"), 0.1, seed)
    else:
        tensors, options = PACKED.inputs(torch.float16, device)
        inputs = (torch.stack(tensors, 1).requires_grad_(), None, None)
        offsets = {"query_offsets": options["cu_seqlens_q"], "key_offsets": options["cu_seqlens_k"]}
        rest = Options(0.1, True, **offsets, most_queries=50, most_keys=50, axes=NO_BATCH, out_axes=NO_BATCH)
    ops, arguments = torch.ops.flash_attn_rocm, (*inputs, True, *rest)
    assert set(torch.library.opcheck(ops.forward, arguments).values()) == {"SUCCESS"}

    inputs = [x if x is None else x.detach() for x in inputs]
    out, lse, *remainders = ops.forward(*inputs, *arguments[3:])
    arguments = (*inputs, out, lse, *remainders, out, torch.ones_like(lse), *rest)
    assert set(torch.library.opcheck(ops.backward, arguments).values()) == {"SUCCESS"}


@on_each_device
@pytest.mark.slow
def test_a_transformer_learns_as_it_does_with_sdpa(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    with kernels_run() as ran:
        ours = example["train"](example["ours"], device, torch.bfloat16)
    assert sum(ran.values()) >= 2 * example["LAYERS"] * 200
    theirs = example["train"](example["sdpa"], device, torch.bfloat16)
    assert ours[0] > 3
    assert ours[-50:].median() < 0.02
    assert (ours - theirs).abs().mean() < 0.01


@needs_gpu
@pytest.mark.parametrize("case", [MASKED, PACKED], ids=str)
def test_a_training_step_in_a_graph(case):
    """A capture also proves that nothing waits for the GPU."""
    tensors, options = case.inputs(torch.bfloat16, "cuda")
    static = [torch.zeros_like(x) for x in tensors]
    arguments = (case, static, options, *case.result_gradients(torch.bfloat16, "cuda"))
    torch_api.gradients(*arguments)  # Starts autograd's thread.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = torch_api.gradients(*arguments)
    for target, source in zip(static, tensors, strict=True):
        target.copy_(source)
    graph.replay()
    case.check_gradients(gradients, torch.bfloat16, "cuda")


@needs_gpu
def test_gpu_memory_beyond_the_gradients_is_one_float_per_row():
    qkv = torch.randn(1, 32768, 3, 8, 128, dtype=torch.float16, device="cuda", requires_grad=True)
    out = flash_attn_qkvpacked_func(qkv)
    torch.autograd.grad(out, qkv, out.detach(), retain_graph=True)  # The self-check has tensors of its own.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, qkv, out.detach())
    extra = torch.cuda.max_memory_allocated() - before - qkv.nbytes
    assert extra <= 32768 * 8 * 4 + 2**20  # torch may hand out a cached block that is 1 MiB too large.

"""scaled_dot_product_attention and patch_sdpa, against PyTorch's own in fp64."""

import collections
import contextlib
import functools
import inspect
import logging
from unittest import mock

import pytest
import torch
from support.common import kernels_run, on_each_device
from support.routes import ran_backward, routed
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from flash_attn_rocm import fallback_calls, patch_sdpa, scaled_dot_product_attention
from flash_attn_rocm.integrations import routing

torch_sdpa = functional.scaled_dot_product_attention


def draw(*shapes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def expected(q, k, v, mask=None, **options):
    if mask is not None:
        mask = torch.atleast_2d(mask.cpu() if mask.dtype == torch.bool else mask.cpu().double())
    return torch_sdpa(*(x.cpu().double() for x in (q, k, v)), mask, **options)


def layout_of(x):
    """The strides that decide which views there are."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def check(q, k, v, mask=None, tolerance=2e-5, **options):
    with routed() as (ran, handed_over):
        out = scaled_dot_product_attention(q, k, v, mask, **options)
    assert ran
    assert not handed_over
    assert (out.dtype, out.device) == (q.dtype, q.device)
    torch.testing.assert_close(out.cpu().double(), expected(q, k, v, mask, **options), rtol=0, atol=tolerance)
    return out


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(x.name, x.kind == x.KEYWORD_ONLY, None if x.default is x.empty else x.default) for x in ours] == [
        (x.name, x.kwarg_only, x.default_value) for x in schema
    ]


@on_each_device
@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((2, 3), (2, 3), (2, 3), (2, 1)),
        ((2, 4, 3), (2, 4, 3), (2, 4, 3), (4, 1)),
        ((2, 2, 2, 3), (2, 1, 2, 3), (2, 3), (2, 1, 1, 1)),
        ((2, 3), (1, 3), (1, 3), ()),
        ((1, 3), (2, 3), (2, 3), (3,)),
        ((2, 3), (2, 1), (2, 1), (2, 3)),
        ((2, 1), (2, 3), (2, 3), (1, 1)),
        ((2, 3), (3,), (), (1,)),
        ((), (2, 3), (2, 1), (3,)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(device, q, k, v, mask):
    q, k, v, mask = draw((*q, 9, 16), (*k, 13, 16), (*v, 13, 24), (*mask, 9, 13), device=device)
    assert layout_of(check(q, k, v)) == layout_of(torch_sdpa(q, k, v))
    assert layout_of(check(q, k, v, mask, scale=0.3)) == layout_of(torch_sdpa(q, k, v, mask))
    check(q, k, v, mask > -0.5)
    check(q, k, v, is_causal=True)


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (7, 40), (40, 40), (41, 40), (150, 40), (9, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2**-8)])
def test_causal_is_aligned_to_the_top_left(device, queries, keys, dtype, tolerance):
    inputs = draw((2, 4, queries, 32), (2, 2, keys, 32), (2, 2, keys, 32), device=device, dtype=dtype)
    check(*inputs, tolerance=tolerance, is_causal=True, enable_gqa=True, scale=0.1)


@on_each_device
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)], ids=str)
@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 1), (6, 6), (2, 3)])
def test_grouped_heads(device, batch, key_heads, value_heads):
    shapes = (*batch, 6, 9, 16), (*batch, key_heads, 13, 16), (*batch, value_heads, 13, 16), (6, 9, 13)
    check(*draw(*shapes, device=device), enable_gqa=True)


@on_each_device
def test_a_query_that_sees_no_key_gives_zeros(device):
    q, k, v = draw(*[(1, 2, 5, 8)] * 3, device=device)
    mask = (torch.arange(5, device=device) != 3)[:, None]
    assert not check(q, k, v, mask)[:, :, 3].any()


@on_each_device
def test_slices_of_one_projection(device):
    q, k, v = (x.transpose(1, 2) for x in draw((2, 9, 3, 3, 16), device=device)[0].unbind(2))
    assert layout_of(check(q, k, v)) == layout_of(torch_sdpa(q, k, v))
    k, v = k[:, :, :4], v[:, :, :4]
    assert layout_of(check(q, k, v, is_causal=True)) == layout_of(torch_sdpa(q, k, v, is_causal=True))


@on_each_device
def test_autocast(device):
    q, k, v, mask = draw((1, 2, 20, 16), (1, 2, 9, 16), (1, 2, 9, 16), (20, 9), device=device)
    for options in ({"attn_mask": mask}, {"is_causal": True}):
        with torch.autocast(device, torch.bfloat16), routed() as (ran, handed_over):
            out = scaled_dot_product_attention(q, k, v.bfloat16(), **options)
            torch.testing.assert_close(out, torch_sdpa(q, k, v.bfloat16(), **options), rtol=0, atol=2**-5)
        assert ["bf16" in name for name in ran].count(True) == len(ran) > 0
        assert not handed_over


def check_gradients(inputs, mask=None, function=scaled_dot_product_attention, tolerance=5e-5, **options):
    inputs = [x.requires_grad_() for x in inputs]
    with routed() as (ran, handed_over):
        ours = torch.autograd.grad(function(*inputs, mask, **options).float().sin().sum(), inputs)
    assert ran_backward(ran)
    assert not handed_over
    theirs = torch.autograd.grad(
        expected(*inputs, None if mask is None else mask.clone(), **options).sin().sum(), inputs
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(9, 13), (13, 9)])
@pytest.mark.parametrize(
    ("q", "k", "v"),
    [((2, 6), (2, 6), (2, 6)), ((2, 6), (1, 2), (1, 2)), ((6,), (2,), (3,)), ((2, 2, 6), (2, 1, 3), (3,))],
    ids=str,
)
def test_gradients(device, q, k, v, queries, keys):
    *inputs, mask = draw((*q, queries, 16), (*k, keys, 16), (*v, keys, 24), (queries, keys), device=device)
    check_gradients(inputs, enable_gqa=True)
    check_gradients(inputs, mask, enable_gqa=True, scale=0.3)
    check_gradients(inputs, mask > 1, enable_gqa=True)  # Some queries see no key.
    check_gradients(inputs, enable_gqa=True, is_causal=True)


@on_each_device
def test_gradients_under_autocast_checkpointing_and_compilation(device):
    inputs = draw((1, 2, 20, 16), (1, 2, 9, 16), (1, 2, 9, 16), device=device)
    in_bf16 = torch.autocast(device, torch.bfloat16)(scaled_dot_product_attention)
    check_gradients(inputs, function=in_bf16, tolerance=2**-3, is_causal=True)
    checkpointed = functools.partial(checkpoint, scaled_dot_product_attention, use_reentrant=False)
    check_gradients(inputs, function=checkpointed, is_causal=True)
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    check_gradients(inputs, function=compiled, is_causal=True)
    check_gradients(inputs, inputs[0].new_ones(20, 9, dtype=torch.bool).tril(), function=compiled)


def test_a_mask_from_inference_mode_serves_in_training():
    with torch.inference_mode():
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
    check_gradients(draw(*[(1, 2, 5, 8)] * 3), mask)


@on_each_device
@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout(device, is_causal):
    """With the identity for v, the output is the weights after dropout."""
    q, k = (x.requires_grad_() for x in draw((2, 3, 100, 16), (2, 3, 64, 16), device=device))
    v = torch.eye(64, device=device).expand(2, 3, 64, 64)
    with routed() as (ran, handed_over):
        out = scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=is_causal)
        ours = torch.autograd.grad(out.sin().sum(), (q, k))
    assert ran_backward(ran)
    assert not handed_over
    weights, kept = expected(q, k, v, is_causal=is_causal), out.cpu() > 0
    assert kept[weights > 0].float().mean() == pytest.approx(0.75, abs=0.02)
    answer = weights * kept / 0.75
    torch.testing.assert_close(out.cpu(), answer.float())
    torch.testing.assert_close(ours, torch.autograd.grad(answer.sin().sum(), (q, k)))


def test_second_derivatives_need_the_math_back_end_as_in_pytorch():
    def second_derivative(function):
        (x,) = draw((1, 2, 5, 8))
        (first,) = torch.autograd.grad(function(x.requires_grad_(), x, x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    with pytest.raises(NotImplementedError, match="no second derivatives"):
        second_derivative(scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.MATH):
        with routed() as counted:
            torch.testing.assert_close(second_derivative(scaled_dot_product_attention), second_derivative(torch_sdpa))
        assert counted == ({}, {"gradients": 1})
        check(*draw(*[(1, 2, 5, 8)] * 3))  # Inference stays with us.


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own rules for forward mode use it.
def test_forward_mode_goes_to_pytorch():
    x, tangent = draw(*[(1, 2, 5, 8)] * 2)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH), routed() as counted:
        dual = forward_ad.make_dual(x, tangent)
        ours, theirs = (forward_ad.unpack_dual(f(dual, x, x)) for f in (scaled_dot_product_attention, torch_sdpa))
    assert counted == ({}, {"gradients": 1})
    assert torch.equal(ours.tangent, theirs.tangent)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k"),
    [((0, 2, 5, 8),) * 2, ((2, 0, 5, 8),) * 2, ((2, 2, 0, 8), (2, 2, 5, 8)), ((2, 2, 5, 8), (2, 2, 0, 8))],
    ids=["batch", "heads", "queries", "keys"],
)
def test_empty_inputs(q, k, is_causal):
    inputs = draw(q, k, k)
    assert torch.equal(scaled_dot_product_attention(*inputs, is_causal=is_causal), torch.zeros(q))


@pytest.mark.parametrize(
    ("reason", "change", "options"),
    [
        ("dtype", torch.Tensor.double, {}),
        ("head size", lambda x: x.repeat(1, 1, 1, 129), {}),
        ("gradients", lambda x: x.repeat(1, 1, 1, 33).requires_grad_(), {}),
        ("gradients", torch.clone, {"attn_mask": torch.zeros(5, 5, requires_grad=True)}),
        ("arguments", torch.clone, {"dropout_p": 1.0}),
    ],
)
def test_what_we_cannot_serve_is_counted_and_logged_once(reason, change, options, caplog, monkeypatch):
    monkeypatch.setattr(routing, "_counts", collections.Counter())
    inputs = [change(x) for x in draw(*[(1, 2, 5, 8)] * 3)]
    results = []
    with caplog.at_level(logging.WARNING, "flash_attn_rocm"), kernels_run() as ran:
        for function in (torch_sdpa, scaled_dot_product_attention, scaled_dot_product_attention):
            torch.manual_seed(1)
            results.append(function(*inputs, **options))
    assert torch.equal(results[0], results[1])
    assert results[0].requires_grad == results[1].requires_grad
    assert (ran, fallback_calls()) == ({}, {reason: 2})
    assert [f"({reason})" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q, k[:, :2], v[:, :2]),  # Grouped heads without enable_gqa.
        lambda q, k, v: (q, k[..., :4], v),
        lambda q, k, v: (q, k.half(), v),
        lambda q, k, v: (q[0, 0, 0], k, v),
        lambda q, k, v: (q, k, v, torch.zeros(5, 6)),
        lambda q, k, v: (q, k, v, torch.zeros(5, 5, dtype=torch.int32)),
        lambda q, k, v: (q, k, v, None, 1.5),
        lambda q, k, v: (q, None, v),
    ],
)
def test_a_mistake_gets_pytorchs_error(change):
    arguments = change(*draw(*[(2, 4, 5, 8)] * 3))
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        torch_sdpa(*arguments)
    with pytest.raises(theirs.type) as ours:
        scaled_dot_product_attention(*arguments)
    assert str(ours.value) == str(theirs.value)


def test_running_out_of_memory_is_not_a_reason_to_fall_back(monkeypatch):
    inputs = draw(*[(1, 2, 5, 8)] * 3)
    monkeypatch.setattr("flash_attn_rocm._C.forward", mock.Mock(side_effect=torch.OutOfMemoryError))
    with routed() as (_, handed_over), pytest.raises(torch.OutOfMemoryError):
        scaled_dot_product_attention(*inputs)
    assert not handed_over


def test_patching_as_a_call_and_as_a_block():
    patch = patch_sdpa()
    with contextlib.suppress(KeyError), patch_sdpa():
        raise KeyError
    assert functional.scaled_dot_product_attention is scaled_dot_product_attention
    patch.undo()
    assert functional.scaled_dot_product_attention is torch_sdpa
    with patch_sdpa():
        patch.undo()  # It is spent.
        assert functional.scaled_dot_product_attention is scaled_dot_product_attention
    assert functional.scaled_dot_product_attention is torch_sdpa


def test_the_patch_leaves_no_trace_in_torchs_list_of_overridable_functions():
    torch.overrides._get_overridable_functions.cache_clear()
    with patch_sdpa():
        assert torch_sdpa in torch.overrides.get_overridable_functions()[functional]


@on_each_device
@torch.no_grad()
def test_the_patch_reaches_torchs_own_modules(device):
    layer = torch.nn.TransformerDecoderLayer(32, 4, 32, device=device).eval()
    x, memory = draw((7, 2, 32), (11, 2, 32), device=device)
    options = {"tgt_mask": x.new_ones(7, 7).triu(1).bool(), "memory_key_padding_mask": memory[..., 0].T > 1}
    with patch_sdpa(), kernels_run() as ran:
        out = layer(x, memory, **options)
    assert sum(ran.values()) == 2
    torch.testing.assert_close(out, layer(x, memory, **options))


@on_each_device
@pytest.mark.parametrize("make", [bias.causal_upper_left, bias.causal_lower_right])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_causal_bias_keeps_its_meaning_under_the_patch(device, make, dtype):
    q, k, v = draw((1, 2, 5, 8), (1, 2, 9, 8), (1, 2, 9, 8), device=device, dtype=dtype)
    with patch_sdpa(), kernels_run() as ran:
        out = functional.scaled_dot_product_attention(q, k, v, make(5, 9))
    assert bool(ran) == (dtype == torch.float32)
    torch.testing.assert_close(out.cpu(), expected(q, k, v, make(5, 9)._materialize()).to(dtype))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("lengths", [(1, 9), (5, 1), (7, 7), (4, 9)], ids=str)
def test_a_causal_bias_of_other_lengths_does_what_it_does_in_pytorch(lengths, is_compiled):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, mask)

    torch.compiler.reset()
    inputs, mask = draw((1, 2, 5, 8), (1, 2, 9, 8), (1, 2, 9, 8)), bias.causal_lower_right(*lengths)
    function = torch.compile(attend, dynamic=True, backend="eager") if is_compiled else attend
    if lengths == (4, 9):
        with patch_sdpa(), pytest.raises(RuntimeError, match="size"):
            function(*inputs)
        return
    with patch_sdpa():
        out = function(*inputs)
    torch.testing.assert_close(out, attend(*inputs))


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated, and nested tensors are a prototype.
def test_nested_tensors_and_other_tracers_keep_working_under_the_patch():
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x)

    short, long = draw((3, 2, 8), (5, 2, 8))
    answer = attend(long)
    with patch_sdpa():
        nested = torch.nested.nested_tensor([short, long], layout=torch.jagged).transpose(1, 2)
        torch.testing.assert_close(attend(nested).unbind()[1], torch_sdpa(*[long.transpose(0, 1)] * 3))
        for other in (torch.jit.script(attend), torch.jit.trace(attend, long), torch.fx.symbolic_trace(attend)):
            torch.testing.assert_close(other(long), answer)
        torch.testing.assert_close(torch.vmap(attend)(long), answer)


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling_in_one_graph(device, dynamic):
    def attend(q, k, v, mask):
        first = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return functional.scaled_dot_product_attention(first, k, v, is_causal=True, enable_gqa=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for queries, dtype, calls in ((9, torch.float32, 2), (11, torch.float32, 2), (9, torch.float64, 0)):
        shapes = (2, 6, queries, 16), (2, 3, 13, 16), (2, 3, 13, 16), (queries, 13)
        inputs = draw(*shapes, device=device, dtype=dtype)
        with patch_sdpa(), kernels_run() as ran:
            out = compiled(*inputs)
        assert sum(ran.values()) == calls
        torch.testing.assert_close(out, attend(*inputs))

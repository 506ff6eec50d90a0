"""flash_attn's activations, norms, loss and rotation, against their formulas in fp64."""

import sys
import types

import pytest
import torch
from support.common import on_each_device
from torch.nn import functional

from flash_attn_rocm._compat.flash_attn import bert_padding
from flash_attn_rocm._compat.flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn_rocm._compat.flash_attn.ops import activations, layer_norm, rms_norm
from flash_attn_rocm._compat.flash_attn.ops.triton import cross_entropy
from flash_attn_rocm._compat.flash_attn.ops.triton import layer_norm as fused
from flash_attn_rocm._compat.flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_rocm._reference.sequences import rotate

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
each_norm = pytest.mark.parametrize("is_rms", [False, True], ids=["layer", "rms"])
EPS = 0.01


def leaves(*shapes, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def assert_matches(results, formula, inputs):
    """Compare the results and the gradients, each within the rounding of its own dtype."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    answers = formula(*exact)
    slopes = [torch.randn_like(x) for x in results]
    found = (*results, *torch.autograd.grad(results, inputs, slopes))
    expected = (*answers, *torch.autograd.grad(answers, exact, [x.double() for x in slopes]))
    for value, answer in zip(found, expected, strict=True):
        assert value.shape == answer.shape
        assert (value - answer).norm() <= max(1e-5, torch.finfo(value.dtype).eps) * answer.norm()


def norm(x, weight, bias, is_rms):
    x = x if is_rms else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight + bias


def gelu(x):
    return x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())


def test_bert_padding_passes_on_two_names_of_einops(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", types.SimpleNamespace(rearrange=1, repeat=2, reduce=3))
    assert [getattr(bert_padding, name, None) for name in ("rearrange", "repeat", "reduce")] == [1, 2, None]


# ---- Activations ----


@on_each_device
@each_dtype
def test_swiglu(device, dtype):
    inputs = leaves((2, 5, 8), (5, 8), dtype=dtype, device=device)
    out = activations.swiglu(*inputs)
    assert out.dtype == dtype
    assert_matches([out], lambda x, y: [x * x.sigmoid() * y], inputs)


def test_swiglu_compiles_whole():
    inputs = leaves((5, 8), (5, 8))
    out = torch.compile(activations.swiglu, fullgraph=True, backend="aot_eager")(*inputs)
    assert_matches([out], lambda x, y: [x * x.sigmoid() * y], inputs)


@on_each_device
def test_activations_and_their_explicit_derivatives(device):
    x, bias, g = leaves((5, 8), (8,), (5, 8), device=device)
    for forward, backward, answer in (
        (activations.fast_gelu_impl, activations.gelu_bwd, gelu(x)),
        (activations.sqrelu_fwd, activations.sqrelu_bwd, x * x * (x > 0)),
        (torch.relu, activations.relu_bwd, x * (x > 0)),
    ):
        torch.testing.assert_close((forward(x), backward(g, x)), (answer, *torch.autograd.grad(answer, x, g)))
    answer = gelu(x + bias)
    torch.testing.assert_close(activations.bias_gelu_impl(x, bias), answer)
    torch.testing.assert_close(activations.bias_gelu_back(g, x, bias), torch.autograd.grad(answer, (x, bias), g))


# ---- Norms ----


@on_each_device
@each_dtype
@each_norm
def test_two_norms_of_two_dropped_inputs_and_a_residual(device, dtype, is_rms):
    x, x1, residual, *weights = inputs = leaves(*[(4, 9, 32)] * 3, *[(32,)] * 4, dtype=dtype, device=device)
    function = fused.rms_norm_fn if is_rms else fused.layer_norm_fn
    *results, keeps, keeps1 = function(
        *(x, *weights[:2], residual, x1, *weights[2:], EPS, 0.25),
        **dict.fromkeys(("prenorm", "zero_centered_weight", "return_dropout_mask"), True),
    )

    def formula(x, x1, residual, weight, bias, weight1, bias1):
        total = (x * keeps + x1 * keeps1) / 0.75 + residual
        return norm(total, weight + 1, bias, is_rms), norm(total, weight1 + 1, bias1, is_rms), total

    assert [each.dtype for each in results] == [dtype] * 3
    assert [0.68 < each.float().mean() < 0.82 for each in (keeps, keeps1)] == [True, True]
    assert not torch.equal(keeps, keeps1)
    again = (fused.rms_norm_ref if is_rms else fused.layer_norm_ref)(
        x, *weights[:2], residual, x1, *weights[2:], EPS, 0.25, None, True, True, keeps, keeps1
    )
    torch.testing.assert_close(again, tuple(results))
    assert_matches(results, formula, inputs)


@torch.no_grad()
def test_the_dtypes_and_buffers_of_a_norm():
    x, weight, scale = leaves((3, 4, 8), (8,), (3, 4), dtype=torch.bfloat16)
    total = x.float() * scale[..., None]
    answer, options = norm(total, weight, 0, True), {"eps": EPS, "rowscale": scale, "prenorm": True}
    results = fused.rms_norm_fn(x, weight, None, residual_in_fp32=True, out_dtype=torch.float16, **options)
    torch.testing.assert_close(results, (answer.half(), total))
    out, residual_out = torch.empty(2, *x.shape)
    results = fused.rms_norm_fn(x, weight, None, out=out, residual_out=residual_out, **options)
    torch.testing.assert_close((*results, out, residual_out), (answer, total) * 2)
    assert fused.rms_norm_fn(x, weight, None, x, prenorm=True, residual_in_fp32=True)[1].dtype == torch.bfloat16


@each_norm
def test_a_norm_and_a_linear_layer(is_rms):
    def formula(x, weight, bias, matrix, shift, residual):
        return norm(x + residual, weight, bias, is_rms) @ matrix.T + shift, x + residual

    inputs = leaves((3, 8), (8,), (8,), (5, 8), (5,), (3, 8))
    assert_matches(fused.layer_norm_linear_fn(*inputs, EPS, prenorm=True, is_rms_norm=is_rms), formula, inputs)


def dropout_add(is_rms, suffix=""):
    return getattr(rms_norm if is_rms else layer_norm, f"dropout_add_{'rms' if is_rms else 'layer'}_norm{suffix}")


@on_each_device
@each_norm
def test_dropout_add_norm(device, is_rms):
    def formula(x, residual, weight, bias, rowscale, layerscale):
        total = x * keeps / 0.5 * rowscale[..., None] * layerscale + residual
        return norm(total, weight, bias, is_rms), total

    inputs = leaves((2, 3, 8), (2, 3, 8), (8,), (8,), (2, 3), (8,), device=device)
    *results, keeps = dropout_add(is_rms)(*inputs[:4], 0.5, EPS, *inputs[4:], prenorm=True, return_dropout_mask=True)
    assert keeps.dtype == torch.uint8
    assert_matches(results, formula, inputs)


@on_each_device
@each_norm
def test_dropout_add_norm_of_two_branches(device, is_rms):
    inputs = leaves((3, 8), (3, 8), (3, 8), (8,), (8,), device=device)
    first, second = dropout_add(is_rms, "_parallel_residual")(*inputs, None, None, 0.0, EPS)
    assert second is None
    assert_matches([first], lambda x0, x1, residual, *rest: [norm(x0 + x1 + residual, *rest, is_rms)], inputs)


@on_each_device
@each_norm
def test_dropout_add_norm_of_some_rows(device, is_rms):
    def formula(x, residual, weight, bias):
        total = residual + 1.5 * torch.stack((x[0], 0 * x[0], x[1]))
        return norm(total[1:], weight, bias, is_rms), total

    inputs = leaves((2, 2, 8), (3, 2, 8), (8,), (8,), device=device)
    rows = torch.tensor([[[1, 2], [0, 0], [3, 4]], [[0, 0], [1, 2], [3, 4]]], dtype=torch.int32, device=device)
    assert_matches(dropout_add(is_rms, "_subset")(*inputs, 0.0, EPS, None, *rows, 1.5, 4, True), formula, inputs)


@each_norm
def test_the_norms_function_classes_have_their_own_order_of_arguments(is_rms):
    x, x1, residual, weight, bias, columns, rows = leaves(*[(3, 8)] * 3, *[(8,)] * 3, (3,))
    every_row, switches = torch.tensor([1, 2, 3]), (False, True, is_rms)
    for function, arguments, total in (
        (layer_norm.DropoutAddLayerNormFn, (residual, weight, bias, rows, columns, 0.0, EPS), x * rows.outer(columns)),
        (
            layer_norm.DropoutAddLayerNormSubsetFn,
            (residual, weight, bias, columns, every_row.flip(0), every_row, 0.0, EPS, 1.5, 3),
            1.5 * x.flip(0) * columns,
        ),
        (layer_norm.DropoutAddLayerNormParallelResidualFn, (x1, residual, weight, bias, None, None, 0.0, EPS), x + x1),
    ):
        out, *_, stream = function.apply(x, *arguments, *switches)
        torch.testing.assert_close((out, stream), (norm(total + residual, weight, bias, is_rms), total + residual))
        with pytest.raises(TypeError, match="apply got 1 arguments"):
            function.apply(x)


@pytest.mark.parametrize(
    ("module", "is_rms", "drops"),
    [
        (fused.RMSNorm(8, EPS, 0.5), True, True),
        (fused.RMSNorm(8, EPS, zero_centered_weight=True), True, False),
        (rms_norm.RMSNorm(8, EPS), True, False),
        (rms_norm.DropoutAddRMSNorm(8, p=0.5, eps=EPS), True, True),
        (layer_norm.DropoutAddLayerNorm(8, p=0.5, eps=EPS), False, True),
    ],
)
def test_a_new_norm_module_only_normalises(module, is_rms, drops):
    (x,) = leaves((5, 8), dtype=torch.bfloat16)
    answer = norm(x.float(), 1, 0, is_rms).bfloat16()
    assert list(module.state_dict()) == (["weight"] if is_rms else ["weight", "bias"])
    torch.testing.assert_close(module.eval()(x), answer)
    assert torch.equal(module(x), module.train()(x)) != drops


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"weight": torch.ones(1)}, r"weight has shape \(1,\); it must be \(8,\)"),
        ({"residual": torch.ones(8)}, r"residual has shape \(8,\); it must be \(3, 8\)"),
        ({"x1": torch.ones(3, 8), "rowscale": torch.ones(3)}, "rowscale is given"),
        ({"bias1": torch.ones(8)}, "weight1 is None"),
        ({"dropout_p": 1.0}, "dropout_p is 1.0"),
    ],
)
def test_bad_arguments_of_a_norm(arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        fused.rms_norm_fn(**{"x": torch.ones(3, 8), "weight": torch.ones(8), "bias": None} | arguments)


# ---- The loss ----


@on_each_device
@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("smoothing", "scale", "z_scale"), [(0.0, 1.0, 0.0), (0.2, 0.7, 0.01)])
@pytest.mark.parametrize("precomputed", [False, True])
def test_cross_entropy(monkeypatch, device, dtype, reduction, smoothing, scale, z_scale, precomputed):
    def reduced(losses):
        return losses if reduction == "none" else losses.sum() / (5 if reduction == "mean" else 1)

    def formula(logits):
        z_losses = z_scale * (logits * scale).logsumexp(1).square() * (labels != -1)
        torch.testing.assert_close(z_loss, reduced(z_losses).float())
        options = {"ignore_index": -1, "reduction": "none", "label_smoothing": smoothing}
        return [reduced(functional.cross_entropy(logits * scale, labels, **options) + z_losses)]

    monkeypatch.setattr(cross_entropy, "_LOGITS_PER_CHUNK", 100)
    (logits,) = leaves((7, 33), dtype=dtype, device=device)
    labels = torch.tensor([0, -1, 32, 5, 5, -1, 9], device=device)
    module = CrossEntropyLoss(-1, reduction, smoothing, scale, z_scale, return_z_loss=True)
    loss, z_loss = module(logits, labels, logits.float().logsumexp(1) if precomputed else None)
    assert loss.dtype == torch.float32
    assert_matches([loss], formula, [logits])


def test_the_gradient_may_take_the_place_of_the_logits():
    (leaf,), labels = leaves((3, 5)), torch.tensor([4, 0, -100])
    logits = leaf * 1
    CrossEntropyLoss(inplace_backward=True)(logits, labels).backward()
    (answer,) = torch.autograd.grad(functional.cross_entropy(leaf, labels), leaf)
    torch.testing.assert_close((leaf.grad, logits), (answer, answer))


def test_the_loss_compiles():
    (logits,), labels = leaves((3, 5)), torch.tensor([4, 0, -100])
    loss = torch.compile(CrossEntropyLoss(), backend="aot_eager")(logits, labels)
    assert_matches([loss], lambda x: [functional.cross_entropy(x, labels)], [logits])


@on_each_device
@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_of_no_class_gives_no_plausible_loss(device, label):
    arguments = torch.zeros(2, 5, device=device), torch.tensor([0, label], device=device)
    if device == "cpu":
        with pytest.raises(IndexError, match=f"labels holds {label}; each must be from 0 to 4"):
            cross_entropy.cross_entropy_loss(*arguments)
    else:
        assert cross_entropy.cross_entropy_loss(*arguments)[0].isnan().tolist() == [False, True]


# ---- The rotation ----


@on_each_device
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_inside_a_function_of_the_callers(device, interleaved):
    class Rotation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            apply_rotary(x, cos, sin, 1, bounds, 3, interleaved, inplace=True)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return apply_rotary(gradient, cos, sin, 1, bounds, 3, interleaved, conjugate=True)

    x, angles = leaves((2, 5, 3, 8), (4, 4), device=device)
    cos, sin = angles.detach().cos(), angles.detach().sin()
    bounds, positions = torch.tensor([0, 2, 5], dtype=torch.int32, device=device), [1, 2, 1, 2, 3]
    first, second = (x * 1).unbind()
    results = Rotation.apply(first), second * 1
    assert_matches(results, lambda x: (rotate(x[0], cos[positions], sin[positions], interleaved), x[1]), [x])

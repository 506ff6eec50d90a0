"""Programs that rely on more than SDPA's numbers do the same with ours as with PyTorch's."""

import contextlib
import itertools

import pytest
import torch
from support.common import on_each_device
from support.routes import ran_backward, routed
from test_sdpa import draw, layout_of, torch_sdpa
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from flash_attn_rocm import scaled_dot_product_attention as ours

BACKENDS = {"default": contextlib.nullcontext, "math": lambda: sdpa_kernel([SDPBackend.MATH])}


def assert_same(program, tolerance=5e-5, handed_over=None):
    with routed() as counted:
        result = program(ours)
    assert counted[0]
    assert counted[1] == (handed_over or {})
    torch.testing.assert_close(result, program(torch_sdpa), rtol=tolerance, atol=tolerance)
    return counted[0]


def stored_as(x, order):
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


# ---- The result ----


@on_each_device
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("is_watched", [False, True], ids=["direct", "checked"])
def test_the_result_lies_in_memory_as_pytorchs(device, backend, dtype, order, is_watched, monkeypatch):
    monkeypatch.setattr("flash_attn_rocm._torch.private.is_watched", lambda: is_watched)
    shapes = (2, 4, 24, 16), (2, 4, 24, 16), (2, 4, 24, 32), (24, 24)
    q, k, wide, mask = draw(*shapes, device=device, dtype=dtype)
    q = stored_as(q, (*order, 3))
    calls = [
        ((q, k, k), {}),
        ((q, k, k, mask), {}),
        ((q, k, k), {"is_causal": True}),
        ((q, k, wide), {}),
        ((q, k[:1], k[:1]), {}),
        ((q, k[:, :2], k[:, :2]), {"enable_gqa": True}),
        ((q[:, :, ::2], k, k), {}),
        ((q[0], k[0], k[0]), {}),
        ((q[None], k, k), {}),
        ((stored_as(q, (0, 1, 3, 2)), k, k), {}),
    ]
    if device == "cpu":  # A GPU's back ends settle these by rules that differ between builds of PyTorch.
        calls += [
            ((q[:, :1].expand_as(q), k, k), {}),
            ((q[:1].expand_as(q), k, k), {}),
            ((q[:, :, :1], k, k), {}),
            ((q, k[:, :, :5], k[:, :, :5]), {"is_causal": True}),
            ((q, k, k, mask.expand(4, 24, 24)), {}),
        ]
    if (device, backend) == ("cpu", "default"):
        calls.append(((q, k, k), {"dropout_p": 1e-9}))
    for index, (tensors, options) in enumerate(calls):
        with BACKENDS[backend](), routed() as (_, handed_over):
            result, expected = ours(*tensors, **options), torch_sdpa(*tensors, **options)
        assert (index, layout_of(result), handed_over) == (index, layout_of(expected), {})
        torch.testing.assert_close(result, expected, rtol=0, atol=2e-5 if dtype == torch.float32 else 2**-8)


@pytest.mark.parametrize("learned", [torch.Tensor.requires_grad_, torch.nn.Parameter], ids=["tensor", "parameter"])
def test_so_it_does_with_a_learned_mask_and_no_gradients(learned):
    x, mask = draw((2, 4, 24, 16), (24, 24))
    x, mask = stored_as(x, (0, 2, 1, 3)), learned(mask)
    with torch.no_grad():
        assert layout_of(ours(x, x, x, mask)) == layout_of(torch_sdpa(x, x, x, mask))
        assert_same(lambda sdpa: sdpa(x, x, x, mask))


@on_each_device
@pytest.mark.parametrize("leading", [(), (2,), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("changed", ["result", "q", "k", "v", "mask"])
def test_what_the_math_back_end_does_not_keep_may_be_overwritten(device, leading, changed):
    def program(sdpa):
        *leaves, mask = draw(*[(*leading, 9, 16)] * 3, (9, 9), device=device, dtype=torch.float16)
        q, k, v = (x.requires_grad_() * 1 for x in leaves)
        out = sdpa(q, k, v, mask)
        {"result": out, "q": q, "k": k, "v": v, "mask": mask}[changed].mul_(-2)
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    assert ran_backward(assert_same(program, tolerance=2**-6))


@on_each_device
@pytest.mark.parametrize("shape", [(9, 16), (2, 9, 16), (2, 2, 9, 16)], ids=str)
def test_a_result_without_a_graph_is_no_view(device, shape):
    def program(sdpa):
        x, bias = draw(shape, shape, device=device)
        with torch.no_grad():
            out = sdpa(x, x, x)
        out.detach_().add_(bias.requires_grad_())
        return torch.autograd.grad(out.square().sum(), bias)

    assert_same(program)


@on_each_device
@pytest.mark.parametrize("shape", [(2, 9, 16), (2, 2, 9, 16)], ids=str)
def test_nor_is_one_with_a_graph(device, shape):
    (x,) = draw(shape, device=device)
    assert_same(lambda sdpa: sdpa(x.requires_grad_(), x, x).detach_())


def test_a_result_that_a_fused_back_end_would_keep_is_not_silently_changed():
    (x,) = draw((1, 2, 9, 16))
    for sdpa in (ours, torch_sdpa):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            sdpa(x.requires_grad_(), x, x).add_(1).sum().backward()


# ---- Masks ----


@on_each_device
def test_a_boolean_mask_may_be_refilled_for_each_call(device):
    def program(sdpa):
        x, scores = draw((2, 2, 8, 16), (3, 8), device=device)
        buffer, out = torch.empty(8, dtype=torch.bool, device=device), x.requires_grad_()
        for row in scores:
            out = sdpa(out, x, x, torch.gt(row, -0.5, out=buffer).expand(2, 2, 8, 8))
        return torch.autograd.grad(out.sin().sum(), x)

    assert ran_backward(assert_same(program))


def test_no_copy_of_a_mask_is_larger_than_it_must_be():
    def saved_storages(mask):
        storages = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.append(x.untyped_storage()) or x, lambda x: x):
            ours(q, q, q, mask)
        return storages

    q, bias = torch.ones(1, 1, 300, 8, requires_grad=True), torch.zeros(300, 300)
    assert max(x.nbytes() for x in saved_storages(torch.ones(300, dtype=torch.bool).expand(300, 300))) == q.nbytes
    assert bias.data_ptr() in [x.data_ptr() for x in saved_storages(bias)]


# ---- Gradients ----


@on_each_device
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("shape", [(2, 4, 8), (1, 2, 4, 8)], ids=str)
@pytest.mark.parametrize("how", ["vectorize", "vmap"])
def test_vectorised_jacobians(device, shape, how):
    def program(sdpa):
        (x,) = draw(shape, device=device)
        if how == "vectorize":
            return jacobian(lambda x: sdpa(x, x, x, is_causal=True).flatten(0, -2).sum(0), x, vectorize=True)
        out = sdpa(x.requires_grad_(), x, x)
        seeds = torch.stack((out.detach(), out.detach().cos()))
        return torch.vmap(lambda seed: torch.autograd.grad(out, x, seed, retain_graph=True))(seeds)

    assert ran_backward(assert_same(program))


@on_each_device
@pytest.mark.parametrize("shape", [(2, 4, 8), (1, 2, 4, 8)], ids=str)
def test_a_gradient_of_zeros_that_has_no_memory(device, shape):
    (x,) = draw(shape, device=device)
    (gradient,) = torch.autograd.grad(ours(x.requires_grad_(), x, x).sgn().sum(), x)
    assert torch.equal(gradient, torch.zeros_like(x))


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(4, 6), (6, 4)])
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "additive"])
def test_second_derivatives_where_pytorch_would_have_them(device, queries, keys, kind):
    def program(sdpa):
        q, k, mask = draw((4, queries, 8), (2, keys, 8), (queries, keys), device=device)
        mask = {"boolean": mask > 0.5, "additive": mask}.get(kind)
        out = sdpa(q.requires_grad_(), k.requires_grad_(), k, mask, is_causal=kind == "causal", enable_gqa=True)
        gradients = torch.autograd.grad(out.sin().sum(), (q, k), create_graph=True)
        return gradients, torch.autograd.grad(sum(x.square().sum() for x in gradients), (q, k))

    assert_same(program, 2e-4, handed_over={"gradients": 1})


def test_second_derivatives_under_a_dispatch_mode():
    def program(sdpa):
        (x,) = draw((2, 4, 8))
        with FlopCounterMode(display=False):
            (gradient,) = torch.autograd.grad(sdpa(x.requires_grad_(), x, x).sin().sum(), x, create_graph=True)
            return torch.autograd.grad(gradient.square().sum(), x)

    assert_same(program, 2e-4, handed_over={"gradients": 1})


def test_the_backward_pass_carries_a_tangent_where_pytorchs_would():
    def program(sdpa):
        x, seed, tangent = draw(*[(2, 4, 8)] * 3)
        out = sdpa(x.requires_grad_(), x, x)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(*torch.autograd.grad(out, x, forward_ad.make_dual(seed, tangent))))

    assert_same(program, handed_over={"gradients": 1})


@pytest.mark.parametrize("shape", [(2, 4, 8), (1, 2, 4, 8)], ids=str)
def test_no_gradient_does_not_become_one_of_zeros(shape):
    """An optimiser skips a parameter without one, and decays one with zeros."""

    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    (x,) = draw(shape)
    assert_same(
        lambda sdpa: torch.autograd.grad(Stop.apply(sdpa(x.requires_grad_(), x, x)).sum(), x, allow_unused=True)
    )


def test_a_vectorised_hessian():
    assert_same(
        lambda sdpa: hessian(lambda x: sdpa(x, x, x).sin().sum(), draw((2, 3, 4))[0], vectorize=True),
        handed_over={"gradients": 1},
    )


@on_each_device
@pytest.mark.parametrize(("queries", "keys", "is_causal"), [(9, 9, False), (5, 9, True), (9, 5, True)])
def test_a_graph_of_the_backward_pass_has_the_same_dropout(device, queries, keys, is_causal):
    inputs = [x.requires_grad_() for x in draw((2, queries, 8), (2, keys, 8), (2, keys, 8), device=device)]
    loss = ours(*inputs, dropout_p=0.4, is_causal=is_causal).sin().sum()
    with_graph = torch.autograd.grad(loss, inputs, create_graph=True)
    assert all(x.requires_grad for x in with_graph)
    torch.testing.assert_close(with_graph, torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("name", ["scale", "dropout_p"])
@pytest.mark.parametrize("value", [0.0, 0.25])
def test_a_number_that_requires_a_gradient_gets_pytorchs_error(name, value):
    (x,) = draw((1, 2, 4, 8))
    with pytest.raises(TypeError, match=f"'{name}'.* must be float"):
        ours(x, x, x, **{name: torch.tensor(value, requires_grad=True)})


# ---- Compiled ----


@on_each_device
@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_inductor_gets_the_layout_that_the_op_promises(device, order):
    def attend(sdpa, q, k):
        return sdpa(q, k, k, is_causal=True)

    def program(sdpa):
        torch.compiler.reset()
        q, k = draw((2, 3, 9, 16), (2, 3, 5, 16), device=device)
        inputs = stored_as(q, order).requires_grad_(), k.requires_grad_()
        out = (torch.compile(attend, fullgraph=True) if sdpa is ours else attend)(sdpa, *inputs)
        return out, layout_of(out), torch.autograd.grad(out.sin().sum(), inputs)

    assert ran_backward(assert_same(program))

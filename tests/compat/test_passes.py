"""The private passes and the back-end module, against the public functions and the fp64 reference."""

import pytest
import torch
from support.common import kernels_run, on_each_device

import flash_attn_rocm
from flash_attn_rocm._compat.flash_attn import flash_attn_interface as interface
from flash_attn_rocm._compat.flash_attn import flash_attn_triton
from flash_attn_rocm._reference.attention import attention

backend = interface.flash_attn_gpu
SCORING = (0.3, True, 9, -1, 5.0)  # The scale, causal, the window's sides and the softcap.
OPTIONS = {"softmax_scale": 0.3, "causal": True, "window_size": (9, -1), "softcap": 5.0}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def inputs(queries, keys, device="cpu"):
    shapes = ((*queries, 4, 16), (*keys, 2, 16), (*keys, 2, 16))
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_near(results, answers):
    torch.testing.assert_close(results, answers, rtol=1e-4, atol=1e-4, check_dtype=False)


@on_each_device
@pytest.mark.parametrize("owner", [interface, torch.ops.flash_attn], ids=["functions", "ops"])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "varlen"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_private_passes_equal_the_public_functions(device, owner, packed, dtype):
    tensors = [x.to(dtype) for x in (inputs((30,), (41,), device) if packed else inputs((3, 12), (3, 20), device))]
    sequences = (ints([0, 7, 7, 28], device), ints([0, 20, 25, 39], device), 21, 20) if packed else ()
    infix, slopes = "varlen_" if packed else "", torch.rand(3, 4, device=device)
    forward, backward = (getattr(owner, f"_flash_attn_{infix}{name}") for name in ("forward", "backward"))
    torch.manual_seed(1)
    public = getattr(flash_attn_rocm, f"flash_attn_{infix}func")
    expected = public(*tensors, *sequences, 0.2, **OPTIONS, alibi_slopes=slopes, return_attn_probs=True)
    dout = torch.randn_like(expected[0])
    answers = torch.autograd.grad(expected[0], tensors, dout)

    torch.manual_seed(1)
    out, lse, signs, rng_state = forward(*tensors, *sequences, 0.2, *SCORING, slopes, True)
    torch.testing.assert_close((out, lse, signs), expected, rtol=0, atol=0)
    assert_near(torch.autograd.grad(out, tensors, dout), answers)
    gradients = [torch.full_like(x, torch.nan) for x in tensors]
    deltas = backward(dout, *tensors, out, lse, *gradients, *sequences, 0.2, *SCORING, slopes, False, rng_state)
    assert_near(gradients, answers)
    assert_near(deltas, torch.einsum("...qhd,...qhd->...hq", out.float(), dout.float()))


@on_each_device
@pytest.mark.parametrize("head_size", [64, 20])
@pytest.mark.parametrize("other_last_bits", [False, True])
def test_16_bit_gradients_survive_an_offset_in_k_and_v(device, head_size, other_last_bits):
    q, k, v, dout = torch.randn(4, 1, 200, 2, head_size, device=device)
    tensors, dout = [x.bfloat16() for x in (q, k + 6, v + 6)], dout.bfloat16()
    exact, plain = [x.double().requires_grad_() for x in tensors], (0.0, None, False, -1, -1, 0.0)
    answers = torch.autograd.grad(attention(*exact)[0], exact, dout.double())
    out, lse, _, _ = backend.fwd(*tensors, None, None, *plain, False, None)
    if other_last_bits:  # As from another kernel.
        out.view(torch.int16)[..., ::7] += 1
        lse = lse.nextafter(2 * lse)
    gradients = backend.bwd(dout, *tensors, out, lse, *[None] * 4, *plain, False, None, None)
    for gradient, answer in zip(gradients[:3], answers, strict=True):
        assert (gradient - answer).norm() < 0.03 * answer.norm()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_ring_over_two_halves_of_the_keys(device, dtype):
    q, k, v = tensors = [x.to(dtype) for x in inputs((2, 9), (2, 30), device)]
    exact, _ = attention(*(x.double() for x in tensors), 0.3)
    dout, plain = torch.randn_like(q), (0.0, 0.3, False, -1, -1, 0.0)
    halves = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    outs, lses, *_ = zip(
        *(interface._wrapped_flash_attn_forward(q, *kv, *plain, None, False) for kv in halves), strict=True
    )
    lse = torch.logaddexp(*lses)
    out = sum(part * (share - lse).exp().transpose(1, 2)[..., None] for part, share in zip(outs, lses, strict=True))
    shares = [backend.bwd(dout, q, *kv, out.to(dtype), lse, *[None] * 4, *plain, False, None, None) for kv in halves]
    dq, dk, dv, _ = zip(*shares, strict=True)
    results = (out, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1))
    for result, answer in zip(results, (exact, *torch.autograd.grad(exact, tensors, dout)), strict=True):
        assert (result - answer).norm() < (2e-3 if dtype == torch.float16 else 1e-5) * answer.norm()


@on_each_device
@pytest.mark.parametrize(
    ("used", "padding"), [([3, 0, 50], None), (None, [2, 64, 11]), ([9, 30, 50], [2, 30, 11])], ids=str
)
@torch.no_grad()
def test_sequences_that_use_part_of_their_keys(device, used, padding):
    q, k, v = inputs((9,), (192,), device)
    first_queries, slopes = [0, 2, 4, 9], torch.rand(3, 4, device=device)
    spans = [slice(64 * b + (padding or [0] * 3)[b], 64 * b + (used or [64] * 3)[b]) for b in range(3)]
    answers = [
        attention(queries[None].double(), k[None, span].double(), v[None, span].double(), **OPTIONS, alibi_slopes=own)
        for queries, span, own in zip(q.tensor_split(first_queries[1:-1]), spans, slopes, strict=True)
    ]
    unused = torch.ones(192, dtype=torch.bool, device=device)
    for span in spans:
        unused[span] = False
    k[unused] = v[unused] = torch.nan
    longest = max(span.stop - span.start for span in spans)  # Shorter than the gaps, as xformers has it.
    sequences = (ints(first_queries, device), ints([0, 64, 128, 192], device), 5, longest)
    counts = {name: x and ints(x, device) for name, x in (("seqused_k", used), ("leftpad_k", padding))}
    expected = [torch.cat(parts, axis)[0] for parts, axis in zip(zip(*answers, strict=True), (1, 2), strict=True)]
    out, lse, _, _ = interface._flash_attn_varlen_forward(q, k, v, *sequences, 0.0, *SCORING, slopes, **counts)
    assert_near([out, lse], expected)

    if padding is None:
        order = torch.randperm(12, device=device)
        pages = [x.view(12, 16, 2, 16)[order] for x in (k, v)]
        table = order.argsort().int().view(3, 4)
        out, lse, _, _ = interface._flash_attn_varlen_forward(
            q, *pages, *sequences, 0.0, *SCORING, slopes, block_table=table, **counts
        )
        assert_near([out, lse], expected)


@on_each_device
@torch.no_grad()
def test_the_back_end_fills_the_tensors_that_it_is_given(device):
    q, k, v = inputs((2, 5), (2, 8), device)
    exact = attention(q.double(), k.double(), v.double(), **OPTIONS)
    bounds = ints([0, 5, 10], device), ints([0, 8, 16], device)
    caches = [torch.cat((x[:, :6], torch.zeros_like(x)), 1) for x in (k, v)]
    new = (k[:, 6:], v[:, 6:], ints([6, 6], device))
    outs = torch.full((3, *q.shape), torch.nan, device=device)
    packed = [x.flatten(0, 1) for x in (q, k, v, outs[1])]
    with kernels_run() as ran:
        dense = backend.fwd(q, k, v, outs[0], None, 0.0, *SCORING, False, None)
        varlen = backend.varlen_fwd(*packed, *bounds, *[None] * 4, 5, 8, 0.0, 0.3, True, *SCORING[1:], False, None)
        cached = backend.fwd_kvcache(q, *caches, *new, *[None] * 6, outs[2], *SCORING, True, 0)
    assert sum(ran.values()) >= 3
    assert [each[0].data_ptr() for each in (dense, varlen, cached)] == [out.data_ptr() for out in outs]
    assert_near(outs, exact[0].expand_as(outs))
    assert_near((dense[1], varlen[1].view(4, 2, 5).transpose(0, 1), cached[1]), (exact[1],) * 3)
    assert_near(caches[1][:, :8], v)


@on_each_device
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "varlen"])
@torch.no_grad()
def test_only_the_back_end_lays_its_output_out_like_q(device, packed):
    """xformers promises torch.compile `empty_like(q)`."""
    q, k, v = inputs((2, 5), (2, 8), device)
    exact, _ = attention(q.double(), k.double(), v.double(), **OPTIONS)
    if packed:
        q, k, v, exact = (x.flatten(0, 1) for x in (q, k, v, exact))
    q = q.transpose(-2, -3).contiguous().transpose(-2, -3)
    if packed:
        bounds = ints([0, 5, 10], device), ints([0, 8, 16], device)
        out = backend.varlen_fwd(q, k, v, None, *bounds, *[None] * 4, 5, 8, 0.0, 0.3, False, *SCORING[1:], False, None)
        private = interface._wrapped_flash_attn_varlen_forward(q, k, v, *bounds, 5, 8, 0.0, *SCORING)
    else:
        out = backend.fwd(q, k, v, None, None, 0.0, *SCORING, False, None)
        private = interface._wrapped_flash_attn_forward(q, k, v, 0.0, *SCORING, None, False)
    assert out[0].stride() == q.stride()
    assert private[0].is_contiguous()
    assert_near((out[0], private[0]), (exact, exact))


@on_each_device
def test_dropout_draws_from_the_generator_that_it_is_given(device):
    def attend(seed):
        generator = torch.Generator(device).manual_seed(seed)
        return backend.fwd(q, k, v, None, None, 0.5, *SCORING, False, generator)

    q, k, v = inputs((1, 9), (1, 9), device)
    out, _, _, rng_state = attend(1)
    assert_near(out, attention(q, k, v, **OPTIONS, dropout_p=0.5, dropout_seed=rng_state)[0])
    assert torch.equal(out, attend(1)[0])
    assert not torch.equal(out, attend(2)[0])


@pytest.mark.parametrize("owner", [interface, torch.ops.flash_attn], ids=["functions", "ops"])
def test_the_passes_compile_whole(owner):
    def both(q, k, v):
        out, lse, _, _ = owner._flash_attn_varlen_forward(q, k, v, *sequences, 0.0, *SCORING)
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        owner._flash_attn_varlen_backward(out, q, k, v, out, lse, *gradients, *sequences, 0.0, *SCORING, None, False)
        part = owner._flash_attn_varlen_forward(q, k, v, *sequences, 0.0, *SCORING, seqused_k=sequences[0][:2] + 1)
        return out, gradients, part[0]

    sequences, tensors = (ints([0, 2, 9]), ints([0, 5, 9]), 7, 5), [x.detach() for x in inputs((9,), (9,))]
    assert_near(torch.compile(both, fullgraph=True, backend="aot_eager")(*tensors), both(*tensors))


@pytest.mark.parametrize("wants_gradients", [False, True])
def test_the_function_classes(wants_gradients):
    q, k, v = inputs((1, 5), (1, 8))
    out = interface.FlashAttnFunc.apply(q, k, v, 0.0, 0.3, True, (9, -1), 5.0, None, False, False, wants_gradients)
    assert_near(out, attention(q, k, v, **OPTIONS)[0])
    assert out.requires_grad == wants_gradients
    with pytest.raises(TypeError, match="Derived derives from"):
        type("Derived", (interface.FlashAttnFunc,), {})


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 9), (9, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_triton_functions_take_a_bias_and_align_to_the_top_left(device, queries, keys, causal):
    q, k, v = tensors = inputs((2, queries), (2, keys), device)
    bias = torch.randn(1, 4, 1, keys, device=device)
    hidden = torch.full((queries, keys), -torch.inf if causal else 0.0, device=device).triu(1)
    answer, _ = attention(q, k, v, 0.3, attn_mask=bias + hidden)
    out = flash_attn_triton.flash_attn_kvpacked_func(q, torch.stack((k, v), 2), bias, causal, 0.3)
    assert_near(*((y, *torch.autograd.grad(y.sin().sum(), tensors)) for y in (out, answer)))


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"seqused_k": ints([1, 2, 3])}, ValueError, r"seqused_k has shape \(3,\); it must be \(2,\)"),
        ({"leftpad_k": torch.ones(2)}, TypeError, "leftpad_k has dtype torch.float32"),
        ({"leftpad_k": ints([0, 0]), "block_table": ints([[0], [1]])}, NotImplementedError, "leftpad_k is set"),
        ({"dropout_p": 0.1, "block_table": ints([[0], [1]])}, NotImplementedError, "dropout_p is set"),
    ],
)
@torch.no_grad()
def test_bad_arguments(arguments, error, pattern):
    tensors = inputs((4,), (2, 16) if "block_table" in arguments else (32,))
    arguments = {"dropout_p": 0.0, "softmax_scale": 1.0, "causal": False} | arguments
    with pytest.raises(error, match=pattern):
        interface._flash_attn_varlen_forward(*tensors, ints([0, 2, 4]), ints([0, 16, 32]), 2, 16, **arguments)


def test_part_of_the_keys_has_no_gradient():
    sequences = (ints([0, 4]), ints([0, 8]), 4, 8)
    with pytest.raises(NotImplementedError, match=r"q requires a gradient, but .*seqused_k"):
        interface._flash_attn_varlen_forward(*inputs((4,), (8,)), *sequences, 0.0, *SCORING, seqused_k=ints([5]))


def test_a_gradient_buffer_is_not_broadcast_into():
    q, k, v = inputs((1, 5), (1, 8))
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, 0.0, *SCORING, None, False)
    with pytest.raises(ValueError, match=r"dk has shape \(2, 8, 2, 16\)"):
        interface._flash_attn_backward(
            out, q, k, v, out, lse, None, k.repeat(2, 1, 1, 1), None, 0.0, *SCORING, None, False
        )

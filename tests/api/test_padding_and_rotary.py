"""bert_padding and layers.rotary."""

import math

import numpy as np
import pytest
import torch
from support.common import on_each_device

from flash_attn_rocm import bert_padding, flash_attn_func, flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache
from flash_attn_rocm._reference.sequences import rotate
from flash_attn_rocm.layers import rotary

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def tables(positions=30, pairs=4, device="cpu"):
    angles = 7 * torch.rand(positions, pairs, device=device)
    return angles.cos(), angles.sin()


# ---- bert_padding ----


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_unpad_input_worked_out_by_hand(dtype):
    states = torch.arange(12).view(3, 4)
    mask, unused = torch.tensor([[[0, 1, 1, 0], [0] * 4, [1] * 4], [[0, 0, 0, 1], [0] * 4, [0] * 4]], dtype=dtype)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(states, mask, unused)
    assert tokens.tolist() == indices.tolist() == [1, 2, 3, 8, 9, 10, 11]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 3, 7], 4, [2, 0, 4])
    assert (offsets.dtype, type(longest), used.dtype) == (torch.int32, int, torch.int32)
    assert bert_padding.pad_input(tokens, indices, 3, 4).tolist() == [[0, 1, 2, 3], [0] * 4, [8, 9, 10, 11]]


def test_concatenated_sequences_worked_out_by_hand():
    lengths = torch.tensor([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    tokens, _, offsets, longest = unpad(torch.arange(12).view(3, 4), lengths)
    assert (tokens.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 2, 3, 7], 4)
    with pytest.raises(ValueError, match="add up to at most 4"):
        unpad(lengths, lengths + 1)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 3\).*\(3, 4\)"):
        bert_padding.unpad_input(lengths, lengths[:, :3])


def test_the_residual_carries_a_gradient_too():
    x = torch.ones(4, 2, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([3, 1]))
    (rows.sum() + 2 * residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [2, 3, 2, 3]


@on_each_device
def test_an_unpadded_batch_equals_a_masked_one(device):
    qkv = torch.randn(3, 40, 3, 2, 16, device=device, requires_grad=True)
    mask = torch.rand(3, 40, device=device) < torch.tensor([[0.7], [0], [1]], device=device)
    tokens, indices, offsets, longest, _ = bert_padding.unpad_input(qkv, mask)
    packed = bert_padding.pad_input(flash_attn_varlen_qkvpacked_func(tokens, offsets, longest), indices, 3, 40)
    masked = flash_attn_func(*qkv.unbind(2), attn_mask=mask[:, None, None]) * mask[..., None, None]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sin().sum(), qkv)) for out in (packed, masked)))


# ---- layers.rotary ----


def test_a_right_angle():
    x = torch.tensor([1.0, 2, 3, 4])
    assert rotary.rotate_half(x).tolist() == [-3, -4, 1, 2]
    assert rotary.rotate_half(x, interleaved=True).tolist() == [-2, 1, -4, 3]


@on_each_device
@each_pairing
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [8, 11])
def test_rotation_with_offsets(device, interleaved, dtype, channels):
    x = torch.randn(2, 9, 3, channels, device=device).to(dtype)
    cos, sin = (table.to(dtype) for table in tables(device=device))
    for offsets in (0, 21, torch.tensor([5, 0], dtype=torch.int32, device=device)):
        positions = torch.as_tensor(offsets, device=device).view(-1, 1) + torch.arange(9, device=device)
        expected = rotate(x, cos[positions], sin[positions], interleaved)
        torch.testing.assert_close(rotary.apply_rotary_emb(x, cos, sin, interleaved, False, offsets), expected)
        changed = x.clone()
        assert rotary.apply_rotary_emb_func(changed, cos, sin, interleaved, True, offsets) is changed
        torch.testing.assert_close(changed, expected)


@on_each_device
@each_pairing
def test_rotation_of_a_packed_batch(device, interleaved):
    x, (cos, sin) = torch.randn(9, 2, 8, device=device), tables(device=device)
    bounds, offsets = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([1, 4, 4, 8], [7, 9, 2]))
    for offset, positions in ((3, [3, 4, 5, 3, 4, 5, 6]), (offsets, [7, 8, 9, 2, 3, 4, 5])):
        expected = torch.cat((x[:1], rotate(x[1:8], cos[positions], sin[positions], interleaved), x[8:]))
        result = rotary.apply_rotary_emb(x.clone(), cos, sin, interleaved, True, offset, bounds, 4)
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("origin", ["leaf", "computed", "unbound"])
@pytest.mark.parametrize("form", ["x", "qkv", "gqa", "kv"])
def test_the_in_place_forms_and_their_gradients(form, origin):
    (cos, sin), (cos_k, sin_k) = tables(5), tables(5)
    shape, function, turned = {
        "x": ((3,), lambda x: rotary.apply_rotary_emb(x, cos, sin, inplace=True), [(slice(None), cos, sin)]),
        "qkv": ((3, 2), lambda x: rotary.apply_rotary_emb_qkv_(x, cos, sin), [(0, cos, sin), (1, cos, sin)]),
        "gqa": (
            (6,),
            lambda x: rotary.apply_rotary_emb_qkv_(x, cos, sin, cos_k, sin_k, num_heads_q=4),
            [(slice(4), cos, sin), (slice(4, 5), cos_k, sin_k)],
        ),
        "kv": ((2, 3), lambda x: rotary.apply_rotary_emb_kv_(x, cos, sin), [(0, cos, sin)]),
    }[form]

    def expected(x, direction):
        x = x.detach().clone()
        for index, cosines, sines in turned:
            x[:, :, index] = rotate(x[:, :, index], cosines, direction * sines, False)
        return x

    leaf, gradient = torch.randn(2, 5, *shape, 10, requires_grad=True), torch.randn(2, 5, *shape, 10)
    x = {"leaf": leaf, "computed": leaf * 1, "unbound": torch.stack((leaf, leaf)).unbind()[1]}[origin]
    answer, result = expected(x, 1), function(x)
    torch.testing.assert_close((result, x), (answer, answer))
    torch.testing.assert_close(torch.autograd.grad(result, leaf, gradient)[0], expected(gradient, -1))


@pytest.mark.parametrize("origin", ["constant", "leaf", "computed", "unbound"])
@pytest.mark.parametrize("form", ["x", "kv"])
def test_learned_tables_get_their_gradients_in_place_too(form, origin):
    learned, leaf = [x.requires_grad_() for x in tables(5)], torch.randn(2, 5, 2, 3, 8, requires_grad=True)
    x = {"constant": leaf.detach(), "leaf": leaf, "computed": leaf * 1, "unbound": leaf[None].unbind()[0]}[origin]
    answer = rotary.apply_rotary_emb(leaf[:, :, 0].clone(), *learned)
    if form == "x":
        result = rotary.apply_rotary_emb(x[:, :, 0], *learned, inplace=True)
    else:
        result = rotary.apply_rotary_emb_kv_(x, *learned)[:, :, 0]
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), learned) for out in (result, answer)))


@pytest.mark.parametrize("name", ["base", "scale_base"])
def test_the_module_refuses_a_number_that_requires_a_gradient(name):
    with pytest.raises(NotImplementedError, match=f"^{name} requires a gradient"):
        rotary.RotaryEmbedding(8, **{name: torch.tensor(100.0, requires_grad=True)})


@pytest.mark.parametrize("offset", [-1, 22])
def test_an_exported_rotation_refuses_positions_outside_its_tables(offset):
    class Rotation(torch.nn.Module):
        def forward(self, x, cos, sin, offset):
            return rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=offset.item())

    inputs = torch.ones(1, 9, 1, 8), *tables()
    exported = torch.export.export(Rotation(), (*inputs, torch.tensor(3)), strict=False).module()
    with pytest.raises(IndexError, match="out of range"):
        exported(*inputs, torch.tensor(offset))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch leaves it to the tables' look-up")
def test_a_compiled_rotation_explains_them():
    torch.compiler.reset()
    compiled = torch.compile(rotary.apply_rotary_emb, dynamic=True, backend="eager")
    inputs = torch.ones(1, 9, 1, 8), *tables()
    compiled(*inputs, seqlen_offsets=3)
    with pytest.raises(ValueError, match="from 22 to 30"):
        compiled(*inputs, seqlen_offsets=22)


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_max_seqlen_may_be_any_integer(kind, is_compiled):
    torch.compiler.reset()
    function = torch.compile(rotary.apply_rotary_emb, backend="eager") if is_compiled else rotary.apply_rotary_emb
    inputs, starts = (torch.randn(5, 2, 8), *tables()), torch.tensor([0, 2, 5])
    result = function(*inputs, cu_seqlens=starts, max_seqlen=kind(3))
    torch.testing.assert_close(result, rotary.apply_rotary_emb(*inputs, cu_seqlens=starts, max_seqlen=3))


def test_a_compiled_subclass_keeps_its_own_tables():
    class Stretched(rotary.RotaryEmbedding):
        def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
            angles = torch.arange(seqlen)[:, None] / 4 * self.inv_freq
            self._cos_cached, self._sin_cached = angles.cos(), angles.sin()

    qkv = torch.randn(1, 5, 3, 2, 8)
    torch.testing.assert_close(torch.compile(Stretched(8), backend="eager")(qkv.clone()), Stretched(8)(qkv))


def test_the_module_keeps_its_angles_in_fp32():
    module = rotary.RotaryEmbedding(4, base=100, interleaved=True).bfloat16()
    qkv = module(torch.tensor([1.0, 0, 1, 0, 9]).repeat(1, 2, 3, 1, 1), seqlen_offset=3000)
    turned = [math.cos(3001), math.sin(3001), math.cos(300.1), math.sin(300.1), 9]
    assert qkv[0, 1].flatten().tolist() == pytest.approx([*turned, *turned, 1, 0, 1, 0, 9], abs=1e-4)
    assert not module.state_dict()


@pytest.mark.parametrize("scale_base", [None, 16])
def test_scores_depend_only_on_the_distance(scale_base):
    module = rotary.RotaryEmbedding(8, scale_base=scale_base)
    with torch.inference_mode():
        module(torch.ones(1, 40, 3, 1, 8))  # Autograd could not save these tables.
    vector = torch.randn(8, requires_grad=True)
    q, kv = module(vector.repeat(1, 30, 1, 1), vector.repeat(1, 30, 2, 1, 1))
    scores = q[0, :, 0] @ kv[0, :, 0, 0].T
    torch.testing.assert_close(scores[7:, 7:], scores[:-7, :-7], rtol=1e-4, atol=1e-4)
    assert torch.allclose(q.norm(dim=-1), vector.norm()) == (scale_base is None)


def test_the_module_compiles_without_graph_breaks():
    module, qkv = rotary.RotaryEmbedding(8), torch.randn(1, 5, 3, 2, 8, requires_grad=True)
    compiled = torch.compile(lambda x: module(x * 1), fullgraph=True, backend="aot_eager")
    results = (compiled(qkv), module(qkv * 1))
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sin().sum(), qkv)) for out in results))


def test_a_leaf_is_overwritten_under_compile_too():
    leaf, (cos, sin) = torch.randn(1, 5, 2, 8, requires_grad=True), tables(5)
    answer = rotate(leaf.clone(), cos, sin, False)
    result = torch.compile(rotary.apply_rotary_emb, backend="aot_eager")(leaf, cos, sin, inplace=True)
    torch.testing.assert_close((result, leaf), (answer, answer))
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), leaf) for out in (result, answer)))


@each_pairing
def test_the_module_agrees_with_the_cache(interleaved):
    module, qkv = rotary.RotaryEmbedding(8, interleaved=interleaved), torch.randn(2, 3, 3, 2, 16)
    caches, lengths = torch.zeros(2, 2, 20, 2, 16), torch.tensor([11, 0], dtype=torch.int32)
    with pytest.raises(ValueError, match="max_seqlen is None"):
        module(qkv, seqlen_offset=lengths)
    q, k, v = module(qkv.clone(), seqlen_offset=lengths, max_seqlen=20).unbind(2)
    expected = flash_attn_with_kvcache(q, *caches.clone(), k, v, cache_seqlens=lengths, causal=True)
    q, k, v = qkv.unbind(2)
    own = (module._cos_cached, module._sin_cached)
    out = flash_attn_with_kvcache(q, *caches, k, v, *own, lengths, causal=True, rotary_interleaved=interleaved)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"seqlen_offsets": 22}, ValueError, r"cos has shape \(30, 4\).*from 22 to 30"),
        ({"seqlen_offsets": -1}, ValueError, r"from -1 to 7"),
        ({"seqlen_offsets": torch.tensor([-1])}, IndexError, r"out of range"),
        ({"x": torch.ones(1, 9, 1, 7)}, ValueError, r"at most 3 columns"),
        ({"x": torch.ones(9, 1, 8)}, ValueError, r"x has shape \(9, 1, 8\).*cu_seqlens"),
    ],
)
def test_bad_arguments_of_a_rotation(arguments, error, pattern):
    cos, sin = tables()
    with pytest.raises(error, match=pattern):
        rotary.apply_rotary_emb(**{"x": torch.ones(1, 9, 1, 8), "cos": cos, "sin": sin} | arguments)

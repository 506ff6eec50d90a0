"""flash_attn's layers, against the same layers written out on their parameters."""

import functools

import pytest
import torch
from support.common import kernels_run, on_each_device
from torch.nn import functional

from flash_attn_rocm._compat.flash_attn.layers.patch_embed import PatchEmbed
from flash_attn_rocm._compat.flash_attn.modules import embedding, mha, mlp
from flash_attn_rocm._compat.flash_attn.modules.block import Block
from flash_attn_rocm._compat.flash_attn.ops import fused_dense
from flash_attn_rocm._compat.flash_attn.utils.generation import InferenceParams
from flash_attn_rocm._reference.attention import attention
from flash_attn_rocm._reference.sequences import rotate

assert_near = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_alibi_slopes_are_the_papers():
    assert mha.get_alibi_slopes(8) == [2**-n for n in range(1, 9)]
    assert mha.get_alibi_slopes(6) == [2**-n for n in (2, 4, 6, 8, 1, 3)]


@on_each_device
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("variant", ["flash", "masked", "convolved"])
def test_self_attention(device, key_heads, variant):
    x, real = torch.randn(2, 9, 64, device=device), torch.arange(9, device=device).expand(2, 9) != 4
    settings, arguments, options = {
        "flash": (
            {"use_flash_attn": True, "causal": True, "use_alibi": True, "window_size": (3, 0), "checkpointing": True},
            {},
            {"window_size": (3, 0), "alibi_slopes": torch.tensor(mha.get_alibi_slopes(4), device=device)},
        ),
        "masked": ({"softmax_scale": 0.7}, {"key_padding_mask": real}, {"softmax_scale": 0.7, "attn_mask": real[0]}),
        "convolved": ({"dwconv": True}, {}, {}),
    }[variant]
    module = mha.MHA(64, 4, key_heads, dropout=0.5, rotary_emb_dim=8, device=device, **settings).eval()

    projected = module.Wqkv(x)
    if variant == "convolved":
        layers = [layer for name, layer in module.named_children() if name.startswith("dwconv")]
        taps, bias = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
        projected = bias + sum(functional.pad(projected, (0, 0, 2 - i, 0))[:, :9] * taps[:, 0, i] for i in range(3))
    q, k, v = projected.unflatten(2, (-1, 16)).split([4, key_heads, key_heads], 2)
    angles = (torch.arange(9)[:, None] * 10000 ** -(torch.arange(4) / 4)).to(device)
    q, k = (rotate(each, angles.cos(), angles.sin(), False) for each in (q, k))
    answer = module.out_proj(attention(q, k, v, **options)[0].flatten(2))
    with kernels_run() as ran, torch.backends.cudnn.flags(allow_tf32=False):
        out = module(x, **arguments)
        assert_near(*((y, *torch.autograd.grad(y.sin().sum(), list(module.parameters()))) for y in (out, answer)))
    assert ran


@on_each_device
def test_causal_cross_attention_ends_at_the_last_real_key(device):
    module = mha.MHA(32, 2, cross_attn=True, causal=True, return_residual=True, device=device)
    x, memory = torch.randn(2, 2, 7, 32, device=device)
    real = torch.arange(7, device=device) < torch.tensor([[7], [4]], device=device)
    out, residual = module(x, memory, real, mixer_subset=slice(3))
    q, kv = module.Wq(x[1:, :3]).view(1, 3, 2, 16), module.Wkv(memory[1:, :4]).view(1, 4, 2, 2, 16)
    assert_near(out[1:], module.out_proj(attention(q, *kv.unbind(2), causal=True)[0].flatten(2)))
    assert residual is x


@on_each_device
@pytest.mark.parametrize("key_heads", [4, 1])
def test_a_packed_batch(device, key_heads):
    module, x = mha.MHA(64, 4, key_heads, use_flash_attn=True, device=device), torch.randn(9, 64, device=device)
    out = module(x, cu_seqlens=torch.tensor([0, 2, 9], dtype=torch.int32, device=device), max_seqlen=7)
    assert_near(out, torch.cat([module(part[None])[0] for part in x.split([2, 7])]))


@on_each_device
@pytest.mark.parametrize("lengths", [None, [6, 4]])
@torch.no_grad()
def test_decoding_equals_the_whole_sequence(device, lengths):
    module = mha.MHA(64, 4, 2, causal=True, layer_idx=0, rotary_emb_dim=8, window_size=(3, 0), use_flash_attn=True)
    module, x = module.to(device), torch.randn(2, 7, 64, device=device)
    whole, state = module(x), InferenceParams(max_seqlen=7, max_batch_size=3, batch_size_offset=1)
    assert_near(module(x[:, :6], inference_params=state), whole[:, :6])
    state.seqlen_offset, last = 6, ([0, 1], lengths or [6, 6])
    state.lengths_per_sample = lengths and torch.tensor([0, *lengths], dtype=torch.int32, device=device)
    assert_near(module(x[last][:, None], inference_params=state)[:, 0], whole[last])


@pytest.mark.parametrize(
    ("settings", "arguments", "pattern"),
    [
        ({"num_heads_kv": 3}, {}, "multiple of num_heads_kv"),
        ({"use_alibi": True}, {}, "use_flash_attn is False"),
        ({}, {"x_kv": torch.ones(1, 3, 32)}, "x_kv is given"),
        ({"use_flash_attn": True}, {"key_padding_mask": torch.ones(1, 3)}, "key_padding_mask is given"),
        ({}, {"inference_params": InferenceParams(9, 1)}, "layer_idx is None"),
        ({"layer_idx": 0}, {"inference_params": InferenceParams(2, 1)}, "grown to 3 tokens"),
    ],
)
def test_bad_arguments(settings, arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        mha.MHA(32, 2, **settings)(torch.ones(1, 3, 32), **arguments)


@pytest.mark.parametrize(
    ("module", "width", "activation"),
    [
        (mlp.Mlp(6), 24, functional.gelu),
        (mlp.GatedMlp(6, multiple_of=5), 40, functional.glu),
        (mlp.FusedMLP(6), 24, lambda x: functional.gelu(x, approximate="tanh")),
        (mlp.FusedMLP(6, 9, activation="sqrelu", checkpoint_lvl=2), 9, lambda x: x.relu() ** 2),
    ],
)
def test_feed_forward_layers(module, width, activation):
    x = torch.randn(3, 6, requires_grad=True)
    assert module.fc1.out_features == width
    assert_near(*((y, *torch.autograd.grad(y.sum(), x)) for y in (module(x), module.fc2(activation(module.fc1(x))))))


def test_the_dense_layer():
    module, x = fused_dense.FusedDense(6, 4, return_residual=True), torch.randn(3, 6)
    assert_near(module(x), (x @ module.weight.T + module.bias, x))
    with pytest.raises(NotImplementedError, match="process_group is given"):
        module(x, process_group=object())


def test_the_dense_layers_function_classes():
    x, first, second = torch.randn(3, 6), torch.nn.Linear(6, 4), torch.nn.Linear(4, 5)
    assert_near(fused_dense.FusedDenseFunc.apply(x, *first.parameters()), first(x))
    out = fused_dense.FusedMLPFunc.apply(x, *first.parameters(), *second.parameters(), "relu")
    assert_near(out, second(first(x).relu()))


def test_a_block_in_both_orders():
    x, residual = torch.randn(2, 2, 5, 64)
    block = Block(64, resid_dropout1=0.5, drop_path2=0.5).eval()
    total = x + residual + block.mixer(block.norm1(x + residual))
    assert_near(block(x, residual), (block.mlp(block.norm2(total)), total))
    block = Block(64, prenorm=False)
    middle = block.norm1(x + block.mixer(x))
    assert_near(block(x), block.norm2(middle + block.mlp(middle)))


def test_a_block_drops_whole_batch_entries():
    _, residual = Block(64, mlp_cls=torch.nn.Identity, drop_path1=0.5)(torch.ones(20, 3, 64))
    assert {tuple(entry.unique().tolist()) for entry in residual} == {(0,), (2,)}


def test_embeddings():
    words, places, kinds = torch.randint(3, (3, 2, 4))
    gpt = embedding.GPT2Embeddings(8, 3, 6, word_embed_proj_dim=5)
    assert_near(gpt(words), gpt.project_in(gpt.word_embeddings(words)) + gpt.position_embeddings.weight[:4])
    bert = embedding.BertEmbeddings(8, 3, 6, 3)
    answer = bert.word_embeddings(words) + bert.position_embeddings(places)
    assert_near(bert(words, places, kinds), answer + bert.token_type_embeddings(kinds))
    assert_near(bert(words, places), answer + bert.token_type_embeddings.weight[0])


def test_patches_equal_a_strided_convolution():
    module, image = PatchEmbed((8, 6), (4, 2), 3, 5, flatten=False), torch.randn(2, 3, 8, 6)
    answer = functional.conv2d(image, module.proj.weight.view(5, 3, 4, 2), module.proj.bias, (4, 2))
    assert_near(module(image), answer.permute(0, 2, 3, 1))

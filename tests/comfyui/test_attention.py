"""The nodes and the flag's function against our statement of ComfyUI's contracts."""

import collections
import contextlib
import itertools
import types

import pytest
import torch
from support.common import kernels_run, on_each_device
from support.rules import Expected

from comfyui.stand_in_comfyui import OVERRIDE, Container, Patcher, call_attention
from flash_attn_rocm import fallback_calls
from flash_attn_rocm.integrations import routing
from flash_attn_rocm.integrations.comfyui import attention
from flash_attn_rocm.integrations.comfyui.node_pack import NODE_CLASS_MAPPINGS

# The batch equals the heads, so a mask's first axis fits either.
BATCH, HEADS, QUERIES, KEYS, HEAD_SIZE = 4, 4, 19, 23, 40


def run_node(name, **inputs):
    node = NODE_CLASS_MAPPINGS[name]
    assert list(node.INPUT_TYPES()["required"]) == list(inputs)
    (output,) = getattr(node(), node.FUNCTION)(**inputs)
    return output


def patched_model(model=None):
    return run_node("FlashAttnRocmModel", model=model or Patcher())


@contextlib.contextmanager
def expect(kernels, **fallbacks):
    before = collections.Counter(fallback_calls())
    with kernels_run() as ran:
        yield
    assert sum(ran.values()) == kernels
    assert collections.Counter(fallback_calls()) - before == fallbacks


def tensors(key_heads=HEADS, dtype=torch.float32, device="cpu"):
    """[batch, tokens, heads, head_size]"""
    torch.manual_seed(0)
    sizes = ((QUERIES, HEADS), (KEYS, key_heads), (KEYS, key_heads))
    return [torch.randn(BATCH, *size, HEAD_SIZE).to(device, dtype) for size in sizes]


def flat(tensors):
    return [x.flatten(2) for x in tensors]


def check(out, q, k, v, **options):
    Expected(q, k, v, **options).check(out.unflatten(2, (HEADS, HEAD_SIZE)))


def never(*_, **__):
    raise AssertionError("the call was handed back")


def echo(*args, **kwargs):
    return args, kwargs


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("key_heads", [HEADS, 2])
@pytest.mark.parametrize(("skip_reshape", "skip_output_reshape"), list(itertools.product([False, True], repeat=2)))
def test_layouts_gqa_and_scale(device, dtype, key_heads, skip_reshape, skip_output_reshape):
    qkv = tensors(key_heads, dtype, device)
    inputs = [x.transpose(1, 2) for x in qkv] if skip_reshape else flat(qkv)
    options = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, "scale": 0.3}
    with expect(kernels=1):
        out = call_attention(patched_model(), never, *inputs, heads=HEADS, enable_gqa=key_heads != HEADS, **options)
    check(out.transpose(1, 2).flatten(2) if skip_output_reshape else out, *qkv, softmax_scale=0.3)


def test_containers_and_every_argument_by_position():
    qkv = tensors()
    containers = [Container(x.transpose(1, 2)) for x in qkv]
    with expect(kernels=1):
        out = call_attention(patched_model(), never, *containers, HEADS, None, torch.float32, True, False)
    check(out, *qkv)


@pytest.mark.parametrize("kind", ["boolean", "bias", "lowest"])
@pytest.mark.parametrize(
    ("shape", "meaning"),
    [
        ((QUERIES, KEYS), (1, 1, QUERIES, KEYS)),
        ((BATCH, QUERIES, KEYS), (BATCH, 1, QUERIES, KEYS)),
        ((BATCH, 1, KEYS), (BATCH, 1, 1, KEYS)),
        ((1, 1, KEYS), (1, 1, 1, KEYS)),
        ((1, HEADS, 1, KEYS), (1, HEADS, 1, KEYS)),
        ((BATCH, HEADS, QUERIES, KEYS), (BATCH, HEADS, QUERIES, KEYS)),
    ],
)
def test_masks(kind, shape, meaning):
    qkv = tensors(dtype=torch.bfloat16)
    bias = torch.randn(shape).bfloat16()
    lowest = torch.zeros_like(bias).masked_fill(bias < 0, torch.finfo(bias.dtype).min)
    mask = {"boolean": bias > 0, "bias": bias, "lowest": lowest}[kind]
    with expect(kernels=1):
        out = call_attention(patched_model(), never, *flat(qkv), HEADS, mask=mask)
    check(out, *qkv, attn_mask=mask.view(meaning))


def test_training_runs_on_our_kernels():
    qkv = [x.requires_grad_() for x in tensors()]
    with expect(kernels=2):
        ours = torch.autograd.grad(call_attention(patched_model(), never, *flat(qkv), HEADS).square().sum(), qkv)
    out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv))
    torch.testing.assert_close(ours, torch.autograd.grad(out.square().sum(), qkv))


def test_k_and_v_may_keep_their_heads_apart_as_in_sd3():
    q, k, v = tensors()
    with expect(kernels=2):
        for key in (k, k.flatten(2)):
            check(call_attention(patched_model(), never, q.flatten(2), key, v, HEADS), q, k, v)


def test_with_merged_heads_one_prompt_is_left_to_comfyui_which_deals_its_keys_out():
    q, k, v = flat(tensors())
    with expect(kernels=0, arguments=1):
        assert call_attention(patched_model(), lambda *_, **__: q, q, k[:1], v[:1], HEADS) is q


def test_one_prompt_serves_the_whole_batch():
    q, k, v = tensors()
    with expect(kernels=1):
        inputs = (x.transpose(1, 2) for x in (q, k[:1], v[:1]))
        out = call_attention(patched_model(), never, *inputs, HEADS, skip_reshape=True)
    check(out, q, k[:1].expand_as(k), v[:1].expand_as(v))


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("dtype", lambda q, k, v: (q.double(), k.double(), v.double())),
        ("gradients", lambda q, k, v: (q.repeat(1, 1, 7).requires_grad_(), k.repeat(1, 1, 7), v.repeat(1, 1, 7))),
        ("arguments", lambda q, k, v: (q, k, v.half())),
        ("arguments", lambda q, k, v: (q[0], k[0], v[0])),
        ("arguments", lambda q, k, v: (q, k[..., :HEAD_SIZE], v[..., :HEAD_SIZE])),  # Without enable_gqa.
    ],
)
def test_what_we_cannot_serve_goes_back_untouched(reason, change):
    inputs, mask = change(*flat(tensors())), torch.zeros(1, 1, KEYS)
    with expect(kernels=0, **{reason: 1}):
        args, kwargs = call_attention(patched_model(), echo, *inputs, HEADS, mask, unknown=7)
    assert list(map(id, args)) == list(map(id, (*inputs, HEADS, mask)))
    assert kwargs["unknown"] == 7
    assert kwargs["_inside_attn_wrapper"]


def model_with(override):
    model = Patcher()
    model.model_options["transformer_options"][OVERRIDE] = override
    return model


def test_an_earlier_override_keeps_its_effect_and_calls_us():
    def halve_the_keys(function, q, k, v, heads, **kwargs):
        return function(q=q, k=k / 2, v=v, heads=heads, **kwargs)

    q, k, v = tensors()
    model = model_with(halve_the_keys)
    with expect(kernels=1):
        out = call_attention(patched_model(patched_model(model)), never, *flat((q, k, v)), HEADS)
    check(out, q, k / 2, v)
    assert model.model_options["transformer_options"] == {OVERRIDE: halve_the_keys}


def test_an_earlier_override_that_never_calls_us_is_reported():
    with expect(kernels=0, override=1):
        assert call_attention(patched_model(model_with(lambda *_, **__: 5)), never, *flat(tensors()), HEADS) == 5


def test_an_earlier_back_end_gets_only_what_we_cannot_serve():
    model = Patcher()
    model.set_model_optimized_attention(lambda *_, **__: "the back end")
    with expect(kernels=1, dtype=1):
        check(call_attention(patched_model(model), never, *flat(tensors()), HEADS), *tensors())
        assert call_attention(patched_model(model), never, *flat(tensors(dtype=torch.float64)), HEADS) == "the back end"


def test_the_override_compiles_into_one_graph():
    override, qkv = patched_model(model_with(lambda f, *args: f(*args))).model_options["transformer_options"], tensors()
    layer = torch.compile(lambda *qkv: override[OVERRIDE](never, *qkv, HEADS), fullgraph=True, backend="aot_eager")
    with expect(kernels=1):
        check(layer(*flat(qkv)), *qkv)


def sliced_attention(q, k, v):
    return "sliced"


def vae_with(function, attribute="optimized_attention"):
    block = torch.nn.Module()
    setattr(block, attribute, function)
    return types.SimpleNamespace(patcher=Patcher(torch.nn.Sequential(torch.nn.Identity(), block)))


def patched_vae_attention(original):
    return run_node("FlashAttnRocmVAE", vae=vae_with(original)).patcher.load()[1].optimized_attention


@on_each_device
@pytest.mark.parametrize("shape", [(2, 512, 9, 7), (1, 384, 3, 5, 4), (2, 1024, 33)])
def test_vae_attention(device, shape):
    torch.manual_seed(0)
    qkv = torch.randn(shape[0], 3 * shape[1], *shape[2:]).to(device, torch.bfloat16).chunk(3, dim=1)
    with expect(kernels=1):
        out = patched_vae_attention(sliced_attention)(*qkv)
    assert out.shape == shape
    assert out.is_contiguous()
    *inputs, out = (x.movedim(1, -1).reshape(shape[0], -1, 1, shape[1]) for x in (*qkv, out))
    Expected(*inputs).check(out)


@pytest.mark.parametrize("attribute", ["optimized_attention", "optimized_vae_attention"])
def test_the_vae_node_leaves_its_input_alone(attribute):
    vae, x = vae_with(sliced_attention, attribute), torch.ones(1, 8, 2, 2)
    once = run_node("FlashAttnRocmVAE", vae=vae)
    once.patcher.load()
    twice, beside = (run_node("FlashAttnRocmVAE", vae=source) for source in (once, vae))
    for patched in (once, twice, beside):
        with expect(kernels=1, dtype=1):
            function = getattr(patched.patcher.load()[1], attribute)
            assert torch.equal(function(x, x, x), x)
            assert function(*[x.double()] * 3) == "sliced"
    assert getattr(vae.patcher.load()[1], attribute) is sliced_attention


@pytest.mark.parametrize(
    "vae", [vae_with(None), vae_with(lambda q, k, v, heads: None), vae_with(sliced_attention, "other"), object()]
)
def test_a_vae_without_such_blocks_passes_through(vae, caplog):
    assert run_node("FlashAttnRocmVAE", vae=vae) is vae
    assert "leaves this VAE as it is" in caplog.text


@pytest.mark.parametrize(
    ("error", "from_the_vae"),
    [
        (torch.OutOfMemoryError("HIP out of memory"), torch.OutOfMemoryError),
        (RuntimeError("hipModuleLoadData: hipErrorOutOfMemory"), torch.OutOfMemoryError),
        (RuntimeError("illegal address"), RuntimeError),
    ],
)
def test_errors_pass_through_in_the_type_that_comfyui_retries_on(monkeypatch, error, from_the_vae):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("flash_attn_rocm._C.forward", fail)
    with pytest.raises(RuntimeError) as model:
        call_attention(patched_model(), never, *flat(tensors()), HEADS)
    with pytest.raises(RuntimeError, match=str(error)) as vae:
        patched_vae_attention(sliced_attention)(*[torch.ones(1, 8, 2, 2)] * 3)
    assert model.value is error
    assert vae.type is from_the_vae


@pytest.mark.parametrize(
    ("model_default", "vae_default", "is_sdpa"),
    [("attention_pytorch", "pytorch_attention", True), ("attention_sub_quad", "normal_attention", False)],
)
def test_cdna_may_give_up_a_call_only_to_sdpa(monkeypatch, model_default, vae_default, is_sdpa):
    def named(name):
        return types.FunctionType(sliced_attention.__code__, {}, name)

    monkeypatch.setattr(routing, "attend_directly", lambda *_: None)  # As on CDNA.
    monkeypatch.setattr(routing, "attend", lambda *_, fallback_is_sdpa, **__: fallback_is_sdpa)
    assert call_attention(patched_model(), named(model_default), *flat(tensors()), HEADS) is is_sdpa
    assert patched_vae_attention(named(vae_default))(*[torch.ones(1, 8, 2, 2)] * 3) is is_sdpa


def test_the_flags_function_does_not_hand_a_packed_batch_to_sdpa():
    with pytest.raises(ValueError, match="q has shape"):
        attention.flash_attn_func(*torch.ones(3, 9, 2, 8))


@pytest.mark.parametrize("causal", [False, True])
def test_the_flags_function_and_its_fallback_agree_and_are_contiguous(causal):
    qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors(key_heads=2)]
    options = {"softmax_scale": 0.3, "causal": causal}
    with expect(kernels=1, dtype=1):
        ours = attention.flash_attn_func(*qkv, dropout_p=0.0, **options)
        theirs = attention.flash_attn_func(*(x.double() for x in qkv), dropout_p=0.0, **options)
    for out in (ours, theirs.float()):
        assert out.is_contiguous()
        Expected(*qkv, **options).check(out)

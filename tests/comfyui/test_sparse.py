"""The sparse node against our statement of ComfyUI's contracts."""

import logging
import re
import types

import pytest
import torch
from support.common import kernels_run, on_each_device

from comfyui.stand_in_comfyui import OVERRIDE, Patcher
from flash_attn_rocm import flash_attn_func, int8_attn_func, sparse_attn_func
from flash_attn_rocm.integrations.comfyui import token_layouts
from flash_attn_rocm.integrations.comfyui.node_pack import ModelNode, SparseNode
from flash_attn_rocm.integrations.sparse import meter, run

TEXT, IMAGE = 40, 72 * 64
TOKENS = TEXT + IMAGE
PADDING = (torch.arange(TOKENS) < 25) | (torch.arange(TOKENS) >= TEXT)
LEFT = "left to ComfyUI"


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, "flash_attn_rocm")


def network(name, **attributes):
    return type(name, (), {"patch_size": 2, **attributes})()


def model(name="Flux", **attributes):
    sampling = types.SimpleNamespace(percent_to_sigma=lambda share: 1 - share)
    return Patcher(types.SimpleNamespace(diffusion_model=network(name, **attributes), model_sampling=sampling))


def sparse(patcher=None, **inputs):
    return SparseNode().patch(patcher or model(), **inputs)[0]


def tensors(tokens=TOKENS, heads=1, size=64):
    """[batch, tokens, heads, head_size]"""
    return torch.randn(3, 1, tokens, heads, size, generator=torch.Generator().manual_seed(0))


def default(*_, **__):
    return LEFT


def sample(patcher, *args, sigmas=(0.5,), latent=(1, 16, 144, 128), compiled=False, **kwargs):
    """Return the result of one attention call in each step."""

    def layer(options):
        return options[OVERRIDE](default, *args, transformer_options=options, **kwargs) if OVERRIDE in options else LEFT

    inputs = (torch.compile(layer, backend="eager") if compiled else layer, torch.empty(latent))
    text = torch.empty(1, TEXT, 8)
    return patcher.sample(lambda: [patcher.apply_model(*inputs, torch.tensor([sigma]), text) for sigma in sigmas])


def attend(patcher, qkv, **kwargs):
    (out,) = sample(patcher, *(x.flatten(2) for x in qkv), qkv[0].shape[2], **kwargs)
    return out


def expected(qkv, keep=0.15, **options):
    text = dict.fromkeys(("protected_queries", "protected_keys"), ((0, TEXT),))
    return sparse_attn_func(*qkv, keep=keep, int8=keep < 0.3, **text, **options)


@pytest.mark.usefixtures("cpu_runs_8_bits")
@pytest.mark.parametrize(("inputs", "keep"), [({}, 0.15), ({"quality": " Fast"}, 0.1), ({"quality": "accurate"}, 0.3)])
def test_presets_with_the_text_protected(inputs, keep):
    assert torch.equal(attend(sparse(**inputs), tensors()), expected(tensors(), keep).flatten(2))


@pytest.mark.parametrize("mask", [None, torch.randn(1, 1100, 1100)], ids=["plain", "bias"])
@pytest.mark.usefixtures("cpu_runs_8_bits")
def test_the_8_bit_preset_needs_no_token_layout_and_takes_any_mask(mask, caplog):
    qkv = tensors(1100, size=40)
    out = attend(sparse(model("UNetModel", patch_size=None), quality=" 8-Bit"), qkv, mask=mask)
    assert torch.equal(out, int8_attn_func(*qkv, attn_mask=mask).flatten(2))
    assert re.search(r"1 of 1 calls ran in 8 bits and .*; error 1\.\d%", caplog.messages[-1])


@pytest.mark.parametrize("skip_reshape", [False, True])
def test_layouts_gqa_and_scale(skip_reshape):
    qkv = (tensors(heads=2)[0], *tensors()[1:])
    inputs = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in qkv]
    options = {"skip_reshape": skip_reshape, "skip_output_reshape": not skip_reshape, "enable_gqa": True, "scale": 0.2}
    (out,), wanted = sample(sparse(), *inputs, heads=2, **options), expected(qkv, softmax_scale=0.2)
    assert torch.equal(out, wanted.flatten(2) if skip_reshape else wanted.transpose(1, 2))


@pytest.mark.parametrize(
    "mask",
    [
        PADDING[None],
        PADDING.expand(1, 1, TOKENS, TOKENS),
        torch.where(PADDING, 0, torch.finfo(torch.float32).min)[None, None],
        torch.where(PADDING, 0, -10000.0).bfloat16()[None, None, None],
        PADDING.float().log()[None],
    ],
)
def test_padding_runs_sparse(mask):
    assert torch.equal(attend(sparse(), tensors(), mask=mask), expected(tensors(), attn_mask=PADDING).flatten(2))


def test_each_mask_of_a_pass_is_judged():
    patcher, masks = sparse(), [torch.where(PADDING, 0, value)[None] for value in (-torch.inf, -1.0, -torch.inf)]

    def layers(options):
        return [options[OVERRIDE](default, *tensors().flatten(3), 1, mask) is LEFT for mask in masks]

    inputs = (torch.empty(1, 16, 144, 128), torch.zeros(1), torch.empty(1, TEXT, 8))
    assert patcher.sample(lambda: patcher.apply_model(layers, *inputs)) == [False, True, False]


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("dense start", lambda: attend(sparse(), tensors(), sigmas=[0.81])),
        ("cross-attention", lambda: attend(sparse(), (tensors()[0], *tensors(5000)[1:]))),
        ("under 4096 tokens", lambda: attend(sparse(), tensors(4095))),
        ("head size", lambda: attend(sparse(), tensors(size=40))),
        ("dtype", lambda: attend(sparse(), tensors().double())),
        ("gradients", lambda: attend(sparse(), tensors().requires_grad_())),
        ("arguments", lambda: attend(sparse(), tensors(), is_causal=True)),
        ("a mask other than padding", lambda: attend(sparse(), tensors(), mask=PADDING.float()[None])),
        ("a mask other than padding", lambda: attend(sparse(), tensors(), mask=torch.full((1, TOKENS), -1e9))),
        ("a mask other than padding", lambda: attend(sparse(), tensors(), mask=PADDING[:, None])),
        ("mostly conditioning", lambda: attend(sparse(), tensors(), latent=(1, 16, 64, 64))),
        ("unknown token layout", lambda: attend(sparse(), tensors(IMAGE))),
        ("unknown token layout", lambda: attend(sparse(model("UNetModel", patch_size=None)), tensors())),
    ],
)
def test_other_calls_are_left_alone_and_the_log_says_why(reason, call, caplog):
    with kernels_run() as ran:
        assert call() is LEFT
    assert not ran
    line = f"flash_attn_rocm sparse attention (balanced): nothing ran sparse ({reason}: 1)."
    assert caplog.record_tuples == [("flash_attn_rocm", logging.WARNING, line)]


def test_the_core_agrees_about_short_calls():
    for tokens in (run.FEWEST_KEYS - 1, run.FEWEST_KEYS):
        with kernels_run() as ran:
            sparse_attn_func(*tensors(tokens), keep=0.01)
        assert any("sparse" in name for name in ran) == (tokens == run.FEWEST_KEYS)


def test_a_call_that_the_core_runs_exact_is_not_reported_as_sparse(monkeypatch, caplog):
    monkeypatch.setattr(run, "sparse_attn_func", lambda q, k, v, *_, **__: flash_attn_func(q, k, v))
    assert sample(sparse(), *tensors().flatten(3), 1, sigmas=(0.5, 0.4))[1] is LEFT
    assert caplog.messages[-1].endswith("nothing ran sparse (no gain at this size: 2).")


def test_a_failing_kernel_gives_way_but_a_lack_of_memory_passes_through(monkeypatch, caplog):
    def fail(*_, **__):
        raise errors.pop()

    errors = [torch.OutOfMemoryError(), RuntimeError("wrong answer")]
    monkeypatch.setattr(run, "sparse_attn_func", fail)
    assert sample(sparse(), *tensors().flatten(3), 1, sigmas=(0.5, 0.4)) == [LEFT, LEFT]
    assert caplog.messages[0].endswith("wrong answer")
    with pytest.raises(torch.OutOfMemoryError):
        attend(sparse(), tensors())


@on_each_device
def test_one_line_a_run_gives_the_true_error(device, caplog):
    qkv = (tensors(4 * IMAGE + TEXT, 8) if device == "cuda" else tensors()).to(device)
    patcher, options = sparse(), {"latent": (1, 16, 288, 256)} if device == "cuda" else {}
    for _ in range(2):
        outs = sample(patcher, *qkv.flatten(3), qkv.shape[3], sigmas=(1.0, 0.8, 0.3), **options)
    exact = flash_attn_func(*qkv).flatten(2)[:, TEXT:]
    assert [out is LEFT for out in outs] == [True, False, False]
    assert len(caplog.messages) == 2
    pattern = (
        r": 2 of 3 calls ran sparse and .*; error ([\d.]+)%.* in 1 of them; the others ran exact \(dense start: 1\)"
    )
    error = (outs[1][:, TEXT:] - exact).norm() / exact.norm()
    assert float(re.search(pattern, caplog.messages[1])[1]) == pytest.approx(100 * error.item(), rel=0.1)


@pytest.mark.parametrize(("cost", "words"), [(1, "saved about 156 s (36.0 s"), (9, "lost about 36.0 s (228 s")])
def test_the_time_saved_counts_the_measuring(cost, words, monkeypatch):
    def exact(rows):
        now[0] += 8 * q[:, rows].shape[1] / 512
        return q[:, rows]

    now, record, q = [0.0], meter.Meter(), torch.ones(1, 512, 1, 8)
    monkeypatch.setattr(meter, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    for call in range(24):
        interval = meter.Interval(q.device)
        now[0] += cost
        record.add(interval, q, q * (1.03 if call else 1.07), range(512), exact)
    assert record.summary() == f"{words} instead of 192 s); error 4.0%, at worst 7.0%, on 64 rows in 4 of them"


def test_nothing_else_becomes_sparse():
    plain = model()
    patched = sparse(plain)
    assert attend(patched, tensors()) is not LEFT
    assert attend(plain, tensors()) is LEFT
    assert not patched.model_options["transformer_options"]  # ControlNets get these.


def test_the_last_of_two_counts(caplog):
    assert torch.equal(attend(sparse(sparse(quality="fast")), tensors()), expected(tensors()).flatten(2))
    assert len(caplog.messages) == 1


def back_end_node(patcher):
    patcher = patcher.clone()
    patcher.set_model_optimized_attention(lambda *_, **__: torch.zeros(1))
    return patcher


def doubling_node(patcher):
    patcher = patcher.clone()
    patcher.model_options["transformer_options"][OVERRIDE] = lambda f, *args, **kwargs: 2 * f(*args, **kwargs)
    return patcher


@pytest.mark.parametrize("sparse_first", [False, True])
@pytest.mark.parametrize(
    ("other", "factor"), [(back_end_node, 1), (lambda patcher: ModelNode().patch(doubling_node(patcher))[0], 2)]
)
def test_other_nodes_keep_their_effect_in_any_order(other, factor, sparse_first):
    patcher = other(sparse()) if sparse_first else sparse(other(model()))
    dense, out = sample(patcher, *tensors().flatten(3), 1, sigmas=(1.0, 0.5))
    assert torch.equal(dense, attend(other(model()), tensors()))
    assert torch.equal(out, factor * expected(tensors()).flatten(2))


def test_the_log_names_a_node_that_takes_the_calls_or_turns_us_off(caplog):
    taken = sparse()
    taken.model_options["transformer_options"][OVERRIDE] = default
    assert attend(taken, tensors()) is attend(ModelNode().patch(sparse(), enabled=False)[0], tensors()) is LEFT
    taken.sample(default)
    reasons = ["another node computes attention: 1", "switched off: 1", "no attention call of the model reached it"]
    assert [line.rpartition("(")[2][:-2] for line in caplog.messages] == reasons


def test_compiled(caplog):
    assert torch.equal(attend(sparse(), tensors(), compiled=True), expected(tensors()).flatten(2))
    assert "1 of 1 calls ran sparse" in caplog.messages[-1]


def test_bad_input():
    assert SparseNode.VALIDATE_INPUTS(" Fast ") is SparseNode.VALIDATE_INPUTS(None) is True
    assert (
        SparseNode.VALIDATE_INPUTS("best")
        == "quality is 'best'; it must be one of '8-bit', 'accurate', 'balanced', 'fast'"
    )
    with pytest.raises(ValueError, match="dense_start is 20"):
        sparse(dense_start=20)


FRAME = torch.empty(1, 16, 1, 10, 20)  # 50 tokens.


@pytest.mark.parametrize(
    ("its_network", "conditions", "others", "generated"),
    [
        (network("Flux"), {}, 90, range(TEXT, TEXT + 200)),
        (network("HunyuanVideo", patch_size=[1, 2, 2]), {}, 90, range(90, 290)),
        (network("MiniMaxH3Model"), {"latent_shapes": [(1, 24, 3, 9, 19), (1, 32, 2, 9)]}, 90, range(90, 240)),
        (network("CogVideoXTransformer3DModel", patch_size_t=2), {}, 9, range(9, 109)),
        (network("AsymmDiTJoint"), {}, 9, range(200)),
        (network("WanModel"), {"reference_latent": FRAME}, 50, range(200)),
        (network("WanModel", ref_conv=object()), {"reference_latent": FRAME[:, :, 0]}, 90, range(50, 250)),
        (network("LTXVModel"), {"keyframe_idxs": torch.empty(1, 3, 200, 2)}, 200, range(600)),
        (network("GeneralDIT", patch_spatial=2, patch_temporal=2), {}, 0, range(100)),
        (network("New"), {}, 9, range(9, 200)),
    ],
)
def test_token_layouts(its_network, conditions, others, generated):
    """test_real_comfyui.py holds these against the models themselves."""
    found = token_layouts.generated(its_network, torch.empty(1, 16, 4, 10, 20), torch.empty(1, TEXT, 8), conditions)
    assert found.within(found.count + others) == generated

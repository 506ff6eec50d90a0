"""Padding-free batches under `rocm_fa`: each example must get what it gets alone under eager attention."""

import copy
from unittest import mock

import pytest
import torch
from support.common import on_each_device
from support.routes import parameter_gradients, routed
from support.tiny_transformers import DECODER, TINY, tiny, transformers, uses

from flash_attn_rocm import register_transformers
from flash_attn_rocm.integrations import transformers as integration
from flash_attn_rocm.integrations import transformers_packing as packing
from flash_attn_rocm.integrations.transformers_band import Band

EXAMPLES = [[3, 4, 5, 6], [7, 8, 9, 10, 11, 12, 13], [14], [15, 16, 17]]
GPT = TINY | {"initializer_range": 0.3, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 3},
    "gemma2": DECODER | {"sliding_window": 3, "attn_logit_softcapping": 0.5},  # Every second layer slides.
    "gpt2": GPT,
    "gpt_bigcode": GPT,  # Its attention is not given the positions.
}
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
GIVEN = {"collator": (*OFFSETS, "max_length_q", "max_length_k", "position_ids"), "positions": ("position_ids",)}


def pair(kind="llama", device="cpu", **config):
    """Return a model on our attention, and its twin on eager."""
    torch.manual_seed(0)
    eager = tiny(kind, **(config or MODELS[kind])).to(device)
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation(register_transformers())
    return ours, eager


def flattened(given=GIVEN["collator"], device="cpu", examples=EXAMPLES):
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in examples])
    return {name: x.to(device) if torch.is_tensor(x := batch[name]) else x for name in ("input_ids", *given)}


def alone(model, examples=EXAMPLES):
    return torch.cat([model(torch.tensor([tokens], device=model.device)).logits for tokens in examples], 1)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def assert_same_training(model, logits, eager):
    expected = alone(eager)
    assert_close(logits, expected)
    assert_close(parameter_gradients(model, logits.sin().mean()), parameter_gradients(eager, expected.sin().mean()))


@pytest.fixture
def varlen(monkeypatch):
    monkeypatch.setattr(
        integration, "flash_attn_varlen_func", spy := mock.Mock(wraps=integration.flash_attn_varlen_func)
    )
    return spy


@on_each_device
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients_come_from_the_varlen_kernel(varlen, monkeypatch, device, kind, given, use_cache):
    model, eager = pair(kind, device)
    with monkeypatch.context() as patch, routed() as (_, handed_over):
        for builder in ("sdpa_mask", "eager_mask"):  # Memory stays linear.
            patch.setattr(transformers.masking_utils, builder, mock.Mock(side_effect=AssertionError))
        patch.setattr(packing.Examples, "visible", mock.Mock(side_effect=AssertionError))
        logits = model(**flattened(GIVEN[given], device), use_cache=use_cache).logits
    assert (varlen.call_count, handed_over) == (2, {})
    assert varlen.call_args.args[3].tolist() == [0, 4, 11, 12, 15]
    assert_same_training(model, logits, eager)


@on_each_device
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_offsets_alone(varlen, device, kind, use_cache):
    """Rotary scores depend only on distances. The offsets may be int64, on the CPU, and hold an empty example."""
    model, eager = pair(kind, device)
    offsets = dict.fromkeys(OFFSETS, torch.tensor([0, 4, 4, 11, 12, 15]))
    assert_same_training(model, model(**flattened((), device), **offsets, use_cache=use_cache).logits, eager)
    assert varlen.call_count == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["mistral", "gpt2"])  # The second passes its mask by position.
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_checkpointing(varlen, kind, reentrant):
    model, eager = pair(kind)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(model, model(**flattened(GIVEN["positions"]), use_cache=False).logits, eager)
    assert varlen.call_count == 4


@on_each_device
def test_autocast(varlen, device):
    model, eager = pair(device=device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = model(**flattened(device=device)).logits, alone(eager)
    assert varlen.call_args.args[0].dtype == torch.bfloat16
    assert (ours - alone(eager)).norm() <= 2 * (theirs - alone(eager)).norm()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_bigcode"])
@pytest.mark.parametrize("mask", [None, "ones", "padding"])
def test_rows_that_are_packed_differently(kind, mask):
    model, eager = pair(kind)
    rows = [EXAMPLES, [EXAMPLES[1], EXAMPLES[1], EXAMPLES[2]]]
    batches = [flattened(GIVEN["positions"], examples=row) for row in rows]
    batch = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
    real = torch.arange(15) < torch.tensor([[15], [14 if mask == "padding" else 15]])
    logits = model(**batch, attention_mask=mask and real.long()).logits
    assert_close(logits[real], torch.cat([alone(eager, row) for row in rows])[real])


@pytest.mark.parametrize("given", [GIVEN["positions"], OFFSETS], ids=["positions", "offsets"])
def test_a_static_cache(given):
    model, eager = pair()
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    batch = flattened(given)
    with torch.no_grad():  # By position, because the cache's name differs between versions.
        logits = model(batch.pop("input_ids"), None, batch.pop("position_ids", None), cache, **batch).logits
    assert_close(logits, alone(eager))


def test_a_refilled_buffer_of_positions():
    model, eager = pair()
    batch = flattened(GIVEN["collator"])
    with torch.inference_mode():
        for examples in (EXAMPLES, EXAMPLES[::-1]):
            for name, value in flattened(examples=examples).items():
                batch[name] = batch[name].copy_(value) if torch.is_tensor(value) else value
            assert_close(model(**batch).logits, alone(eager, examples))


def test_positions_that_repeat_for_another_reason():
    model, eager = pair()
    tokens = torch.tensor([EXAMPLES[1]])
    holes = torch.tensor([[0, 1, 1, 0, 0, 1, 1]])
    prefix = (torch.ones(7, 7).tril().bool() | (torch.arange(7) < 4))[None, None]
    for mask, positions, real in (
        (holes, [0, 0, 1, 0, 0, 2, 3], holes.bool()),
        (packing.additive(prefix, torch.float32), [0, 0, 0, 0, 1, 2, 3], ...),
        (None, [0, 1, 2, 2, 2, 7, 8], ...),
    ):
        ours, theirs = (x(tokens, mask, torch.tensor([positions])).logits[real] for x in (model, eager))
        assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["modernbert", "distilbert", "qwen2_5_vl_text"])
def test_a_model_that_keeps_its_positions_to_itself(varlen, kind):
    if kind != "qwen2_5_vl_text" and not uses(kind, "create_bidirectional_mask"):
        pytest.skip("this model builds its masks itself")
    config = {
        "modernbert": TINY | {"initializer_range": 0.3, "local_attention": 4, "pad_token_id": 0},
        "distilbert": TINY | {"initializer_range": 0.3, "hidden_dim": 32},
        "qwen2_5_vl_text": DECODER | {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
    }[kind]
    model, eager = pair(kind, loader=transformers.AutoModel, **config)
    expected = torch.cat([eager(torch.tensor([tokens]))[0] for tokens in EXAMPLES], 1)
    assert_close(model(**flattened(GIVEN["positions"]))[0], expected)
    assert varlen.call_count == 2


@pytest.mark.parametrize("given", GIVEN)
def test_a_vision_tower_is_not_cut_at_the_examples_of_the_text(given):
    vision = TINY | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2, "initializer_range": 0.3}
    parts = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": vision, "image_token_index": 60}
    model, eager = pair("llava", loader=transformers.AutoModelForImageTextToText, **parts)
    examples, images = [[3, 60, 60, 60, 60, 4], [60, 60, 60, 60, 5]], torch.randn(2, 3, 4, 4)
    expected = [eager(torch.tensor([x]), image[None]).logits for x, image in zip(examples, images, strict=True)]
    batch = flattened(GIVEN[given], examples=examples)
    assert_close(model(**batch, pixel_values=images).logits, torch.cat(expected, 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bert", "bart"])
def test_cross_attention_to_as_many_keys_is_not_cut_at_the_positions_of_padding(kind, side, compiled):
    if not uses(kind, "create_causal_mask"):
        pytest.skip("this model builds its masks itself")
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3} if kind == "bart" else {}
    model, eager = pair(kind, **TINY, **sizes, initializer_range=0.3, is_decoder=True, add_cross_attention=True)
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="eager")
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1] if side == "left" else [1, 1, 1, 1, 0, 0, 0]])
    batch = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask, "use_cache": False}
    batch["encoder_hidden_states"] = torch.randn(1, 7, 32)
    assert_close(*(x(torch.tensor([EXAMPLES[1]]), **batch).logits[mask.bool()] for x in (model, eager)))


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("reason", ["dtype", "model", None])
def test_examples_stay_apart_with_sinks_and_in_a_call_that_goes_to_pytorch(reason, given):
    sinks = DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3}
    model, eager = (x.double() for x in pair("mistral")) if reason == "dtype" else pair("gpt_oss", **sinks)
    with routed() as (ran, handed_over):
        logits = model(**flattened(GIVEN[given]), output_attentions=reason == "model").logits
    assert (bool(ran), handed_over) == ((False, {reason: 2}) if reason else (True, {}))
    assert_close(logits, alone(eager))


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
@pytest.mark.parametrize("given", GIVEN)
def test_compiling_bakes_in_no_boundary(given, whole):
    torch.compiler.reset()
    model, eager = pair("mistral")
    for module in [model] if whole else model.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad(), routed() as (_, handed_over):
        for examples in (EXAMPLES, EXAMPLES[::-1]):
            assert_close(model(**flattened(GIVEN[given], examples=examples)).logits, alone(eager, examples))
    assert not handed_over


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_keys_with_offsets_of_their_own(device, causal):
    q, k, v = (torch.randn(1, 2, tokens, 8, device=device) for tokens in (5, 9, 9))
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 5]), "cu_seq_lens_k": torch.tensor([0, 4, 9])}
    visible = [torch.ones(3, 4).tril(1), torch.ones(2, 5).tril(3)] if causal else [torch.ones(3, 4), torch.ones(2, 5)]
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.block_diag(*visible).to(device) == 0, -torch.inf)
    module = pair()[0].model.layers[0].self_attn
    module.is_causal = causal
    for mask in (None, torch.ones(1, 1, 5, 9, dtype=torch.bool, device=device).tril(4 if causal else 9)):
        out, _ = integration._attention(module, q, k, v, mask, **offsets)
        assert_close(out, (scores.softmax(-1) @ v).transpose(1, 2))


@pytest.mark.parametrize("offsets", [[0, 4, 16], [1, 4, 15], [0, 11, 4, 15]], ids=str)
def test_offsets_that_do_not_fit_are_refused(offsets):
    with pytest.raises(
        ValueError, match=r"cu_seq_lens_q is \[.*\]; it must ascend from 0 to 15, the number of queries"
    ):
        pair()[0](**flattened(()), **dict.fromkeys(OFFSETS, torch.tensor(offsets)))


def test_offsets_that_forget_the_cache_are_refused():
    model, _ = pair()
    cache = model(torch.tensor([EXAMPLES[0]])).past_key_values
    with pytest.raises(ValueError, match=r"cu_seq_lens_k .* from 0 to 19, the number of keys, cached ones included"):
        model(flattened()["input_ids"], None, None, cache, **dict.fromkeys(OFFSETS, flattened()["cu_seq_lens_q"]))


def test_a_model_that_reads_or_writes_the_mask_sees_an_ordinary_one():
    band = Band(torch.tensor([[True, False, False, True]]), (1, 0), torch.bool)
    assert (band[0, 0] * 1).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
    band[0, 0, 3, 0] = True
    q = torch.zeros(1, 1, 4, 4)
    out, _ = integration._attention(pair()[0].model.layers[0].self_attn, q, q, torch.eye(4)[None, None], band)
    assert out[0, 3, 0].tolist() == [0.5, 0, 0, 0.5]


def test_attention_in_chunks_is_refused_where_they_would_ignore_the_examples():
    sizes = {"intermediate_size_mlp": 32, "num_local_experts": 2, "attention_chunk_size": 5, "pad_token_id": 0}
    model, _ = pair("llama4_text", **DECODER, **sizes)
    with pytest.raises(ValueError, match="in chunks; pass use_cache=False"):
        model(**flattened(), use_cache=True)

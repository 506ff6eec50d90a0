"""`rocm_fa` beside transformers' own attention: pretrained models, and tiny random ones for the rarer options."""

import pytest
import torch
from support.ci import IN_CI
from support.common import on_each_device
from support.routes import parameter_gradients, ran_backward, routed
from support.tiny_transformers import DECODER, TINY, tiny, transformers, uses

from flash_attn_rocm import register_transformers

LANGUAGE_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"
PROMPTS = ["The capital of France is", "Water boils at one hundred degrees, and it freezes at"]

needs_t5 = pytest.mark.skipif(not uses("t5", "ALL_ATTENTION_FUNCTIONS"), reason="this T5 has attention code of its own")


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pretrained(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        if IN_CI:
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def language_model():
    options = {"attn_implementation": register_transformers(), "dtype": torch.float32}
    model = pretrained(transformers.AutoModelForCausalLM, LANGUAGE_MODEL, **options)
    assert model.config._attn_implementation == "rocm_fa"
    return model, pretrained(transformers.AutoTokenizer, LANGUAGE_MODEL)


def padded_batch(device="cpu"):
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return {"input_ids": torch.randint(3, 64, (2, 12)).to(device), "attention_mask": mask.long().to(device)}


def both(model, run, theirs="sdpa", handed_over=()):
    """Return what `run` gives with our attention and with theirs, and our number of kernel calls."""
    model.set_attn_implementation(theirs)
    answer = run()
    model.set_attn_implementation(register_transformers())
    with routed() as (ran, fallbacks):
        result = run()
    assert set(fallbacks) == set(handed_over)
    return result, answer, sum(calls for name, calls in ran.items() if "merge" not in name)


@on_each_device
@pytest.mark.parametrize("side", ["left", "right"])
def test_pretrained_logits_of_a_padded_batch(language_model, device, side):
    model, tokenizer = language_model
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt").to(device)
    model.to(device)
    ours, theirs, calls = both(model, lambda: model(**batch).logits[batch.attention_mask.bool()])
    assert calls == model.config.num_hidden_layers
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@on_each_device
@pytest.mark.parametrize(
    ("prompts", "cache"), [(PROMPTS, "dynamic"), (PROMPTS[:1], "dynamic"), (PROMPTS[:1], "static")]
)
def test_pretrained_generation_with_a_cache(language_model, device, prompts, cache):
    model, tokenizer = language_model
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(device)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    model.to(device)
    ours, theirs, calls = both(
        model, lambda: model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
    )
    assert calls == 3 * model.config.num_hidden_layers
    assert "Paris" in tokenizer.decode(ours.sequences[0])
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)


@on_each_device
def test_a_pretrained_vision_transformer(device):
    model = pretrained(transformers.AutoModel, VISION_MODEL).to(device)
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 8, 8), 224, mode="bicubic").to(device)
    ours, exact, calls = both(model, lambda: model(image).last_hidden_state)
    assert calls == model.config.num_hidden_layers
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-3)

    with torch.autocast(device, torch.bfloat16):
        ours, theirs, _ = both(model, lambda: model(image[..., :70, :70]).last_hidden_state)
    exact = model(image[..., :70, :70]).last_hidden_state
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@on_each_device
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
        ("llama", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*past_key_values")  # Its new name is newer than our oldest transformers.
def test_windows_softcaps_and_a_prompt_in_two_parts(device, kind, config):
    model, batch = tiny(kind, **DECODER, **config).to(device), padded_batch(device)

    def run():
        first = model(batch["input_ids"][:, :4])
        second = model(batch["input_ids"][:, 4:], past_key_values=first.past_key_values)
        return first.logits, second.logits, model(**batch).logits[batch["attention_mask"].bool()]

    ours, theirs, calls = both(model, run, "eager")
    assert calls == 6
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@needs_t5
@on_each_device
def test_an_encoder_decoder_with_a_position_bias(device):
    config = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    batch = padded_batch(device)
    models = []
    for name in ("eager", register_transformers()):  # T5's stacks copy their configuration when they are built.
        torch.manual_seed(0)
        models.append(tiny("t5", transformers.AutoModelForSeq2SeqLM, name, **config).to(device))
    with routed() as (ran, handed_over):
        theirs, ours = (model(**batch, decoder_input_ids=batch["input_ids"][:, :5]).logits for model in models)
    assert (sum(ran.values()), handed_over) == (6, {})
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@on_each_device
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("kind", "config"), [("llama", {}), ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5})]
)
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")  # As above.
def test_training(device, kind, config, checkpointed):
    model, batch = tiny(kind, **DECODER, **config).to(device).train(), padded_batch(device)
    if checkpointed:
        model.gradient_checkpointing_enable()

    @torch.enable_grad()
    def run():
        tokens = batch["input_ids"]
        losses = (model(**inputs, labels=tokens, use_cache=False).loss for inputs in (batch, {"input_ids": tokens}))
        return parameter_gradients(model, sum(losses))

    with routed() as (ran, _):
        ours, theirs, _ = both(model, run, "eager")
    assert ran_backward(ran)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_attention_dropout_follows_the_seed_and_the_models_mode():
    model, batch = (
        tiny("llama", attn_implementation=register_transformers(), **DECODER, attention_dropout=0.5),
        padded_batch(),
    )

    def logits(seed, training):
        torch.manual_seed(seed)
        return model.train(training)(**batch).logits

    with routed() as (ran, handed_over):
        assert torch.equal(logits(1, True), logits(1, True))
        assert not torch.equal(logits(1, True), logits(2, True))
        assert torch.equal(logits(1, False), logits(2, False))
    assert (sum(ran.values()), handed_over) == (12, {})


@needs_t5
def test_a_position_bias_that_is_trained_goes_to_pytorch():
    config = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    batch, gradients = padded_batch(), []
    with routed() as (ran, handed_over), torch.enable_grad():
        for name in ("eager", register_transformers()):
            torch.manual_seed(0)
            model = tiny("t5", transformers.AutoModelForSeq2SeqLM, name, **config, decoder_start_token_id=0)
            gradients.append(parameter_gradients(model, model(**batch, labels=batch["input_ids"]).loss))
    assert ran_backward(ran)  # Its cross-attention has no learned bias.
    assert handed_over == {"gradients": 4}
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_attention_sinks_run_on_our_kernels_and_get_their_gradient():
    model, batch = tiny("gpt_oss", **DECODER, num_local_experts=2, num_experts_per_tok=1), padded_batch()
    sinks = [torch.nn.init.normal_(layer.self_attn.sinks, 1) for layer in model.model.layers]

    def logits_and_gradients():
        with torch.enable_grad():
            logits = model(**batch).logits[batch["attention_mask"].bool()]
            return logits, torch.autograd.grad(logits.square().sum(), sinks)

    ours, theirs, calls = both(model, logits_and_gradients, "eager")
    assert calls == 4
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-4)
    for mine, other in zip(ours[1], theirs[1], strict=True):
        assert (mine - other).norm() < 1e-4 * other.norm()


def test_output_attentions_gives_the_weights():
    model, tokens = tiny("llama", **DECODER), padded_batch()["input_ids"]
    ours, theirs, _ = both(model, lambda: model(tokens, output_attentions=True).attentions, "eager", ["model"])
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs)


def test_a_model_with_attention_code_of_its_own_stays_causal():
    tokens, logits = padded_batch()["input_ids"], []
    with routed() as (ran, handed_over):
        for name in ("eager", register_transformers()):
            torch.manual_seed(0)
            logits.append(tiny("bloom", attn_implementation=name, **TINY)(tokens).logits)
    assert (ran, handed_over) == ({}, {"model": 1} if uses("bloom", "create_causal_mask") else {})
    assert torch.equal(*logits)


def test_a_call_that_we_cannot_serve_goes_to_sdpa():
    model, batch = tiny("llama", **DECODER).double(), padded_batch()
    ours, theirs, calls = both(model, lambda: model(**batch).logits, handed_over=["dtype"])
    assert calls == 0
    assert torch.equal(ours, theirs)


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="transformers 5 has no head_mask")
def test_a_head_mask_goes_to_the_models_own_function():
    model, tokens = tiny("gpt2", **TINY), padded_batch()["input_ids"]
    head_mask = torch.tensor([1.0, 0, 1, 0])
    ours, theirs, _ = both(model, lambda: model(tokens, head_mask=head_mask).logits, "eager", ["model"])
    torch.testing.assert_close(ours, theirs)


def test_compiling_in_one_graph():
    model, batch = tiny("llama", **DECODER), padded_batch()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    answer = model(**batch).logits
    model.set_attn_implementation(register_transformers())
    with routed() as (ran, handed_over):
        torch.testing.assert_close(compiled(**batch).logits, answer, rtol=0, atol=1e-4)
    assert (sum(ran.values()), handed_over) == (2, {})

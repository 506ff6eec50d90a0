"""sparsify_diffusers on small random video transformers."""

import contextlib
import copy
import json
import logging
import re

import pytest
import torch
from support.common import kernels_run
from support.routes import library

from flash_attn_rocm import patch_diffusers, patch_sdpa, sparsify_diffusers
from flash_attn_rocm.integrations import diffusers_layouts
from flash_attn_rocm.integrations.sparse import padding, run, settings

diffusers = library("diffusers")
TEXT, VIDEO = 12, 4 * 36 * 32
HEAD = {"num_attention_heads": 1, "attention_head_dim": 64, "num_layers": 1}


@pytest.fixture(autouse=True)
def _inference(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "flash_attn_rocm")
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The values and the keywords of each call of sparse_attn_func."""
    made, function = [], run.sparse_attn_func

    def record(q, k, v, scale, **options):
        made.append((v, options))
        return function(q, k, v, scale, **options)

    monkeypatch.setattr(run, "sparse_attn_func", record)
    return made


def text(padded=False, suffix=""):
    mask = {f"encoder_attention_mask{suffix}": (torch.arange(TEXT) < 7)[None]} if padded else {}
    return {f"encoder_hidden_states{suffix}": torch.randn(1, TEXT, 8), **mask}


# Each returns a transformer, its latent's shape, and its other arguments.
def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    return diffusers.WanTransformer3DModel(**HEAD, **sizes), (1, 4, 4, 72, 64), text()


HUNYUAN = {"num_refiner_layers": 1, "text_embed_dim": 8, "rope_axes_dim": (16, 24, 24), "mlp_ratio": 1, **HEAD}


def hunyuan():
    model = diffusers.HunyuanVideoTransformer3DModel(
        4, 4, num_single_layers=1, pooled_projection_dim=8, guidance_embeds=False, **HUNYUAN
    )
    return model, (1, 4, 4, 72, 64), {**text(True), "pooled_projections": torch.randn(1, 8)}


def hunyuan15():
    model = diffusers.HunyuanVideo15Transformer3DModel(4, 4, text_embed_2_dim=8, image_embed_dim=8, **HUNYUAN)
    return model, (1, 4, 4, 36, 32), {**text(True), **text(True, "_2"), "image_embeds": torch.randn(1, 3, 8)}


def cogvideox():
    sizes = {"in_channels": 6, "out_channels": 6, "time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": TEXT}
    model = diffusers.CogVideoXTransformer3DModel(
        **HEAD, **sizes, patch_size_t=2, use_rotary_positional_embeddings=True
    )
    return model, (1, 8, 6, 72, 64), text()


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(4, 4, **HEAD, cross_attention_dim=64, caption_channels=8)
    return model, (1, VIDEO, 4), {**text(True), "num_frames": 4, "height": 36, "width": 32}


def mochi():
    sizes = {"pooled_projection_dim": 8, "in_channels": 4, "text_embed_dim": 8, "time_embed_dim": 8}
    return diffusers.MochiTransformer3DModel(**HEAD, **sizes), (1, 4, 4, 72, 64), text(True)


class Pipeline(diffusers.DiffusionPipeline):
    """The loop that all have, which returns the last prediction."""

    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, latent, arguments, steps=1):
        self.scheduler.set_timesteps(steps)
        for timestep in self.scheduler.timesteps:
            (out,) = self.transformer(latent, timestep=timestep[None], return_dict=False, **arguments)
            latent = self.scheduler.step(out, timestep, latent).prev_sample
        return out


def prepare(make, scheduler="FlowMatchEulerDiscreteScheduler"):
    model, shape, arguments = make()
    for weight in model.parameters():  # Some are left uninitialised.
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    return Pipeline(model.eval(), getattr(diffusers, scheduler)()), torch.randn(shape), arguments


def distance(out, expected):
    return ((out - expected).norm() / expected.norm()).item()


def lines(caplog):
    return [line for line in caplog.messages if "sparse attention (" in line]


@pytest.mark.parametrize(
    ("make", "padding"), [(wan, 0), (hunyuan, 5), (hunyuan15, 10), (cogvideox, 0), (ltx, 0), (mochi, 0)]
)
def test_exactly_the_tokens_that_do_not_come_from_the_latent_are_protected(make, padding, calls, caplog):
    pipeline, latent, arguments = prepare(make)
    exact = pipeline(latent, arguments)
    with sparsify_diffusers(pipeline, dense_start=0):
        out = pipeline(latent, arguments)
        layers = len(calls)
        pipeline(torch.randn_like(latent), arguments)
    (values, options), (other_values, _) = calls[0], calls[layers]
    protected = torch.zeros(values.shape[1], dtype=torch.bool)
    for start, stop in options["protected_keys"]:
        protected[start:stop] = True
    assert torch.equal(protected, (values == other_values).flatten(2).all(2)[0])
    assert options["protected_queries"] == options["protected_keys"]
    assert (0 if options["attn_mask"] is None else (~options["attn_mask"]).sum()) == padding
    assert 1e-5 < distance(out, exact) < 0.2
    assert re.search(rf"\(balanced\): {layers} of \d calls ran sparse and (saved|lost) about", lines(caplog)[0])


def test_minimax_h3s_indices_tell_the_generated_video_from_references():
    indices = torch.cat([torch.arange(10, 50), torch.arange(70, 5070)])
    arguments = {"hidden_states": torch.empty(1, len(indices), 1), "video_indices": indices}
    assert diffusers_layouts.generated(torch.nn.Module(), arguments).within(5070) == range(70, 5070)


@pytest.mark.parametrize("scheduler", ["FlowMatchEulerDiscreteScheduler", "DDIMScheduler"])
@pytest.mark.parametrize(("share", "sparse"), [({}, 4), ({"dense_start": 0.5}, 2), ({"dense_start": 1}, 0)])
def test_the_first_steps_are_exact(scheduler, share, sparse, calls, caplog):
    pipeline, *inputs = prepare(cogvideox, scheduler)
    with sparsify_diffusers(pipeline, **share):
        pipeline(*inputs, steps=5)
    (line,) = lines(caplog)
    assert len(calls) == sparse
    assert line.endswith(f"(dense start: {5 - sparse}).")


def test_both_transformers_of_wans_own_pipeline_run_sparse_and_its_vae_is_untouched(caplog, tmp_path):
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 4], num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, wan()[0], wan()[0], boundary_ratio=0.6)
    passes, in_callback = [], []

    def decode(*_):
        with kernels_run() as ran:
            vae.decode(torch.ones(1, 16, 1, 2, 2))
        in_callback.append(sum(ran.values()))
        return {}

    pipeline.transformer_2.register_forward_hook(lambda *_: passes.append(2))
    sizes = {"height": 576, "width": 512, "num_frames": 13, "num_inference_steps": 4, "output_type": "latent"}
    with sparsify_diffusers(pipeline):
        pipeline(prompt_embeds=torch.randn(1, TEXT, 8), guidance_scale=1, callback_on_step_end=decode, **sizes)
        pipeline.save_config(tmp_path)
    (line,) = lines(caplog)
    assert (passes, in_callback) == ([2, 2], [0] * 4)
    assert "3 of 8 calls ran sparse" in line
    assert line.endswith("(cross-attention: 3, dense start: 2).")
    assert json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "WanPipeline"


@pytest.mark.parametrize("patch", [patch_diffusers, lambda _: patch_sdpa()], ids=["patch_diffusers", "patch_sdpa"])
def test_the_exact_patches_change_nothing(patch):
    pipeline, *inputs = prepare(wan)
    results = []
    for other in (lambda _: contextlib.nullcontext(), patch):
        with other(pipeline), sparsify_diffusers(pipeline, dense_start=0), kernels_run() as ran:
            results.append((pipeline(*inputs), ran))
    assert any("sparse" in name for name in ran)
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_only_that_pipeline_changes_and_patches_end_in_any_order(calls):
    pipeline, *inputs = prepare(wan)
    before = copy.copy(vars(pipeline))
    first, second = (sparsify_diffusers(pipeline, quality, dense_start=0) for quality in ("accurate", " FAST "))
    pipeline(*inputs)
    with kernels_run() as ran:
        Pipeline(**pipeline.components)(*inputs)
        type(pipeline)(**pipeline.components)(*inputs)
    second.undo()
    third = sparsify_diffusers(pipeline, dense_start=0)
    first.undo()
    pipeline(*inputs)
    third.undo()
    pipeline(*inputs)
    assert not ran
    assert [options["keep"] for _, options in calls] == [0.1, 0.15]
    assert (type(pipeline), vars(pipeline)) == (Pipeline, before)


@pytest.mark.parametrize(("mode", "waits"), [(torch.no_grad, True), (torch.inference_mode, False)])
def test_a_buffer_that_is_refilled_with_a_bias_is_no_longer_taken_for_padding(mode, waits, monkeypatch):
    if waits:
        monkeypatch.setattr(padding, "_reading_waits", lambda _: True)
    with mode():
        reader, x, buffer = padding.Padding({}), torch.ones(1, 3, 1, 8), torch.tensor([0, 0, -torch.inf])
        assert reader.kept_keys(buffer, x, x).flatten().tolist() == [True, True, False]
        assert reader.kept_keys(buffer.copy_(torch.tensor([0, 1, 2])), x, x) is None


@pytest.mark.parametrize("refill", ["padding", "bias", "bias in the next call"])
@torch.inference_mode()
def test_a_refill_that_only_a_wait_would_show_ends_the_run_with_an_error(refill, monkeypatch):
    monkeypatch.setattr(padding, "_reading_waits", lambda _: True)
    x, buffer = torch.ones(1, 3, 1, 8), torch.tensor([0, 0, -torch.inf])
    outcome = pytest.raises(RuntimeError, match="refilled") if refill == "bias" else contextlib.nullcontext()
    with outcome, run.sampling(settings.Settings("fast", 0)) as sampling:
        reader = run.Pass(sampling, False, None)._padding
        reader.kept_keys(buffer, x, x)
        if refill == "bias in the next call":
            reader = run.Pass(sampling, False, None)._padding
        kept = reader.kept_keys(buffer.copy_(torch.tensor([0, -torch.inf if refill == "padding" else 1, 0])), x, x)
        assert kept is None if refill == "bias in the next call" else kept.flatten().tolist() == [True, False, True]
        reader.kept_keys(buffer.zero_(), x, x)


def test_an_interrupt_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    pipeline, *inputs = prepare(wan)
    pipeline.transformer.blocks[0].register_forward_pre_hook(interrupt)
    with sparsify_diffusers(pipeline), pytest.raises(KeyboardInterrupt):
        pipeline(*inputs)
    assert not torch.overrides.has_torch_function((inputs[0],))
    assert not pipeline.transformer._forward_pre_hooks


def test_a_script_without_logging_sees_the_line(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("flash_attn_rocm"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("flash_attn_rocm"), "handlers", [])
    pipeline, *inputs = prepare(wan)
    with sparsify_diffusers(pipeline, dense_start=0):
        pipeline(*inputs)
    assert "1 of 2 calls ran sparse" in capsys.readouterr().err


def test_training_stays_exact(caplog):
    pipeline, *inputs = prepare(cogvideox)
    with sparsify_diffusers(pipeline, dense_start=0), torch.enable_grad():
        assert pipeline(*inputs).requires_grad
    assert lines(caplog)[0].endswith("nothing ran sparse (gradients: 1).")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_transformer(in_place, caplog):
    pipeline, *inputs = prepare(wan)
    with sparsify_diffusers(pipeline, dense_start=0.5):
        expected = pipeline(*inputs, steps=2)
        if in_place:
            pipeline.transformer.compile(backend="eager")
        else:
            pipeline.transformer = torch.compile(pipeline.transformer, backend="eager")
        torch.testing.assert_close(pipeline(*inputs, steps=2), expected)
    assert "1 of 4 calls ran sparse" in lines(caplog)[1]
    assert not torch.overrides.has_torch_function((expected,))


def test_bad_input():
    pipeline, *_ = prepare(wan)
    with pytest.raises(ValueError, match="WanTransformer3DModel; it must be a whole diffusers pipeline"):
        sparsify_diffusers(pipeline.transformer)
    with pytest.raises(ValueError, match=r"quality is 0\.15; it must be one of '8-bit', 'accurate', 'balanced'"):
        sparsify_diffusers(pipeline, 0.15)
    with pytest.raises(ValueError, match="dense_start is 20; it must be a share"):
        sparsify_diffusers(pipeline, dense_start=20)
    assert type(pipeline) is Pipeline

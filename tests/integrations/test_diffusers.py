"""patch_diffusers on small random models, beside the same models on SDPA."""

import copy
import pickle

import pytest
import torch
from support.common import kernels_run, on_each_device
from support.routes import library, parameter_gradients, ran_backward, routed

from flash_attn_rocm import patch_diffusers, patch_sdpa

diffusers = library("diffusers")


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


# Each returns a model, the method to call, its arguments, and how many attention calls that makes.
def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=24,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor(7)}
    text = {"encoder_hidden_states": torch.randn(2, 11, 24), "encoder_attention_mask": torch.rand(2, 11) > 0.3}
    return model, "__call__", inputs | text, 8


def dit():
    model = diffusers.DiTTransformer2DModel(2, 24, out_channels=4, num_layers=2, sample_size=8)
    labels = torch.tensor([3, 5])
    return model, "__call__", {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": labels, "class_labels": labels}, 2


def flux():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(1, 8, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes)
    shapes = {"hidden_states": (2, 20, 8), "encoder_hidden_states": (2, 7, 8), "pooled_projections": (2, 8)}
    shapes |= {"timestep": (2,), "img_ids": (20, 3), "txt_ids": (7, 3)}
    return model, "__call__", {name: torch.randn(shape) for name, shape in shapes.items()}, 2


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(288,)), "decode", {"z": torch.randn(1, 4, 6, 6)}, 1


def video_vae():
    """Its attention has no processor."""
    model = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 4], num_res_blocks=1)
    return model, "decode", {"z": torch.randn(1, 16, 1, 3, 3)}, 1


def calls_of(model, inputs):
    with kernels_run() as ran:
        model(**inputs)
    return sum(ran.values())


@on_each_device
@pytest.mark.parametrize("make", [unet, dit, flux, vae, video_vae])
def test_the_result_matches_sdpa(device, make, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # It would magnify the last bit's differences.
    model, method, inputs, calls = make()
    run, inputs = getattr(model.to(device).eval(), method), {name: x.to(device) for name, x in inputs.items()}
    answer = run(**inputs).sample
    with patch_diffusers(model), routed() as (ran, handed_over):
        result = run(**inputs).sample
    assert (sum(ran.values()), handed_over) == (calls, {})
    torch.testing.assert_close(result, answer, rtol=0, atol=2e-5)


@on_each_device
@pytest.mark.parametrize(("make", "checkpointed"), [(unet, False), (unet, True), (flux, True), (vae, False)])
def test_gradients_match_sdpa(device, make, checkpointed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, method, inputs, _ = make()
    run, inputs = getattr(model.to(device), method), {name: x.to(device) for name, x in inputs.items()}
    if checkpointed:
        model.enable_gradient_checkpointing()
    with torch.enable_grad():
        answer = parameter_gradients(model, run(**inputs).sample.square().mean())
        with patch_diffusers(model), routed() as (ran, handed_over):
            result = parameter_gradients(model, run(**inputs).sample.square().mean())
    too_wide = make is vae
    assert (ran_backward(ran), handed_over) == (not too_wide, {"gradients": 1} if too_wide else {})
    torch.testing.assert_close(result, answer, rtol=1e-3, atol=1e-6)


def test_only_that_model_is_switched_and_only_until_undone():
    (model, _, inputs, calls), other = dit(), dit()[0]
    patch = patch_diffusers(model)
    with patch_diffusers(model), patch_sdpa():
        assert calls_of(model, inputs) == calls
    with pytest.raises(RuntimeError):
        model.transformer_blocks[0].attn1(torch.zeros(1, 2, 3))
    assert (calls_of(model, inputs), calls_of(other, inputs)) == (calls, 0)
    patch.undo()
    assert calls_of(model, inputs) == 0
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(duplicate):
    model, _, inputs, calls = dit()
    patch_diffusers(model.eval())
    twin, answer = duplicate(model), model(**inputs).sample
    model.transformer_blocks[0].attn1.to_v.weight.zero_()
    assert calls_of(twin, inputs) == calls
    assert torch.equal(twin(**inputs).sample, answer)


def test_undoing_leaves_a_later_hook_in_place():
    model, _, inputs, calls = dit()
    seen = []

    class Hook(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append(module)
            return output

    with patch_diffusers(model):
        attention = model.transformer_blocks[0].attn1
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(attention).register_hook(Hook(), "later")
        assert calls_of(model, inputs) == calls
    assert calls_of(model, inputs) == 0
    assert seen == [attention] * 2


def test_a_whole_pipeline():
    pipeline = diffusers.DiTPipeline(dit()[0].eval(), vae()[0].eval(), diffusers.DDIMScheduler())

    def run():
        return pipeline([3], generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    with patch_diffusers(pipeline), kernels_run() as ran:
        images = run()
    assert sum(ran.values()) == 2 * 2 + 1
    torch.testing.assert_close(images, run(), rtol=0, atol=1e-4)


def test_compiling_in_one_graph():
    model, _, inputs, calls = flux()
    answer = model(**inputs).sample
    with patch_diffusers(model), kernels_run() as ran:
        result = torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample
    assert sum(ran.values()) == calls
    torch.testing.assert_close(result, answer, rtol=0, atol=2e-5)


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "stabilityai/sdxl-turbo"])
def test_something_without_attention_is_refused(model):
    with pytest.raises(ValueError, match=f"model is a {type(model).__name__} without attention"):
        patch_diffusers(model)

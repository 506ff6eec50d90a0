"""Custom nodes for test_real_comfyui.py. This file runs inside ComfyUI, from its custom_nodes folder."""

import importlib.util
import json
import sys
from unittest import mock

import comfy.cldm.cldm
import comfy.clip_model
import comfy.controlnet
import comfy.model_patcher
import comfy.nested_tensor
import comfy.ops
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.text_encoders.t5
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules import attention
from comfy.ldm.wan.vae import WanVAE
from comfy_api.torch_helpers import set_torch_compile_wrapper

TEXT_TOKENS, TEXT_WIDTH = 11, 48
SD15 = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "adm_in_channels": None, "context_dim": TEXT_WIDTH,
    "model_channels": 160, "channel_mult": [1, 2], "num_res_blocks": [1, 1], "use_spatial_transformer": True,
    "transformer_depth": [1, 1], "transformer_depth_middle": 1, "transformer_depth_output": [1, 1, 0, 0],
}  # fmt: skip
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "guidance_embed": False,
    "vec_in_dim": TEXT_WIDTH, "context_in_dim": TEXT_WIDTH, "hidden_size": 256, "num_heads": 2, "mlp_ratio": 1,
    "depth": 1, "depth_single_blocks": 1, "qkv_bias": True, "axes_dim": [16, 56, 56], "theta": 10000,
    "txt_ids_dims": [],
}  # fmt: skip
WAN = {"image_model": "wan2.1", "dim": 256, "num_heads": 2, "num_layers": 1, "ffn_dim": 64, "text_dim": TEXT_WIDTH}
QWEN = {"image_model": "qwen_image", "num_layers": 1, "num_attention_heads": 2, "joint_attention_dim": TEXT_WIDTH}
SD3 = {
    "in_channels": 16, "patch_size": 2, "depth": 2, "input_size": None, "adm_in_channels": TEXT_WIDTH,
    "pos_embed_scaling_factor": None, "pos_embed_max_size": 16, "num_patches": 256,
    "context_embedder_config": {
        "target": "torch.nn.Linear", "params": {"in_features": TEXT_WIDTH, "out_features": 128},
    },
    "x_block_self_attn_layers": [0],
}  # fmt: skip
ERNIE = {
    "image_model": "ernie", "hidden_size": 256, "num_attention_heads": 2, "num_layers": 1, "ffn_hidden_size": 64,
    "text_in_dim": TEXT_WIDTH,
}  # fmt: skip
ACE = {
    "audio_model": "ace", "num_layers": 1, "num_attention_heads": 2, "text_embedding_dim": TEXT_WIDTH, "mlp_ratio": 1,
    "lyric_encoder_vocab_size": 9,
}  # fmt: skip
CLIP = {
    "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64,
    "hidden_act": "quick_gelu", "max_position_embeddings": 77, "eos_token_id": 8,
}  # fmt: skip
T5 = {
    "d_model": 96, "d_kv": 64, "num_heads": 2, "num_layers": 2, "d_ff": 64, "dense_act_fn": "relu",
    "is_gated_act": False, "model_type": "t5", "vocab_size": 9,
}  # fmt: skip
HUNYUAN = {
    **FLUX, "image_model": "hunyuan_video", "patch_size": [1, 2, 2], "theta": 256, "byt5": False, "meanflow": False,
    "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False,
}  # fmt: skip
del HUNYUAN["txt_ids_dims"]
HUNYUAN15 = {
    **HUNYUAN, "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None, "byt5": True,
    "use_cond_type_embedding": True, "vision_in_dim": 8, "depth_single_blocks": 0,
}  # fmt: skip
LTX = {
    "image_model": "ltxv", "num_layers": 1, "num_attention_heads": 2, "cross_attention_dim": 128,
    "caption_channels": TEXT_WIDTH,
}  # fmt: skip
MOCHI = {
    "image_model": "mochi_preview", "depth": 2, "num_heads": 2, "hidden_size_x": 256, "hidden_size_y": 32,
    "in_channels": 12, "qk_norm": True, "posenc_preserve_area": True, "timestep_scale": 1000.0, "use_t5": True,
    "t5_feat_dim": TEXT_WIDTH, "t5_token_length": TEXT_TOKENS, "mlp_ratio_x": 48, "learn_sigma": False,
}  # fmt: skip
COSMOS = {
    "image_model": "cosmos_predict2", "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16,
    "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "model_channels": 256, "num_blocks": 1,
    "num_heads": 2, "crossattn_emb_channels": TEXT_WIDTH, "pos_emb_cls": "rope3d", "rope_enable_fps_modulation": False,
}  # fmt: skip
KANDINSKY = {
    "image_model": "kandinsky5", "in_text_dim": TEXT_WIDTH, "in_text_dim2": TEXT_WIDTH, "model_dim": 128, "ff_dim": 64,
    "num_text_blocks": 1, "num_visual_blocks": 1,
}  # fmt: skip
COGVIDEO = {
    "image_model": "cogvideox", "num_attention_heads": 2, "num_layers": 1, "text_embed_dim": TEXT_WIDTH,
    "in_channels": 16, "patch_size_t": 2, "use_rotary_positional_embeddings": True,
}  # fmt: skip
MINIMAX = {
    "image_model": "minimax_h3", "hidden_size": 128, "num_layers": 1, "token_refiner_num_layers": 1,
    "num_attention_heads": 2, "ffn_hidden_size": 64, "text_dim": TEXT_WIDTH, "time_embed_hidden_size": 32,
    "time_embed_dim": 32,
}  # fmt: skip
VIDEO, IMAGE = (1, 16, 4, 72, 64), (1, 16, 144, 128)  # 4608 tokens, enough for sparse attention.
MODELS = {  # ComfyUI's class, its configuration, and the latent's shape.
    "sd15": ("SD15", SD15, (1, 4, 12, 10)),
    "sd3": ("SD3", SD3, (1, 16, 18, 22)),
    "flux": ("Flux", FLUX, (1, 16, 18, 22)),
    "wan": ("WAN21_T2V", WAN, (1, 16, 3, 10, 14)),
    "qwen_image": ("QwenImage", QWEN, (1, 16, 1, 18, 22)),
    "ernie": ("ErnieImage", ERNIE, (1, 128, 9, 11)),
    "ace": ("ACEStep", ACE, (1, 8, 16, 21)),
    "long wan": ("WAN21_T2V", WAN, VIDEO),
    "long wan with references": ("WAN21_T2V", {**WAN, "in_dim_ref_conv": 16}, VIDEO),
    "long hunyuan": ("HunyuanVideo", HUNYUAN, VIDEO),
    "long hunyuan15": ("HunyuanVideo15", HUNYUAN15, (1, 32, 4, 36, 32)),
    "long ltx": ("LTXV", LTX, (1, 128, 5, 36, 32)),
    "long mochi": ("GenmoMochi", MOCHI, (1, 12, 4, 72, 64)),
    "long cosmos": ("CosmosT2IPredict2", COSMOS, VIDEO),
    "long kandinsky": ("Kandinsky5", KANDINSKY, VIDEO),
    "long cogvideo": ("CogVideoX_T2V", COGVIDEO, (1, 16, 7, 72, 64)),
    "long minimax": ("MiniMaxH3", MINIMAX, (1, 24, 4, 72, 64)),
    "long flux": ("Flux", FLUX, IMAGE),
    "long qwen_image": ("QwenImage", QWEN, (1, 16, 1, 144, 128)),
}
SD_VAE = {
    "double_z": True, "z_channels": 4, "resolution": 64, "in_channels": 3, "out_ch": 3, "ch": 32,
    "ch_mult": [1, 1, 1, 16], "num_res_blocks": 1, "attn_resolutions": [],
}  # fmt: skip


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fill(module):
    """Weights that keep activations near unit size, so that attention has a say in the result."""
    for seed, (name, weight) in enumerate(module.named_parameters()):
        noise = random(*weight.shape, seed=seed)
        if name.endswith("bias"):
            weight.data.copy_(0.1 * noise)
        else:
            is_gain = weight[0].numel() == 1
            weight.data.copy_(1 + 0.1 * noise if is_gain else noise / weight[0].numel() ** 0.5)
    return module


def node(inputs, outputs):
    """Make a node class from a function."""

    def make(function):
        members = {
            "RETURN_TYPES": outputs,
            "FUNCTION": "run",
            "run": staticmethod(function),
            "OUTPUT_NODE": not outputs,
        }
        members["INPUT_TYPES"] = staticmethod(lambda: {"required": {name: (kind, {}) for name, kind in inputs.items()}})
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return make


NODE_CLASS_MAPPINGS = {}


def long_conditions(name):
    padded, frame = {"attention_mask": (torch.arange(TEXT_TOKENS) < 7).long()[None]}, random(1, 16, 1, 72, 64)
    image = {"kind": "image", "latent_h": 8, "latent_w": 8, "latent": random(1, 24, 1, 8, 8)}
    return {
        "long wan with references": {"reference_latents": [frame], "context_latents": [frame[..., :8]]},
        "long hunyuan": {"ref_latent": frame, **padded},
        "long hunyuan15": {"conditioning_byt5small": random(1, 5, 1472)},
        "long ltx": {"keyframe_idxs": torch.zeros(1, 3, 36 * 32, 2), **padded},
        "long mochi": padded,
        "long minimax": {"minimax_refs": [image]},
        "long flux": {"reference_latents": [frame[:, :, 0]]},
        "long qwen_image": {"reference_latents": [frame], **padded},
    }.get(name, {})


@node({"name": "STRING", "dtype": "STRING"}, ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"))
def tiny_model(name, dtype):
    kind, settings, latent = MODELS[name]
    config = getattr(comfy.supported_models, kind)(dict(settings))
    config.set_inference_dtype(getattr(torch, dtype), None)
    model = config.get_model({})
    fill(model.diffusion_model)
    if name == "sd3":
        model.diffusion_model.pos_embed.zero_()
    extras = {"pooled_output": random(1, TEXT_WIDTH)}
    if name == "qwen_image":  # Padded text.
        extras["attention_mask"] = (torch.arange(TEXT_TOKENS) < 7).long()[None]
    if name == "ace":
        extras["conditioning_lyrics"] = torch.arange(9)[None]
    extras |= long_conditions(name)
    positive, negative = ([[random(1, TEXT_TOKENS, TEXT_WIDTH, seed=seed), extras]] for seed in (1, 2))
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu), positive, negative, {"samples": torch.zeros(latent)}


@node({"model": "MODEL"}, ("MODEL",))
def compile_model(model):
    """ComfyUI's own node offers only slow back ends."""
    set_torch_compile_wrapper(model := model.clone(), "eager")
    return (model,)


@node({"model": "MODEL", "positive": "CONDITIONING", "latent": "LATENT"}, ("IMAGE",))
def find_conditioning(model, positive, latent):
    """Mark the tokens of the first sparse call that are protected, and those that the video's noise does not reach."""
    from flash_attn_rocm.integrations.sparse import run

    calls, kind = [], type(model.model).__name__
    for seed in (1, 2):
        noise, mask = random(*latent["samples"].shape, seed=seed), None
        if kind == "LTXV":  # The last frame is a guide.
            mask = torch.ones_like(noise[:, :1])
            noise[:, :, -1] = mask[:, :, -1] = 0
        if kind == "MiniMaxH3":
            noise = comfy.nested_tensor.NestedTensor([noise, random(1, 32, 2, 9)])
        with mock.patch.object(run, "sparse_attn_func", wraps=run.sparse_attn_func) as spy:
            steps = (1, 1, "euler", "simple")
            comfy.sample.sample(model, noise, *steps, positive, positive, noise * 0, noise_mask=mask, seed=0)
        calls.append(spy.call_args_list[0])
    is_fixed = (calls[0].args[2] == calls[1].args[2]).flatten(2).all(2)[0]
    is_protected = torch.zeros_like(is_fixed)
    for start, stop in calls[0].kwargs["protected_keys"]:
        is_protected[start:stop] = True
    return (torch.stack([is_protected, is_fixed]),)


@node({"name": "STRING"}, ("IMAGE",))
def tiny_text_encoder(name):
    """CLIP's mask is causal and T5's a bias. Both also hide padding."""
    kind, config = (comfy.clip_model.CLIPTextModel, CLIP) if name == "clip" else (comfy.text_encoders.t5.T5, T5)
    encoder = fill(kind(config, torch.float32, "cpu", comfy.ops.manual_cast))
    tokens = (torch.arange(2 * 77) % 9).view(2, 77)
    return (encoder(tokens, (torch.arange(77) < torch.tensor([[77], [30]])).long())[0],)


@node({}, ("CONTROL_NET", "IMAGE"))
def tiny_control_net():
    config = {name: value for name, value in SD15.items() if name != "out_channels"}
    config |= {"transformer_depth": [1, 1], "hint_channels": 3, "num_heads": 8, "legacy": False}
    control = comfy.controlnet.ControlNet(fill(comfy.cldm.cldm.ControlNet(**config)), load_device=torch.device("cpu"))
    return control, random(1, 96, 80, 3).sigmoid()


@node({"pack": "STRING"}, ("IMAGE",))
def attend_in_node_pack(pack):
    """Call the attention that another pack's own models use by default."""

    def module(ending):
        return next(each for name, each in list(sys.modules.items()) if name.endswith(ending))

    q, k, v = random(3, 2, 30, 4, 64)
    if pack == "RES4LYF":
        return (module("RES4LYF.sd.attention").optimized_attention(q.flatten(2), k.flatten(2), v.flatten(2), 4),)
    if pack == "WanVideoWrapper":
        return (module("wanvideo.modules.attention").attention(q, k, v),)
    offsets = torch.tensor([0, 20, 60])
    attend = module("dit_3b.attention").pytorch_varlen_attention
    return (attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, offsets),)


@node({"name": "STRING"}, ("VAE", "IMAGE"))
def tiny_vae(name):
    if name == "sd":
        config = {"params": {"ddconfig": SD_VAE, "embed_dim": 4}}
        vae = comfy.sd.VAE(sd=fill(AutoencoderKL(**config["params"])).state_dict(), config=config)
    else:
        weights = fill(WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])).state_dict()
        vae = comfy.sd.VAE(sd=weights)
    return vae, random(1 if name == "sd" else 5, 72, 56, 3).sigmoid()


@node({"model": "MODEL", "compiled": "BOOLEAN"}, ("IMAGE",))
def attend_to_containers(model, compiled):
    """A grouped, masked and scaled call in tensor containers, which none of the tiny models makes."""
    options = {"transformer_options": model.model_options["transformer_options"], "scale": 0.3, "enable_gqa": True}

    def layer(q, k, v, mask):
        return attention.optimized_attention(*map(attention.AttentionTensorContainer, (q, k, v)), 4, mask, **options)

    layer = torch.compile(layer, backend="aot_eager") if compiled else layer
    return (layer(random(4, 9, 128), random(4, 7, 64, seed=1), random(4, 7, 64, seed=2), random(4, 9, 7, seed=3)),)


@node({"value": "*", "path": "STRING"}, ())
def save_result(value, path):
    """Save a latent or an image, and report what has run in this process so far."""
    import flash_attn_rocm

    torch.save(value["samples"] if isinstance(value, dict) else value, path)
    report = {
        "kernels": flash_attn_rocm.kernel_calls(),
        "fallbacks": flash_attn_rocm.fallback_calls(),
        "flash_attn is visible": bool(getattr(importlib.util.find_spec("flash_attn"), "origin", None)),  # Not a stub.
    }
    return {"ui": {"report": [json.dumps(report)]}}

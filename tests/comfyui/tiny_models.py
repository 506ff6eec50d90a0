"""Custom nodes for test_real_comfyui.py. This file runs inside ComfyUI, from its custom_nodes folder."""

import importlib.util
import json
import sys

import comfy.cldm.cldm
import comfy.clip_model
import comfy.controlnet
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.text_encoders.t5
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules import attention
from comfy.ldm.wan.vae import WanVAE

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
MODELS = {  # ComfyUI's class, its configuration, and the latent's shape.
    "sd15": ("SD15", SD15, (1, 4, 12, 10)),
    "sd3": ("SD3", SD3, (1, 16, 18, 22)),
    "flux": ("Flux", FLUX, (1, 16, 18, 22)),
    "wan": ("WAN21_T2V", WAN, (1, 16, 3, 10, 14)),
    "qwen_image": ("QwenImage", QWEN, (1, 16, 1, 18, 22)),
    "ernie": ("ErnieImage", ERNIE, (1, 128, 9, 11)),
    "ace": ("ACEStep", ACE, (1, 8, 16, 21)),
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
    positive, negative = ([[random(1, TEXT_TOKENS, TEXT_WIDTH, seed=seed), extras]] for seed in (1, 2))
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu), positive, negative, {"samples": torch.zeros(latent)}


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

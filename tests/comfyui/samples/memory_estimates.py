"""A custom node that logs what ComfyUI reserves for one step of Flux at 1024 x 1024 and of Wan 14B at 480p, in fp16."""

import logging
import types

import torch
from comfy import model_base, supported_models


def gibibytes(config, latent):
    model = types.SimpleNamespace(
        memory_usage_factor=config.memory_usage_factor,
        memory_usage_factor_conds=(),
        get_dtype_inference=lambda: torch.float16,
    )
    return model_base.BaseModel.memory_required(model, latent) / 2**30


flux = gibibytes(supported_models.Flux, (1, 16, 128, 128))
wan = gibibytes(supported_models.WAN21_T2V({"dim": 5120}), (1, 16, 21, 60, 104))
logging.info("GiB for Flux and Wan: %.1f %.1f", flux, wan)
NODE_CLASS_MAPPINGS = {}

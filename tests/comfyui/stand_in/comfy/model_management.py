"""`--device=NAME` names the device, and `--trusts-sdpa` makes it one on which ComfyUI gives models to SDPA."""

import sys

import torch
from comfy.cli_args import args

_DEVICE = torch.device(next((x.partition("=")[2] for x in sys.argv if x.startswith("--device=")), "cpu"))


def get_torch_device():
    return _DEVICE


def pytorch_attention_enabled():
    return args.use_pytorch_cross_attention or "--trusts-sdpa" in sys.argv


def pytorch_attention_enabled_vae():
    return False


def pytorch_attention_flash_attention():
    return args.use_pytorch_cross_attention or "--trusts-sdpa" in sys.argv

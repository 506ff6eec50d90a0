"""Written by `python -m flash_attn_rocm comfyui install`. Hands over to that package before ComfyUI imports torch."""

import importlib.util
import logging
import os
import runpy
import sys

try:
    package = importlib.util.find_spec("flash_attn_rocm")  # Importing it would import torch too early.
    if package is None or package.origin is None:
        raise ImportError(f"it is not installed for {sys.executable}")
    runpy.run_path(os.path.join(os.path.dirname(package.origin), "integrations", "comfyui", "prestartup.py"))["main"]()
except Exception as error:
    logging.warning("flash_attn_rocm is off: %s. Install it again, or delete %s", error, os.path.dirname(__file__))
    if importlib.util.find_spec("flash_attn") is None:  # ComfyUI would exit.
        sys.modules["comfy.cli_args"].args.use_flash_attention = False

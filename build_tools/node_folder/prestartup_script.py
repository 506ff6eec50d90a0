"""Chooses a copy of flash_attn_rocm, and hands over to it before ComfyUI imports torch."""

import importlib.util
import logging
import runpy
import sys
from pathlib import Path

folder, options = Path(__file__).absolute().parent, sys.modules["comfy.cli_args"].args
try:
    copies = runpy.run_path(str(folder / "copies.py"))
    # With a whitelist, ComfyUI may not be loading the folders beside this one.
    package, notes = copies["choose"](folder, alone=getattr(options, "disable_all_custom_nodes", False))
    for note in notes:
        logging.info("%s", note)
    runpy.run_path(str(package / copies["PRESTARTUP"]))["main"]()
except Exception as error:
    logging.warning("flash_attn_rocm is off: %s", error)
    other = getattr(importlib.util.find_spec("flash_attn"), "origin", None)
    if other is None or b"flash_attn_rocm" in Path(other).read_bytes():  # Without a real one, ComfyUI would exit.
        options.use_flash_attention = False

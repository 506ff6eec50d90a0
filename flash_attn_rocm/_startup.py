"""When importing the package must not import torch. Python runs `__init__` first, whichever module is wanted."""

import os
import sys


def is_before_comfyuis_torch() -> bool:
    """ComfyUI sets variables that torch reads once, and complains if a node's prestartup script has imported it."""
    return "comfy.cli_args" in sys.modules and "torch" not in sys.modules


def is_command_line() -> bool:
    arguments = getattr(sys, "argv", None) or [""]  # An embedding program may have none.
    if arguments[0] != "-m":
        return os.path.basename(arguments[0]).lower() in ("flash-attn-rocm", "flash-attn-rocm.exe")
    # Python is still looking for the module, whose name comes just before the module's own arguments.
    module = "".join(sys.orig_argv[-len(arguments) :][:1])
    return (module.partition("m")[2] if module.startswith("-") else module) == "flash_attn_rocm"

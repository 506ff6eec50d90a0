"""Leads ComfyUI to flash-attn-rocm/ where unpacking put a folder around that. Loose in custom_nodes, it is idle."""

import runpy
from pathlib import Path

NODE_CLASS_MAPPINGS: dict[str, type] = {}

_FOLDER = Path(__file__).absolute().parent
_TARGET = _FOLDER / "flash-attn-rocm" / Path(__file__).name
if _FOLDER.name.lower() != "custom_nodes" and _TARGET.parent.exists():  # Users move that folder up, out of habit.
    globals().update({name: value for name, value in runpy.run_path(str(_TARGET)).items() if not name.startswith("_")})

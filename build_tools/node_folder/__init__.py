"""The nodes, from the copy of flash_attn_rocm that prestartup_script.py chose."""

import runpy
from pathlib import Path

# If it found none, this raises the cause. The import below would only say that there is no such module.
_FOLDER = Path(__file__).absolute().parent
runpy.run_path(str(_FOLDER / "copies.py"))["choose"](_FOLDER, alone=True)

from flash_attn_rocm.integrations.comfyui.node_pack import *  # noqa: E402, F403

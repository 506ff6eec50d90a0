"""Written by `python -m flash_attn_rocm comfyui install`. The nodes are in that package, and are updated with it."""

from flash_attn_rocm.integrations.comfyui.node_pack import *  # noqa: F403

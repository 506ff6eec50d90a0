"""FlashAttention's package, on flash_attn_rocm's kernels. docs/compat.md lists what it has."""

import os as _os

from flash_attn_rocm.flash_attn_interface import *  # noqa: F403

from . import flash_attn_interface as flash_attn_interface

__version__ = "2.8.3"  # The version whose API this is. Programs turn its parts into integers.

# Up to 0.0.32, xformers would refuse to import beside this version, though the passes that it calls are the same.
_os.environ.setdefault("XFORMERS_IGNORE_FLASH_VERSION_CHECK", "1")

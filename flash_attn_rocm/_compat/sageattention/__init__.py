"""SageAttention's package, on flash_attn_rocm's kernels. docs/compat.md lists what it has."""

from . import core as core
from .core import *  # noqa: F403

__version__ = "2.2.0"  # The version whose API this is.

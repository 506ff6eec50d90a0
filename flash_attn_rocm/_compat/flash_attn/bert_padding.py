"""Between a padded batch and a packed one."""

import importlib

from flash_attn_rocm import bert_padding as _ours
from flash_attn_rocm._compat.applied import applied
from flash_attn_rocm.bert_padding import *  # noqa: F403

IndexFirstAxis = applied(_ours.index_first_axis)
IndexFirstAxisResidual = applied(_ours.index_first_axis_residual)
IndexPutFirstAxis = applied(_ours.index_put_first_axis)


def __getattr__(name: str) -> object:
    """FlashAttention's module imports these two from einops, and trainers such as verl take them from here."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)

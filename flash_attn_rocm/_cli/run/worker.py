"""What happens in each of the program's processes, once it has imported torch."""

import contextlib
import ctypes

from flash_attn_rocm._api import patch_sdpa
from flash_attn_rocm._cli.run import counts
from flash_attn_rocm._native.extension import native
from flash_attn_rocm.integrations import torch_varlen


def engage(table_name: str) -> None:
    patch_sdpa()
    torch_varlen.activate()
    with contextlib.suppress(OSError):  # A worker may outlive `run`, or belong to another user.
        table = counts.open_table(table_name)
        first_byte = ctypes.c_char.from_buffer(table)
        native.share_counts(first_byte, ctypes.addressof(first_byte), len(table))
        native.add_shared_count(counts.PATCHED)

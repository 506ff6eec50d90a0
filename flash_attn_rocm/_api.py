"""The public names, all of which need torch and the extension."""

from flash_attn_rocm._native.extension import kernel_calls  # First: it turns a broken torch into a clear ImportError.

# isort: split
from flash_attn_rocm import block_masks
from flash_attn_rocm._functions.attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn_rocm._functions.int8 import int8_attn_func
from flash_attn_rocm._functions.kvcache import flash_attn_with_kvcache
from flash_attn_rocm._functions.sparse import sparse_attn_func
from flash_attn_rocm._passes.availability import is_available
from flash_attn_rocm.integrations import torch_varlen
from flash_attn_rocm.integrations.diffusers import patch_diffusers
from flash_attn_rocm.integrations.diffusers_sparse import sparsify_diffusers
from flash_attn_rocm.integrations.routing import fallback_calls
from flash_attn_rocm.integrations.sdpa import patch_sdpa, scaled_dot_product_attention
from flash_attn_rocm.integrations.transformers import register_transformers

__all__ = [
    "block_masks",
    "fallback_calls",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "int8_attn_func",
    "is_available",
    "kernel_calls",
    "patch_diffusers",
    "patch_sdpa",
    "register_transformers",
    "scaled_dot_product_attention",
    "sparse_attn_func",
    "sparsify_diffusers",
]

torch_varlen.register()

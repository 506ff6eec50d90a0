"""Hands the name of FlashAttention's compiled module to flash_attn_rocm."""

import sys

from flash_attn_rocm._compat import flash_attn_2_cuda

sys.modules[__name__] = flash_attn_2_cuda

"""Rotary position embeddings."""

from flash_attn_rocm._compat.applied import applied
from flash_attn_rocm.layers import rotary as _ours
from flash_attn_rocm.layers.rotary import *  # noqa: F403

from ..ops.triton.rotary import apply_rotary  # noqa: F401

ApplyRotaryEmb = applied(_ours.apply_rotary_emb)
ApplyRotaryEmbKV_ = applied(_ours.apply_rotary_emb_kv_)
ApplyRotaryEmbQKV_ = applied(_ours.apply_rotary_emb_qkv_)

"""What programs get under FlashAttention's two import names, `flash_attn` and `flash_attn_2_cuda`.

The distribution in compat/, or ComfyUI's flag, loads them from this folder. Within flash_attn/, imports are therefore
relative.
"""

"""What programs get under the import names `flash_attn`, `flash_attn_2_cuda` and `sageattention`.

The distributions in compat/, or ComfyUI's flag, load them from this folder. Within flash_attn/, imports are therefore
relative.
"""

"""Sparse attention over a sampling run: what ComfyUI's node and sparsify_diffusers share."""

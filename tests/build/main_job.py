"""Run by an installed Python: attention on the CPU against fp64, and an error that must arrive as an exception."""

import torch

import flash_attn_rocm

generator = torch.Generator().manual_seed(0)
for dtype, tolerance in ((torch.float32, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)):
    q, k, v = torch.randn(3, 2, 150, 4, 64, generator=generator).to(dtype)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 8
    scores.masked_fill_(torch.ones(150, 150, dtype=torch.bool).triu(1), -torch.inf)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double())
    out = flash_attn_rocm.flash_attn_func(q, k, v, causal=True)
    assert (out - expected).abs().max() < tolerance, dtype
assert sum(flash_attn_rocm.kernel_calls().values()) == 3

# This one comes from C, where the lengths are read.
try:
    flash_attn_rocm.flash_attn_with_kvcache(q, k, v, cache_seqlens=torch.tensor([1, 151], dtype=torch.int32))
except RuntimeError as error:
    refusal = str(error)
assert "151" in refusal

print(torch.__version__, flash_attn_rocm.__file__)

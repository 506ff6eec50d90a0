"""8-bit attention, an approximation for inference."""

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._functions.attention import attend
from flash_attn_rocm._native.options import INT8_IF_FASTER, Options


def int8_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Approximate flash_attn_func(q, k, v) with 8-bit products, for inference.

    The relative error is about 1.5%, and the result repeats bit for bit. Where 8 bits would not be faster, as in short
    calls and above head size 128, exact attention runs; kernel_calls() shows which ran.

    Args:
        q: [batch, query_length, heads, head_size], fp16, bf16 or fp32.
        k: [batch, key_length, key_heads, head_size]. Query head h reads key head h // (heads // key_heads).
        v: Like k; its head size may differ.
        softmax_scale: head_size ** -0.5 by default.
        causal: Query i sees the keys up to i + key_length - query_length.
        attn_mask: As for flash_attn_func.

    Returns:
        The contiguous output, [batch, query_length, heads, value_head_size].
    """
    refuse_gradients(q, k, v, "8-bit")
    options = Options(softmax_scale, causal, attn_mask=attn_mask, int8=INT8_IF_FASTER)
    out: torch.Tensor = attend(q, k, v, options, False)
    return out


def refuse_gradients(q: object, k: object, v: object, kind: str) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if isinstance(tensor, torch.Tensor):
            checks.refuse_gradient(name, tensor, f"{kind} attention has no backward pass")

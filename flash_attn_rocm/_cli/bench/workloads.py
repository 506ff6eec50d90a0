"""The shapes that the benchmark runs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # q, k and v as [batch, tokens, heads, head_size].
_PADDED_KEYS = 50


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_size: int
    dtype: torch.dtype
    causal: bool = False  # Only with queries == keys, where SDPA's alignment and FlashAttention's agree.
    mask: Literal["padding", "bias"] | None = None
    backward: bool = False  # Time the backward pass alone.
    lengths: tuple[int, ...] = ()  # Cuts the batch's tokens into these sequences instead. Only with queries == keys.
    page_size: int = 0

    @property
    def scores(self) -> float:
        per_head = sum(length**2 for length in self.lengths) or self.batch * self.queries * self.keys
        return self.heads * per_head / (2 if self.causal else 1)

    @property
    def flops(self) -> float:
        """Two matrix products forward, and five backward."""
        return (10 if self.backward else 4) * self.scores * self.head_size

    @property
    def bytes_moved(self) -> int:
        """Each of q, k, v and the output, once."""
        rows = self.heads * self.queries + self.key_heads * self.keys
        return 2 * self.batch * rows * self.head_size * self.dtype.itemsize

    def as_dense(self) -> "Workload":
        return replace(self, lengths=())

    def inputs(self, device: torch.device) -> Inputs:
        def draw(tokens: int, heads: int) -> torch.Tensor:
            return torch.randn(self.batch, tokens, heads, self.head_size, device=device).to(self.dtype)

        return draw(self.queries, self.heads), draw(self.keys, self.key_heads), draw(self.keys, self.key_heads)

    def attn_mask(self, device: torch.device) -> torch.Tensor | None:
        """A [1, 1, queries, keys] bias, or [1, 1, 1, keys] that hides the last few keys as ComfyUI's models do."""
        if self.mask == "bias":
            return torch.randn(1, 1, self.queries, self.keys, device=device).to(self.dtype)
        if self.mask == "padding":
            padding = torch.zeros(1, 1, 1, self.keys, device=device, dtype=self.dtype)
            padding[..., -_PADDED_KEYS:] = torch.finfo(self.dtype).min
            return padding
        return None


def _llm(batch: int, key_heads: int, queries: int) -> Workload:
    name, group = f"llm-b{batch}-hk{key_heads}-q{queries}", "decode" if queries == 1 else "prefill"
    return Workload(name, group, batch, 32, key_heads, queries, 4096, 128, torch.bfloat16)


_FORWARD = (
    *(_llm(batch, key_heads, 1) for batch, key_heads in itertools.product((1, 4), (32, 8))),
    *itertools.starmap(_llm, itertools.product((1, 4), (32, 8), (512, 2048))),
    Workload("sd15-self-64", "diffusion", 2, 8, 8, 4096, 4096, 40, torch.float16),
    Workload("sd15-self-32", "diffusion", 2, 8, 8, 1024, 1024, 80, torch.float16),
    Workload("sd15-self-16", "diffusion", 2, 8, 8, 256, 256, 160, torch.float16),
    Workload("sdxl-self-64", "diffusion", 2, 10, 10, 4096, 4096, 64, torch.float16),
    Workload("sdxl-self-32", "diffusion", 2, 20, 20, 1024, 1024, 64, torch.float16),
    Workload("sdxl-cross", "diffusion", 2, 20, 20, 1024, 77, 64, torch.float16),
    Workload("flux-1024", "diffusion", 1, 24, 24, 4608, 4608, 128, torch.bfloat16),
    Workload("wan-480p", "diffusion", 1, 12, 12, 32760, 32760, 128, torch.bfloat16),
    Workload("causal-4k", "causal", 2, 32, 8, 4096, 4096, 128, torch.bfloat16, causal=True),
    Workload("causal-8k-d64", "causal", 2, 16, 16, 8192, 8192, 64, torch.float16, causal=True),
    Workload("causal-4k-d256", "causal", 2, 8, 8, 4096, 4096, 256, torch.bfloat16, causal=True),
    Workload("flux-1024-padding", "masked", 1, 24, 24, 4608, 4608, 128, torch.bfloat16, mask="padding"),
    Workload("flux-1024-bias", "masked", 1, 24, 24, 4608, 4608, 128, torch.bfloat16, mask="bias"),
    Workload("vae-1024", "wide", 1, 1, 1, 16384, 16384, 512, torch.bfloat16),
    Workload("flux-1024-fp32", "fp32", 1, 24, 24, 4608, 4608, 128, torch.float32),
    Workload("vae-1024-fp32", "fp32", 1, 1, 1, 16384, 16384, 512, torch.float32),
)

# Each has the tokens of its dense batch, and its FLOPs within 1%.
_LONG = (1137, 375, 2085, 4039, 1574, 807, 2171, 517, 245, 659, 1295, 778, 702)
_SHORT: tuple[int, ...] = (85, 141, 241, 112, 233, 154, 418, 289, 209, 976, 141, 655, 942)
_SHORT += (132, 182, 105, 207, 153, 78, 278, 762, 374, 384, 310, 155, 476)
_PACKED = (
    Workload("varlen-long", "varlen", 8, 32, 8, 2048, 2048, 128, torch.bfloat16, lengths=_LONG),
    Workload("varlen-short", "varlen", 16, 32, 32, 512, 512, 64, torch.float16, lengths=_SHORT),
)

# Odd lengths and other head counts, which show whether a speed holds between the round numbers.
_NEARBY = (
    Workload("llm-h28-q1", "decode", 1, 28, 4, 1, 3001, 128, torch.bfloat16),
    Workload("llm-h40-q1", "decode", 2, 40, 8, 1, 5003, 128, torch.bfloat16),
    Workload("llm-h16-q1", "decode", 3, 16, 16, 1, 2049, 128, torch.bfloat16),
    Workload("llm-h64-q1", "decode", 6, 64, 8, 1, 8191, 128, torch.bfloat16),
    Workload("llm-b19-q1", "decode", 19, 32, 8, 1, 1537, 128, torch.bfloat16),
    Workload("llm-d64-q1", "decode", 5, 32, 8, 1, 6007, 64, torch.float16),
    Workload("llm-h28", "prefill", 1, 28, 4, 777, 3001, 128, torch.bfloat16),
    Workload("llm-h40", "prefill", 2, 40, 8, 1500, 5003, 128, torch.bfloat16),
    Workload("llm-h16", "prefill", 3, 16, 16, 1023, 2049, 128, torch.bfloat16),
    Workload("llm-h64", "prefill", 1, 64, 8, 2500, 8191, 128, torch.bfloat16),
    Workload("sd15-self-72", "diffusion", 2, 8, 8, 5184, 5184, 40, torch.float16),
    Workload("sd15-self-36", "diffusion", 2, 8, 8, 1296, 1296, 80, torch.float16),
    Workload("sdxl-self-76x52", "diffusion", 2, 10, 10, 3952, 3952, 64, torch.float16),
    Workload("sdxl-self-38x26", "diffusion", 2, 20, 20, 988, 988, 64, torch.float16),
    Workload("sdxl-cross-154", "diffusion", 2, 20, 20, 988, 154, 64, torch.float16),
    Workload("flux-odd", "diffusion", 1, 24, 24, 4429, 4429, 128, torch.bfloat16),
    Workload("causal-h28", "causal", 1, 28, 4, 3001, 3001, 128, torch.bfloat16, causal=True),
    Workload("causal-h40", "causal", 3, 40, 8, 1777, 1777, 128, torch.bfloat16, causal=True),
    Workload("causal-d64", "causal", 2, 12, 12, 6007, 6007, 64, torch.float16, causal=True),
    Workload("causal-d256", "causal", 2, 8, 8, 3333, 3333, 256, torch.bfloat16, causal=True),
)


def _backward_of(workloads: tuple[Workload, ...]) -> Iterator[Workload]:
    for forward in workloads:
        if forward.group in ("prefill", "diffusion", "causal"):
            yield replace(forward, name=f"backward-{forward.name}", group="backward", backward=True)


WORKLOADS = (
    *_FORWARD,
    *_PACKED,
    *(replace(packed, name=f"{packed.name}-causal", causal=True) for packed in _PACKED),
    *(
        replace(decode, name=f"paged{size}-{decode.name}", group="paged", page_size=size)
        for size, decode in itertools.product((16, 256), _FORWARD)
        if decode.group == "decode"
    ),
    *_backward_of(_FORWARD),
)

NEARBY_WORKLOADS = (*_NEARBY, *_backward_of(_NEARBY))

"""The shapes that the benchmark runs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from flash_attn_rocm._cli.bench import synthetic
from flash_attn_rocm._manifest import MASK_BLOCK
from flash_attn_rocm._reference.case import Case, Device, Options, Tensors

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
MASKS = {"padding": ("padded_end", "111k"), "bias": ("normal", "11qk")}


@dataclass(frozen=True, kw_only=True)
class Workload(Case):
    """A case, and the way to time it.

    The rivals get only `causal` and the mask. So `causal` needs queries == keys, where SDPA's alignment is ours.
    """

    group: str
    dtype: torch.dtype
    backward: bool = False  # Time the backward pass alone.
    lengths: tuple[int, ...] = ()  # Cuts the batch's tokens into these sequences instead. Only with queries == keys.
    page_size: int = 0
    block_density: float = 0.0  # Of a random block_mask for each head. Only with queries == keys.
    keep: float = 0.0  # Time sparse_attn_func.
    int8: bool = False  # Time int8_attn_func, or that option of sparse_attn_func.
    grid: tuple[int, ...] = ()  # The frames, rows and columns of synthetic video, in place of normal data.

    @property
    def stands_apart(self) -> bool:
        """It shows what skipping or rounding gains over our plain call, so it enters no mean over rivals."""
        return self.group in ("masks", "sparse", "int8")

    @property
    def is_approximate(self) -> bool:
        return self.int8 or self.keep > 0

    @property
    def scores(self) -> float:
        per_head = sum(length**2 for length in self.lengths) or self.batch * self.queries * self.keys
        return self.heads * per_head / (2 if self.causal else 1)

    @property
    def flops(self) -> float:
        """Two matrix products forward, and five backward. What a mask or `keep` skips counts too."""
        return (10 if self.backward else 4) * self.scores * self.head_size

    @property
    def bytes_moved(self) -> int:
        """Each of q, k, v and the output, once."""
        q, k, v = map(math.prod, self.shapes)
        return (2 * q + k + v) * self.dtype.itemsize

    def as_dense(self) -> "Workload":
        return replace(self, lengths=())

    def inputs_on(self, device: torch.device) -> tuple[Tensors, Options]:
        return self.inputs(self.dtype, device, drawn_on=device)

    def draw_values(self, dtype: torch.dtype, generator: torch.Generator) -> Iterable[torch.Tensor]:
        if self.grid:
            return synthetic.video(self.grid, self.shapes[0], generator)
        return super().draw_values(dtype, generator)

    def draw_options(self, batch: int, dtype: torch.dtype, device: Device, generator: torch.Generator) -> Options:
        options = super().draw_options(batch, dtype, device, generator)
        if self.block_density:
            blocks = math.ceil(self.keys / MASK_BLOCK)
            mask = synthetic.block_mask((batch, self.heads, blocks, blocks), self.block_density, generator)
            options["block_mask"] = mask.to(device)
        return options

    def draw_mask(
        self, contents: str, axes: str, dtype: torch.dtype, device: Device, generator: torch.Generator
    ) -> torch.Tensor:
        mask = synthetic.boolean_mask(contents, self.queries, self.keys, device)
        if mask is None:
            return super().draw_mask(contents, axes, dtype, device, generator)
        return mask.expand(self.mask_shape(axes)).contiguous()


def _llm(batch: int, key_heads: int, queries: int) -> Workload:
    name, group = f"llm-b{batch}-hk{key_heads}-q{queries}", "decode" if queries == 1 else "prefill"
    return Workload(name, queries, 4096, 128, batch, 32, key_heads, group=group, dtype=BF16)


def video(name: str, grid: tuple[int, int, int], heads: int) -> Workload:
    tokens = math.prod(grid)
    return Workload(name, tokens, tokens, 128, 1, heads, heads, group="sparse", dtype=BF16, keep=0.15, grid=grid)


def _masks(suffix: str, batch: int, heads: int, tokens: int) -> Iterator[Workload]:
    for name, mask in {
        "none": None,
        "triangle": ("lower_triangle", "11qk"),
        "diagonal": ("four_diagonal_blocks", "11qk"),
        "padding": ("first_half", "b11k"),
        "bias": MASKS["bias"],
    }.items():
        yield Workload(f"masks-{name}{suffix}", tokens, tokens, 128, batch, heads, group="masks", dtype=BF16, mask=mask)


# The numbers are queries, keys, head size, batch, heads and key heads.
_FORWARD = (
    *(_llm(batch, key_heads, 1) for batch, key_heads in itertools.product((1, 4), (32, 8))),
    *itertools.starmap(_llm, itertools.product((1, 4), (32, 8), (512, 2048))),
    Workload("sd15-self-64", 4096, 4096, 40, 2, 8, 8, group="diffusion", dtype=FP16),
    Workload("sd15-self-32", 1024, 1024, 80, 2, 8, 8, group="diffusion", dtype=FP16),
    Workload("sd15-self-16", 256, 256, 160, 2, 8, 8, group="diffusion", dtype=FP16),
    Workload("sdxl-self-64", 4096, 4096, 64, 2, 10, 10, group="diffusion", dtype=FP16),
    Workload("sdxl-self-32", 1024, 1024, 64, 2, 20, 20, group="diffusion", dtype=FP16),
    Workload("sdxl-cross", 1024, 77, 64, 2, 20, 20, group="diffusion", dtype=FP16),
    Workload("flux-1024", 4608, 4608, 128, 1, 24, 24, group="diffusion", dtype=BF16),
    Workload("wan-480p", 32760, 32760, 128, 1, 12, 12, group="diffusion", dtype=BF16),
    Workload("causal-4k", 4096, 4096, 128, 2, 32, 8, group="causal", dtype=BF16, causal=True),
    Workload("causal-8k-d64", 8192, 8192, 64, 2, 16, 16, group="causal", dtype=FP16, causal=True),
    Workload("causal-4k-d256", 4096, 4096, 256, 2, 8, 8, group="causal", dtype=BF16, causal=True),
    Workload("flux-1024-padding", 4608, 4608, 128, 1, 24, 24, group="masked", dtype=BF16, mask=MASKS["padding"]),
    Workload("flux-1024-bias", 4608, 4608, 128, 1, 24, 24, group="masked", dtype=BF16, mask=MASKS["bias"]),
    Workload("vae-1024", 16384, 16384, 512, 1, 1, 1, group="wide", dtype=BF16),
    Workload("flux-1024-fp32", 4608, 4608, 128, 1, 24, 24, group="fp32", dtype=FP32),
    Workload("vae-1024-fp32", 16384, 16384, 512, 1, 1, 1, group="fp32", dtype=FP32),
)

# Each has the tokens of its dense batch, and its FLOPs within 1%.
_LONG = (1137, 375, 2085, 4039, 1574, 807, 2171, 517, 245, 659, 1295, 778, 702)
_SHORT: tuple[int, ...] = (85, 141, 241, 112, 233, 154, 418, 289, 209, 976, 141, 655, 942)
_SHORT += (132, 182, 105, 207, 153, 78, 278, 762, 374, 384, 310, 155, 476)
_PACKED = (
    Workload("varlen-long", 2048, 2048, 128, 8, 32, 8, group="varlen", dtype=BF16, lengths=_LONG),
    Workload("varlen-short", 512, 512, 64, 16, 32, 32, group="varlen", dtype=FP16, lengths=_SHORT),
)

# Odd lengths and other head counts, which show whether a speed holds between the round numbers.
_NEARBY = (
    Workload("llm-h28-q1", 1, 3001, 128, 1, 28, 4, group="decode", dtype=BF16),
    Workload("llm-h40-q1", 1, 5003, 128, 2, 40, 8, group="decode", dtype=BF16),
    Workload("llm-h16-q1", 1, 2049, 128, 3, 16, 16, group="decode", dtype=BF16),
    Workload("llm-h64-q1", 1, 8191, 128, 6, 64, 8, group="decode", dtype=BF16),
    Workload("llm-b19-q1", 1, 1537, 128, 19, 32, 8, group="decode", dtype=BF16),
    Workload("llm-d64-q1", 1, 6007, 64, 5, 32, 8, group="decode", dtype=FP16),
    Workload("llm-h28", 777, 3001, 128, 1, 28, 4, group="prefill", dtype=BF16),
    Workload("llm-h40", 1500, 5003, 128, 2, 40, 8, group="prefill", dtype=BF16),
    Workload("llm-h16", 1023, 2049, 128, 3, 16, 16, group="prefill", dtype=BF16),
    Workload("llm-h64", 2500, 8191, 128, 1, 64, 8, group="prefill", dtype=BF16),
    Workload("sd15-self-72", 5184, 5184, 40, 2, 8, 8, group="diffusion", dtype=FP16),
    Workload("sd15-self-36", 1296, 1296, 80, 2, 8, 8, group="diffusion", dtype=FP16),
    Workload("sdxl-self-76x52", 3952, 3952, 64, 2, 10, 10, group="diffusion", dtype=FP16),
    Workload("sdxl-self-38x26", 988, 988, 64, 2, 20, 20, group="diffusion", dtype=FP16),
    Workload("sdxl-cross-154", 988, 154, 64, 2, 20, 20, group="diffusion", dtype=FP16),
    Workload("flux-odd", 4429, 4429, 128, 1, 24, 24, group="diffusion", dtype=BF16),
    Workload("causal-h28", 3001, 3001, 128, 1, 28, 4, group="causal", dtype=BF16, causal=True),
    Workload("causal-h40", 1777, 1777, 128, 3, 40, 8, group="causal", dtype=BF16, causal=True),
    Workload("causal-d64", 6007, 6007, 64, 2, 12, 12, group="causal", dtype=FP16, causal=True),
    Workload("causal-d256", 3333, 3333, 256, 2, 8, 8, group="causal", dtype=BF16, causal=True),
)


def _backward_of(workloads: tuple[Workload, ...]) -> Iterator[Workload]:
    for forward in workloads:
        if forward.group in ("prefill", "diffusion", "causal"):
            yield replace(forward, name=f"backward-{forward.name}", group="backward", backward=True)


def _in_8_bits(*workloads: Workload) -> Iterator[Workload]:
    return (replace(exact, name=f"int8-{exact.name}", group="int8", int8=True) for exact in workloads)


def _named(workloads: Iterable[Workload], names: str) -> Iterator[Workload]:
    return (workload for workload in workloads if workload.name in names.split())


VIDEO_480P = video("sparse-32k", (21, 30, 52), 12)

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
    *_masks("", 2, 16, 6000),
    Workload("masks-blocks", 32760, 32760, 128, 1, 12, group="masks", dtype=BF16, block_density=0.15),
    video("sparse-16k", (16, 32, 32), 24),
    VIDEO_480P,
    video("sparse-75k", (21, 45, 80), 8),
    *_in_8_bits(
        *_named(_FORWARD, "sdxl-self-64 flux-1024"),
        Workload("image-6921", 6921, 6921, 128, 1, 24, 24, group="", dtype=BF16),
        *_named(_FORWARD, "wan-480p"),
        VIDEO_480P,
    ),
)

# These run in place of a group whose shapes are all too large, as on the CPU.
SMALL_WORKLOADS = (
    *_masks("-small", 1, 2, 3000),
    Workload("masks-blocks-small", 4096, 4096, 128, 1, 2, group="masks", dtype=BF16, block_density=0.15),
    video("sparse-small", (9, 32, 32), 1),
    *_in_8_bits(Workload("small", 4096, 4096, 128, 1, 4, group="", dtype=BF16), video("sparse-small", (9, 32, 32), 1)),
)

NEARBY_WORKLOADS = (
    *_NEARBY,
    *_backward_of(_NEARBY),
    *_in_8_bits(*_named(_NEARBY, "llm-h64 sdxl-self-76x52 flux-odd causal-d64")),
)

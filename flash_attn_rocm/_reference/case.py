"""The description of a problem, and its inputs. The tests, `doctor` and `bench` each extend it, and list their own."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from flash_attn_rocm._manifest import MASK_BLOCK

Device = torch.device | str
Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # q, k and v as [batch, tokens, heads, channels].
Options = dict[str, Any]  # Keyword arguments of flash_attn_func, and of the reference.

_PADDED_KEYS = 50


@dataclass(frozen=True)
class Case:
    name: str  # It seeds the values.
    queries: int
    keys: int
    head_size: int = 64
    batch: int = 1
    heads: int = 1
    key_heads: int | None = None  # None for `heads`.
    value_head_size: int | None = None  # None for `head_size`.
    mask: tuple[str, str] | None = None  # Its contents and its axes; see `draw_mask`.
    blocks: str | None = None  # The axes of a block mask, as for `mask_shape`.
    alibi: Literal["shared", "per_batch"] | None = None
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    dropout_p: float = 0.0
    sinks: tuple[float, ...] = ()  # The heads take them in turn.

    def __str__(self) -> str:
        return self.name

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of q, k and v."""
        key_rows = (self.batch, self.keys, self.key_heads or self.heads)
        q_shape = (self.batch, self.queries, self.heads, self.head_size)
        return q_shape, (*key_rows, self.head_size), (*key_rows, self.value_head_size or self.head_size)

    def inputs(self, dtype: torch.dtype, device: Device = "cpu", drawn_on: Device = "cpu") -> tuple[Tensors, Options]:
        """The values depend on `drawn_on`, not on `device`. Large ones are drawn much faster on a GPU."""
        generator = self.generator(device=drawn_on)
        q, k, v = (x.to(device, dtype) for x in self.draw_values(dtype, generator))
        return (q, k, v), self.draw_options(self.batch, dtype, device, generator)

    def generator(self, purpose: str = "", device: Device = "cpu") -> torch.Generator:
        return torch.Generator(device).manual_seed(zlib.crc32((self.name + purpose).encode()))

    def draw_values(self, dtype: torch.dtype, generator: torch.Generator) -> Iterable[torch.Tensor]:
        """q, k and v in fp32, within the range of `dtype`. They come one at a time, to spare a small GPU's memory."""
        return (torch.randn(shape, generator=generator, device=generator.device) for shape in self.shapes)

    def draw_options(self, batch: int, dtype: torch.dtype, device: Device, generator: torch.Generator) -> Options:
        """With dropout there is also `dropout_seed`, the two words that flash_attn_func would draw."""
        source: dict[str, Any] = {"generator": generator, "device": generator.device}
        options = {name: getattr(self, name) for name in ("softmax_scale", "causal", "window_size", "softcap")}
        if self.alibi:
            shape = (batch, self.heads) if self.alibi == "per_batch" else (self.heads,)
            options["alibi_slopes"] = (0.3 * torch.rand(shape, **source)).to(device)
        if self.sinks:
            options["sinks"] = torch.tensor((self.sinks * self.heads)[: self.heads], dtype=torch.float32, device=device)
        if self.mask:
            options["attn_mask"] = self.draw_mask(*self.mask, dtype, device, generator)
        if self.blocks is not None:
            draws = torch.rand(self.mask_shape(self.blocks, MASK_BLOCK), **source)
            options["block_mask"] = (draws <= draws.median(-1, keepdim=True).values).to(device)
        if self.dropout_p:
            seed = torch.randint(-(2**63), 2**63 - 1, (2,), **source)
            options |= {"dropout_p": self.dropout_p, "dropout_seed": seed.to(device)}
        return options

    def mask_shape(self, axes: str, tokens: int = 1) -> list[int]:
        """Axes are letters of "bhqk", with "1" for a broadcast one. An element stands for so many `tokens`."""
        sizes = {
            "b": self.batch,
            "h": self.heads,
            "q": -(-self.queries // tokens),
            "k": -(-self.keys // tokens),
            "1": 1,
        }
        return [sizes[axis] for axis in axes]

    def draw_mask(
        self, contents: str, axes: str, dtype: torch.dtype, device: Device, generator: torch.Generator
    ) -> torch.Tensor:
        shape = self.mask_shape(axes)
        match contents:
            case "most_keys":
                return (torch.rand(shape, generator=generator, device=generator.device) < 0.7).to(device)
            case "normal":
                return torch.randn(shape, generator=generator, device=generator.device).to(device, dtype)
            case "padded_end":  # Hides the last few keys as ComfyUI's models do.
                padding = torch.zeros(shape, dtype=dtype, device=generator.device)
                padding[..., -_PADDED_KEYS:] = torch.finfo(dtype).min
                return padding.to(device)
        raise ValueError(f"{self.name}: no mask has the contents {contents!r}")

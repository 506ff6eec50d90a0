"""Seeded inputs with the structure that masks and sparse attention exploit."""

import math
from collections.abc import Iterator, Sequence

import torch

_WAVES = 16  # The rank of a head's field.
_CYCLES = 1.0  # The spread of the waves' frequencies, along each whole axis of the grid.
_FIELD, _NOISE = 0.9, 0.5  # Standard deviations in each channel.


def video(grid: Sequence[int], shape: Sequence[int], generator: torch.Generator) -> Iterator[torch.Tensor]:
    """Yield q, k and v of one `shape`: each head's smooth, low-rank field over the grid of tokens, plus noise.

    q and k share their field, so a token attends most to those that are near it, and to distant ones that are alike.
    """
    batch, _, heads, size = shape
    device = generator.device

    def normal(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, generator=generator, device=device)

    places = torch.cartesian_prod(*(torch.arange(side, device=device) / side for side in grid))
    cycles = _CYCLES * torch.einsum("na,bhaw->bnhw", places, normal(batch, heads, len(grid), _WAVES))
    waves = torch.cos(2 * math.pi * (cycles + normal(batch, 1, heads, _WAVES)))
    of_keys, of_values = (_FIELD * math.sqrt(2 / _WAVES) * normal(heads, _WAVES, size) for _ in range(2))
    for channels in (of_keys, of_keys, of_values):
        yield normal(*shape).mul_(_NOISE).add_(torch.einsum("bnhw,hwc->bnhc", waves, channels))


def boolean_mask(contents: str, queries: int, keys: int, device: torch.device | str) -> torch.Tensor | None:
    """Return [queries or 1, keys], or None for contents that are not drawn here."""
    rows, columns = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)[None]
    match contents:
        case "lower_triangle":
            return columns <= rows
        case "four_diagonal_blocks":
            return 4 * columns // keys == 4 * rows // queries
        case "first_half":
            return columns < keys // 2
    return None


def block_mask(shape: Sequence[int], density: float, generator: torch.Generator) -> torch.Tensor:
    """Keeps the diagonal of the last two axes, so that no row is empty, and others at random up to the density."""
    blocks = shape[-1]
    chance = (density * blocks - 1) / max(1, blocks - 1)
    kept = torch.rand(tuple(shape), generator=generator, device=generator.device) < chance
    kept.diagonal(dim1=-2, dim2=-1).fill_(True)
    return kept

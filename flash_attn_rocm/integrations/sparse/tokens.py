"""Which tokens of a sequence are being generated. All others are conditioning, and are protected."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Generated:
    """One stretch of `count` tokens. At most one of `before` and `after` says how many others are on that side."""

    count: int
    before: int | None = None
    after: int | None = None

    def within(self, total: int) -> range | None:
        """Return tokens that are surely generated, or None if a sequence of that length cannot hold them."""
        others = total - self.count
        if others < (self.before or self.after or 0):
            return None
        if self.before is not None:
            return range(self.before, self.before + self.count)
        if self.after is not None:
            return range(others - self.after, total - self.after)
        return range(others, self.count)  # The others may lie at either end.


def patch_of(spatial: Any, temporal: Any = None) -> tuple[int, ...] | None:
    """Return a patch's frames, height and width, from the ways in which models state them."""
    if isinstance(spatial, int):
        return (temporal if isinstance(temporal, int) else 1, spatial, spatial)
    return (1, 1, *spatial)[-3:] if isinstance(spatial, (tuple, list)) else None


def count_patches(extents: Sequence[int], patch: Sequence[int]) -> int:
    """`extents` end in height and width."""
    return math.prod(-(-extent // side) for extent, side in zip(reversed(extents), reversed(patch), strict=False))

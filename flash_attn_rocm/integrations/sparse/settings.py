"""What a user chooses. Saved workflows hold the presets' names."""

import dataclasses

from flash_attn_rocm._functions import checks
from flash_attn_rocm._machine import variables


@dataclasses.dataclass(frozen=True)
class Preset:
    keep: float  # 1 skips nothing.
    int8: bool

    @property
    def is_sparse(self) -> bool:
        return self.keep < 1

    def __str__(self) -> str:
        return (
            f"keeps {self.keep:.0%} of the keys" if self.is_sparse else "keeps all keys"
        ) + ", in 8 bits" * self.int8


PRESETS = {
    "8-bit": Preset(keep=1, int8=True),
    "accurate": Preset(keep=0.3, int8=False),
    "balanced": Preset(keep=0.15, int8=True),
    "fast": Preset(keep=0.1, int8=True),
}
DEFAULT_QUALITY, DEFAULT_DENSE_START = "balanced", 0.2


def checked_quality(quality: object) -> str:
    name = variables.word(quality) if isinstance(quality, str) else None
    if name is None or name not in PRESETS:
        raise ValueError(f"quality is {quality!r}; it must be one of {', '.join(map(repr, PRESETS))}")
    return name


class Settings:
    def __init__(self, quality: str, dense_start: float) -> None:
        self.quality = checked_quality(quality)
        self.preset = PRESETS[self.quality]
        self.dense_start = checks.finite_float("dense_start", dense_start)
        if not 0 <= self.dense_start <= 1:
            raise ValueError(f"dense_start is {dense_start}; it must be a share of sampling from 0 to 1, such as 0.2")

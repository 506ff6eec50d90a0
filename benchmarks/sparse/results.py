"""What a run measures, and its JSON. Errors are relative L2, as fractions."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class PictureError:
    picture: str
    keep: float
    layers: list[float]
    exact_layers: int  # Those on which sparse_attn_func ran exact attention, so that they say nothing of its error.

    @property
    def mean(self) -> float:
        return statistics.fmean(self.layers)

    @property
    def worst(self) -> float:
        return max(self.layers)


@dataclass(frozen=True)
class Errors:
    data: str  # What the layers are.
    device: str
    rows: list[PictureError]


@dataclass(frozen=True)
class Speed:
    keep: float
    speed: float  # Exact attention's time over this call's.
    ran_exact: bool


@dataclass(frozen=True)
class Speeds:
    data: str  # The shape and its contents.
    device: str
    exact_ms: float
    own_loop_ms: float | None  # Exact attention in the GPU's own loop, if it has one. The rest ran the shared loop.
    rows: list[Speed]


@dataclass(frozen=True)
class Results:
    errors: Errors | None = None
    speeds: Speeds | None = None


@dataclass(frozen=True)
class Peer:
    name: str
    speed: float
    error: float
    source: str

    def __post_init__(self) -> None:
        if not (self.speed > 0 and 0 < self.error <= 1):
            raise ValueError(f"{self.name} needs a speed above 0, and an error that is a fraction, such as 0.17")


def write(path: Path, results: Results) -> None:
    """Each picture also gets its mean and its worst layer, for other readers."""
    fields = asdict(results)
    if results.errors:
        fields["errors"]["rows"] = [asdict(x) | {"mean": x.mean, "worst": x.worst} for x in results.errors.rows]
    path.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")


def read(paths: Iterable[Path]) -> Results:
    """Join some runs: the errors of the last one that has any, and likewise the speeds."""
    errors = speeds = None
    for path in paths:
        try:
            fields = _load(path)
            if part := fields["errors"]:
                rows = [PictureError(x["picture"], x["keep"], x["layers"], x["exact_layers"]) for x in part["rows"]]
                errors = Errors(**part | {"rows": rows})
            if part := fields["speeds"]:
                speeds = Speeds(**part | {"rows": [Speed(**x) for x in part["rows"]]})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not the result of a measurement: {error!r}") from None
    return Results(errors, speeds)


def read_peers(path: Path) -> list[Peer]:
    try:
        return [Peer(**fields) for fields in _load(path)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} must list objects with name, speed, error and source: {error}") from None


def _load(path: Path) -> Any:
    return json.loads(path.read_bytes())

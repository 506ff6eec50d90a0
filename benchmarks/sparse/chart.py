"""Error against speed, as an SVG in the style of `bench`'s."""

import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.sparse.results import Errors, Peer, Speeds
from benchmarks.sparse.tables import describe_speeds
from flash_attn_rocm._cli.bench import svg

_MEAN, _WORST, _PEER = "#0072b2", "#56b4e9", "#d55e00"  # Of Okabe and Ito's colours.
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 720, 76, 396
_LINE, _LINE_LETTERS = 16, 112  # Of the caption.
_ERROR_TICKS = [step * 10.0**power for power in range(-9, 3) for step in (1, 2, 5)]
_CENTRED, _SMALL = 'text-anchor="middle"', 'font-size="11"'


class _Point(NamedTuple):
    keep: float
    speed: float
    mean: float  # Over layers, and then over pictures.
    worst: float  # Of any layer in any picture.


class _Axes:
    """Speed is linear from 0, and error logarithmic."""

    def __init__(self, speeds: Sequence[float], errors: Sequence[float]) -> None:
        self._fastest = math.ceil(1.1 * max(speeds))  # With room for a label.
        self._least = max(tick for tick in _ERROR_TICKS if tick <= min(errors) / 1.15)
        self._most = min(tick for tick in _ERROR_TICKS if tick >= max(errors) * 1.15)

    def place(self, speed: float, error: float) -> tuple[float, float]:
        height = math.log(error / self._least) / math.log(self._most / self._least)
        return _LEFT + (_RIGHT - _LEFT) * speed / self._fastest, _BOTTOM - (_BOTTOM - _TOP) * height

    def grid(self) -> Iterator[str]:
        for error in (tick for tick in _ERROR_TICKS if self._least <= tick <= self._most):
            _, y = self.place(0, error)
            yield svg.box(_LEFT, y - 0.5, _RIGHT - _LEFT, 1, "#ddd")
            yield svg.text(_LEFT - 6, y + 4, f"{100 * error:g}%", 'text-anchor="end"')
        for speed in sorted({1, *range(0, self._fastest + 1, math.ceil(self._fastest / 16))}):
            x, _ = self.place(speed, self._least)
            yield svg.box(x - 0.5, _TOP, 1, _BOTTOM - _TOP, "#222" if speed == 1 else "#ddd")
            yield svg.text(x, _BOTTOM + 16, f"{speed}x", _CENTRED)
        yield svg.text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, "Speed over our exact attention", _CENTRED)
        x, y = svg.MARGIN + 6, (_TOP + _BOTTOM) / 2
        yield svg.text(x, y, "Relative L2 error", f'{_CENTRED} transform="rotate(-90 {x} {y})"')


def draw(errors: Errors, speeds: Speeds, peers: Sequence[Peer] = ()) -> str:
    points = list(_points(errors, speeds))
    if not points:
        raise ValueError("no keep has both an error and a speed from calls that ran sparse")
    means, worsts = [(x.speed, x.mean) for x in points], [(x.speed, x.worst) for x in points]
    everything = [*means, *worsts, *((peer.speed, peer.error) for peer in peers)]
    axes = _Axes([speed for speed, _ in everything], [error for _, error in everything])

    shapes = [svg.title("Sparse attention: error against speed"), *_legend(bool(peers)), *axes.grid()]
    for series, colour in ((worsts, _WORST), (means, _MEAN)):
        shapes += _curve([axes.place(*point) for point in series], colour)
    for point in points:
        x, y = axes.place(point.speed, point.mean)
        shapes.append(svg.text(x + 5, y + 15, f"keep {point.keep:g}", _SMALL))
    for peer in peers:
        x, y = axes.place(peer.speed, peer.error)
        side = "start" if x < _LEFT + 100 else "end" if x > _RIGHT - 100 else "middle"
        shapes += [_dot(x, y, _PEER), svg.text(x, y - 9, peer.name, f'{_SMALL} text-anchor="{side}"')]

    lines = [line for words in _caption(errors, speeds, peers, points) for line in textwrap.wrap(words, _LINE_LETTERS)]
    top = _BOTTOM + 60
    shapes += (svg.text(svg.MARGIN, top + _LINE * place, line) for place, line in enumerate(lines))
    return svg.document(top + _LINE * len(lines), shapes)


def _points(errors: Errors, speeds: Speeds) -> Iterator[_Point]:
    """A call that ran exact has no error, which must not stand beside the speed of one that ran sparse."""
    for timed in sorted(speeds.rows, key=lambda row: row.keep):
        rows = [row for row in errors.rows if row.keep == timed.keep]
        if rows and not timed.ran_exact and not any(row.exact_layers for row in rows):
            mean = statistics.fmean(row.mean for row in rows)
            if mean > _ERROR_TICKS[1]:
                yield _Point(timed.keep, timed.speed, mean, max(row.worst for row in rows))


def _caption(errors: Errors, speeds: Speeds, peers: Sequence[Peer], points: Sequence[_Point]) -> Iterator[str]:
    pictures = ", ".join(dict.fromkeys(row.picture for row in errors.rows))
    yield f"Error: {errors.data}; {errors.device}. Pictures: {pictures}."
    yield f"Speed, with all stages counted: {describe_speeds(speeds)}"
    keeps = {row.keep for row in errors.rows} | {row.keep for row in speeds.rows}
    if missing := ", ".join(f"{keep:g}" for keep in sorted(keeps - {point.keep for point in points})):
        yield f"Left out, as they ran exact or lack a measurement: keep {missing}."
    for source in dict.fromkeys(peer.source for peer in peers):
        yield f"{', '.join(peer.name for peer in peers if peer.source == source)}: {source}"


def _legend(has_peers: bool) -> Iterator[str]:
    entries = [(_MEAN, "Mean over layers and pictures"), (_WORST, "Worst layer of any picture"), (_PEER, "Others")]
    for place, (colour, words) in enumerate(entries[: 2 + has_peers]):
        yield svg.box(svg.MARGIN + 230 * place, 44, 12, 12, colour)
        yield svg.text(svg.MARGIN + 230 * place + 17, 54, words)


def _curve(places: Sequence[tuple[float, float]], colour: str) -> Iterator[str]:
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    yield f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>'
    yield from (_dot(x, y, colour) for x, y in places)


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>'

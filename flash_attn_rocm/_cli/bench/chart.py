"""The benchmark's summary as a plain SVG. It has a background of its own, so it reads on light and dark pages."""

import math
import statistics
from collections.abc import Iterator
from html import escape

from flash_attn_rocm._cli.bench.report import Ratios

# Okabe and Ito's colours and a grey, which the colour-blind can tell apart. Our own other calls are no rivals.
_COLOURS = {
    "sdpa-flash": "#0072b2",
    "sdpa-cudnn": "#e69f00",
    "sdpa-efficient": "#009e73",
    "sdpa-math": "#cc79a7",
    "flash_attn": "#56b4e9",
    "aiter": "#d55e00",
    "comfy-kitchen": "#f0e442",
    "sageattention": "#000",
    "sliced": "#999",
}
_UNFUSED = ("sdpa-math", "sliced")
_WIDTH, _MARGIN, _PLOT_LEFT, _PLOT_RIGHT = 760, 20, 190, 700
_BAR, _GAP = 14, 12
_LEGEND_TOP, _LEGEND_LINE, _LEGEND_COLUMNS = 101, 18, 6


def draw(ratios: Ratios, hardware: str, software: str) -> str:
    """Each bar runs from 1 to a group's geometric mean against a rival, on a logarithmic axis."""
    means = {group: _means(by_rival) for group, by_rival in ratios.items()}
    means = {group: bars for group, bars in means.items() if bars}
    octaves = [math.log2(mean) for bars in means.values() for mean in bars.values()]
    lowest, highest = math.floor(min([-1, *octaves])), math.ceil(max([1, *octaves]))

    def x_of(ratio: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    names = [name for name in _COLOURS if any(name in bars for bars in means.values())]
    top = _LEGEND_TOP + _LEGEND_LINE * math.ceil(len(names) / _LEGEND_COLUMNS) + 7
    bottom = top + _GAP + sum(len(bars) * _BAR + _GAP for bars in means.values())
    shapes = [
        _text(_MARGIN, 30, "Speed of flash_attn_rocm over each rival", 'font-size="16" font-weight="bold"'),
        _text(_MARGIN, 50, hardware),
        _text(_MARGIN, 68, software),
        _text(_MARGIN, 86, "Geometric mean over each group of shapes. Above 1x, flash_attn_rocm is faster."),
        *_legend(names),
    ]
    for octave in range(lowest, highest + 1):
        x = x_of(2.0**octave)
        shapes.append(_box(x - 0.5, top, 1, bottom - top, "#ddd" if octave else "#222"))
        shapes.append(_text(x, bottom + 16, f"{2.0**octave:g}x", 'text-anchor="middle"'))
    y = top + _GAP
    for group, bars in means.items():
        shapes.append(_text(_MARGIN, y + len(bars) * _BAR / 2 + 3, group))
        for name, mean in bars.items():
            start, end = sorted((x_of(1), x_of(mean)))
            label_x, anchor = (end + 4, "start") if mean >= 1 else (start - 4, "end")
            shapes.append(_box(start, y, max(end - start, 1), _BAR - 2, _COLOURS[name]))
            shapes.append(_text(label_x, y + 10, f"{mean:.2f}", f'font-size="11" text-anchor="{anchor}"'))
            y += _BAR
        y += _GAP

    height = bottom + 30
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([start_tag, _box(0, 0, _WIDTH, height, "#fff"), *shapes, "</svg>\n"])


def _means(by_rival: dict[str, list[float]]) -> dict[str, float]:
    """Unfused attention would stretch the axis, so it shows only where there is no other rival."""
    names = [name for name in _COLOURS if by_rival.get(name)]
    fused = [name for name in names if name not in _UNFUSED]
    return {name: statistics.geometric_mean(by_rival[name]) for name in fused or names}


def _legend(names: list[str]) -> Iterator[str]:
    for place, name in enumerate(names):
        line, column = divmod(place, _LEGEND_COLUMNS)
        x, y = _MARGIN + 120 * column, _LEGEND_TOP + _LEGEND_LINE * line
        yield _box(x, y, 12, 12, _COLOURS[name])
        yield _text(x + 17, y + 10, name)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'

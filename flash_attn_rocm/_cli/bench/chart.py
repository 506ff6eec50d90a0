"""The benchmark's summary as a plain SVG."""

import math
import statistics
from collections.abc import Iterator

from flash_attn_rocm._cli.bench import svg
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
_PLOT_LEFT, _PLOT_RIGHT = 190, 700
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
        svg.title("Speed of flash_attn_rocm over each rival"),
        svg.text(svg.MARGIN, 50, hardware),
        svg.text(svg.MARGIN, 68, software),
        svg.text(svg.MARGIN, 86, "Geometric mean over each group of shapes. Above 1x, flash_attn_rocm is faster."),
        *_legend(names),
    ]
    for octave in range(lowest, highest + 1):
        x = x_of(2.0**octave)
        shapes.append(svg.box(x - 0.5, top, 1, bottom - top, "#ddd" if octave else "#222"))
        shapes.append(svg.text(x, bottom + 16, f"{2.0**octave:g}x", 'text-anchor="middle"'))
    y = top + _GAP
    for group, bars in means.items():
        shapes.append(svg.text(svg.MARGIN, y + len(bars) * _BAR / 2 + 3, group))
        for name, mean in bars.items():
            start, end = sorted((x_of(1), x_of(mean)))
            label_x, anchor = (end + 4, "start") if mean >= 1 else (start - 4, "end")
            shapes.append(svg.box(start, y, max(end - start, 1), _BAR - 2, _COLOURS[name]))
            shapes.append(svg.text(label_x, y + 10, f"{mean:.2f}", f'font-size="11" text-anchor="{anchor}"'))
            y += _BAR
        y += _GAP

    return svg.document(bottom + 30, shapes)


def _means(by_rival: dict[str, list[float]]) -> dict[str, float]:
    """Unfused attention would stretch the axis, so it shows only where there is no other rival."""
    names = [name for name in _COLOURS if by_rival.get(name)]
    fused = [name for name in names if name not in _UNFUSED]
    return {name: statistics.geometric_mean(by_rival[name]) for name in fused or names}


def _legend(names: list[str]) -> Iterator[str]:
    for place, name in enumerate(names):
        line, column = divmod(place, _LEGEND_COLUMNS)
        x, y = svg.MARGIN + 120 * column, _LEGEND_TOP + _LEGEND_LINE * line
        yield svg.box(x, y, 12, 12, _COLOURS[name])
        yield svg.text(x + 17, y + 10, name)

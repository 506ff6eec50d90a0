"""The shapes of our charts. A chart has a background of its own, so it reads on light and dark pages."""

from collections.abc import Iterable
from html import escape

WIDTH, MARGIN = 760, 20


def document(height: int, shapes: Iterable[str]) -> str:
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([start_tag, box(0, 0, WIDTH, height, "#fff"), *shapes, "</svg>\n"])


def title(words: str) -> str:
    return text(MARGIN, 30, words, 'font-size="16" font-weight="bold"')


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'

"""How the commands print. `doctor` uses it, so it must not import torch."""

import shutil
import sys
from collections.abc import Sequence

_BAR_WIDTH = 20


class ProgressBar:
    """One line on stderr, if that is a terminal."""

    def __init__(self) -> None:
        self._width = shutil.get_terminal_size().columns - 1 if sys.stderr.isatty() else 0

    def show(self, label: str, done: int, total: int) -> None:
        self._draw(f"[{'#' * (_BAR_WIDTH * done // total):-<{_BAR_WIDTH}}] {label}")

    @property
    def is_visible(self) -> bool:
        return self._width > 0

    def close(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if self.is_visible:
            print(f"{line:{self._width}.{self._width}}", end="\r", file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Print, even where Windows' code page lacks a letter of some path."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def table(*rows: Sequence[str]) -> str:
    """The first row is the heading. The first column is aligned to the left, and the others to the right."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

"""The build step between compiler and assembler, for targets with a hardware fault that a compiler may not know.

It starts anew for each code object, so it imports little.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from build_tools import ROOT, BuildError, clauses, packed_fp32
from build_tools.vopd import repair as dual_issue

# By the start of the names of the targets that need each.
_REPAIRS: dict[str, Callable[[str], str]] = {
    "gfx9": clauses.repair,
    "gfx950": packed_fp32.repair,
    "gfx110": dual_issue.repair,
    "gfx115": partial(dual_issue.repair, pads_transcendentals=False),
}


def repairs_of(target: str) -> list[Callable[[str], str]]:
    return [repair for start, repair in _REPAIRS.items() if target.startswith(start)]


def source_files() -> list[Path]:
    """Those that decide what a repair writes."""
    folder = ROOT / "build_tools"
    return [
        *(folder / f"{name}.py" for name in ("repairs", "clauses", "packed_fp32")),
        *sorted(folder.glob("vopd/*.py")),
    ]


def main(target: str, source: str, output: str) -> None:
    assembly = Path(source).read_text(encoding="utf-8", errors="surrogateescape")
    try:
        for repair in repairs_of(target):
            assembly = repair(assembly)
    except BuildError as error:
        sys.exit(f"{source}: error: {error}")
    Path(output).write_text(assembly, encoding="utf-8", errors="surrogateescape")

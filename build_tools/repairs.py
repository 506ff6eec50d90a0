"""The build step between compiler and assembler, for targets with a hardware fault that a compiler may not know.

It starts anew for each code object, so it imports little. targets.py says which target needs which repair.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from build_tools import ROOT, BuildError, packed_fp32
from build_tools.vopd import repair as dual_issue

REPAIRS: dict[str, Callable[[str], str]] = {"dual_issue": dual_issue.repair, "packed_fp32": packed_fp32.repair}


def source_files() -> list[Path]:
    """Those that decide what a repair writes."""
    folder = ROOT / "build_tools"
    return [folder / "repairs.py", folder / "packed_fp32.py", *sorted(folder.glob("vopd/*.py"))]


def main(name: str, source: str, output: str) -> None:
    try:
        repaired = REPAIRS[name](Path(source).read_text(encoding="utf-8", errors="surrogateescape"))
    except BuildError as error:
        sys.exit(f"{source}: error: {error}")
    Path(output).write_text(repaired, encoding="utf-8", errors="surrogateescape")

"""Breaks each run of gfx9 memory instructions that overwrites a register which it also reads.

After a page fault the hardware repeats such a run, a clause, from its start. LLVM breaks them too, but counts its own
markers and empty `asm` statements against the short way that it looks back.
"""

import re

from build_tools.vopd.block import registers

_MEMORY = re.compile(r"\t(s|global|scratch|buffer|flat)_(load|store)\w* ([^;\n]*)")
_INSTRUCTION = re.compile(r"\t[a-z]")


def repair(assembly: str) -> str:
    lines = []
    clause_is_scalar: bool | None = None
    written: set[str] = set()
    read: set[str] = set()
    for line in assembly.splitlines(keepends=True):
        if match := _MEMORY.match(line):
            space, direction, operands = match.groups()
            result, rest = operands.split(",", 1) if direction == "load" else ("", operands)
            results, sources = registers(result), registers(rest)
            continues = clause_is_scalar == (space == "s")
            if continues and (written | results) & (read | sources):
                lines.append("\ts_nop 0\n")
                continues = False
            written, read = (written | results, read | sources) if continues else (results, sources)
            clause_is_scalar = space == "s"
        elif _INSTRUCTION.match(line):
            clause_is_scalar = None
        lines.append(line)
    return "".join(lines)

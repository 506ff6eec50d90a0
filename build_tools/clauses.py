"""Breaks each run of gfx9 memory instructions that overwrites a register which it also reads.

After a page fault the hardware repeats such a run, a clause, from its start. LLVM breaks them too, but counts its own
markers and empty `asm` statements against the short way that it looks back.
"""

import re

_MEMORY = re.compile(r"\t(s|global|scratch|buffer|flat)_(load|store)\w* ([^;\n]*)")
_INSTRUCTION = re.compile(r"\t[a-z]")
_REGISTERS = re.compile(r"\b([vsa])(?:(\d+)|\[(\d+):(\d+)\])")


def _registers(operands: str) -> set[tuple[str, int]]:
    return {
        (kind, number)
        for kind, only, low, high in _REGISTERS.findall(operands)
        for number in range(int(only or low), int(only or high) + 1)
    }


def repair(assembly: str) -> str:
    lines = []
    clause_is_scalar: bool | None = None
    written: set[tuple[str, int]] = set()
    read: set[tuple[str, int]] = set()
    for line in assembly.splitlines(keepends=True):
        if match := _MEMORY.match(line):
            space, direction, operands = match.groups()
            result, rest = operands.split(",", 1) if direction == "load" else ("", operands)
            results, sources = _registers(result), _registers(rest)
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

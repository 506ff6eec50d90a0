"""A basic block as a list of instructions, with each `s_delay_alu` hint held by the instruction that it delays.

The hints count instructions, so they go stale when code moves. They spare stalls, and no result depends on them.
"""

import re
from dataclasses import dataclass, field

_REGISTER = re.compile(r"\b(?:([vsa])(\d+)\b|([vsa])\[(\d+):(\d+)\]|([a-z]\w*))")
_TWO_RESULTS = re.compile(r"v_\w*(_co_|mad_[iu]64|div_scale|swap)")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_WAITS_FOR_VECTOR_RESULTS = re.compile(r"(ds|global|buffer|scratch|flat)_|s_waitcnt_depctr (0xfff$|.*va_vdst\(0\))")
_SKIPS = ("SAME", "NEXT", "SKIP_1", "SKIP_2", "SKIP_3", "SKIP_4")
_LATENCY = 4  # Instructions after which a vector result is ready.


def registers(operands: str) -> set[str]:
    found = set()
    for kind, number, range_kind, low, high, name in _REGISTER.findall(operands):
        found |= {f"{range_kind}{each}" for each in range(int(low), int(high) + 1)} if low else {name or kind + number}
    return found


@dataclass
class Instruction:
    text: str
    comments: list[str] = field(default_factory=list)  # The lines before it that are not instructions.
    hints: list[str] = field(default_factory=list)
    is_rewritten: bool = False

    @property
    def is_transcendental(self) -> bool:
        return bool(_TRANSCENDENTAL.match(self.text))

    @property
    def waits_for_vector_results(self) -> bool:
        return bool(_WAITS_FOR_VECTOR_RESULTS.match(self.text))

    @property
    def other_hints(self) -> list[str]:
        """Those for scalar and transcendental results. Nothing here changes the order of these."""
        return [hint for hint in self.hints if not hint.startswith("VALU")]

    def _operands(self) -> list[tuple[str, list[str]]]:
        parts = (part.strip().partition(" ") for part in self.text.split("::"))
        return [(name, operands.split(", ")) for name, _, operands in parts]

    def writes(self) -> set[str]:
        """A store's address is among them, which only errs on the safe side."""
        results = (operands[: 2 if _TWO_RESULTS.match(name) else 1] for name, operands in self._operands())
        return registers(" ".join(operand for operands in results for operand in operands))

    def reads(self) -> set[str]:
        sources = (operands[0 if re.search("mac_|acc_", name) else 1 :] for name, operands in self._operands())
        return registers(" ".join(operand for operands in sources for operand in operands))


def read_block(text: str) -> list[Instruction]:
    """Ends with an empty instruction, which holds the last comments."""
    block = [Instruction("")]
    hints: list[tuple[int, str]] = []
    for line in text.splitlines():
        code = line.partition(";")[0].strip()
        if code.startswith("s_delay_alu"):
            fields = dict(re.findall(r"(\w+)\((\w+)\)", code))
            skips = {"instid0": 0, "instid1": _SKIPS.index(fields.get("instskip", "SAME"))}
            hints += [(len(block) - 1 + skip, fields[name]) for name, skip in skips.items() if name in fields]
        elif re.match(r"\t[a-z]", line):
            block[-1].text = code
            block.append(Instruction(""))
        else:
            block[-1].comments.append(line)
    for index, hint in hints:
        if index < len(block) - 1:
            block[index].hints.append(hint)
    return block


def _renew_vector_hints(block: list[Instruction]) -> None:
    """Derives them anew from the registers, wherever a rewritten instruction is in reach."""
    pending: list[int] = []  # The ordinary vector instructions so far.
    finished = -1  # They finish in order, and up to here a wait has covered them.
    for index, instruction in enumerate(block):
        if instruction.waits_for_vector_results:
            finished = index
        if not instruction.text.startswith("v_"):
            continue
        recent = pending[: -_LATENCY - 1 : -1]
        if instruction.is_rewritten or any(block[earlier].is_rewritten for earlier in recent):
            instruction.hints = instruction.other_hints
            reads = instruction.reads()
            for distance, earlier in enumerate(recent, 1):
                if earlier > finished and index - earlier <= _LATENCY and block[earlier].writes() & reads:
                    instruction.hints.append(f"VALU_DEP_{distance}")
                    break
        for distance, earlier in enumerate(recent, 1):
            if f"VALU_DEP_{distance}" in instruction.hints:
                finished = max(finished, earlier)
        if not instruction.is_transcendental:
            pending.append(index)


def write_block(block: list[Instruction]) -> str:
    _renew_vector_hints(block)
    lines: list[str] = []
    with_room = None  # The line of the last s_delay_alu and the index of its instruction, if it holds only one hint.
    for index, instruction in enumerate(block):
        lines += instruction.comments
        hints = instruction.hints
        if len(hints) == 1 and with_room and index - with_room[1] < len(_SKIPS):
            lines[with_room[0]] += f" | instskip({_SKIPS[index - with_room[1]]}) | instid1({hints[0]})"
            with_room = None
        elif hints:
            with_room = (len(lines), index) if len(hints) == 1 else None
            lines.append("\ts_delay_alu " + " | ".join(f"instid{slot}({hint})" for slot, hint in enumerate(hints[:2])))
        if instruction.text:
            lines.append(f"\t{instruction.text}")
    return "\n".join([*lines, ""])

"""Removes from gfx950 assembly a form of packed fp32 arithmetic that the hardware now and then gets wrong.

It is the one whose low result takes the low half of the first source and the high half of the second. The first two
sources commute, so exchanging them costs nothing.
"""

import re

_FAULTY = re.compile(r"^(\tv_pk_(?:add|mul|fma)_f32 \S+,) (\S+), ([^\s,]+)([^;\n]* op_sel:\[0,1[^;\n]*)", re.MULTILINE)
_BIT_OF_EACH_SOURCE = re.compile(r":\[([01]),([01])")


def _exchanged(match: re.Match[str]) -> str:
    start, first, second, rest = match.groups()
    return f"{start} {second}, {first}" + _BIT_OF_EACH_SOURCE.sub(r":[\2,\1", rest)


def repair(assembly: str) -> str:
    return _FAULTY.sub(_exchanged, assembly)

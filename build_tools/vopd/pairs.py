"""The halves of a dual-issue instruction, and which two of them may share one."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

_SECOND_ONLY = ("add_nc_u32", "lshlrev_b32", "and_b32")
_ACCUMULATING = ("fmac_f32", "dot2acc_f32_f16", "dot2acc_f32_bf16")
# What each operation becomes when its first two sources change places.
_EXCHANGED = {
    **{name: name for name in ("add_f32", "mul_f32", "mul_dx9_zero_f32", "max_f32", "min_f32", "fmaak_f32")},
    **{name: name for name in ("add_nc_u32", "and_b32", *_ACCUMULATING)},
    "sub_f32": "subrev_f32",
    "subrev_f32": "sub_f32",
}
_OPERATIONS = (*_EXCHANGED, "fmamk_f32", "mov_b32", "cndmask_b32", "lshlrev_b32")
_SINGLE = re.compile(rf"^v_({'|'.join(_OPERATIONS)})(?:_e32|(?<=fma[am]k_f32)) (v\d+(?:, [-.\w]+)+)$")
_HALF = re.compile(r"v_dual_(\w+) ((?:\S+, )+\S+)")
_VECTOR = re.compile(r"v(\d+)")
_INLINE_CONSTANT = re.compile(r"-?[.\d]+")  # LLVM prints every other number in hexadecimal.
_CONDITION = "vcc_lo"
_SCALAR_PORTS = 2


@functools.cache
def _parity(operand: str) -> int | None:
    match = _VECTOR.fullmatch(operand)
    return int(match[1]) % 2 if match else None


@dataclass(frozen=True)
class Half:
    operation: str
    result: str
    sources: tuple[str, ...]  # As a pair spells them: without the accumulator or the condition.

    def __str__(self) -> str:
        return f"v_dual_{self.operation} {', '.join((self.result, *self.sources))}"

    @property
    def reads(self) -> tuple[str, ...]:
        if self.operation == "cndmask_b32":
            return (*self.sources, _CONDITION)
        return (*self.sources, self.result) if self.operation in _ACCUMULATING else self.sources

    @functools.cached_property
    def parities(self) -> list[int | None]:
        """Of the result and of each source. So fmamk's addend counts as a third source, as it does for LLVM."""
        return [_parity(operand) for operand in (self.result, *self.reads)]

    def alone(self) -> str:
        if self.operation == "dot2acc_f32_bf16":  # It exists only in pairs.
            return f"v_dot2_f32_bf16 {', '.join((self.result, *self.reads))}"
        suffix = "" if self.operation in ("fmaak_f32", "fmamk_f32") else "_e32"
        sources = self.reads if self.operation == "cndmask_b32" else self.sources
        return f"v_{self.operation}{suffix} {', '.join((self.result, *sources))}"

    def spellings(self) -> Iterator["Half"]:
        """Itself, and the same computation with the first source in second place, which takes only a vector."""
        yield self
        first, *rest = self.sources
        if _parity(first) is None:
            return
        if self.operation == "mov_b32":
            yield Half("add_nc_u32", self.result, ("0", first))
        elif self.operation in _EXCHANGED:
            yield replace(self, operation=_EXCHANGED[self.operation], sources=(rest[0], first, *rest[1:]))


def halves_of(instruction: str) -> list[Half]:
    """Two for a pair, one for an instruction that could be in a pair, and none for any other."""
    halves = []
    for operation, operands in (_HALF if "::" in instruction else _SINGLE).findall(instruction):
        result, *sources = operands.split(", ")
        halves.append(Half(operation, result, tuple(sources[:2] if operation == "cndmask_b32" else sources)))
    return halves


def share_a_parity(x: Half, y: Half) -> bool:
    """In the first two sources that is the hazard. In the result and the third it never was allowed."""
    return any(a == b and a is not None for a, b in zip(x.parities, y.parities, strict=False))


def _fit_the_scalar_ports(x: Half, y: Half) -> bool:
    operands = {each for each in (*x.reads, *y.reads) if _parity(each) is None and not _INLINE_CONSTANT.fullmatch(each)}
    return len(operands) <= _SCALAR_PORTS and sum(operand.startswith("0x") for operand in operands) <= 1


def paired(first: Half, second: Half) -> str | None:
    """A safe pair of the two, if there is one. Both halves of it read before either writes."""
    if first.parities[0] == second.parities[0]:
        return None
    for spelt in itertools.product(first.spellings(), second.spellings()):
        for x, y in (spelt, spelt[::-1]):
            if x.operation not in _SECOND_ONLY and not share_a_parity(x, y) and _fit_the_scalar_ports(x, y):
                return f"{x} :: {y}"
    return None


def orders(x: Half, y: Half) -> list[tuple[Half, Half]]:
    """The orders in which the halves of a pair, run one after the other, give the pair's results."""
    return [(first, second) for first, second in ((x, y), (y, x)) if first.result not in second.reads]

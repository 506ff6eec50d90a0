"""Respells each forbidden pair, or else splits it and makes up for that with a new pair nearby.

Work only ever moves later within its block, so every wait that the compiler set still comes first. A branch that
outgrows its range is an error of the assembler.
"""

import collections
import re

from build_tools import BuildError
from build_tools.vopd.block import Instruction, read_block, write_block
from build_tools.vopd.pairs import Half, halves_of, orders, paired, share_a_parity

_REACH = 32  # Instructions within which a partner is sought.
# What touches only the registers that it names, and leaves the mask of active lanes and the rounding mode alone.
_PASSABLE = re.compile(r"(?!.*exec)(v_(?!cmpx|movrel|swaprel)|ds_|global_|s_waitcnt|s_clause)")
# The hazards of gfx11 in wave32 that LLVM avoids by counting vector instructions, and not by a wait alone.
_NEEDS_ONE_BETWEEN = re.compile(r"v_wmma|v_cmpx")
_TRANSCENDENTAL_DISTANCE = 6
_PAIR = re.compile(r"^\t(v_dual_[^;\n]*)", re.MULTILINE)
_BLOCK_START = re.compile(r"^(?=[.\w]+:|; %bb\.)", re.MULTILINE)


def _is_forbidden(instruction: str) -> bool:
    return "::" in instruction and share_a_parity(*halves_of(instruction))


def _can_pass(half: Half, instruction: Instruction) -> bool:
    if not _PASSABLE.match(instruction.text):
        return False
    writes = instruction.writes()
    return half.result not in writes | instruction.reads() and writes.isdisjoint(half.reads)


def _find_partner(half: Half, block: list[Instruction], start: int) -> dict[int, str] | None:
    """The pairs to write, by index, so that `half` needs no place of its own.

    It may take the place of another pair's half, which then moves on in its stead.
    """
    moving: dict[Half, dict[int, str]] = {half: {}}
    for index, instruction in enumerate(block[start : start + _REACH], start):
        halves = halves_of(instruction.text)
        displaced = {}
        for mover, changes in moving.items():
            for partner, *others in orders(*halves) if len(halves) == 2 else [halves] * len(halves):
                if mover.result not in partner.reads and (pair := paired(mover, partner)):
                    if not others:
                        return {**changes, index: pair}
                    displaced[others[0]] = {**changes, index: pair}
        moving = {mover: changes for mover, changes in moving.items() if _can_pass(mover, instruction)} | displaced
        if not moving:
            break
    return None


def _split(pair: Instruction) -> list[Instruction]:
    if not (possible := orders(*halves_of(pair.text))):
        # LLVM pairs instructions that ran one after the other, so it never makes these.
        raise BuildError(f"Cannot make `{pair.text}` safe on gfx11: each half reads what the other writes.")
    first, second = possible[0]
    pair.text, pair.is_rewritten = first.alone(), True
    return [pair, Instruction(second.alone(), is_rewritten=True)]


def _move_into_a_pair(block: list[Instruction], index: int) -> bool:
    halves = halves_of(block[index].text)
    if len(halves) != 1 or not (changes := _find_partner(halves[0], block, index + 1)):
        return False
    for place, text in changes.items():
        block[place].text, block[place].is_rewritten = text, True
    gone = block.pop(index)
    block[index].comments[:0] = gone.comments
    block[index].hints[:0] = gone.other_hints
    block[index].is_rewritten = True
    return True


def _is_padding(block: list[Instruction], index: int, pads_transcendentals: bool) -> bool:
    """Whether the instruction may be what keeps another hazard's two ends apart."""
    distance, has_waited = 0, not pads_transcendentals
    for earlier in (block[place] for place in reversed(range(index))):
        has_waited |= earlier.waits_for_vector_results
        if (earlier.is_transcendental and not has_waited) or (not distance and _NEEDS_ONE_BETWEEN.match(earlier.text)):
            break
        distance += earlier.text.startswith("v_")
        if distance >= (1 if has_waited else _TRANSCENDENTAL_DISTANCE):
            return False
    return True


def _form_pairs(block: list[Instruction], wanted: int, pads_transcendentals: bool) -> int:
    """Saves up to `wanted` instructions, and returns how many."""
    saved = 0
    for index in reversed(range(len(block))):
        if saved < wanted and halves_of(block[index].text) and not _is_padding(block, index, pads_transcendentals):
            saved += _move_into_a_pair(block, index)
    return saved


def _remove_forbidden_pairs(block: list[Instruction], pads_transcendentals: bool) -> int:
    """Returns how many instructions that added."""
    splits, length = [], len(block)
    for index, instruction in enumerate(block):  # It also visits what it inserts.
        if not _is_forbidden(instruction.text):
            continue
        if pair := paired(*halves_of(instruction.text)):
            instruction.text = pair
        else:
            block[index : index + 1] = _split(instruction)
            splits.append(index)
    saved = 0
    for index in splits:  # One of the two halves may always leave, since the pair counted as one instruction.
        saved += _move_into_a_pair(block, index - saved + 1) or _move_into_a_pair(block, index - saved)
    _form_pairs(block, len(block) - length, pads_transcendentals)
    return len(block) - length


def _loop_of(block: str) -> str | None:
    """The header of the innermost loop around it, from LLVM's comments."""
    match = re.search(r"in Loop: Header=(\w+)", block) or ("Loop Header:" in block and re.match(r"\.L(\w+)", block))
    return match[1] if match else None


def repair(assembly: str, *, pads_transcendentals: bool = True) -> str:
    """RDNA3 needs a distance between a transcendental instruction and its result's use. RDNA3.5 does not."""
    texts = _BLOCK_START.split(assembly)
    blocks = {
        index: read_block(text) for index, text in enumerate(texts) if any(map(_is_forbidden, _PAIR.findall(text)))
    }
    added: collections.Counter[str | None] = collections.Counter()
    for index, block in blocks.items():
        added[_loop_of(texts[index])] += _remove_forbidden_pairs(block, pads_transcendentals)
    for index, text in enumerate(texts):  # What a block could not make up for, the rest of its loop may.
        if (loop := _loop_of(text)) and added[loop]:
            block = blocks.get(index) or read_block(text)
            if saved := _form_pairs(block, added[loop], pads_transcendentals):
                blocks[index] = block
                added[loop] -= saved
    return "".join(write_block(blocks[index]) if index in blocks else text for index, text in enumerate(texts))

"""Reads gfx11 code for the tests of the dual-issue repair. It shares nothing with build_tools/vopd, which it judges."""

import re
import struct

_LITERAL, _FIRST_VECTOR = 255, 256
_EXTRA_WORD = (_LITERAL, 233, 234, 250)  # A first source that stands for a literal or for DPP controls.
_FMAAK, _FMAMK, _MOV = 1, 2, 8
_VOPD, _VOP3P, _VOP3 = 0x32, 0x33, 0x35
_MEMORY = (0x36, 0x37, 0x38, 0x3D)  # LDS, global and scratch, buffer, scalar.


def _halves(word, second):
    """The operation and the two source fields of each half of a pair."""
    return [(word >> 22 & 15, word & 511, word >> 9 & 255), (word >> 17 & 31, second & 511, second >> 9 & 255)]


def _scalar_has_literal(word):
    first, second = word & 255, word >> 8 & 255
    if word >> 28 != 0xB:  # SOP2, where s_fmaak_f32 and s_fmamk_f32 always have one.
        return _LITERAL in (first, second) or word >> 23 & 127 in (69, 70)
    return {0x17D: first == _LITERAL, 0x17E: _LITERAL in (first, second), 0x173: True}.get(word >> 23, False)


def _length(word, second):
    """In words."""
    if word >> 31 == 0:  # The four operations are fmamk and fmaak, in fp32 and fp16.
        return 1 + (word & 511 in _EXTRA_WORD or word >> 25 in (44, 45, 55, 56))
    if word >> 30 == 2:
        return 1 + _scalar_has_literal(word)
    if word >> 26 == _VOPD:
        return 2 + any(op in (_FMAAK, _FMAMK) or source == _LITERAL for op, source, _ in _halves(word, second))
    if word >> 26 in (_VOP3, _VOP3P):
        return 2 + (second & 511 in _EXTRA_WORD or _LITERAL in (second >> 9 & 511, second >> 18 & 511))
    assert word >> 26 in _MEMORY, f"unknown encoding {word:#x}"
    return 2


def pairs_in(machine_code):
    words, at, pairs = [*struct.unpack(f"<{len(machine_code) // 4}I", machine_code), 0], 0, []
    while at < len(words) - 1:
        if words[at] >> 26 == _VOPD:
            pairs.append(_halves(words[at], words[at + 1]))
        at += _length(words[at], words[at + 1])
    return pairs


def is_forbidden(pair):
    """A move has no second source, and fmamk reads that field through the third source's port."""
    ops, firsts, seconds = zip(*pair, strict=True)
    if min(firsts) >= _FIRST_VECTOR and sum(firsts) % 2 == 0:
        return True
    return sum(seconds) % 2 == 0 and not {_MOV, _FMAMK} & set(ops)


def listing(*lines):
    return "".join(f"\t{line}\n" for line in lines)


def instructions(assembly):
    return [line.strip() for line in re.findall(r"^\t(?!s_delay_alu)[a-z][^;\n]*", assembly, re.MULTILINE)]


def _parts(instruction):
    """The name and the operands of each half, or of the whole. An operand is a list of registers or other words."""
    for part in instruction.split(" :: "):
        name, _, text = part.partition(" ")
        text = re.sub(r"([vs])\[(\d+):(\d+)\]", _spelt_out, text)
        yield re.sub("_dual|_e32", "", name), [re.findall(r"-?[\w.]+", operand) for operand in text.split(", ")]


def _spelt_out(match):
    return " ".join(f"{match[1]}{number}" for number in range(int(match[2]), int(match[3]) + 1))


def _formula(name, result, sources, condition):
    """The same for all spellings of one computation. None for an instruction that no pair can hold."""
    if name == "v_mov_b32" or (name == "v_add_nc_u32" and sources[0] == "0"):
        return sources[-1]
    if name in ("v_sub_f32", "v_subrev_f32"):
        return "sub", *sources[:: 1 if name == "v_sub_f32" else -1]
    if name in ("v_cndmask_b32", "v_lshlrev_b32", "v_fmamk_f32"):
        return name, *sources[:2], condition if "cnd" in name else sources[-1]
    if re.fullmatch("v_((add|mul|max|min|fmac|fmaak)_f32|add_nc_u32|and_b32|dot2acc_f32_f16)", name):
        return name, frozenset(sources[:2]), result if re.search("mac|acc", name) else tuple(sources[2:])
    return None


def meaning(block):
    """Runs a basic block on symbols. Returns the last value of each register, and what the other instructions saw."""
    values, seen, lanes = {}, [], 0
    for instruction in instructions(block):
        written = {}
        for name, operands in _parts(instruction):
            result, *sources = (values.get(word, word) for operand in operands for word in operand or [""])
            if formula := _formula(name, result, sources, values.get("vcc_lo")):
                written[operands[0][0]] = hash((formula, lanes))
                continue
            seen.append((instruction, result, *sources))
            results = operands[: 2 if re.search("_co_|mad_[iu]64|div_scale|swap", name) else 1]
            written |= {word: hash((word, seen[-1])) for each in results for word in each if word[0] in "vs"}
            lanes += bool(re.search("exec|cmpx", instruction))
        values |= written
    return values, seen


def early_uses_of_transcendentals(assembly):
    """gfx110x needs a wait, six vector instructions or two transcendental ones between such a result and its use."""
    early, flying = [], []  # For each result under way: its register, and both distances.
    for instruction in instructions(assembly):
        if re.match(r"ds_|global_|buffer_|scratch_|s_branch|s_endpgm|s_waitcnt_depctr (0xfff$|.*vdst\(0)", instruction):
            flying = []
        elif instruction.startswith("v_"):
            slow = bool(re.match("v_(exp|log|rcp|rsq|sqrt|sin|cos)_", instruction))
            if not (flying or slow):
                continue
            parts = list(_parts(instruction))
            reads = {word for name, operands in parts for each in operands["mac" not in name :] for word in each}
            early += [instruction for register, _, _ in flying if register in reads]
            flying = [(register, a + 1, b + slow) for register, a, b in flying if a < 5 and b + slow < 2]
            flying += [(parts[0][1][0][0], 0, 0)] * slow
    return early

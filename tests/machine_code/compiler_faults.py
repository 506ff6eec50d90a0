"""Finds in AMD assembly the traces of faults that the pinned LLVM has. docs/verification.md gives their sources.

Each finder returns the instructions concerned.
"""

import re

_REGISTERS = re.compile(r"\b([vs])(?:(\d+)|\[(\d+):(\d+)\])")
_SETS_LANES = re.compile(r"s_\w+ exec|s_\w+_saveexec|v_cmpx").match


class Listing:
    def __init__(self, assembly):
        self.lines = [line.strip() for line in re.findall(r"^(?:\t[a-z][^;\n]*|\.LBB\w+)", assembly, re.MULTILINE)]
        self._labels = {line: index for index, line in enumerate(self.lines) if line.startswith(".LBB")}

    def matching(self, pattern):
        matches = re.compile(pattern).match
        return [index for index, line in enumerate(self.lines) if matches(line)]

    def successors(self, index):
        """A branch's target comes first."""
        name, _, operand = self.lines[index].partition(" ")
        assert not name.startswith("s_setpc"), "a long branch, which this cannot follow"
        taken = [self._labels[operand]] if name.startswith(("s_branch", "s_cbranch")) else []
        return taken if name in ("s_branch", "s_endpgm") else [*taken, index + 1]

    def reached(self, start, is_last):
        """The indices on all paths from `start`, each up to and with the first line that `is_last` accepts."""
        paths, seen = [start], set()
        while paths:
            if (index := paths.pop()) not in seen:
                seen.add(index)
                paths += [] if is_last(self.lines[index]) else self.successors(index)
        return sorted(seen)


def _registers(text):
    return {
        f"{kind}{number}"
        for kind, only, low, high in _REGISTERS.findall(text)
        for number in range(int(only or low), int(only or high) + 1)
    }


def _results_and_sources(line):
    name, _, text = line.partition(" ")
    count = 0 if re.search("store|^ds_write|^s_(bit)?cmp", name) else 2 if re.search("_co_|mad_[iu]64", name) else 1
    operands = text.split(", ")
    return _registers(" ".join(operands[:count])), _registers(" ".join(operands[count:]))


def _written(lines):
    return set().union(*(_results_and_sources(line)[0] for line in lines))


def _moved_masks(body, values):
    """The registers that a loop joins with exec, and in which `values` puts only a constant or another of them."""
    joined = _written(filter(re.compile(r"s_and\w* s.*, exec").match, body))
    others = (line for line in values if not (line.startswith("s_mov_b") and _results_and_sources(line)[1] <= joined))
    return joined - _written(others)


def barriers_with_lds_outstanding(code):
    """A fence's wait can be dropped where only the loop's previous step makes it necessary."""
    # Each path starts at an access, and ends at the next one or at a wait that covers it. LDS answers in order.
    accesses = set(code.matching(r"ds_(?!b?permute|swizzle)"))
    paths, fewest, found = [(index + 1, 0) for index in accesses], {}, set()
    while paths:
        index, younger = paths.pop()
        if fewest.get(index, younger + 1) <= younger:
            continue
        fewest[index], line = younger, code.lines[index]
        wait = re.search(r"lgkmcnt\((\d+)\)|dscnt 0x(\w+)", line)
        # The combined waits of gfx12 hold the count for LDS in their low six bits.
        if index in accesses or (wait and (int(wait[1]) if wait[1] else int(wait[2], 16) % 64) <= younger):
            continue
        if re.match(r"s_barrier(_signal|$)", line):
            found.add(index)
        paths += [(successor, younger + line.startswith("ds_")) for successor in code.successors(index)]
    return [code.lines[index] for index in found]


def vector_work_before_lanes_rejoin(code):
    """A copy or a spill that is put ahead of the restored mask misses the lanes that skipped the branch."""
    joins = {code.successors(index)[0] for index in code.matching("s_cbranch_execz")}
    found = []
    for join in joins:
        *before, last = (
            code.lines[index] for index in code.reached(join + 1, re.compile("exec|cmpx|branch|endpgm|LBB").search)
        )
        if re.match(r"s_or_b\d+ exec\w*, exec|s_(or|andn2|and_not1)_saveexec", last):  # After an `if`, or for `else`.
            found += filter(re.compile("v_(?!readlane|writelane)|scratch_|buffer_").match, before)
    return found


def lane_exchanges_under_a_branch(code):
    """One can be sunk into a branch that only some lanes take. Ours are all written for whole waves."""
    starts = code.matching(r"v_cmpx|s_\w+_saveexec|s_(and|xor)\w+ exec")
    lines = (code.lines[index] for start in starts for index in code.reached(start + 1, _SETS_LANES))
    return [line for line in lines if line.startswith("v_permlane")]


def scalars_read_after_a_divergent_loop(code):
    """Each lane's copy of a scalar, from the step in which it left, can be replaced by the last step's scalar."""
    found = []
    for latch in code.matching(r"s_and(n2|_not1)_b\d+ exec"):
        branch = code.reached(latch, re.compile("branch").search)[-1]
        stay, leave = code.successors(branch)[:: 1 if "execnz" in code.lines[branch] else -1]
        body = [code.lines[index] for index in code.reached(stay, lambda line, end=code.lines[branch]: line is end)]
        # Masks of lanes may leave a loop. Logic makes them, or moves do.
        values = list(filter(re.compile(r"s_(?!(and|x?or)\w*_b(32|64))").match, body))
        masks = _moved_masks(body, values)
        for register in _written(values):
            after = code.reached(leave, lambda line, name=register: name in _results_and_sources(line)[0])
            reads = (code.lines[index] for index in after if register in _results_and_sources(code.lines[index])[1])
            found += [line for line in reads if not (register in masks and line.startswith("s_and"))]
    return found


def divisions_through_fp32(code):
    """Integers known to fit 24 bits are divided through a reciprocal, and the largest come out one too high."""
    return [
        code.lines[index]
        for index in code.matching("[sv]_trunc_f32")
        if any("_cmp_ge_f32" in line for line in code.lines[index : index + 32])  # A 64-bit division has none.
    ]


def clauses_that_overwrite_their_addresses(code):
    """After a page fault gfx9 repeats a whole run of loads. LLVM breaks such runs, but looks back only a short way."""
    found = []
    for loads in ("s_load", "(global|scratch|buffer)_load"):
        previous, written, read = None, set(), set()
        for index in code.matching(loads):
            results, sources = _results_and_sources(code.lines[index])
            written, read = (written | results, read | sources) if index - 1 == previous else (results, sources)
            found += [code.lines[index]] * (index - 1 == previous and bool(written & read))
            previous = index
    return found


def shifts_by_a_blocks_last_register(code):
    """A 64-bit shift can misread its count there, if that register is also the wave's last."""
    shifts = (code.lines[index] for index in code.matching(r"v_(lsh[lr]rev_b64|ashrrev_i64)\w* \S+ v\d"))
    return [line for line in shifts if int(line.split(", ")[1][1:]) % 8 == 7]


def packed_fp32_of_crossed_halves(code):
    """gfx950 can get the low result wrong where that takes the first source's low half and the second's high one."""
    return [code.lines[index] for index in code.matching(r"v_pk_\w+_f32 .*op_sel:\[0,1")]


def instructions_that_we_do_without(code):
    """Each kind has a fault that no finder knows, so a kernel that starts to use one needs a finder first."""
    kinds = (r"v_mfma_(?!f32_16x16x16_?b?f16)", "v_mad_mix(lo|hi)", r"\w+_sdwa .*dst_sel:(BYTE|WORD)", r"\w+_dpp")
    return [code.lines[index] for index in code.matching("|".join(kinds))]


def wide_buffer_stores(code):
    """With a scalar offset, LLVM lets the next instruction overwrite the data before the store has read it."""
    return [code.lines[index] for index in code.matching("buffer_store_dwordx[34]")]


# With the targets that each concerns.
FINDERS = {
    barriers_with_lds_outstanding: "gfx",
    vector_work_before_lanes_rejoin: "gfx",
    lane_exchanges_under_a_branch: "gfx",
    scalars_read_after_a_divergent_loop: "gfx",
    divisions_through_fp32: "gfx",
    clauses_that_overwrite_their_addresses: "gfx9",
    shifts_by_a_blocks_last_register: ("gfx942", "gfx950"),
    packed_fp32_of_crossed_halves: "gfx950",
    instructions_that_we_do_without: "gfx",
    wide_buffer_stores: ("gfx942", "gfx950"),
}


def find(assembly, target):
    """What each finder for the target found, by its name, if anything."""
    code = Listing(assembly)
    results = {finder.__name__: finder(code) for finder, targets in FINDERS.items() if target.startswith(targets)}
    return {name: lines for name, lines in results.items() if lines}

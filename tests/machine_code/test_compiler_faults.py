"""Each finder of compiler_faults.py finds its fault, and gfx9's are repaired. test_machine_code.py applies them."""

import re

import pytest
from compiler_faults import FINDERS, find
from gfx11_code import listing

from build_tools import clauses, packed_fp32
from build_tools.kernels import build_code_objects

LOADS = [f"global_load_dword v{number}, v[{number + 20}:{number + 21}], off" for number in range(0, 14, 2)]
LOOP = (".LBB0_1:", "s_add_i32 s4, s4, 1", "s_andn2_b64 exec, exec, s[0:1]", "s_cbranch_execnz .LBB0_1")
SKIP = ("s_and_saveexec_b64 s[0:1], vcc", "s_cbranch_execz .LBB0_1", "v_mov_b32_e32 v2, 0", ".LBB0_1:")
COPY, REJOIN, ELSE = "v_mov_b32_e32 v0, v1", "s_or_b64 exec, exec, s[0:1]", "s_andn2_saveexec_b64 s[0:1], s[0:1]"
MOVE, MERGE, AND = "s_mov_b32 s6, 0", "s_andn2_b32 s6, s6, exec_lo", "s_and_b32 s7, s6, s8"
EXCHANGE = "v_permlanex16_b32 v0, v0, s4, s5"
STEP = (".LBB0_1:", "s_barrier", "ds_write_b32 v0, v1", "ds_bpermute_b32 v2, v3, v4")
AGAIN = "s_cbranch_scc1 .LBB0_1"
# A finder, code with its fault, and nearly the same code without.
EXAMPLES = [
    ("barriers_with_lds_outstanding", [*STEP, "s_waitcnt lgkmcnt(2)", AGAIN], [*STEP, "s_waitcnt lgkmcnt(1)", AGAIN]),
    ("vector_work_before_lanes_rejoin", [*SKIP, COPY, REJOIN], [*SKIP, REJOIN, COPY]),
    ("vector_work_before_lanes_rejoin", [*SKIP, COPY, ELSE], [*SKIP, ELSE, COPY]),
    ("lane_exchanges_under_a_branch", [*SKIP[:2], EXCHANGE, *SKIP[2:], REJOIN], [EXCHANGE, *SKIP, REJOIN, EXCHANGE]),
    (
        "scalars_read_after_a_divergent_loop",
        [*LOOP, REJOIN, "v_add_u32_e32 v0, s4, v1"],
        [*LOOP, REJOIN, "s_mov_b32 s4, 0", "v_add_u32_e32 v0, s4, v1"],
    ),
    *(
        (
            "scalars_read_after_a_divergent_loop",
            [*LOOP[:2], *inside, *LOOP[2:], REJOIN, after],
            [*LOOP[:2], MOVE, MERGE, *LOOP[2:], REJOIN, AND],
        )
        for inside, after in (
            ([MOVE], AND),
            (["s_mov_b32 s6, s4"], AND),
            (["s_mov_b32 s6, s4", MERGE], AND),
            ([MERGE, "s_add_i32 s6, s4, 1"], AND),
            ([MOVE, MERGE], "v_mov_b32 v0, s6"),
        )
    ),
    (
        "divisions_through_fp32",
        ["v_trunc_f32_e32 v3, v3", "v_cmp_ge_f32_e64 vcc, |v2|, v1"],
        ["v_trunc_f32_e32 v3, v3"],
    ),
    (
        "clauses_that_overwrite_their_addresses",
        [*LOADS, "global_load_dword v20, v[40:41], off"],
        [*LOADS, "s_nop 0", "global_load_dword v20, v[20:21], off"],
    ),
    ("shifts_by_a_blocks_last_register", ["v_lshlrev_b64 v[0:1], v15, v[2:3]"], ["v_lshlrev_b64 v[0:1], v14, v[2:3]"]),
    (
        "packed_fp32_of_crossed_halves",
        ["v_pk_mul_f32 v[0:1], v[2:3], v[4:5] op_sel:[0,1]"],
        ["v_pk_mul_f32 v[0:1], v[2:3], v[4:5] op_sel:[1,0] op_sel_hi:[0,1]"],
    ),
    *(
        ("instructions_that_we_do_without", [line.format(faulty)], [line.format(sound)])
        for line, faulty, sound in (
            ("v_mfma_f32_{}_f16 v[0:3], v[4:5], v[6:7], v[0:3]", "16x16x32", "16x16x16"),
            ("v_{}_mixlo_f16 v0, v1, v2, 0", "mad", "fma"),
            ("v_cvt_f16_f32_sdwa v0, v1 dst_sel:{} src0_sel:WORD_1", "WORD_1", "DWORD"),
            ("v_mov_b32_{}", "dpp v0, v1 row_shr:1", "e32 v0, v1"),
        )
    ),
    (
        "wide_buffer_stores",
        ["buffer_store_dwordx4 v[0:3], v4, s[0:3], s4 offen"],
        ["global_store_dwordx4 v4, v[0:3], s[0:1]"],
    ),
]


@pytest.mark.parametrize(("name", "faulty", "sound"), EXAMPLES, ids=[name for name, _, _ in EXAMPLES])
def test_a_finder_tells_its_fault_from_sound_code(name, faulty, sound):
    found = [list(find(listing(*lines, "s_endpgm").replace("\t.", "."), "gfx950")) for lines in (faulty, sound)]
    assert found == [[name], []]


def test_every_finder_has_an_example():
    assert {name for name, _, _ in EXAMPLES} == {finder.__name__ for finder in FINDERS}


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201", "gfx942"])
def test_faults_planted_in_a_real_kernel_are_found(target):
    (item,) = build_code_objects([target], sources=["forward"], dtypes=["fp16"], sizes=[128])
    planted = re.sub(r"lgkmcnt\(0\)|dscnt 0x0\b", "", item.assembly.read_text())
    planted = re.sub(r"\ts_or_b\d+ exec", rf"\t{COPY}\n\g<0>", planted)
    planted = re.sub(r"\ts_and_saveexec.*\n", rf"\g<0>\t{EXCHANGE}\n", planted)
    assert set(find(planted, target)) == {name for name, _, _ in EXAMPLES[:4]}


@pytest.mark.parametrize(
    ("target", "source", "dtype", "size", "fault"),
    [
        ("gfx950", "vector", "fp32", 40, "packed_fp32_of_crossed_halves"),
        ("gfx900", "vector_sparse", "fp16", 64, "clauses_that_overwrite_their_addresses"),
    ],
)
def test_the_build_repairs(target, source, dtype, size, fault):
    (item,) = build_code_objects([target], sources=[source], dtypes=[dtype], sizes=[size])
    assert list(find(item.compiled_assembly.read_text(), target)) == [fault]
    assert not find(item.assembly.read_text(), target)


BREAK, OWN_ADDRESS = "s_nop 0", "global_load_dwordx4 v[20:23], v[20:21], off"


@pytest.mark.parametrize(
    "repaired",
    [
        [*LOADS, BREAK, "global_load_dword v20, v[40:41], off", "global_load_dword v21, v[42:43], off"],
        [OWN_ADDRESS, ";;#ASMSTART", ".LBB0_1:", BREAK, "buffer_load_dword v1, off, s[0:3], 0 ; v1's reload"],
        [OWN_ADDRESS, BREAK, "global_store_dword v[0:1], v2, off"],
        ["s_load_dword s8, s[0:1], 0x0", BREAK, "s_load_dwordx2 s[0:1], s[2:3], 0x0"],
        [OWN_ADDRESS, COPY, *LOADS, "s_load_dwordx2 s[0:1], s[0:1], 0x0", OWN_ADDRESS],
    ],
)
def test_a_clause_is_broken_where_it_must_be_and_nowhere_else(repaired):
    assert clauses.repair(listing(*(line for line in repaired if line != BREAK))) == listing(*repaired)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("v_pk_add_f32 v[0:1], v[0:1], s[4:5] op_sel:[0,1]", "v_pk_add_f32 v[0:1], s[4:5], v[0:1] op_sel:[1,0]"),
        (
            "v_pk_mul_f32 v[0:1], -2.0, v[4:5] op_sel:[0,1] op_sel_hi:[0,1] neg_hi:[0,1] clamp ; [0,1]",
            "v_pk_mul_f32 v[0:1], v[4:5], -2.0 op_sel:[1,0] op_sel_hi:[1,0] neg_hi:[1,0] clamp ; [0,1]",
        ),
        (
            "v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[6:7] op_sel:[0,1,1] op_sel_hi:[1,1,0] neg_lo:[1,0,1]",
            "v_pk_fma_f32 v[0:1], v[4:5], v[2:3], v[6:7] op_sel:[1,0,1] op_sel_hi:[1,1,0] neg_lo:[0,1,1]",
        ),
    ],
)
def test_modifiers_follow_their_sources(before, after):
    assert packed_fp32.repair(listing(before, after)) == listing(after, after)

"""No gfx11 code object holds a dual-issue pair with the interlock hazard, and the repair changes nothing else."""

import functools
import itertools
import re
import subprocess

import gfx11_code
import pytest
from gfx11_code import listing
from support.ci import IN_CI, LONG

from build_tools import BuildError
from build_tools.kernels import build_code_objects, choose_amd_compiler
from build_tools.machine_code import read_kernels
from build_tools.repairs import repairs_of
from build_tools.resources import elf_sections
from build_tools.targets import AMD_TARGETS, STREAMS
from build_tools.vopd.repair import repair

GFX11 = [target for target in AMD_TARGETS if target.startswith("gfx11")]
SAMPLE = {"sources": ["forward"], "dtypes": ["fp16"], "sizes": [32]}
MOST_GROWTH = 0.04


@functools.cache
def code_objects(target):
    """A whole target takes minutes. CI reads each distinct instruction stream, and a plain run a sample of each."""
    return build_code_objects([target], **({} if LONG or (IN_CI and target in STREAMS) else SAMPLE))


def machine_code(path):
    return elf_sections(path.read_bytes())[".text"]


def blocks(assembly):
    return re.split(r"^(?:\S+:|; %bb)", assembly, flags=re.MULTILINE)


def assert_nothing_else_changed(before, after):
    for old, new in zip(blocks(before), blocks(after), strict=True):
        assert old == new or gfx11_code.meaning(old) == gfx11_code.meaning(new), new


@pytest.mark.parametrize("target", GFX11)
def test_no_code_object_holds_a_forbidden_pair(target):
    count = 0
    for item in code_objects(target):
        pairs = gfx11_code.pairs_in(machine_code(item.path))
        assert len(pairs) == item.assembly.read_text().count(" :: "), f"{item.name} was misread"
        assert sum(map(gfx11_code.is_forbidden, pairs)) == 0, item.name
        count += len(pairs)
    assert count > 100


@pytest.mark.parametrize("target", GFX11)
def test_no_hot_loop_grows_by_more_than_4_percent(target):
    for item in code_objects(target):
        for before, after in zip(read_kernels(item, as_compiled=True), read_kernels(item), strict=True):
            old, new = (kernel.hot_loop["valu"] + kernel.hot_loop["dot"] for kernel in (before, after))
            assert new <= old * (1 + MOST_GROWTH), after.name


@pytest.mark.parametrize("target", GFX11)
def test_the_repair_keeps_every_result_and_opens_no_other_hazard(target):
    for item in code_objects(target):
        after = item.assembly.read_text()
        assert_nothing_else_changed(item.compiled_assembly.read_text(), after)
        if target.startswith("gfx110"):
            assert not gfx11_code.early_uses_of_transcendentals(after), item.name


@pytest.fixture(scope="module")
def forbidden_in(tmp_path_factory):
    """Assembles, which also checks all the older rules for pairs."""
    clang, output = choose_amd_compiler(["gfx1100"]).llvm.clang, tmp_path_factory.mktemp("pairs") / "pairs.o"

    def count(assembly):
        output.with_suffix(".s").write_text(assembly)
        options = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-mcode-object-version=5", "-c"]
        subprocess.run([*clang.command, *options, output.with_suffix(".s"), "-o", output], check=True)
        return sum(map(gfx11_code.is_forbidden, gfx11_code.pairs_in(machine_code(output))))

    return count


def test_the_pinned_compilers_own_code_fails(forbidden_in):
    assert forbidden_in(code_objects("gfx1100")[0].compiled_assembly.read_text()) > 20


# With a result, a first and a second source. The last three can only be a pair's second half.
HALVES = (
    *(f"{name}_f32 {{}}, {{}}, {{}}" for name in ("add", "sub", "subrev", "mul", "max", "min", "fmac")),
    *("fmaak_f32 {}, {}, {}, 0x1234", "fmamk_f32 {}, {}, 0x1234, {}", "mov_b32 {}, {}", "cndmask_b32 {}, {}, {}"),
    *(f"{name} {{}}, {{}}, {{}}" for name in ("dot2acc_f32_f16", "add_nc_u32", "lshlrev_b32", "and_b32")),
)


def test_every_kind_of_pair(forbidden_in):
    pairs, expected = [], 0
    for x, y, first, second in itertools.product(HALVES[:-3], HALVES, ("v1", "v21", "v22", "0"), ("v32", "v33")):
        if second == "v33" and "fmamk" in y and re.search("fmamk|fmac|acc", x):
            continue  # Third sources of one parity never were allowed.
        pairs.append(f"v_dual_{x.format('v1', 'v20', 'v31')} :: v_dual_{y.format('v2', first, second)}")
        expected += first == "v22" or (second == "v33" and not re.search("mov|fmamk", x + y))
    before = "".join(f".L{index}:\n{listing(pair)}" for index, pair in enumerate(pairs))
    assert forbidden_in(before) == expected
    assert forbidden_in(repair(before)) == 0
    assert_nothing_else_changed(before, repair(before))


STUCK = "v_dual_mul_f32 v0, s0, v10 :: v_dual_mul_f32 v1, s0, v12"  # No spelling of it is safe.
FIRST, SECOND = "v_mul_f32_e32 v0, s0, v10", "v_mul_f32_e32 v1, s0, v12"
PARTNER = "v_add_f32_e32 v2, s1, v13"


def test_a_split_costs_nothing_where_a_half_finds_a_partner():
    joined = "v_dual_mul_f32 v1, s0, v12 :: v_dual_add_f32 v2, s1, v13"
    assert repair(listing(STUCK, "ds_load_b32 v5, v12", PARTNER)) == listing(FIRST, "ds_load_b32 v5, v12", joined)


@pytest.mark.parametrize(
    "obstacle",
    [
        *("ds_store_b64 v5, v[0:1]", "global_load_b128 v[10:13], v[4:5], off", "v_add_co_u32 v5, s0, v6, v7"),
        *("v_cmpx_eq_u32_e32 0, v5", "s_mov_b32 exec_lo, s3", "s_cbranch_scc0 .L1", "s_barrier"),
    ],
)
def test_no_half_passes_what_it_must_not(obstacle):
    assert gfx11_code.instructions(repair(listing(STUCK, obstacle, PARTNER))) == [FIRST, SECOND, obstacle, PARTNER]


@pytest.mark.parametrize(("target", "distance", "pairs"), [("gfx1100", 5, 0), ("gfx1100", 6, 1), ("gfx1151", 5, 1)])
def test_instructions_that_keep_a_transcendental_from_its_use_stay_apart(target, distance, pairs):
    (targets_repair,) = repairs_of(target)
    filler = ["v_not_b32_e32 v7, v7"] * distance
    before = listing(STUCK, "s_nop 0", "v_exp_f32_e32 v9, v9", *filler, SECOND, PARTNER, "v_not_b32_e32 v8, v9")
    assert targets_repair(before).count("::") == pairs


def test_the_instruction_between_two_matrix_products_stays():
    product = "v_wmma_f32_16x16x16_f16 v[16:23], v[24:31], v[32:39], v[16:23]"
    assert "::" not in repair(listing(STUCK, "s_nop 0", product, "ds_load_b32 v5, v6", SECOND, product, PARTNER))


def test_hints_follow_a_split():
    def hint(first, skip, second):
        return f"s_delay_alu instid0({first}) | instskip({skip}) | instid1({second})"

    start, end = "v_not_b32_e32 v5, v5", "v_not_b32_e32 v6, v5"
    before = listing(start, hint("SALU_CYCLE_1", "NEXT", "VALU_DEP_2"), STUCK, end)
    assert repair(before) == listing(start, hint("SALU_CYCLE_1", "SKIP_1", "VALU_DEP_3"), FIRST, SECOND, end)


def test_halves_that_read_each_others_results():
    respelt = repair(listing("v_dual_add_f32 v0, v1, v4 :: v_dual_add_f32 v1, v7, v0"))
    assert respelt == listing("v_dual_add_f32 v0, v1, v4 :: v_dual_add_f32 v1, v0, v7")
    with pytest.raises(BuildError, match="each half reads what the other writes"):
        repair(listing("v_dual_add_f32 v0, v1, v5 :: v_dual_add_f32 v1, v7, v0"))


def test_the_checks_notice_a_wrong_repair():
    pair = listing("v_dual_sub_f32 v0, v2, v4 :: v_dual_mov_b32 v1, v0")
    right = ["v_mov_b32_e32 v1, v0", "v_subrev_f32_e32 v0, v4, v2"]
    assert_nothing_else_changed(pair, listing(*right))
    for wrong in (right[::-1], right[:1], [right[0], "v_sub_f32_e32 v0, v4, v2"]):
        with pytest.raises(AssertionError):
            assert_nothing_else_changed(pair, listing(*wrong))
    for distance, uses in ((5, [PARTNER]), (6, [])):
        code = listing("v_exp_f32_e32 v13, v9", *[FIRST] * distance, PARTNER)
        assert gfx11_code.early_uses_of_transcendentals(code) == uses

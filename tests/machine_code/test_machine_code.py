"""The AMD machine code, as the pinned compiler makes it."""

import functools
import re
import subprocess

import compiler_faults
import pytest
import spills
from support.cases import PADDED_HEAD_SIZES
from support.ci import IN_CI, LONG
from support.common import c_compiler

from build_tools import ROOT, report, seal, twins
from build_tools.from_package import manifest
from build_tools.hot_loop import hot_loop
from build_tools.kernels import build_code_objects
from build_tools.machine_code import read_kernels
from build_tools.resources import read_resources
from build_tools.targets import STREAMS, family_of
from flash_attn_rocm._manifest import SOURCES

# A whole target takes minutes, so a plain run reads samples. CI reads one target of each instruction stream, whole.
TARGETS = STREAMS if IN_CI or LONG else ("gfx1030", "gfx1100", "gfx1102", "gfx1201", "gfx942")
QUICK_SOURCES = ("forward", "backward", "vector", "vector_t2", "vector_backward")
SUBSET = {} if IN_CI or LONG else {"sources": QUICK_SOURCES, "dtypes": ["fp16"], "sizes": [128]}
SMALL_REGISTER_FILE = 1024  # VGPRs per lane in one SIMD of gfx1102, allocated 16 at a time. No Radeon has fewer.
SIMDS_PER_WORKGROUP = 4


@functools.cache
def kernel_named(target, name):
    source, *_, dtype, size = name.split("_")
    items = build_code_objects([target], sources=[source], dtypes=[dtype], sizes=[int(size[1:])])
    (kernel,) = (kernel for item in items for kernel in read_kernels(item) if kernel.name == name)
    return kernel


@pytest.fixture(scope="module")
def host_argument_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("argument")
    kinds = ("forward", "backward", "append", "survey", "sparse", "int8")
    lines = "".join(f'printf("%zu ", sizeof(far_{kind}_kernel_args));' for kind in kinds)
    (folder / "size.c").write_text(f'#include <stdio.h>\n#include "abi/int8.h"\nint main(void) {{ {lines} }}\n')
    subprocess.run([*c_compiler(), f"-I{ROOT / 'kernels'}", "size.c", "-o", "size.exe"], cwd=folder, check=True)
    sizes = dict(zip(kinds, map(int, subprocess.check_output([folder / "size.exe"]).split()), strict=True))
    return sizes | dict.fromkeys(("wide", "vector"), sizes["forward"])


@functools.cache
def code_objects(target):
    return build_code_objects([target], **SUBSET)


@pytest.mark.parametrize("target", TARGETS)
def test_no_known_fault_of_the_compiler_shows(target):
    for item in code_objects(target):
        assert not compiler_faults.find(item.assembly.read_text(), target), item.name


@pytest.mark.parametrize("target", TARGETS)
def test_resources(target, host_argument_bytes):
    found = [(item, kernel) for item in code_objects(target) for kernel in read_kernels(item)]
    assert len(found) >= 9
    for item, kernel in found:
        source = SOURCES[item.source].stem
        kind = "forward" if "sparse_attend_" in kernel.name else source.removeprefix("vector_")
        assert kernel.argument_bytes == host_argument_bytes[kind], kernel
        assert kernel.lds_bytes <= 64 * 1024, kernel
        if kernel.wave_size == 32:
            assert kernel.vgprs <= 240 or item.head_size > 128, kernel
            waves_per_simd = SMALL_REGISTER_FILE // (-(-kernel.vgprs // 16) * 16)
            assert kernel.threads <= SIMDS_PER_WORKGROUP * waves_per_simd * kernel.wave_size, kernel
        if source in ("forward", "wide", "backward") and not re.search("merge|deltas", kernel.name):
            assert kernel.hot_loop["matrix"] > 0, kernel


@pytest.mark.parametrize("target", TARGETS)
def test_no_kernel_spills_more_than_its_ceiling(target):
    """spills.py says how to change a ceiling."""
    ceilings = spills.ceilings()
    used = {name: each["scratch_bytes"] for item in code_objects(target) for name, each in read_resources(item).items()}
    assert len(used) >= 9
    assert {name: size for name, size in used.items() if size > ceilings.get((family_of(target), name), 0)} == {}


def test_only_wide_kernels_with_options_may_spill():
    for family, name in spills.ceilings():
        built = manifest.code_objects(manifest.FAMILIES[family].targets[0])
        assert any(name in manifest.kernels(*each) for each in built), name
        assert name.startswith("wide_general_"), name


def test_the_cases_reach_every_head_size():
    assert SOURCES["forward"].head_sizes == SOURCES["backward"].head_sizes == tuple(PADDED_HEAD_SIZES)


# The least share of the products in fp16, by head size.
SHARES = {
    "gfx1100": {64: 0.82, 128: 0.90},
    "gfx1201": {64: 0.78, 128: 0.86},
    "gfx942": {64: 0.82, 128: 0.89},
    "gfx1030": {64: 0.82, 128: 0.88},
}
# What bf16 may lose of fp16's share: CDNA pairs no instructions, and RDNA2 converts each operand to fp16.
BF16_COSTS = {"gfx1100": 0.002, "gfx1201": 0.002, "gfx942": 0.03, "gfx1030": 0.05}


@pytest.mark.parametrize("size", [64, 128] if IN_CI else [128])
@pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", SHARES)
def test_the_hot_loop_has_no_waste(target, dtype, size):
    stem = "vector_general" if target == "gfx1030" else "forward_plain"
    fp16, kernel = (kernel_named(target, f"{stem}_{each}_d{size}") for each in ("fp16", dtype))
    assert kernel.share >= (SHARES[target][size] if dtype == "fp16" else fp16.share - BF16_COSTS[target])
    products = kernel.hot_loop["matrix"] + kernel.hot_loop["dot"]
    assert kernel.narrow_loads == 0
    assert kernel.load_lead >= (256 if target == "gfx1030" else products // 2)
    assert kernel.lds_drains <= products // 4
    if target != "gfx1030":  # Its kernel has every option, and no registers left for addresses.
        in_pairs = (target, size) == ("gfx1100", 128)  # Their addresses in LDS change buffers with each step.
        assert kernel.addressing <= (13 if in_pairs else 0)
        assert kernel.hot_loop["scalar load"] == 0


@pytest.mark.parametrize("size", [64, 128] if IN_CI else [128])
@pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stem", ["sparse_attend", "forward_blocks"])
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_skipping_blocks_costs_the_hot_loop_little(target, stem, dtype, size):
    kernel, dense = (kernel_named(target, f"{each}_{dtype}_d{size}") for each in (stem, "forward_plain"))
    assert kernel.scratch_bytes == 0
    assert kernel.share >= dense.share - 0.03


@pytest.mark.parametrize("entry", ["plain", "attend"])
def test_the_8_bit_loop_of_rdna4_has_few_other_instructions(entry):
    kernel = kernel_named("gfx1201", f"int8_{entry}_fp16_d128")
    assert (kernel.hot_loop["matrix"], kernel.scratch_bytes) == (64, 0)
    assert 100 < kernel.hot_loop["valu"] <= 300


def test_the_8_bit_loop_of_rdna2_saves_a_third_of_the_cycles():
    exact, in_bytes = (kernel_named("gfx1030", f"{stem}_fp16_d128") for stem in ("vector_general", "int8_plain"))
    assert in_bytes.hot_loop["dot"] == 2 * (128 * 64 // in_bytes.threads) * 128 // 4  # Only the necessary ones.
    assert 2 * in_bytes.share / exact.share >= 1.5  # An instruction has twice the products.


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_the_whole_step_is_counted(target):
    kernel = kernel_named(target, "forward_plain_fp16_d128")
    assert kernel.hot_loop["matrix"] == 2 * (64 // 16) * (128 // 16)  # Only the necessary ones, for 64 keys.
    assert kernel.hot_loop["valu"] > 64 * 16 // 32 * 4  # The softmax was found: four operations per score.
    general = kernel_named(target, "forward_general_fp16_d128")
    assert min(general.addressing, general.hot_loop["scalar load"]) > 0  # So these can be found.
    assert kernel_named(target, "forward_key_mask_fp16_d128").narrow_loads > 0


@pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_the_whole_step_of_rdna2_is_counted(dtype):
    kernel = kernel_named("gfx1030", f"vector_general_{dtype}_d128")
    scores = 128 * 128 // kernel.threads
    assert kernel.hot_loop["dot"] == 2 * scores * 128 // 2  # Only the necessary ones.
    assert kernel.hot_loop["valu"] > 4 * scores


def test_a_step_repeats_inner_loops_and_skips_optional_branches():
    assembly = """
; %bb.0:
\tv_before
.LBB0_1: ; =>This Loop Header: Depth=1
\ts_cbranch_scc1 .LBB0_4
; %bb.2: ; in Loop: Header=BB0_1 Depth=1
\t; optional branch
; %bb.3: ; in Loop: Header=BB0_1 Depth=1
\tv_optional
.LBB0_4: ; Parent Loop BB0_1 Depth=1
; => This Inner Loop Header: Depth=2
\t; loop trips: 3
\tv_inner
\ts_cbranch_scc1 .LBB0_4
; %bb.5: ; in Loop: Header=BB0_1 Depth=1
\tv_outer
\ts_cbranch_scc1 .LBB0_1
; %bb.6:
\tv_after
"""
    assert [item for item in hot_loop(assembly) if item[0].startswith("v_")] == [("v_inner", 3), ("v_outer", 1)]


def test_the_report(capsys):
    report.main(["GFX1201", "--dtype", "fp16", "--head-size", "128"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("gfx1201 ")]
    assert {"forward_plain_fp16_d128", "forward_merge_fp16_d128"} <= {row[1] for row in rows}
    assert rows[0][-1].endswith("%")


def test_related_targets_share_their_code():
    """The wheels stay under their limit because of this."""
    items = build_code_objects(["gfx1201", "gfx1100", "gfx1200"], sources=["backward"], dtypes=["fp16"], sizes=[128])
    images = {item.name: seal.sealed(item.path.read_bytes(), 1) for item in items}
    for name, contents in twins.shrink(images, 1).items():
        assert len(contents) < 100 if name.startswith("gfx1200") else contents == images[name]

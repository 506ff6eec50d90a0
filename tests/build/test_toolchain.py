"""Finding compilers and probing them."""

import re
import sys
from pathlib import Path

import pytest
from fakes import linux_only, printing, write_llvm, write_program

from build_tools import ROOT, BuildError, host, kernels, package, rocm, toolchain
from build_tools.process import EXE
from build_tools.selection import Selection

ZIG = Path(pytest.importorskip("ziglang").__file__).with_name(f"zig{EXE}")
REFUSE_GFX1153 = "if '--offload-arch=gfx1153' in sys.argv: sys.exit('error: unknown target')"


@pytest.fixture
def no_pinned_compiler(monkeypatch):
    monkeypatch.setattr(toolchain, "_installed_zig", lambda: None)


def test_every_pin_names_the_same_compiler():
    pins = re.findall(r"ziglang\b[^\"]*", (ROOT / "pyproject.toml").read_text())
    assert set(pins) == {f"ziglang=={toolchain.PINNED_ZIG}"}


def test_rocm_folders_in_order(machine, monkeypatch):
    expected = [machine.site_packages / "_rocm_sdk_core", machine.site_packages / "_rocm_sdk_devel"]
    for name in ("ROCM_HOME", "ROCM_PATH", "HIP_PATH"):
        expected.append(machine.root / name)
        monkeypatch.setenv(name, f'"{expected[-1]}" ')  # As `set NAME="..." && ...` leaves it.
    expected += [machine.sdk(version) for version in ("10.0", "7.10", "7.2", "6.4")]
    expected += [machine.opt_rocm] * (sys.platform != "win32")
    for folder in expected:
        folder.mkdir(parents=True)
    assert rocm.roots() == expected


def test_active_environment_is_seen_from_a_separate_build_environment(tmp_path, monkeypatch):
    (tmp_path / "Lib" / "site-packages").mkdir(parents=True)
    (tmp_path / "pyvenv.cfg").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "Scripts"))
    assert tmp_path / "Lib" / "site-packages" in rocm.site_folders()


def test_pinned_compiler_comes_first_unless_asked(machine, monkeypatch):
    clang = write_llvm(machine.site_packages / "_rocm_sdk_core/lib/llvm/bin", ZIG)
    assert kernels.choose_amd_compiler(["gfx1100"]).llvm.zig == ZIG
    for request in ("ROCm", str(clang)):
        monkeypatch.setenv("FLASH_ATTN_ROCM_COMPILER", request)
        assert kernels.choose_amd_compiler(["gfx1100"]).llvm.name == str(clang)
    monkeypatch.setenv("FLASH_ATTN_ROCM_COMPILER", "rcom")
    with pytest.raises(BuildError, match="is 'rcom'; it must be pinned, rocm or the path"):
        kernels.choose_amd_compiler(["gfx1100"])


def test_each_broken_candidate_is_passed_over_with_its_reason(machine, monkeypatch):
    broken_zig = write_program(machine.root / "zig", "sys.exit('blocked by policy')")
    monkeypatch.setattr(toolchain, "_installed_zig", lambda: (broken_zig, toolchain.PINNED_ZIG))
    monkeypatch.setenv("HIP_PATH", str(machine.root / "uninstalled"))
    write_program(machine.sdk("10.0") / "bin/clang", printing("clang version 23.0.0\n"))
    write_llvm(machine.sdk("7.2") / "bin", ZIG, before="sys.exit(0)")
    write_llvm(machine.sdk("7.1") / "bin", ZIG, before=REFUSE_GFX1153)
    working = write_llvm(machine.sdk("6.4") / "bin", ZIG)

    compiler = kernels.choose_amd_compiler(["gfx1153"])
    assert compiler.llvm.name == str(working)
    reasons = ("blocked by policy", "no lld", "wrote no", "unknown target")
    assert all(reason in line for reason, line in zip(reasons, compiler.rejected, strict=True))


def test_older_compiler_drops_only_targets_that_nobody_named(machine, no_pinned_compiler):
    write_llvm(machine.sdk("6.4") / "bin", ZIG, before=REFUSE_GFX1153)
    selection = Selection(["gfx1100", "gfx1153"], demanded=["gfx1100"])
    package.settle_amd_compiler(selection)
    assert selection.targets == ["gfx1100"]
    assert "Skipped gfx1153" in " ".join(selection.reasons)
    with pytest.raises(BuildError, match="cannot build gfx1153"):
        package.settle_amd_compiler(Selection(["gfx1100", "gfx1153"], demanded=["gfx1153"]))


def test_no_compiler_names_the_ways_out(machine, no_pinned_compiler):
    with pytest.raises(BuildError, match=r"(?s)gfx1100.*not installed.*install ziglang==.*FLASH_ATTN_ROCM_ARCHS=cpu"):
        package.settle_amd_compiler(Selection(["gfx1100"]))


def test_a_compiler_that_windows_blocks_is_not_to_be_reinstalled(machine):
    rejected = ["the pinned ziglang: cannot start (An Application Control policy has blocked this file)"]
    message = str(toolchain.no_compiler_error("gfx1100", rejected))
    assert "Smart App Control" in message
    assert "pip install" not in message


def test_useless_nvcc_fails_only_a_build_that_named_its_target(machine):
    write_program(machine.path / "nvcc", "sys.exit('fatal error: cannot find cl.exe')")
    selection = Selection(["sm_89"])
    package.settle_nvcc(selection)
    assert selection.targets == []
    assert "cannot find cl.exe" in selection.reasons[0]
    with pytest.raises(BuildError, match=r"cannot build sm_89.*cannot find cl\.exe"):
        package.settle_nvcc(Selection(["sm_89"], demanded=["sm_89"]))


@linux_only
def test_system_compiler_builds_the_module_when_nothing_better_does(monkeypatch, no_pinned_compiler):
    monkeypatch.setenv("CC", "/no/such/cc")
    reasons = []
    assert Path(host.choose_compiler(host.platform_tag(), reasons).name).name in ("cc", "gcc")
    assert reasons[0].startswith("Passed over /no/such/cc: cannot start")


def test_other_platform_is_refused_by_name():
    with pytest.raises(BuildError, match="Cannot build for macosx_14_0_arm64"):
        host.choose_compiler("macosx_14_0_arm64", [])

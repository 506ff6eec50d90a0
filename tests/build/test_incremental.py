"""Real ninja and compiler on a tiny kernel, in folders with awkward names, and without the cache."""

import dataclasses
import re
import subprocess

import pytest
from fakes import AWKWARD_NAME
from tiny_project import Project

from build_tools import BuildError, kernels, ninja_file, package, resources, toolchain
from build_tools.ninja_file import Step, Tool

pytestmark = pytest.mark.usefixtures("no_cache")


@pytest.fixture
def project(tmp_path, llvm):
    return Project(tmp_path / AWKWARD_NAME, llvm)


def test_names_and_progress(project, capsys):
    names = [item.name for item in project.build(sizes=[32, 64])]
    stems = ("forward_fp16_d32", "forward_fp16_d64", "forward_t1_fp16_d64")
    assert names == [f"gfx1100/{stem}.hsaco" for stem in stems]
    assert re.search(r"\[\d+/\d+\] gfx1100/forward_fp16_d64.s", capsys.readouterr().out)


@pytest.mark.parametrize("change", ["header", "flag", "compiler"])
def test_only_a_change_rebuilds(project, monkeypatch, change):
    first = project.build_time()
    assert project.build_time() == first
    if change == "header":
        project.set_value(2)
    elif change == "flag":
        monkeypatch.setattr(kernels, "AMD_KERNEL_FLAGS", (*kernels.AMD_KERNEL_FLAGS, "-DOTHER"))
    else:  # An upgrade in place: the command stays the same.
        project.llvm = dataclasses.replace(project.llvm, clang=Tool(project.llvm.clang.command, "newer"))
    assert project.build_time() != first


def test_code_objects_do_not_depend_on_the_folder(project, tmp_path, llvm):
    assert project.build()[0].path.read_bytes() == Project(tmp_path / "other", llvm).build()[0].path.read_bytes()


def test_compile_error_is_repeated_in_the_exception(project):
    project.set_value("misspelt")
    with pytest.raises(BuildError, match="undeclared identifier 'misspelt'"):
        project.build()


def test_warning_fails_the_build_only_on_request(project, monkeypatch):
    project.set_value("1\n#warning beware")
    monkeypatch.delenv("FLASH_ATTN_ROCM_WERROR", raising=False)
    project.build()
    monkeypatch.setenv("FLASH_ATTN_ROCM_WERROR", "1")
    with pytest.raises(BuildError, match="beware"):
        project.build()


@pytest.mark.parametrize(
    "target", ["gfx1201", pytest.param("sm_90", marks=pytest.mark.skipif(not toolchain.find_nvcc(), reason="no nvcc"))]
)
def test_registers_and_scratch_are_recorded(tmp_path, llvm, target):
    figures = resources.read_resources(Project(tmp_path, llvm).build(target)[0])
    assert figures.keys() == {"lean", "hungry"}
    assert figures["lean"]["scratch_bytes"] == 0
    assert 1200 <= figures["hungry"]["scratch_bytes"] < 1300
    assert 2 <= figures["lean"]["registers"] <= 32


def test_nothing_of_an_earlier_build_stays_in_the_package(tmp_path):
    (tmp_path / "_C.pyi").touch()
    old = ("_C.abi3.so", "code_objects/gfx1100/a.hsaco", "code_objects/gfx1201/a.hsaco", "code_objects/gfx1201/b.hsaco")
    package.replace_built_files(tmp_path, dict.fromkeys(old, b"old"))
    package.replace_built_files(tmp_path, dict.fromkeys(("_C.pyd", "code_objects/gfx1201/a.hsaco"), b"new"))
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"_C.pyi", "_C.pyd", "code_objects", "code_objects/gfx1201", "code_objects/gfx1201/a.hsaco"}
    assert (tmp_path / "code_objects/gfx1201/a.hsaco").read_bytes() == b"new"


def test_max_jobs_reaches_ninja(project, monkeypatch):
    commands, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **rest: commands.append(command) or popen(command, **rest))
    monkeypatch.setenv("MAX_JOBS", "7 ")
    project.build()
    assert "-j7" in commands[-1]


@pytest.mark.parametrize("setting", ["0", "-1", "many"])
def test_bad_max_jobs_is_named(monkeypatch, setting):
    monkeypatch.setenv("MAX_JOBS", setting)
    with pytest.raises(BuildError, match=f"MAX_JOBS is '{setting}'"):
        ninja_file.job_count()


def test_windows_escaping_and_quoting():
    clang = Tool((r"C:\Program Files\$ö\clang.exe",), "22")
    files = ninja_file.render([Step(clang, ["-ID:\\a b\\", r"D:\a b\$x.c"], [r"D:\a b\$x.c"], "x.o")], windows=True)
    assert r"build x.o: run D$:\a$ b\$$x.c x.o.stamp" in files["build.ninja"]
    assert r'line = "C:\Program Files\$$ö\clang.exe" --rsp-quoting=windows @x.o.rsp' in files["build.ninja"]
    assert files["x.o.rsp"] == r'"-ID:\a b\\" "D:\a b\$x.c"'

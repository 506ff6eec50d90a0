"""The cache of compiled files: what it spares, and that no state of it gives a wrong file or fails a build."""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

import pytest
from fakes import AWKWARD_NAME, WINDOWS, write_llvm
from support.common import at_once
from tiny_project import Project

from build_tools import BuildError, cache, host, kernels, ninja_file, repairs, toolchain

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def fresh(tmp_path, llvm):
    """Makes a copy of the source in a new folder."""
    return lambda name="first": Project(tmp_path / AWKWARD_NAME / name, llvm)


@pytest.fixture
def made(monkeypatch):
    """The outputs that ninja is asked for."""
    outputs, run = [], ninja_file.run
    monkeypatch.setattr(
        ninja_file, "run", lambda steps, *rest: outputs.extend(step.output for step in steps) or run(steps, *rest)
    )
    return outputs


def compiled(made):
    return [name.partition("/")[0] for name in made if name.endswith(("_d32.s", ".cubin"))]


def files_of(item):
    return [path.read_bytes() for path in (item.path, item.assembly, item.compiled_assembly)]


def test_a_copy_in_another_folder_gets_every_file_without_a_step(fresh, made):
    expected = files_of(*fresh().build())
    made.clear()
    assert files_of(*fresh("second").build()) == expected
    assert made == []


def test_an_edit_rebuilds_only_the_family_that_includes_it(fresh, made):
    fresh().build("gfx1100", "gfx1201")
    made.clear()
    (edited := fresh("second")).set_family("rdna4", 5)
    edited.build("gfx1100", "gfx1201")
    assert {name.partition("/")[0] for name in made} == {"gfx1201"}


def test_an_edit_counts_even_with_the_old_time_and_size(fresh):
    project = fresh()
    first, status = project.image(), (project.sources / "value.h").stat()
    project.set_value(2)
    os.utime(project.sources / "value.h", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.image() != first


def test_a_new_header_that_hides_an_old_one_counts(fresh):
    project = fresh()
    first = project.image()
    project.write("matrix/value.h", "#define VALUE 7\n")
    assert project.image() != first


@pytest.mark.parametrize("change", ["flag", "version", "variable"])
def test_the_compiler_and_its_flags_count(fresh, made, monkeypatch, change):
    fresh().build()
    project = fresh("second")
    if change == "flag":
        monkeypatch.setattr(kernels, "AMD_KERNEL_FLAGS", (*kernels.AMD_KERNEL_FLAGS, "-fno-unroll-loops"))
    elif change == "version":
        clang = dataclasses.replace(project.llvm.clang, version="newer")
        project.llvm = dataclasses.replace(project.llvm, clang=clang)
    else:
        monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", "+-fno-unroll-loops")
    project.build()
    assert compiled(made) == ["gfx1100"] * 2


def test_two_compilers_of_one_version_share_nothing(fresh, made, llvm, tmp_path, monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setenv(toolchain.COMPILER_VARIABLE, str(write_llvm(tmp_path / name, llvm.zig, before=f"# {name}")))
        (project := fresh(name)).llvm = next(toolchain.find_llvms([]))
        project.build()
    assert compiled(made) == ["gfx1100"] * 2


def test_a_changed_repair_runs_again_on_the_same_assembly(fresh, made, tmp_path, monkeypatch):
    copies = [Path(shutil.copy(path, tmp_path)) for path in repairs.source_files()]
    monkeypatch.setattr(repairs, "source_files", lambda: copies)
    fresh().build()
    made.clear()
    copies[-1].write_text("changed")
    fresh("second").build()
    assert [name.partition(".")[2] for name in made] == ["repaired.s", "o", "hsaco"]


def test_a_cached_warning_still_fails_on_request(fresh, monkeypatch):
    (project := fresh()).set_family("rdna3", "0; static void unused() {} constexpr int kOther = 0")
    monkeypatch.delenv("FLASH_ATTN_ROCM_WERROR", raising=False)
    project.build()
    monkeypatch.setenv("FLASH_ATTN_ROCM_WERROR", "1")
    with pytest.raises(BuildError, match="unused"):
        project.build()


@pytest.mark.parametrize("is_undone_in_time", [False, True])
def test_an_edit_during_a_build_poisons_nothing(fresh, monkeypatch, is_undone_in_time):
    project, run = fresh(), ninja_file.run

    def run_on_other_text(*arguments):
        project.set_value(2)
        run(*arguments)
        project.set_value(1 if is_undone_in_time else 2)

    with monkeypatch.context() as patch:
        patch.setattr(ninja_file, "run", run_on_other_text)
        other = project.image()
    project.set_value(1)
    assert project.image() == fresh("second").image() != other


def test_ninja_does_not_take_a_restored_file_for_its_own(fresh, monkeypatch):
    project, usual = fresh(), kernels.AMD_KERNEL_FLAGS
    monkeypatch.setattr(kernels, "AMD_KERNEL_FLAGS", (*usual, "-Dlean=renamed"))
    other = fresh("second").image()
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "AMD_KERNEL_FLAGS", usual)
        patch.setenv(cache.VARIABLE, "off")
        first = project.image()
    assert project.image() == other != first
    monkeypatch.setattr(kernels, "AMD_KERNEL_FLAGS", usual)
    assert project.image() == first


@pytest.mark.parametrize("damage", ["emptied", "cut short", "one bit", "exchanged", "a folder", "one is gone"])
def test_damaged_entries_are_misses(fresh, made, own_cache, damage):
    expected = files_of(*fresh().build())
    entries = {path: path.read_bytes() for path in sorted(own_cache.iterdir())}
    for index, (path, data) in enumerate(entries.items()):
        replacements = {
            "emptied": b"",
            "cut short": data[:-1],
            "one bit": data[:99] + bytes([data[99] ^ 1]) + data[100:],
            "exchanged": list(entries.values())[index - 1],
        }
        if damage in replacements:
            path.write_bytes(replacements[damage])
        elif damage == "a folder":
            path.unlink()
            path.mkdir()
        elif index == 0:
            path.unlink()
    made.clear()
    assert files_of(*fresh("second").build()) == expected
    assert made
    assert damage == "a folder" or {path: path.read_bytes() for path in own_cache.iterdir()} == entries


def test_a_cache_that_cannot_be_written_costs_no_rebuild(fresh, own_cache):
    own_cache.write_text("a file is in the way")
    project = fresh()
    assert project.build_time() == project.build_time()


def test_builds_at_once_agree_and_leave_a_sound_cache(fresh, made):
    images = at_once(Project.image, [fresh(name) for name in "abc"])
    made.clear()
    assert set(images) == {fresh().image()}
    assert made == []


def test_the_longest_unused_entries_go_and_other_files_stay(own_cache, monkeypatch):
    for age, key in enumerate("abc"):
        cache.store(key, os.urandom(1000))
        os.utime(cache._entry(key), (100 - age, 100 - age))
    (own_cache / "notes.compiled").write_bytes(bytes(5000))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    assert cache.load("c")
    cache.trim()
    assert [key for key in "abc" if cache.load(key)] == ["a", "c"]
    assert (own_cache / "notes.compiled").exists()


def test_a_build_keeps_to_the_limit(fresh, own_cache, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 3000)
    fresh().build()
    assert 0 < sum(path.stat().st_size for path in own_cache.iterdir()) <= 3000


def test_where_the_cache_is(tmp_path, monkeypatch):
    def folder(setting):
        monkeypatch.setenv(cache.VARIABLE, setting)
        return cache.folder()

    base = "LOCALAPPDATA" if WINDOWS else "XDG_CACHE_HOME"
    monkeypatch.setenv(base, str(tmp_path))
    assert folder("") == folder("ON") == tmp_path / "flash_attn_rocm" / "compiled"
    assert folder(f'\u202a"{tmp_path / AWKWARD_NAME}" ') == tmp_path / AWKWARD_NAME
    assert folder('"Off" ') is folder("0") is None
    monkeypatch.setenv(base, "relative")
    assert folder("").is_relative_to(Path.home())


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="no nvcc")
def test_nvcc(tmp_path, made):
    nvcc = kernels.choose_nvcc("sm_80")
    first, second = (Project(tmp_path / name, None, nvcc) for name in ("first", "second"))  # nvcc expands a "$".
    assert first.image("sm_80") == second.image("sm_80")
    assert compiled(made) == ["sm_80"]
    second.write("value.h", "#ifdef __CUDA_ARCH__\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n")
    assert second.image("sm_80") != first.image("sm_80")


@pytest.mark.parametrize("platform", [host.WINDOWS, *[host.MANYLINUX] * (sys.platform == "linux")])
def test_the_modules_objects(tmp_path, made, llvm, platform):
    compiler, libraries = host.choose_compiler(platform, []), []
    for name, value in (("first", 1), ("second", 1), ("third", 2)):
        (folder := tmp_path / AWKWARD_NAME / name).mkdir(parents=True)
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        (folder / "a.c").write_text('#include "value.h"\n#include "flash_attn_rocm.h"\nFAR_API int value = VALUE;\n')
        libraries.append(host.build_library(compiler, [folder / "a.c"], tmp_path / "build").read_bytes())
    assert made.count("a.c.o") == 2
    assert libraries[0] == libraries[1] != libraries[2]


@pytest.mark.parametrize(("is_pinned", "streams"), [(True, ["gfx1201"]), (False, ["gfx1200", "gfx1201"])])
def test_only_the_pinned_compiler_shares_a_stream(fresh, made, is_pinned, streams):
    project = fresh()
    project.llvm = project.llvm if is_pinned else dataclasses.replace(project.llvm, name="another")
    project.build("gfx1200", "gfx1201")
    assert compiled(made) == streams

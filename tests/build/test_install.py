"""Real installations on Linux, outside the checkout, beside a ROCm nightly of torch."""

import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from fakes import (
    AWKWARD_NAME,
    build_only,
    clean_environment,
    copy_source,
    hollow_out,
    linux_only,
    printing,
    write_program,
)
from support.node_zips import unpack, write_zip

from build_tools import cache, toolchain
from build_tools.from_package import manifest

pytestmark = [pytest.mark.install, linux_only]

NIGHTLY = "2.12.0a0+rocm7.13"
MAIN_JOB = Path(__file__).with_name("main_job.py")
# Other systems' C libraries, and C++'s. They are five sixths of the files that each isolated build would unpack.
UNUSED_IN_ZIG = re.compile(r"ziglang/lib/(libcxx|libtsan|libc/(include/)?[^/]*(bsd|windows|darwin|mingw|musl|wasi))")


def run(*command, cwd, **variables):
    env = clean_environment(**{cache.VARIABLE: str(cache.folder() or "off")} | variables)
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    """The build requirements. With no index beside them, an attempt to replace torch fails instead of downloading."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    requirements = ["setuptools", "ninja", f"ziglang=={toolchain.PINNED_ZIG}"]
    run(sys.executable, "-m", "pip", "download", "--no-deps", *requirements, cwd=folder)
    (zig,) = folder.glob("ziglang-*.whl")
    with zipfile.ZipFile(zig) as whole, zipfile.ZipFile(folder / "part", "w") as part:
        for entry in whole.infolist():
            if not UNUSED_IN_ZIG.match(entry.filename):
                part.writestr(entry, whole.read(entry), zipfile.ZIP_STORED)
    (folder / "part").replace(zig)
    return folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    source = build_only(copy_source(folder / "source"))
    hollow_out(source, set(manifest.SOURCES) - {"wide", "append"})
    run(sys.executable, "-m", "build_tools.release", "--archs=gfx1201", f"--output={folder}", cwd=source)
    return folder


@pytest.fixture(scope="module")
def new_venv(tmp_path_factory):
    """Copying one is much faster than making another, and `python -m pip` works from any place."""
    folder = tmp_path_factory.mktemp("new")
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    return folder / "venv"


class User:
    """A virtual environment in which this process's torch poses as a nightly."""

    def __init__(self, home, wheelhouse, new_venv):
        self.home, self.python = home, home / "venv" / "bin" / "python"
        self.variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheelhouse), "PIP_CACHE_DIR": str(home / "cache")}
        self.variables |= {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheelhouse), "UV_CACHE_DIR": str(home / "cache")}
        self.variables["PYTORCH_ROCM_ARCH"] = "cpu"  # Fast on any machine; a test may outrank it.
        shutil.copytree(new_venv, home / "venv", symlinks=True)
        (self.site,) = home.glob("venv/lib/python*/site-packages")
        for entry in Path(torch.__file__).parents[1].iterdir():
            ours = entry.name.startswith(("flash_attn", "ziglang", "ninja", "_rocm", "__"))
            if not ours and entry.suffix in ("", ".py", ".libs") and not (self.site / entry.name).exists():
                (self.site / entry.name).symlink_to(entry)
        self.torch_record = self.site / f"torch-{NIGHTLY}.dist-info" / "RECORD"
        self.torch_record.parent.mkdir()
        self.torch_record.with_name("METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {NIGHTLY}\n")
        self.torch_record.write_text(f"{self.torch_record.relative_to(self.site)},,\n")

    def run(self, *command, **variables):
        return run(*command, cwd=self.home, **self.variables | variables)

    def pip_install(self, *arguments, **variables):
        self.run(self.python, "-m", "pip", "install", *arguments, **variables)

    def check(self):
        """Runs attention, checks that torch is as it was, and returns the build's record."""
        assert str(self.site) in self.run(self.python, MAIN_JOB)
        assert list(self.site.glob("torch-*.dist-info/RECORD")) == [self.torch_record]
        return json.loads((self.site / "flash_attn_rocm" / "build_info.json").read_text())

    def rebuild(self, target):
        code = f"from flash_attn_rocm._machine.build_info import rebuild_command; print(rebuild_command({target!r}))"
        self.run(*shlex.split(self.run(self.python, "-c", code)))


@pytest.fixture
def user(tmp_path, wheelhouse, new_venv):
    (home := tmp_path / AWKWARD_NAME).mkdir()
    return User(home, wheelhouse, new_venv)


@pytest.mark.parametrize(("platform", "module"), [("win_amd64", "_C.pyd"), ("manylinux_2_17_x86_64", "_C.abi3.so")])
def test_wheel_holds_what_its_platform_needs_and_no_more(release, platform, module):
    (wheel,) = release.glob(f"flash_attn_rocm-*-cp310-abi3-{platform}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        record = json.loads(archive.read("flash_attn_rocm/build_info.json"))
    assert all(name.isascii() and name.startswith("flash_attn_rocm") for name in names)
    package = release / "source" / "flash_attn_rocm"
    sources = {
        path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"
    }
    built = {module, "build_info.json", *(f"code_objects/{name}" for name in record["kernels"])}
    assert {name.partition("/")[2] for name in names if "dist-info" not in name} == sources | built
    assert len(record["kernels"]) == sum(map(len, manifest.FAMILIES["rdna4"].builds.values()))
    assert all(record["kernels"].values())


def test_zip_holds_both_wheels_with_their_kernels_once(release):
    (path,) = release.glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        copy = archive.read("flash-attn-rocm/flash_attn_rocm_copy.txt").decode().strip()
        for wheel in map(zipfile.ZipFile, release.glob("*.whl")):
            with wheel:
                for name in filter(re.compile(r".*/(_C\..*|.*\.hsaco)").fullmatch, wheel.namelist()):
                    assert archive.read(f"flash-attn-rocm/{copy}/{name}") == wheel.read(name)
    assert {"_C.pyd", "_C.abi3.so", "LICENSE", "README.md", "install.md"} < {Path(name).name for name in names}
    kernels = [Path(name).name for name in names if name.endswith(".hsaco")]
    assert len(kernels) == sum(map(len, manifest.FAMILIES["rdna4"].builds.values()))


def test_zip_needs_no_pip_and_gives_way_to_a_newer_wheel(user, release):
    folder = unpack(*release.glob("*.zip"), user.home / "custom_nodes") / "flash-attn-rocm"
    report = json.loads(user.run(user.python, folder / "command.py", "doctor", "--json", PATH=""))
    assert report["ok"]
    assert report["build"]["code_objects"]["gfx1201"]
    assert Path(report["build"]["folder"]).is_relative_to(folder)

    user.pip_install(*release.glob("*manylinux*.whl"))
    older = unpack(write_zip(user.home / "older", "0.0.1"), user.home / "another") / "flash-attn-rocm"
    assert report["versions"]["flash_attn_rocm"] in user.run(user.python, older / "command.py", "--version")


def test_wheel_leaves_torch_alone_even_when_forced(user, release):
    user.pip_install("--force-reinstall", *release.glob("*manylinux*.whl"))
    assert user.check()["targets"] == ["gfx1201"]


def test_sdist_sees_the_pip_sdk_through_isolation(user, release):
    (sdist,) = release.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyd", ".hsaco", ".pyc"))]
        carried = {name.partition("/")[2] for name in archive.getnames()}
        assert carried >= {"compat/pyproject.toml", "compat/sageattention/pyproject.toml"}
    write_program(user.site / "_rocm_sdk_core" / "bin" / "rocminfo", printing("Agent 1\n  Name: gfx803\n"))
    user.pip_install("--force-reinstall", sdist, PYTORCH_ROCM_ARCH="")
    record = user.check()
    assert "_rocm_sdk_core/bin/rocminfo listed gfx803" in record["reasons"][0]
    assert "pinned" in record["compiler"]["host"]


def test_rebuild_command_gets_past_pips_wheel_cache(user):
    source = copy_source(user.home / "repository")
    git = ("git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        user.run(*git, *arguments)
    user.pip_install(f"git+{source.as_uri()}@{user.run(*git, 'rev-parse', 'HEAD').strip()}")
    assert "PYTORCH_ROCM_ARCH" in user.check()["reasons"][0]
    assert list((user.home / "cache").rglob("flash_attn_rocm-*.whl")), "pip should have kept the wheel"
    user.rebuild("cpu")
    assert user.check()["reasons"][0] == "FLASH_ATTN_ROCM_ARCHS was 'cpu'."


def test_uv_installs_and_rebuilds_without_stale_files(user):
    uv = Path(importlib.import_module("uv").find_uv_bin())
    user.variables["PATH"] = f"{uv.parent}:{clean_environment()['PATH']}"
    source = copy_source(user.home / "checkout")
    user.run(uv, "pip", "install", "--python", user.python, source)
    assert user.check()["targets"] == []
    code = "import flash_attn_rocm; print(flash_attn_rocm.__file__)"
    assert str(user.site) in run(user.python, "-c", code, cwd=source)

    (staging,) = source.glob("build/lib.*/flash_attn_rocm")
    for package in (staging, source / "flash_attn_rocm"):
        (package / "code_objects" / "gfx1100").mkdir(parents=True)
        (package / "code_objects" / "gfx1100" / "stale.hsaco").touch()
    (staging / "stale.py").touch()
    user.rebuild("cpu")
    assert user.check()["reasons"][0] == "FLASH_ATTN_ROCM_ARCHS was 'cpu'."
    assert not list((user.site / "flash_attn_rocm").rglob("stale*"))


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
def test_editable_build_needs_only_gcc_ninja_and_setuptools(user):
    user.pip_install("--upgrade", "setuptools", "ninja")
    source = copy_source(user.home / "checkout")
    user.pip_install("--no-build-isolation", "-e", source)
    assert str(source) in user.run(user.python, MAIN_JOB)
    assert "clang" not in json.loads((source / "flash_attn_rocm" / "build_info.json").read_text())["compiler"]["host"]

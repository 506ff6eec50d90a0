"""Stand-ins for the programs and folders that the build looks for."""

import importlib.resources
import io
import os
import re
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from build_tools import ROOT, process
from build_tools.from_package import manifest

SAMPLES = Path(__file__).parent / "samples"
AWKWARD_NAME = "Zoë 测试 (a&b) $x"
WINDOWS = sys.platform == "win32"
linux_only = pytest.mark.skipif(WINDOWS, reason="needs Linux")

_SETTINGS = re.compile(
    r"(FLASH_ATTN_ROCM|ROCM|HIP|HSA|CUDA|CONDA)_.*|GPU_ARCHS|PYTORCH_ROCM_ARCH|MAX_JOBS|CC|PYTHONPATH"
)


def clean_environment(**extra):
    """This process's variables, less those that steer the build."""
    return {name: value for name, value in os.environ.items() if not _SETTINGS.fullmatch(name)} | extra


def copy_source(destination):
    """What a fresh clone holds of the product."""
    built = shutil.ignore_patterns("__pycache__", "code_objects", "build_info.json", "*.so", "*.pyd", "*.egg-info")
    for name in ("build_tools", "compat", "csrc", "docs", "flash_attn_rocm", "kernels"):
        shutil.copytree(ROOT / name, destination / name, ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "LICENSE", "README.md"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, destination)
    return destination


def release_for_the_cpu(folder, *options):
    """Returns the folder with the release's files."""
    command = [sys.executable, "-m", "build_tools.release", "--archs=cpu", *options]
    outcome = process.run(command, timeout=600, cwd=copy_source(folder))
    assert not outcome.failure, outcome.output
    return folder / "dist"


def write_program(path, source, windows_python=sys.executable if WINDOWS else None):
    """An executable that runs Python source; on Windows, behind the launcher that pip gives to scripts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"import os, subprocess, sys, time\n{source}\n"
    if not windows_python:
        path.write_text(f"#!{sys.executable} -IS\n{source}", encoding="utf-8")
        path.chmod(0o755)
        return path
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("__main__.py", source)
    launcher = (importlib.resources.files("pip._vendor.distlib") / "t64.exe").read_bytes()
    path = path.with_name(f"{path.name}.exe")
    path.write_bytes(launcher + f'#!"{windows_python}" -S\n'.encode() + archive.getvalue())
    return path


def printing(output, then=""):
    """The source of a program that prints text or bytes, and then runs `then`."""
    data = output if isinstance(output, bytes) else output.encode()
    return f"os.write(1, {data!r})\n{then}"


def write_llvm(folder, zig, before="", **options):
    """A clang and an lld as a ROCm SDK has them. They run `before`, then the real ones inside `zig`."""
    zig = str(zig)
    headers = f"os.path.join(os.path.dirname({zig!r}), 'lib', 'include')"
    clang = f"[{zig!r}, 'clang', *sys.argv[1:], '-Qunused-arguments', '-isystem', {headers}]"
    lld = f"[{zig!r}, {{'gnu': 'ld.lld', 'link': 'lld-link'}}[sys.argv[2]], *sys.argv[3:]]"
    write_program(folder / "lld", f"sys.exit(subprocess.call({lld}))", **options)
    return write_program(folder / "clang", f"{before}\nsys.exit(subprocess.call({clang}))", **options)


@dataclass
class FakeMachine:
    root: Path

    def __post_init__(self):
        self.path = self.root / "on path"
        self.program_files = self.root / "Program Files"
        self.site_packages = self.root / "site-packages"
        self.opt_rocm = self.root / "opt" / "rocm"
        self.sysfs = self.root / "sys"

    def sdk(self, version):
        return self.program_files / "AMD" / "ROCm" / version

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def hollow_out(source, names):
    """Empties these kernels in a copy of the source, where the real ones would only take longer."""
    for name in names:
        (source / "kernels" / manifest.SOURCES[name].file).write_text(
            'extern "C" __attribute__((global)) void nothing() {}\n'
        )


def _extend(path, code):
    with path.open("a", encoding="utf-8") as file:
        file.write(code)


def build_only(source, names=tuple(manifest.SOURCES)):
    """Makes a copy of the source build only these kernels, each at its first head size."""
    _extend(
        source / "flash_attn_rocm" / "_manifest.py",
        f"""
for _family in FAMILIES.values():
    _kept = [(x._replace(head_sizes=x.head_sizes[:1]), y) for x, y in _family.builds.items() if x.name in {list(names)}]
    _family.builds.clear()
    _family.builds.update(_kept)
""",
    )
    return source


def unoptimised(source):
    """Makes a copy of the source build its module several times faster, where no cache can have it."""
    # Without optimisation, zig would add its sanitizer.
    _extend(source / "build_tools" / "host.py", 'HOST_FLAGS += ("-O0", "-fno-sanitize=undefined")\n')
    return source

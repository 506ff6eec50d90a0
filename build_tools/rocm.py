"""Where ROCm may be installed. Nothing here is trusted until a tool from it has been run."""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from build_tools.from_package import variables
from build_tools.process import EXE

LINUX_ROOT = Path("/opt/rocm")


def site_folders() -> list[Path]:
    """The user's site-packages folders. pip's isolation takes them off sys.path, but leaves them on the disk."""
    folders = [sysconfig.get_path("platlib"), sysconfig.get_path("purelib"), *site.getsitepackages(), *sys.path]
    folders.append(site.getusersitepackages())
    # uv builds in an environment of its own. The user's shows only on PATH, if it is active.
    active = [folder.parent for folder in path_folders() if os.path.isfile(folder.parent / "pyvenv.cfg")]
    for prefix in filter(None, [*active, path_variable("CONDA_PREFIX")]):
        folders += map(str, [prefix / "Lib" / "site-packages", *sorted(prefix.glob("lib/python3*/site-packages"))])
    return [Path(folder) for folder in dict.fromkeys(folders) if folder and os.path.isdir(folder)]


def path_variable(name: str) -> Path | None:
    value = variables.read_path(name)
    return Path(value) if value else None


def numeric_version(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", path.name)]


def roots() -> list[Path]:
    """The ROCm folders that exist, best first."""
    found = [folder / name for folder in site_folders() for name in ("_rocm_sdk_core", "_rocm_sdk_devel")]
    found += filter(None, map(path_variable, ("ROCM_HOME", "ROCM_PATH", "HIP_PATH")))
    if program_files := path_variable("PROGRAMFILES"):
        found += sorted((program_files / "AMD" / "ROCm").glob("*"), key=numeric_version, reverse=True)
    if sys.platform != "win32":
        found.append(LINUX_ROOT)
    return [root for root in dict.fromkeys(found) if os.path.isdir(root)]


def path_folders() -> list[Path]:
    return [Path(folder) for folder in map(variables.path, os.get_exec_path()) if folder]


def find_programs(*names: str) -> Iterator[Path]:
    """Each distinct copy of the programs, in the ROCm folders and then on PATH."""
    seen = set()
    for folder in [*(root / sub for root in roots() for sub in ("lib/llvm/bin", "llvm/bin", "bin")), *path_folders()]:
        for name in names:
            program = folder / f"{name}{EXE}"
            if os.path.isfile(program) and (real := os.path.realpath(program)) not in seen:
                seen.add(real)
                yield program.absolute()

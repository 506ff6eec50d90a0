"""The compilers that the build may use, best first. kernels.py and host.py probe them by compiling."""

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from build_tools import BuildError, process, rocm
from build_tools.from_package import advice, variables
from build_tools.ninja_file import Tool
from build_tools.process import EXE

PINNED_ZIG = "0.17.1"  # Also in pyproject.toml.
_PINNED_NAME = f"the pinned ziglang {PINNED_ZIG}"
COMPILER_VARIABLE = "FLASH_ATTN_ROCM_COMPILER"


@dataclass(frozen=True)
class Llvm:
    """A clang and the lld that goes with it."""

    name: str
    clang: Tool
    elf_linker: Tool
    coff_linker: Tool
    zig: Path | None = None

    def __str__(self) -> str:
        return f"{self.clang.version} ({self.name})"

    @property
    def is_pinned(self) -> bool:
        return self.name == _PINNED_NAME


def warnings_are_errors() -> bool:
    try:
        return variables.read_switch("FLASH_ATTN_ROCM_WERROR", default=False)
    except RuntimeError as error:
        raise BuildError(f"{error}.") from None


def version_of(*command: str) -> str:
    outcome = process.run([*command, "--version"], timeout=120)
    if outcome.failure:
        raise BuildError(outcome.summary())
    lines = outcome.output.strip().splitlines() or ["unknown version"]
    return next((line for line in lines if re.search(r"[0-9]\.[0-9]", line)), lines[0]).strip()


def _from_zig(zig: Path, name: str) -> Llvm:
    version = version_of(str(zig), "clang")
    clang, elf, coff = (Tool((str(zig), tool), version) for tool in ("clang", "ld.lld", "lld-link"))
    return Llvm(name, clang, elf, coff, zig)


def _from_clang(clang: Path) -> Llvm:
    version = version_of(str(clang))
    suffix = match[0] if (match := re.search(r"-[0-9]+$", clang.stem)) else ""
    names = (f"lld{suffix}", f"ld.lld{suffix}", "lld", "ld.lld", "lld-link")
    folders = (clang.parent, clang.resolve().parent, *rocm.path_folders())
    for lld in (folder / f"{name}{EXE}" for folder in folders for name in names):
        if os.path.isfile(lld):
            # Every copy of lld holds every flavour, whatever its name.
            elf, coff = (Tool((str(lld), "-flavor", flavour), version) for flavour in ("gnu", "link"))
            return Llvm(str(clang), Tool((str(clang),), version), elf, coff)
    raise BuildError("there is no lld beside it or on PATH")


def _installed_zig() -> tuple[Path, str] | None:
    """Its program and version. Inside pip's hooks, importlib.metadata would answer with our own package."""
    spec = importlib.util.find_spec("ziglang")
    if not spec or not spec.origin:
        return None
    package = Path(spec.origin).absolute().parent
    versions = (path.stem.partition("-")[2] for path in package.parent.glob("ziglang-*.dist-info"))
    return package / f"zig{EXE}", next(versions, "of unknown version")


def _other_clangs() -> list[Path]:
    """ROCm's, then those on PATH, then Debian's numbered ones."""
    numbered = [
        path
        for folder in rocm.path_folders()
        if os.path.isdir(folder) and os.access(folder, os.R_OK)
        for path in folder.glob("clang-[1-9][0-9]")
    ]
    numbered.sort(key=rocm.numeric_version, reverse=True)
    return list(rocm.find_programs("clang", "amdclang", *dict.fromkeys(path.name for path in numbered)))


def requested_compiler() -> str:
    return str(rocm.path_variable(COMPILER_VARIABLE) or "")


def _candidates(rejected: list[str]) -> Iterator[tuple[Path, str]]:
    request = requested_compiler()
    if request.lower() not in ("", "pinned", "rocm"):
        if not os.path.isfile(request):
            raise BuildError(f"{COMPILER_VARIABLE} is {request!r}; it must be pinned, rocm or the path of a clang.")
        yield Path(request).absolute(), request
        return
    zig = None if request.lower() == "rocm" else _installed_zig()
    if zig and zig[1] == PINNED_ZIG:
        yield zig[0], _PINNED_NAME
    elif request.lower() != "rocm":
        rejected.append(f"{_PINNED_NAME}: not installed")
    if request.lower() != "pinned":
        yield from ((clang, str(clang)) for clang in _other_clangs())
        if zig and zig[1] != PINNED_ZIG:
            yield zig[0], f"ziglang {zig[1]}"


def find_llvms(rejected: list[str]) -> Iterator[Llvm]:
    """Each LLVM that starts. Adds to `rejected` a line for each that does not."""
    for program, name in _candidates(rejected):
        try:
            yield _from_zig(program, name) if program.stem == "zig" else _from_clang(program)
        except BuildError as error:
            rejected.append(f"{name}: {error}")


def find_nvcc() -> Path | None:
    homes = [*filter(None, map(rocm.path_variable, ("CUDA_HOME", "CUDA_PATH"))), Path("/usr/local/cuda")]
    folders = [*rocm.path_folders(), *(home / "bin" for home in homes)]
    return next((nvcc for folder in folders if os.path.isfile(nvcc := folder / f"nvcc{EXE}")), None)


def no_compiler_error(purpose: str, rejected: list[str]) -> BuildError:
    request = requested_compiler()
    usual = f"A plain `pip install` brings a compiler; with --no-build-isolation, first install ziglang=={PINNED_ZIG}."
    return BuildError(
        f"No compiler can build {purpose}. Tried:\n"
        + "".join(f"  {line}\n" for line in rejected or ["nothing: no clang was found"])
        + (f"{COMPILER_VARIABLE}={request} limited the search. " if request else "")
        + (advice.for_blocked_file("\n".join(rejected)) or usual)
    )

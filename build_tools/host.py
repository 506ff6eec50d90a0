"""Compiles csrc/ into the one extension module, for Linux or for Windows."""

import os
import platform as platform_module
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools import ROOT, BuildError, jobs, ninja_file, seal, tables, toolchain, windows_imports
from build_tools.jobs import Job
from build_tools.ninja_file import Step, Tool
from build_tools.toolchain import Llvm

HOST_FLAGS = (
    *("-std=c11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"),
    "-fasynchronous-unwind-tables",  # For profilers and debuggers.
    "-Werror=implicit-function-declaration",
    *("-DFAR_BUILDING_LIBRARY", "-DPy_LIMITED_API=0x030A0000"),
)
_INCLUDE_FOLDERS = ("csrc", "csrc/include", "csrc/python/abi3", "kernels")
WINDOWS_FLAGS = (
    "--target=x86_64-pc-windows-msvc",
    "-nostdlibinc",  # csrc/windows/include stands in for Visual Studio and the Windows SDK.
    "-fno-stack-protector",
    # The same C as on Linux. Posing as MSVC, older clangs would also hide the intrinsics of target attributes.
    *("-fno-ms-compatibility", "-fno-ms-extensions", "-fdeclspec"),
)
WINDOWS, MANYLINUX = RELEASE_PLATFORMS = ("win_amd64", "manylinux_2_17_x86_64")

# It uses what the oldest compilers lack, and needs both the headers and the libraries.
_PROBE = """#include <stdatomic.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <immintrin.h>
__attribute__((target("avx512f,avx512bf16"))) void dot(__m512 *c, __m512bh *a) { *c = _mm512_dpbf16_ps(*c, *a, *a); }
#endif
void *allocate(void) { return malloc(1); }
"""


def _include_folders() -> list[Path]:
    return [*(ROOT / name for name in _INCLUDE_FOLDERS), tables.write(ROOT / "build" / "tables")]


def include_flags() -> list[str]:
    """For anything that compiles csrc/. It brings the manifest's tables up to date."""
    return [f"-I{folder}" for folder in _include_folders()]


@dataclass(frozen=True)
class Compiler(ABC):
    name: str
    cc: Tool

    def __str__(self) -> str:
        return f"{self.cc.version} ({self.name})"

    @abstractmethod
    def sources(self) -> list[Path]:
        """The module's sources on this platform."""

    @abstractmethod
    def compiles(self, sources: Sequence[Path]) -> list[Job]:
        """How to make the objects of a library of `sources`."""

    @abstractmethod
    def links(self, objects: list[str], folder: Path) -> list[Step]:
        """How to join them in `folder`. The last step's output is the library."""

    def _compile(self, sources: Sequence[Path], platform_flags: Sequence[str]) -> list[Job]:
        flags = [*HOST_FLAGS, *platform_flags, *include_flags()]
        flags += ["-Werror"] * toolchain.warnings_are_errors()
        compiles = []
        for source in sources:
            obj = f"{source.relative_to(ROOT).as_posix() if source.is_relative_to(ROOT / 'csrc') else source.name}.o"
            common = [*flags, str(source)]
            if source.name == "seal.c":  # So that a changed kernel rebuilds no other.
                common.append(f"-DFAR_KERNEL_SOURCES={seal.sources_digest()}U")
            step = Step(self.cc, [*common, "-MD", "-MF", f"{obj}.d", "-c", "-o", obj], [str(source)], obj, f"{obj}.d")
            compiles.append(Job([step], [obj], [*common, "-E", "-dD"]))  # The macros show what -march=native means.
        return compiles


def _all_sources() -> list[Path]:
    return sorted((ROOT / "csrc").rglob("*.c"))


@dataclass(frozen=True)
class LinuxCompiler(Compiler):
    link_flags: tuple[str, ...] = ()

    def sources(self) -> list[Path]:
        return [path for path in _all_sources() if path.name != "os_windows.c" and path.parent.name != "windows"]

    def compiles(self, sources: Sequence[Path]) -> list[Job]:
        return self._compile(sources, ["-fPIC"])

    def links(self, objects: list[str], folder: Path) -> list[Step]:
        link = ["-shared", *self.link_flags, *objects, "-lm", "-ldl", "-lpthread", "-o", "_C.abi3.so"]
        return [Step(self.cc, link, objects, "_C.abi3.so")]


@dataclass(frozen=True)
class WindowsCompiler(Compiler):
    llvm: Llvm

    def sources(self) -> list[Path]:
        return [path for path in _all_sources() if path.name != "os_posix.c" and path.parent.name != "windows"]

    def compiles(self, sources: Sequence[Path]) -> list[Job]:
        flags = [*WINDOWS_FLAGS, f"-I{windows_imports.INCLUDE}"]
        if self.llvm.zig:  # `zig clang` does not know where its own headers are.
            flags += ["-isystem", str(self.llvm.zig.parent / "lib" / "include")]
        return self._compile([*sources, ROOT / "csrc" / "windows" / "crt.c"], flags)

    def links(self, objects: list[str], folder: Path) -> list[Step]:
        common, steps = ["-machine:x64", "-lldignoreenv"], []
        for dll, definition in windows_imports.definition_files().items():
            ninja_file.write_if_changed(folder / f"{dll}.def", definition.encode())
            arguments = [*common, f"-def:{dll}.def", f"-out:{dll}.lib"]
            steps.append(Step(self.llvm.coff_linker, arguments, [f"{dll}.def"], f"{dll}.lib"))
        inputs = [*objects, *(step.output for step in steps)]
        link = [*common, "-dll", "-noentry", "-nodefaultlib", "-Brepro", *inputs, "-out:_C.pyd"]
        return [*steps, Step(self.llvm.coff_linker, link, inputs, "_C.pyd")]


def _zig_for_linux(llvm: Llvm, machine: str) -> LinuxCompiler:
    cc = Tool((str(llvm.zig), "cc", "-target", f"{machine}-linux-gnu.2.17", "-g0"), llvm.clang.version)
    # zig's run-time libraries take 20 s each to build and would displace glibc's maths. -O3 leaves out the sanitizer's.
    return LinuxCompiler(llvm.name, cc, ("-rtlib=none", "-O3"))


def _system_compilers(commands: Sequence[Sequence[str]], rejected: list[str]) -> Iterator[Compiler]:
    for command in filter(None, commands):
        name = shlex.join(command)
        try:
            yield LinuxCompiler(name, Tool(tuple(command), toolchain.version_of(*command)))
        except BuildError as error:
            rejected.append(f"{name}: {error}")


def _native_linux_compilers(rejected: list[str]) -> Iterator[Compiler]:
    try:
        command = shlex.split(setting := os.environ.get("CC", ""))
    except ValueError as error:
        rejected.append(f"CC={setting}: {str(error).lower()}")
    else:
        yield from _system_compilers([command], rejected)
    llvms = toolchain.find_llvms(rejected)
    first = next(llvms, None)
    if first and first.zig and platform_module.libc_ver()[0] == "glibc":
        yield _zig_for_linux(first, platform_module.machine())
    yield from _system_compilers([[path] for name in ("cc", "gcc") if (path := shutil.which(name))], rejected)
    yield from (LinuxCompiler(llvm.name, llvm.clang) for llvm in (first, *llvms) if llvm and not llvm.zig)


def _candidates(platform: str, rejected: list[str]) -> Iterator[Compiler]:
    if platform == WINDOWS:
        return (WindowsCompiler(llvm.name, llvm.clang, llvm) for llvm in toolchain.find_llvms(rejected))
    if platform == MANYLINUX:
        return (_zig_for_linux(llvm, "x86_64") for llvm in toolchain.find_llvms(rejected) if llvm.zig)
    if sys.platform == "linux" and platform == platform_tag():
        return _native_linux_compilers(rejected)
    raise BuildError(f"Cannot build for {platform}: only for Linux itself, {MANYLINUX} and {WINDOWS}.")


def platform_tag(name: str | None = None) -> str:
    """A platform's name as a wheel spells it; by default this machine's."""
    return re.sub(r"[-.]", "_", name or sysconfig.get_platform())


def _environment(folder: Path) -> dict[str, str]:
    """Keeps `zig cc` out of the home folder."""
    return dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig-cache"))


def choose_compiler(platform: str, reasons: list[str]) -> Compiler:
    """The first compiler that builds a small library for `platform`. Adds to `reasons` how it was chosen."""
    rejected: list[str] = []
    for compiler in _candidates(platform, rejected):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "probe.c").write_text(_PROBE, encoding="ascii")
            steps = [step for job in compiler.compiles([folder / "probe.c"]) for step in job.steps]
            steps += compiler.links([step.output for step in steps], folder)
            failure = ninja_file.try_steps(steps, folder, _environment(folder))
        if not failure:
            reasons += [sentence for line in rejected if (sentence := f"Passed over {line}.") not in reasons]
            reasons.append(f"The module's compiler is {compiler}.")
            return compiler
        rejected.append(f"{compiler.name}: {failure}")
    raise toolchain.no_compiler_error(f"the extension module for {platform}", rejected)


def build_library(compiler: Compiler, sources: Sequence[Path], folder: Path) -> Path:
    """Brings the library in `folder` up to date."""
    compiles = compiler.compiles(sources)
    with ninja_file.exclusive(folder):
        jobs.run(compiles, folder, [*sources, *_include_folders()], _environment(folder))
        links = compiler.links([name for job in compiles for name in job.outputs], folder)
        ninja_file.run(links, folder, _environment(folder))  # Never cached: it reads the system's libraries.
    return folder / links[-1].output

"""Compiles kernels/ into code objects: one for each target, source, dtype and head size."""

import re
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from build_tools import ROOT, BuildError, jobs, ninja_file, repairs, toolchain
from build_tools.from_package import manifest
from build_tools.jobs import Job
from build_tools.ninja_file import Step, Tool
from build_tools.targets import AMD_TARGETS, family_of, is_nvidia, stream_of
from build_tools.toolchain import Llvm

AMD_KERNEL_FLAGS = ("-O3", "-std=c++20", "-Wall", "-Wextra")
NVIDIA_KERNEL_FLAGS = ("-O3", "-std=c++20")

_CODE_OBJECT_VERSION = "-mcode-object-version=5"
_HIP_WITHOUT_ROCM = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", _CODE_OBJECT_VERSION),
    "--target=x86_64-unknown-linux-gnu",  # Device code takes its type sizes from the host: same code on every OS.
    "-fuse-cuid=none",  # The default puts a hash of the source's path into a symbol.
)
# The path is an argument because a portable Python on Windows ignores PYTHONPATH and a script's own folder.
_REPAIR = "import sys; sys.path.insert(0, sys.argv[1]); from build_tools.repairs import main; main(*sys.argv[2:])"
_PROBE = 'extern "C" __attribute__((global)) void probe(unsigned *out) { *out = __builtin_amdgcn_workitem_id_x(); }\n'


@dataclass(frozen=True)
class CodeObject:
    target: str
    source: str
    dtype: str
    head_size: int
    folder: Path

    @property
    def stem(self) -> str:
        return f"{self.target}/{self.source}_{self.dtype}_d{self.head_size}"

    @property
    def name(self) -> str:
        """Its path within the build folder, and within flash_attn_rocm/code_objects."""
        return self.stem + (".cubin" if is_nvidia(self.target) else ".hsaco")

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def compiled_assembly(self) -> Path:
        """AMD targets only: what the compiler wrote."""
        return self.path.with_suffix(".s")

    @property
    def assembly(self) -> Path:
        """AMD targets only: what was assembled."""
        return self.path.with_suffix(_final_suffix(self.target))


@dataclass(frozen=True)
class AmdCompiler:
    llvm: Llvm
    targets: list[str]  # Those of the wanted targets that it can build.
    rejected: list[str] = field(default_factory=list)  # Why each better candidate was passed over.


def definitions(target: str, source: str, dtype: str, head_size: int) -> list[str]:
    """What kernels/common/entry.h expects."""
    family, built = manifest.FAMILIES[family_of(target) or ""], manifest.SOURCES[source]
    values = [f"FAMILY_HEADER={family.header}", f"DTYPE={dtype}", f"HEAD_SIZE={head_size}"]
    values += [f"TILING={built.tiling}"] if built.tiling else []
    values += [f"INT8_HEADER={family.int8_header}"] if source == "int8" else []
    values += [f"WITH_{entry.name.upper()}" for entry in built.entries_at(head_size)]
    return [f"-DFAR_{value}" for value in values]


def _final_suffix(target: str) -> str:
    return ".repaired.s" if repairs.repairs_of(target) else ".s"


def _repair_step(target: str, assembly: str, output: str) -> Step:
    python = Tool((sys.executable, "-I", "-S", "-B"), "", is_llvm=False)
    program = map(str, repairs.source_files())
    return Step(python, ["-c", _REPAIR, str(ROOT), target, assembly, output], [assembly, *program], output)


def clang_arguments(target: str, source: str, flags: Sequence[str]) -> list[str]:
    return [*_HIP_WITHOUT_ROCM, f"--offload-arch={target}", *AMD_KERNEL_FLAGS, *flags, source]


def _compile_job(llvm: Llvm, target: str, source: str, flags: Sequence[str], stem: str) -> Job:
    assembly, depfile = f"{stem}.s", f"{stem}.d"
    common = clang_arguments(target, source, flags)
    # The driver ignores -MD for device code.
    dependencies = [word for flag in ("-dependency-file", depfile, "-MT", assembly) for word in ("-Xclang", flag)]
    step = Step(llvm.clang, [*common, *dependencies, "-S", "-o", assembly], [source], assembly, depfile)
    return Job([step], [assembly], [*common, "-E", "-o", "-"])


def _assemble_job(llvm: Llvm, target: str, stem: str) -> Job:
    """Separate steps, because zig's clang cannot start a linker itself, and some assembly needs a repair."""
    assembly, final, obj, output = f"{stem}.s", stem + _final_suffix(target), f"{stem}.o", f"{stem}.hsaco"
    repair = [_repair_step(target, assembly, final)] if final != assembly else []
    assemble = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target}", _CODE_OBJECT_VERSION]
    steps = [
        *repair,
        Step(llvm.clang, [*assemble, "-c", final, "-o", obj], [final], obj),
        Step(llvm.elf_linker, ["-m", "elf64_amdgpu", "-shared", "--no-undefined", obj, "-o", output], [obj], output),
    ]
    return Job(steps, [*(step.output for step in repair), output])


def _nvidia_job(nvcc: Tool, target: str, source: str, flags: Sequence[str], stem: str) -> Job:
    output, depfile = f"{stem}.cubin", f"{stem}.d"
    arch = "-gencode=arch=compute_90a,code=sm_90a" if target == "sm_90" else f"-arch={target}"  # "a" has wgmma.
    common = ["-x", "cu", arch, *NVIDIA_KERNEL_FLAGS, *flags, source]
    step = Step(nvcc, [*common, "-cubin", "-MD", "-MF", depfile, "-o", output], [source], output, depfile)
    return Job([step], [output], [*common, "-E"])


def _copy_assembly(original: CodeObject, item: CodeObject) -> None:
    """Only the target's directive and the metadata name it. The assembler derives the descriptors and the ELF flags."""
    name = re.compile(rb"amdgcn-amd-amdhsa--%b\b" % original.target.encode())
    text = name.sub(b"amdgcn-amd-amdhsa--" + item.target.encode(), original.compiled_assembly.read_bytes())
    ninja_file.supply(item.compiled_assembly, text)


def _try_probe(llvm: Llvm, target: str, folder: Path) -> str:
    both = _compile_job(llvm, target, "probe.hip", [], "probe"), _assemble_job(llvm, target, "probe")
    return ninja_file.try_steps([step for job in both for step in job.steps], folder)


def choose_amd_compiler(targets: Sequence[str], *, optional: Collection[str] = ()) -> AmdCompiler:
    """The first LLVM that builds a small kernel for every target, or else the one that lacks fewest `optional` ones."""
    rejected: list[str] = []
    partial = []
    for llvm in toolchain.find_llvms(rejected):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "probe.hip").write_text(_PROBE, encoding="ascii")
            failures = {target: failure for target in targets if (failure := _try_probe(llvm, target, folder))}
        if not failures:
            return AmdCompiler(llvm, list(targets), rejected)
        rejected.append(f"{llvm.name}: cannot build {', '.join(failures)} ({next(iter(failures.values()))})")
        working = [target for target in targets if target not in failures]
        if working and all(target in optional for target in failures):
            partial.append(AmdCompiler(llvm, working, rejected))
    if partial:
        return max(partial, key=lambda compiler: len(compiler.targets))
    raise toolchain.no_compiler_error(f"kernels for {', '.join(targets)}", rejected)


def choose_nvcc(target: str) -> Tool:
    nvcc = toolchain.find_nvcc()
    if not nvcc:
        raise BuildError(f"{target} needs nvcc, which is not on PATH or under CUDA_HOME, CUDA_PATH or /usr/local/cuda.")
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "probe.cu").write_text("__global__ void probe() {}\n", encoding="ascii")
        job = _nvidia_job(Tool((str(nvcc),), ""), target, "probe.cu", [], "probe")
        if failure := ninja_file.try_steps(job.steps, Path(name)):
            raise BuildError(f"{nvcc} cannot build {target} ({failure}).")
    return Tool((str(nvcc),), toolchain.version_of(str(nvcc)), is_llvm=False)


def build_code_objects(
    targets: Sequence[str],
    folder: Path = ROOT / "build" / "kernels",
    *,
    sources: Collection[str] = tuple(manifest.SOURCES),
    dtypes: Sequence[str] = manifest.DTYPES,
    sizes: Sequence[int] | None = None,
    kernels: Path = ROOT / "kernels",
    llvm: Llvm | None = None,
    nvcc: Tool | None = None,
) -> list[CodeObject]:
    """Brings <folder>/<target>/<source>_<dtype>_d<size>.{hsaco and s, or cubin} up to date.

    The default folder is the one that the package's own build uses. `sources`, `dtypes` and `sizes` pick a subset.
    """
    if unknown := [target for target in targets if not family_of(target)]:
        raise BuildError(f"Cannot build {', '.join(unknown)}. Valid targets: {', '.join(AMD_TARGETS)}, sm_80 and up.")
    folder, kernels = folder.absolute(), kernels.absolute()
    objects = [
        CodeObject(target, source, dtype, size, folder)
        for target in dict.fromkeys(targets)
        for source, dtype, size in manifest.code_objects(target)
        if source in sources and dtype in dtypes and (not sizes or size in sizes)
    ]
    if not objects:  # Do not wait for the folder.
        return []
    strict = toolchain.warnings_are_errors()
    compiles, assembles, copies = {}, [], []
    for item in objects:
        source = str(kernels / manifest.SOURCES[item.source].file)
        flags = [f"-I{kernels}", *definitions(item.target, item.source, item.dtype, item.head_size)]
        if is_nvidia(item.target):
            nvcc = nvcc or choose_nvcc(item.target)
            compiles[item] = _nvidia_job(
                nvcc, item.target, source, flags + ["-Werror=all-warnings"] * strict, item.stem
            )
        else:
            llvm = llvm or choose_amd_compiler([target for target in targets if not is_nvidia(target)]).llvm
            original = replace(item, target=stream_of(item.target)) if llvm.is_pinned else item
            compiles[original] = _compile_job(
                llvm, original.target, source, flags + ["-Werror"] * strict, original.stem
            )
            copies += [(original, item)] if original != item else []
            assembles.append(_assemble_job(llvm, item.target, item.stem))
    with ninja_file.exclusive(folder):
        jobs.run(list(compiles.values()), folder, [kernels])
        for original, item in copies:
            _copy_assembly(original, item)
        jobs.run(assembles, folder, repairs.source_files())
    return objects

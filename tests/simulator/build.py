"""Builds the stand-in HIP libraries and the code objects that they load.

The launcher reads them from a folder under build/, named after the state of all sources. That is filled from the user's
cache, whose keys cover only what each file includes.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import c_api

from build_tools import ROOT, cache, host, jobs, seal, toolchain
from build_tools.kernels import definitions
from build_tools.ninja_file import Step, Tool
from flash_attn_rocm._manifest import SOURCES

HERE = Path(__file__).resolve().parent
KERNELS = ROOT / "kernels"
FOLDERS = ROOT / "build" / "simulator"

# workgroup.c walks the frames.
_HOST = ("-fPIC", "-g0", "-fno-omit-frame-pointer", "-fno-stack-protector", "-fno-strict-aliasing")
_CHECKS = "-fsanitize=kernel-address,bounds,signed-integer-overflow,integer-divide-by-zero"
# What gcc does by default: a call for each access, and no shadow memory.
_CLANG_HOOKS = ("instrumentation-with-call-threshold=0", "stack=0", "globals=0", "kernel-mem-intrinsic-prefix")


_version = functools.cache(toolchain.version_of)


@functools.cache
def _host_compiler():
    """Return a compiler that takes C++20 and has the hooks. zig's `c++` would build libc++ for nothing."""
    for name, oldest in (("g++", 11), ("clang++", 17)):
        if shutil.which(name) and int(subprocess.check_output([name, "-dumpversion"]).split(b".")[0]) >= oldest:
            return (name,)
    return (sys.executable, "-m", "ziglang", "cc")


@functools.cache
def _kernel_compiler():
    """The pinned clang takes half as long as gcc. Kernels include no library header, so it needs none of its own."""
    if spec := importlib.util.find_spec("ziglang"):
        return (str(Path(spec.origin).with_name("zig")), "clang")
    return _host_compiler()


@functools.cache
def _folder(compiler, *sources):
    digest = hashlib.sha256(f"{compiler} {_version(*compiler)}".encode())
    digest.update((ROOT / "flash_attn_rocm" / "_manifest.py").read_bytes())
    for root in (HERE, *sources):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".c", ".h", ".hip") or path == HERE / "build.py":
                digest.update(bytes(path.relative_to(root)) + path.read_bytes())
    return FOLDERS / digest.hexdigest()[:16]


def _job(name, compiler, arguments, link):
    def step(command, words, output):
        return Step(Tool(command, _version(*command)), [*map(str, words), "-o", output], [], output)

    steps = [step(compiler, arguments, f"{name}.o")]
    steps += [step(_host_compiler(), [steps[0].output, *link], f"{name}.linked")] if link else []
    return jobs.Job(
        steps, [steps[-1].output], [*(str(word) for word in arguments if word not in ("-c", "-cubin")), "-E"]
    )


def _contents(job, folder):
    # A run under an emulator or a sanitizer preloads libraries that are not meant for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    key = jobs.key_of(job, folder, environment)
    if key and (contents := cache.load(key)):
        return contents
    for step in job.steps:
        command = [*step.tool.command, *step.arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}"
    contents = (folder / job.outputs[0]).read_bytes()
    if key and key == jobs.key_of(job, folder, environment):  # Nothing was edited meanwhile.
        cache.store(key, contents)
        cache.trim()
    return contents


def _make(output, compiler, arguments, link=(), finish=bytes):
    """Make `output` unless it exists. Other test processes may want the same file."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            job = _job(output.stem, compiler, arguments, link)
            unfinished = output.parent / job.outputs[0]
            unfinished.write_bytes(finish(_contents(job, output.parent)))
            unfinished.rename(output)
    return output


def _hip_library(name, *sources):
    """The name is one that the launcher takes for HIP's, but that cannot stand in for the real library by accident."""
    compiler, name = _host_compiler(), f"libamdhip64-{name}.so"
    flags = [*_HOST, "-O2", f"-I{KERNELS}", "-shared", f"-Wl,-soname,{name},-Bsymbolic"]
    flags += ["-Wall", "-Wextra", *["-Werror"] * toolchain.warnings_are_errors()]
    arguments = [*flags, *(word for source in sources for word in ("-x", "c", HERE / source)), "-lm", "-ldl"]
    return _make(_folder(compiler, KERNELS) / name, compiler, arguments)


@functools.cache
def simulated_hip():
    return _hip_library("simulated", "hip.c", "workgroup.c", "instructions.c", "memory.c")


@functools.cache
def hip_on_cuda():
    return _hip_library("on-cuda", "hip_on_cuda.c")


@functools.cache
def slow_core():
    """Return the C API with slow_families.c and counted_heap.c in it."""
    compiler, csrc = _host_compiler(), ROOT / "csrc"
    sources = sorted(path for part in ("api", "base", "plan", "hopper", "runtime") for path in csrc.glob(f"{part}/*.c"))
    sources = [path for path in sources if path not in (csrc / "plan/family.c", csrc / "runtime/os_windows.c")]
    sources += [HERE / "slow_families.c", HERE / "counted_heap.c"]
    flags = [*_HOST, "-shared", "-Wl,-Bsymbolic", *host.include_flags()]
    flags += [f"-D{name}=counted_{name}" for name in ("malloc", "calloc", "free")]
    arguments = [*flags, *(word for source in sources for word in ("-x", "c", source)), "-lm", "-ldl"]
    return ctypes.CDLL(str(_make(_folder(compiler, KERNELS, csrc) / "slow_core.so", compiler, arguments)))


class Host:
    """Builds for the lane simulator."""

    def __init__(self):
        self.compiler, self.link = _kernel_compiler(), ("-shared", "-nostdlib", simulated_hip())

    def arguments(self, source, target, flags):
        flags = [*flags, *_HOST, "-O0", "-fno-exceptions", "-fvisibility=hidden", "-fno-sanitize=undefined", _CHECKS]
        flags += ["-fno-asynchronous-unwind-tables", f'-DSIM_TARGET="{target}"']
        # Both compilers must be told to check an array that ends a struct, as a Vector's does.
        if "clang" in _version(*self.compiler):
            flags.append("-fstrict-flex-arrays=3")
            flags += [word for hook in _CLANG_HOOKS for word in ("-mllvm", f"-asan-{hook}")]
        else:
            flags += ["-fsanitize=bounds-strict", "-march=native"]  # Or a count of bits would call libgcc.
        return [*flags, "-include", HERE / "on_host.h", "-x", "c++", "-c", source]


class Nvidia:
    """Builds for an NVIDIA GPU such as sm_90."""

    def __init__(self, architecture):
        self.compiler, self.link = (str(toolchain.find_nvcc()), f"-arch={architecture}"), ()

    def arguments(self, source, _target, flags):
        return [*flags, "-cubin", "-lineinfo", "-include", HERE / "on_nvidia.h", "-x", "cu", source]


def code_object(machine, target, source, dtype="fp16", size=0, kernels=KERNELS):
    """Build a source of `kernels`, or the probes, for an AMD target, under the name that the launcher expects."""
    is_probes = source == "probes"
    flags = ["-std=c++20", f"-I{kernels}", "-DFAR_MODELLED_AMDGCN", f"-D__{target}__"]
    flags += definitions(target, "append" if is_probes else source, dtype, int(size))
    path = HERE / "probes.hip" if is_probes else kernels / SOURCES[source].file
    output = _folder(machine.compiler, kernels) / target / f"{source}_{dtype}_d{size}.hsaco"
    arguments = machine.arguments(path, target, flags)
    return _make(output, machine.compiler, arguments, machine.link, lambda image: seal.sealed(image, seal.ANY_SOURCES))


def changed_kernels(folder, file, before, old, new):
    """Return a copy of the kernels where, in `file`, the first match of `old` after the text `before` is replaced."""
    kernels = Path(shutil.copytree(KERNELS, Path(folder, "kernels")))
    start, before, rest = (kernels / file).read_text().partition(before)
    rest, count = re.subn(old, new, rest, count=1)
    assert count == 1, f"{file} has changed, and this test must follow"
    (kernels / file).write_text(start + before + rest)
    return kernels


class Device(c_api.Device):
    """Builds a code object when the launcher misses it, so that a run pays only for those that it uses."""

    def __init__(self, machine, target, hip_library, multiprocessors, kernels=KERNELS, core=c_api.CORE):
        super().__init__(target, _folder(machine.compiler, kernels), hip_library, 0, multiprocessors, core)
        self.build = functools.partial(code_object, machine, target, kernels=kernels)

    def launch(self, name, args):
        built = set()
        while True:
            try:
                return super().launch(name, args)
            except c_api.FarError as error:
                missing = re.search(r"cannot open .*/(\w+)_(\w+)_d(\d+)\.hsaco", str(error))
                if not missing or missing[0] in built:
                    raise
            self.build(*missing.groups())
            built.add(missing[0])

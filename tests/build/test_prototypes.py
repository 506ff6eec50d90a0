"""What csrc declares of libtorch, Windows, HIP and CUDA, beside their own headers."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from fakes import linux_only

from build_tools import ROOT, windows_imports

pytestmark = linux_only

PACKAGES = Path(sysconfig.get_path("platlib"))

# Two types are passed alike if they are of one kind and size, and so are whatever they point to, take and return.
# Handles are opaque, so a pointer to void or to a struct stands for any pointer to data.
ALIKE = """
template <class A, class B> constexpr bool alike();
template <class T> constexpr bool is_opaque = __is_void(T) || __is_class(T);
template <class A, class B> constexpr bool targets(A *, B *) {
  if constexpr (is_opaque<A> || is_opaque<B>) return true;
  else return alike<A, B>();
}
template <class R, class... A, class S, class... B> constexpr bool targets(R (*)(A...), S (*)(B...)) {
  if constexpr (sizeof...(A) != sizeof...(B)) return false;
  else return alike<R, S>() && (alike<A, B>() && ...);
}
template <class A, class B> constexpr bool alike() {
  if constexpr (__is_void(A) || __is_void(B)) return __is_same(A, B);
  else if constexpr (__is_pointer(A) || __is_pointer(B)) return __is_pointer(A) && __is_pointer(B) && targets(A(), B());
  else return sizeof(A) == sizeof(B) && __is_floating_point(A) == __is_floating_point(B);
}
#define ALIKE(ours, theirs) static_assert(targets(decltype(ours)(), decltype(&theirs)()), #theirs);
"""


def compile_checks(source, *flags):
    command = [sys.executable, "-m", "ziglang", "clang", "-xc++", "-std=c++20", "-fsyntax-only", "-w", *flags, "-"]
    command += ["-isystem", zig_library() / "include"]
    done = subprocess.run(command, input=ALIKE + source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


def zig_library():
    return Path(pytest.importorskip("ziglang").__file__).with_name("lib")


def without_comments(path):
    return re.sub(r"/\*.*?\*/", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def test_libtorch():
    """The one function of its C shim that the module calls."""
    shim = PACKAGES / "torch/include/torch/csrc/stable/c/shim.h"
    theirs = shim.read_text() if shim.exists() else ""
    if "torch_parallel_for" not in theirs:
        pytest.skip("it is newer than this torch")
    ours = re.search(r"static \w+ \(\*torch_parallel_for\)[^;]*;", without_comments(ROOT / "csrc/python/devices.c"))[0]
    source = '#include "flash_attn_rocm.h"\nusing AOTITorchError = int32_t;\n#define AOTI_TORCH_EXPORT\n'
    source += re.search(r"typedef [^;]*\(\*ParallelFunc\)[^;]*;", theirs)[0]
    source += re.search(r"AOTI_TORCH_EXPORT\s+\w+\s+torch_parallel_for\([^;]*;", theirs)[0]
    source += f"\n{ours.replace('torch_parallel_for', 'ours')}\nALIKE(ours, torch_parallel_for)\n"
    compile_checks(source, f"-I{ROOT / 'csrc/include'}", "-ffreestanding")


def test_windows():
    """Against MinGW-w64's headers, which the pinned compiler brings."""
    headers = sorted(windows_imports.INCLUDE.glob("*.h"))
    source = "".join(f"#include <{path.name}>\n" for path in headers if path.name != "far_import.h")
    source += "#include <psapi.h>\n"
    ours = "".join(map(without_comments, headers))
    declarations = re.findall(r"^(?:typedef struct.*?\} \w+|typedef [^;]*|FAR_IMPORT [^;]*);", ours, re.M | re.DOTALL)
    declarations.remove("typedef void (*FARPROC)(void);")  # Any function's address, which is cast before it is called.
    source += f"#define FAR_IMPORT\nnamespace ours {{ {''.join(declarations)} }}\n"
    source += "static_assert(sizeof(ours::SRWLOCK) == sizeof(SRWLOCK));\n"
    for name in (*windows_imports.imports()["kernel32"], *windows_imports.imports()["ucrtbase"]):
        source += f"ALIKE(&ours::{name}, {name})\n"
    constants = re.findall(r"^#define (\w+) (\d\w*)$", ours, re.MULTILINE)
    assert len(constants) > 10
    source += "".join(f"static_assert({name} == {value});\n" for name, value in constants)
    flags = [
        "--target=x86_64-w64-windows-gnu",
        "-nostdinc",
        "-D_UCRT",
        "-DWIN32_LEAN_AND_MEAN",
        "-D_WIN32_WINNT=0x0A00",
    ]
    compile_checks(source, *flags, "-idirafter", zig_library() / "libc/include/any-windows-any")


RUNTIMES = {
    "hip/hip_runtime_api.h": {
        "GPU_OUT_OF_MEMORY": "hipErrorOutOfMemory",
        "CAPTURE_MODE_RELAXED": "hipStreamCaptureModeRelaxed",
        "HIP_NOT_CAPTURING": "hipStreamCaptureStatusNone",
        "HIP_NOT_READY": "hipErrorNotReady",
    },
    "cuda.h": {
        "GPU_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
        "CAPTURE_MODE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
        "CUDA_MAX_DYNAMIC_SHARED_BYTES": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "CUDA_STARTS_EARLY": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        "CUDA_MAP_OF_UINT16": "CU_TENSOR_MAP_DATA_TYPE_UINT16",
        "CUDA_SWIZZLE_128": "CU_TENSOR_MAP_SWIZZLE_128B",
        "CUDA_L2_LINES_128": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
        "CUDA_MAP_BYTES": "sizeof(CUtensorMap)",
        "sizeof(cuda_attribute)": "sizeof(CUlaunchAttribute)",
        "offsetof(cuda_attribute, value)": "offsetof(CUlaunchAttribute, value)",
        "offsetof(cuda_launch, attribute_count)": "offsetof(CUlaunchConfig, numAttrs)",
    },
}


@pytest.mark.parametrize("header", RUNTIMES)
def test_gpu_runtime(header):
    roots = [*filter(None, map(os.environ.get, ("ROCM_PATH", "CUDA_HOME"))), "/opt/rocm", "/usr/local/cuda"]
    roots += [*PACKAGES.glob("_rocm_sdk_*"), *PACKAGES.glob("nvidia/*")]
    include = next((path for root in roots if ((path := Path(root, "include")) / header).exists()), None)
    if not include:
        pytest.skip(f"there is no {header}")
    ours = without_comments(ROOT / "csrc/runtime/gpu.c")
    source = f'#include <{header}>\n#include "runtime/gpu.h"\n'
    source += "".join(re.findall(r"^enum \{.*?\};|^(?:typedef )?struct \w+ \{.*?^\}[ \w]*;", ours, re.M | re.DOTALL))
    functions = re.findall(r"&gpu->([\w.]+),\s*\{(\S+), (\S+)\}\}", ours)
    assert len(functions) > 15
    for field, *names in functions:
        if (name := names[header == "cuda.h"]) != "NULL":
            source += f"ALIKE(far_gpu().{field}, {name[1:-1]})\n"
    source += "".join(f"static_assert(int({name}) == int({theirs}));\n" for name, theirs in RUNTIMES[header].items())
    folders = (include, ROOT / "csrc", ROOT / "csrc/include")
    compile_checks(source, "-D__HIP_PLATFORM_AMD__", *(f"-I{folder}" for folder in folders))

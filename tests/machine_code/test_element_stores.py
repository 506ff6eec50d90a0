"""No kernel stores one element of a vector in memory, by an index that is not constant.

For AMD, LLVM leaves that as a load and a store of the whole vector, which undoes another wave's store beside it.
For the host it does not, so the lane simulator sees no race.
"""

import re
import subprocess

import pytest
from support.ci import IN_CI, LONG

from build_tools import ROOT
from build_tools.kernels import choose_amd_compiler, clang_arguments, definitions
from flash_attn_rocm._manifest import SOURCES, code_objects

# Each source once, at a size that has all of its entries.
BUILDS = {
    source: (target, source, dtype, size)
    for target in ("gfx1030", "gfx1201")
    for source, dtype, size in code_objects(target)
    if size in (64, 1024) and size <= max(64, SOURCES[source].head_sizes[0]) and not SOURCES[source].tiling
} | {"wide": ("gfx1201", "wide", "fp16", 384)}


def rewritten_vectors(target, file, flags=()):
    """Return the stores, to LDS or global memory, of a vector that was loaded from there and changed in part."""
    clang = choose_amd_compiler([target]).llvm.clang.command
    arguments = clang_arguments(target, str(file), [f"-I{ROOT / 'kernels'}", *flags])
    text = subprocess.check_output([*clang, *arguments, "-S", "-emit-llvm", "-o", "-"], text=True)
    found = []
    for function in text.split("\ndefine "):
        origins = dict(re.findall(r"(%\S+) = load <[^>]*>, (ptr .*?), align", function))
        for changed, sources in re.findall(r"(%\S+) = (?:insertelement|shufflevector|phi) <[^>]*> (.*)", function):
            origins[changed] = next(filter(None, map(origins.get, re.findall(r"%[\w.]+", sources))), None)
        stores = re.findall(r"store <[^>]*> (%[^,]+), (ptr .*?), align", function)
        found += [place for vector, place in stores if origins.get(vector) == place and "addrspace(5)" not in place]
    return found


@pytest.mark.parametrize("source", BUILDS if IN_CI or LONG else ["sparse"])
def test_no_kernel_has_one(source):
    target = BUILDS[source][0]
    assert not rewritten_vectors(target, ROOT / "kernels" / SOURCES[source].file, definitions(*BUILDS[source]))


def test_one_is_found(tmp_path):
    (tmp_path / "kernel.hip").write_text(
        "typedef float Four __attribute__((ext_vector_type(4)));\n"
        "__attribute__((global)) void kernel(Four *fours, int n) { fours[n][n % 4] = 1; }\n"
    )
    assert len(rewritten_vectors("gfx1201", tmp_path / "kernel.hip")) == 1

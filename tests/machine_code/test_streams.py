"""A target that takes another's assembly gets the very code object that compiling for it would give."""

import dataclasses
import subprocess

import pytest
from support.c_api_cases import DEFAULT_TILING_SOURCES
from support.ci import LONG

from build_tools import ROOT, kernels
from build_tools.from_package import manifest
from build_tools.targets import AMD_TARGETS, STREAMS, stream_of

FOLLOWERS = [target for target in AMD_TARGETS if target not in STREAMS]


@pytest.fixture(scope="module")
def llvm():
    chosen = kernels.choose_amd_compiler(["gfx1100"]).llvm
    assert chosen.is_pinned
    return chosen


@pytest.mark.parametrize("sample", ["append", pytest.param("loops", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", FOLLOWERS)
def test_the_code_objects_are_identical(tmp_path, llvm, target, sample):
    """Targets take turns at the dtypes. A long run compares everything."""
    dtypes = [manifest.DTYPES[FOLLOWERS.index(target) % len(manifest.DTYPES)]]
    loops = {} if LONG else {"sources": DEFAULT_TILING_SOURCES, "dtypes": dtypes, "sizes": [128, 512]}
    subset = loops if sample == "loops" else {"sources": ["append"], "dtypes": dtypes}
    shared = kernels.build_code_objects([target], llvm=llvm, **subset)
    own = kernels.build_code_objects([target], tmp_path, llvm=dataclasses.replace(llvm, name="unshared"), **subset)
    assert own
    assert not (tmp_path / stream_of(target)).exists()
    assert [a.name for a, b in zip(shared, own, strict=True) if a.path.read_bytes() != b.path.read_bytes()] == []


@pytest.mark.parametrize("target", FOLLOWERS)
def test_no_source_tells_a_target_from_its_stream(llvm, target):
    """By a macro such as __gfx1031__, which the samples above might not reach."""
    for file, variant in {manifest.SOURCES[each[0]].file: each for each in manifest.code_objects(target)[::-1]}.items():
        texts = set()
        for each in (target, stream_of(target)):
            flags = [f"-I{ROOT / 'kernels'}", "-P", *kernels.definitions(each, *variant)]
            job = kernels._compile_job(llvm, each, str(ROOT / "kernels" / file), flags, "unused")
            texts.add(subprocess.check_output([*llvm.clang.command, *job.preprocess]))
        assert len(texts) == 1, file

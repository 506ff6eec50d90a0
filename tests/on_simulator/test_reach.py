"""The check that a tier has launched every kernel of the manifest, and the smallest cases that satisfy it."""

import contextlib
import subprocess
import sys

import pytest
import torch
from support import c_api, c_api_cases
from support.common import c_compiler, kernels_run
from support.hip_runtime import Mirror

from build_tools import ROOT, seal
from build_tools.kernels import CodeObject
from flash_attn_rocm import _manifest as manifest

if sys.platform != "linux":
    pytest.skip("the lane simulator needs Linux", allow_module_level=True)

from simulator import sites
from simulator.stand_in import SimulatedHip

TARGET, CODE_OBJECT = "gfx1100", ("forward", "fp16", 32)
# Each source at its smallest site, which test_simulator.py builds anyway.
_OWN = [(site, source) for site in sites.MATRIX + sites.VECTOR for source in site.sources]
_CHEAPEST_LAST = sorted([*_OWN, *sites.ALTERNATIVES, *sites.OTHERS[::-1]], key=lambda pair: -pair[0].size)
SITE_OF = {source: site for site, source in _CHEAPEST_LAST}


def launched_by(target, cases, dtype):
    hip = SimulatedHip()
    with hip.open_target(target) as device, kernels_run() as ran:
        for case in cases:
            c_api_cases.run_and_check(device, Mirror(hip), case, dtype)
    return ran


@pytest.mark.parametrize(
    "source", sorted({name for x in manifest.AMD_TARGETS for name, *_ in manifest.code_objects(x)})
)
def test_the_smallest_cases_meet_the_rules(source):
    target, dtype, size = SITE_OF[source]
    size = sites.padded(size, manifest.SOURCES[source].head_sizes)
    ran = launched_by(target, c_api_cases.smallest(source, size), dtype)
    c_api_cases.assert_reached(ran, target, source, dtype, size)


class Unread(contextlib.nullcontext):
    """The memory of launches that run nothing."""

    torch_device, stream, address = "cpu", None, staticmethod(torch.Tensor.data_ptr)

    def finish(self):
        pass


@pytest.mark.parametrize("family", manifest.AMD_FAMILIES, ids=lambda family: family.name)
def test_the_planner_sends_the_smallest_cases_to_every_kernel(family, tmp_path):
    """A new tile can turn a case away from its kernel. This finds that out with no code object, and no emulator."""
    target, library = family.targets[-1], tmp_path / "recording.so"
    flags = ["-shared", "-fPIC", "-D__declspec(x)=", "-Wl,-Bsymbolic"]
    subprocess.run([*c_compiler(), *flags, ROOT / "tests/build/recording_hip.c", "-o", library], check=True)
    (tmp_path / target).mkdir()
    with c_api.Device(target, tmp_path, library, 0, 32) as device:
        for each in manifest.code_objects(target):
            CodeObject(target, *each, tmp_path).path.write_bytes(seal.sealed(b"nothing", seal.ANY_SOURCES))
        for source, dtype, size in manifest.code_objects(target):
            with kernels_run() as ran:
                for case in c_api_cases.smallest(source, size):
                    c_api_cases.run(device, Unread(), case, dtype)
            c_api_cases.assert_reached(ran, target, source, dtype, size)


@pytest.mark.parametrize("left_out", c_api_cases.smallest("forward", 32), ids=str)
def test_a_kernel_that_no_case_launches_fails(left_out):
    ran = launched_by(TARGET, [case for case in c_api_cases.smallest("forward", 32) if case != left_out], "fp16")
    with pytest.raises(AssertionError, match=rf"never launched: {TARGET}/forward_\w+_fp16_d32"):
        c_api_cases.assert_reached(ran, TARGET, *CODE_OBJECT)


def test_an_entry_that_the_code_object_lacks_fails(monkeypatch):
    ran = launched_by(TARGET, c_api_cases.smallest("forward", 32), "fp16")
    source = manifest.SOURCES["forward"]
    monkeypatch.setitem(
        manifest.SOURCES, "forward", source._replace(entries=(*source.entries, manifest.Entry("forgotten", 0)))
    )
    with pytest.raises(AssertionError, match=f"never launched: {TARGET}/forward_forgotten_fp16_d32"):
        c_api_cases.assert_reached(ran, TARGET, *CODE_OBJECT)


def test_a_case_that_strays_to_another_code_object_fails():
    ran = launched_by(TARGET, c_api_cases.smallest("forward", 32), "fp16")
    ran |= launched_by(TARGET, c_api_cases.smallest("forward", 32)[:1], "bf16")
    with pytest.raises(AssertionError, match=f"launched as well: {TARGET}/forward_plain_bf16_d32"):
        c_api_cases.assert_reached(ran, TARGET, *CODE_OBJECT)

"""The build, the core and the kernels agree on each AMD target."""

import re
import sys

import pytest
from support import c_api_cases
from support.c_api import FarError
from support.cases import Case
from support.common import kernels_run
from support.hip_runtime import Mirror

from build_tools.kernels import build_code_objects
from build_tools.targets import AMD_FAMILIES, AMD_TARGETS

WITHOUT_DOT_PRODUCTS = ("gfx900", "gfx90c", "gfx1010", "gfx1013")
needs_simulator = pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")


@pytest.fixture
def hip():
    from simulator.stand_in import SimulatedHip

    return SimulatedHip()


@pytest.mark.parametrize("target", AMD_FAMILIES["gcn"] + AMD_FAMILIES["rdna1"])
def test_dot_products_are_used_exactly_where_they_exist(target):
    (item,) = build_code_objects([target], sources=["vector"], dtypes=["fp16"], sizes=[40])
    assert ("v_dot2" in item.assembly.read_text()) == (target not in WITHOUT_DOT_PRODUCTS)


@needs_simulator
@pytest.mark.parametrize(("target", "multiprocessors"), [("gfx900", 56), ("gfx90c", 3), ("gfx1013", 12)])
def test_attention_is_right_on_vega_and_the_bc250(hip, target, multiprocessors):
    with hip.open_target(target, multiprocessors) as device, kernels_run() as ran:
        c_api_cases.run_and_check(device, Mirror(hip), Case("causal", 35, 41, 32, causal=True), "fp16")
    assert f"{target}/vector_general_fp16_d40" in ran


@needs_simulator
def test_the_core_opens_and_names_every_target_of_the_build(hip):
    with pytest.raises(FarError, match="gfx902") as refusal:
        hip.open_target("gfx902", 8)
    named = "|".join(re.findall(r"gfx\w+", str(refusal.value).replace("gfx902", "")))
    for target in AMD_TARGETS:
        assert re.fullmatch(re.sub(r"x\b", ".", named), target)
        with hip.open_target(target, 8) as device:
            assert device.target == target

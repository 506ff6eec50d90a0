"""flash_attn_func on a faked ROCm: the Python and C code that only a Radeon would otherwise reach."""

import sys
from pathlib import Path

import pytest
from support.child_pytest import Child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")

TESTS = Path(__file__).with_name("rocm_branch.py")
CARD_SECOND = Child(TESTS, FAKE_ROCM_GPUS="gfx1036 gfx1201")
CARD_FIRST = Child(TESTS, containing="two_gpus", FAKE_ROCM_GPUS="gfx1201 gfx1036")


@pytest.mark.parametrize("name", CARD_SECOND.names)
def test_the_rocm_branch(tmp_path_factory, name):
    CARD_SECOND.check(name, tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize("name", CARD_FIRST.names)
def test_with_the_card_first(tmp_path_factory, name):
    CARD_FIRST.check(name, tmp_path_factory)

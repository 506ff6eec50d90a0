"""flash_attn_func on a faked ROCm: the Python and C code that only a Radeon would otherwise reach."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.parametrize(
    ("gpus", "selection"),
    [("gfx1036 gfx1201", ""), pytest.param("gfx1201 gfx1036", "two_gpus", marks=pytest.mark.slow)],
)
def test_the_rocm_branch(tmp_path, gpus, selection):
    """The fakes cannot be undone, so these tests get a process of their own."""
    tests = Path(__file__).parent / "rocm_branch.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", tests]
    done = subprocess.run(
        [*command, "-k", selection],
        env={**os.environ, "FAKE_ROCM_GPUS": gpus},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr

import os
import re
import sys

import pytest

# torch.compile imports it late, which fails on Python 3.11 once any library has looked for pip.
import setuptools  # noqa: F401
from support.ci import IN_CI

# Parallel workers share the cores, where OpenMP's threads would spin in each other's way.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

os.environ["FLASH_ATTN_ROCM_TUNING"] = "off"  # The tests expect the default kernels, whatever this user has tuned.


def pytest_configure(config):
    # xdist would start with the files that have most tests, and end with the installs on one worker.
    config.option.loadscopereorder = False


# Outside CI these run only when -m matches the pattern. Each marker has its pattern, and the reason for a skip.
ON_REQUEST = {
    "install": ("install|wine", "real installations take minutes; run pytest -m install"),
    "slow": ("slow", "slow; run pytest -m slow, or set CI=true"),
}


def pytest_runtest_teardown():
    # Parallel workers share a GPU too, and the full-size references would each keep many gigabytes of it.
    torch = sys.modules.get("torch")
    has_gpu = torch and torch.cuda.is_initialized() and torch.cuda.is_available()  # A test may still be hiding it.
    if has_gpu and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if IN_CI:
        return
    for marker, (pattern, reason) in ON_REQUEST.items():
        if item.get_closest_marker(marker) and not re.search(pattern, item.config.option.markexpr):
            pytest.skip(reason)

import os
import sys

import pytest

# torch.compile imports it late, which fails on Python 3.11 once any library has looked for pip.
import setuptools  # noqa: F401
import torch

# Parallel workers share the cores, where OpenMP's threads would spin in each other's way.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

os.environ["FLASH_ATTN_ROCM_TUNING"] = "off"  # The tests expect the default kernels, whatever this user has tuned.


def pytest_addoption(pluginmanager):
    pluginmanager.import_plugin("support.left_out")


def pytest_configure(config):
    # xdist would start with the files that have most tests, and end with the installs on one worker.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup` a worker takes a whole file, or of the longest file all that one target runs."""
    if config.getoption("loadgroup", False):
        for item in items:
            site = (
                item.path.name == "test_simulator.py" and hasattr(item, "callspec") and item.callspec.params.get("site")
            )
            item.add_marker(
                pytest.mark.xdist_group(site.target if site else f"{item.path.parent.name}-{item.path.stem}")
            )


def pytest_runtest_teardown():
    # Parallel workers share a GPU too, and the full-size references would each keep many gigabytes of it.
    torch = sys.modules.get("torch")
    has_gpu = torch and torch.cuda.is_initialized() and torch.cuda.is_available()  # A test may still be hiding it.
    if has_gpu and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def cpu_runs_8_bits(monkeypatch):
    """A long call that asks for them does, even on a CPU that gains nothing. Many threads would have too few rows."""
    if not (torch.cpu._is_vnni_supported() and torch.cpu._is_avx512_bf16_supported()):
        for module in ("_functions.int8", "_functions.sparse", "_compat.sage_calls", "integrations.routing"):
            monkeypatch.setattr(f"flash_attn_rocm.{module}.INT8_IF_FASTER", 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

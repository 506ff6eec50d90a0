import os
import shutil
import sys

import pytest
import wine
from fakes import FakeMachine, clean_environment
from support.ci import IN_CI

from build_tools import cache, detection, kernels, rocm


def pytest_runtest_setup(item):
    if item.get_closest_marker("wine") and sys.platform == "linux" and (reason := wine.what_is_missing()):
        (pytest.fail if IN_CI else pytest.skip)(reason)


@pytest.fixture(scope="session")
def llvm():
    pytest.importorskip("ziglang")
    return kernels.choose_amd_compiler(["gfx1100"]).llvm


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    machine = wine.Windows(tmp_path_factory.mktemp("wine"))
    try:
        machine.start()
        yield machine
    finally:
        machine.stop()
        shutil.rmtree(machine.root)  # More than a gigabyte.


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For a test that looks at what was compiled. The others share the user's cache, which changes only their time."""
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, "off")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no GPU, no ROCm, an empty PATH and none of our variables, for a test to furnish."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    fake = FakeMachine(tmp_path)
    fake.path.mkdir()
    monkeypatch.setenv("PATH", str(fake.path))
    monkeypatch.setenv("PROGRAMFILES", str(fake.program_files))
    monkeypatch.setattr(rocm, "LINUX_ROOT", fake.opt_rocm)
    monkeypatch.setattr(rocm, "site_folders", lambda: [fake.site_packages])
    monkeypatch.setattr(detection, "SYSFS", fake.sysfs)
    monkeypatch.setattr(detection.advice, "WSL_DEVICE", tmp_path / "dxg")
    if sys.platform == "win32":  # The real ones cannot be moved aside.
        monkeypatch.setattr(detection, "_windows_driver_libraries", list)
        monkeypatch.setattr(detection, "_has_amd_display_adapter", bool)
    return fake

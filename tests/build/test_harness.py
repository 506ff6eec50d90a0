"""The tests' own machinery: results from a child process, and the summary of what a run leaves out."""

import os
import subprocess
import sys

import pytest
from support import child_pytest

from build_tools import ROOT

OUTCOMES = """
import pytest
def test_passes(): pass
@pytest.mark.parametrize("number", [1, 2])
def test_fails_once(number): assert number == 1
@pytest.mark.skipif(True, reason="no such card")
def test_skips(): pass
@pytest.mark.slow
def test_slow(): pass
def test_vanishes(): pass
del test_vanishes
"""


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("PYTEST_PLUGINS", "support.left_out")
    monkeypatch.delenv("CI", raising=False)


def test_each_result_of_a_child_arrives(tmp_path, tmp_path_factory, monkeypatch, variables):
    (tmp_path / "outcomes.py").write_text(OUTCOMES)
    child = child_pytest.Child(tmp_path / "outcomes.py")
    assert len(child.names) == 5
    for name in ("test_passes", "test_slow"):
        child.check(name, tmp_path_factory)
    with pytest.raises(pytest.fail.Exception, match=r"test_fails_once\[2\]"):
        child.check("test_fails_once", tmp_path_factory)
    with pytest.raises(AssertionError, match="did not run"):
        child.check("test_vanishes", tmp_path_factory)
    for is_in_ci, outcome in ((False, pytest.skip), (True, pytest.fail)):
        monkeypatch.setattr(child_pytest, "IN_CI", is_in_ci)
        with pytest.raises(outcome.Exception, match="no such card"):
            child.check("test_skips", tmp_path_factory)


def test_a_child_that_crashes_at_its_exit_passes_nothing(tmp_path, tmp_path_factory, variables):
    (tmp_path / "crash.py").write_text("import atexit, os\natexit.register(os._exit, 139)\ndef test_passes(): pass\n")
    with pytest.raises(AssertionError, match="1 passed"):
        child_pytest.Child(tmp_path / "crash.py").check("test_passes", tmp_path_factory)


@pytest.mark.parametrize(
    ("options", "ci", "passed", "reasons"),
    [
        ([], "", 1, ["no such card", "slow"]),
        (["-n", "1"], "", 1, ["no such card", "slow"]),
        (["-m", "slow"], "", 1, []),
        ([], "true", 2, ["no such card"]),
    ],
)
def test_what_is_left_out_takes_a_line_for_each_reason(tmp_path, variables, options, ci, passed, reasons):
    (tmp_path / "test_it.py").write_text(OUTCOMES)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not fails", *options]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"CI": ci}, text=True)
    assert [line[8:].partition(";")[0] for line in output.splitlines() if line.startswith("     1  ")] == reasons
    assert output.splitlines()[-1].startswith(f"{passed} passed")
    assert "skipped" not in output

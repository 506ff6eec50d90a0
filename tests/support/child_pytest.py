"""Runs a file of tests in a process of its own, for fakes that cannot be undone, and hands each result to this one."""

import ast
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from build_tools import ninja_file
from support.ci import IN_CI


class Child:
    """The file is never imported here. Its first test to be checked runs all of them."""

    def __init__(self, path, containing="", **variables):
        self.path, self.containing = path, containing
        self.variables = {"CUDA_VISIBLE_DEVICES": ""} | variables  # A real GPU would get the faked ones' work.
        functions = (node.name for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef))
        self.names = [name for name in functions if name.startswith("test_") and containing in name]
        assert self.names, f"{path} has no such test"

    def _run(self, folder):
        options = ["-q", "-p", "no:cacheprovider", "-m", "slow or not slow", "--show-left-out", "-k", self.containing]
        options += [f"--basetemp={folder / 'temporary'}", f"--junitxml={folder / 'results.xml'}"]
        command, environment = [sys.executable, "-m", "pytest", *options, self.path], os.environ | self.variables
        with (folder / "output").open("wb") as output:
            done = subprocess.run(command, env=environment, stdout=output, stderr=output, check=False)
        (folder / "status").write_text(str(done.returncode))

    def check(self, name, tmp_path_factory):
        """Passes if the function `name` ran and passed with all its parameters."""
        root = tmp_path_factory.getbasetemp()
        root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root  # The workers share one child.
        folder = root / f"child-{self.path.stem}-{self.containing}"
        with ninja_file.exclusive(folder):
            if not (folder / "status").exists():
                self._run(folder)
        output = (folder / "output").read_text(errors="replace")[-8000:]
        assert int((folder / "status").read_text()) in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output
        results = ElementTree.parse(folder / "results.xml").iter("testcase")
        cases = [case for case in results if case.get("name", "").partition("[")[0] == name]
        assert cases, f"{name} did not run:\n{output}"
        problems = [(case, each) for case in cases for each in case if each.tag in ("failure", "error", "skipped")]
        text = "\n\n".join(f"{case.get('name')}: {each.tag}\n{each.text}" for case, each in problems)
        if problems and not IN_CI and all(each.tag == "skipped" for _, each in problems):
            pytest.skip(problems[0][1].get("message"))
        if problems:
            pytest.fail(text, pytrace=False)

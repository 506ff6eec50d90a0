"""Turns what follows `run` into the command line of the program."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from flash_attn_rocm._machine import variables

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_READ_BY_CMD = re.compile(r'[&|<>^%!"\r\n]')


def resolve(words: Sequence[str]) -> list[str]:
    """Raise a ValueError if there is no such program."""
    if not words or not words[0] or list(words) == ["-m"]:
        raise ValueError("name a program, as in: run train.py, run -m module, or run accelerate launch train.py")
    python = [sys.executable, *_python_options()]
    if words[0] == "-m":
        return [*python, "-m", variables.clean(words[1]), *words[2:]]
    if words[0].startswith("-"):
        return [*python, *words]
    name, arguments = variables.path(words[0]), words[1:]
    is_python = name.lower().endswith(_PYTHON_SUFFIXES)
    if os.path.isfile(os.path.join(name, "__main__.py")) or (is_python and os.path.isfile(name)):
        return [*python, name, *arguments]
    if not is_python and (program := _find_command(os.path.abspath(name) if os.path.isfile(name) else name)):
        _refuse_what_cmd_would_run(program, arguments)
        return [program, *arguments]
    if os.path.isfile(name):
        return [*python, name, *arguments]
    if os.path.isdir(name):
        raise ValueError(f"{os.path.abspath(name)} is a folder without a __main__.py; name the script in it")
    if is_python or os.path.dirname(name):
        raise ValueError(f"there is no file {os.path.abspath(name)}")
    raise ValueError(f'"{name}" is neither a file here nor a command. If it is a module, use: run -m {name}')


def _python_options() -> list[str]:
    """Those before `-m flash_attn_rocm`, such as -u and -s."""
    if sys.modules["__main__"].__package__ != "flash_attn_rocm":
        return []
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = (last if last.startswith("-") else options.pop()).partition("m")[0]  # As in -um.
    return options if joined == "-" else [*options, joined]


def _find_command(name: str) -> str | None:
    """This Python's commands come first, so its environment need not be active."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def _refuse_what_cmd_would_run(program: str, arguments: Sequence[str]) -> None:
    """Windows hands a batch file's command line to cmd.exe, which no quoting keeps from reading it."""
    if sys.platform == "win32" and program.lower().endswith((".bat", ".cmd")):
        for word in (program, *arguments):
            if found := _READ_BY_CMD.search(word):
                raise ValueError(f"cmd.exe would interpret the {found[0]!r} in {word!r}; run the Python script itself")

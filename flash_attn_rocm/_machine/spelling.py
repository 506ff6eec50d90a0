"""Commands for the user to paste, spelled for this Python and this copy of the package."""

import re
import shlex
import sys

from flash_attn_rocm._machine import PACKAGE, copies


def _quote(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    return argument if re.fullmatch(r"[\w:/\\.@+-]+", argument) else f'"{argument}"'  # `&` needs them as a space does.


def join(*arguments: str) -> str:
    """Return one line for a POSIX shell, or on Windows for the Command Prompt."""
    return " ".join(map(_quote, arguments))


def command(*arguments: str) -> str:
    """Return how to run our command line with these arguments. In a portable ComfyUI, `python` is another Python."""
    folder = copies.node_folder(PACKAGE)
    program = [str(folder / "command.py")] if folder else ["-m", copies.NAME]
    return join(sys.executable, *["-s"] * sys.flags.no_user_site, *program, *arguments)

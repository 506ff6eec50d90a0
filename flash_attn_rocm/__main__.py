"""The command line. The modules that add commands import neither torch nor the extension until a command runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from flash_attn_rocm import __version__
from flash_attn_rocm._cli import run
from flash_attn_rocm._machine import variables

# Each has `add_command(subparsers)`, which sets the default `run`: a function from the options to the exit status.
_COMMANDS = (
    "flash_attn_rocm._cli.doctor",
    "flash_attn_rocm._cli.bench",
    "flash_attn_rocm._cli.tune",
    "flash_attn_rocm._cli.run",
    "flash_attn_rocm.integrations.comfyui",
)


def _as_meant(typed: str) -> str:
    """An option's name is a keyword. Its value, and any other argument, is left to that argument's type."""
    name, equals, value = typed.partition("=")
    return variables.word(name) + equals + value if variables.word(name).startswith("--") else typed


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = [variables.word(typed) for typed in arguments[:1]]
    if command == ["run"]:  # argparse would read and alter the program's arguments.
        return run.main(arguments[1:])
    parser = argparse.ArgumentParser(prog="flash-attn-rocm", description="FlashAttention for AMD Radeon GPUs.")
    parser.add_argument("--version", action="version", version=f"flash_attn_rocm {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        importlib.import_module(module).add_command(subparsers)
    # A script with Windows' line ends leaves a CR on its last argument, or after a space as an argument of its own.
    options = parser.parse_args([*command, *(_as_meant(typed) for typed in arguments[1:] if typed != "\r")])
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

"""The command line. The modules that add commands import neither torch nor the extension until a command runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from flash_attn_rocm import __version__
from flash_attn_rocm._cli import run

# Each has `add_command(subparsers)`, which sets the default `run`: a function from the options to the exit status.
_COMMANDS = (
    "flash_attn_rocm._cli.doctor",
    "flash_attn_rocm._cli.bench",
    "flash_attn_rocm._cli.tune",
    "flash_attn_rocm._cli.run",
    "flash_attn_rocm.integrations.comfyui",
)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "run":  # argparse would read and alter the program's arguments.
        return run.main(arguments[1:])
    parser = argparse.ArgumentParser(prog="flash-attn-rocm", description="FlashAttention for AMD Radeon GPUs.")
    parser.add_argument("--version", action="version", version=f"flash_attn_rocm {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        importlib.import_module(module).add_command(subparsers)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

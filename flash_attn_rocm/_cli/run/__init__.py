"""The `run` command: a program, unchanged, with its attention on our kernels. This process never imports torch."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

_USAGE = "%(prog)s (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
_DESCRIPTION = (
    "Runs a Python script, a module, or a command such as accelerate or torchrun. In it and in every Python that it "
    "starts, PyTorch's scaled_dot_product_attention and varlen_attn run on our kernels. The arguments are the "
    "program's own, and so is the exit status. At the end, one line on stderr counts the calls."
)


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Only for the list of commands. The arguments go straight to `main`."""
    parser = subparsers.add_parser("run", help="run a program, unchanged, with its attention on our kernels")
    parser.set_defaults(run=lambda _: main([]))


def main(arguments: Sequence[str]) -> int:
    from flash_attn_rocm._cli.run import child, command, counts, reach

    parser = argparse.ArgumentParser("flash-attn-rocm run", _USAGE, _DESCRIPTION)
    first, *rest = arguments or [""]
    if first in ("-h", "--help"):
        parser.print_help()
        return 0
    try:
        words = command.resolve(rest if first == "--" else arguments)
        with child.signals_held(), counts.new_table() as (name, table), reach.environment(name) as environment:
            status = child.run(words, environment)
            with contextlib.suppress(OSError):  # A closed stderr must not change the status.
                print(f"flash_attn_rocm: {counts.describe(table)}", file=sys.stderr, flush=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return child.end_like(status)

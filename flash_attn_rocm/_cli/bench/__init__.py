"""The `bench` command. Its work is in `run`, which needs torch."""

import argparse
import importlib
import os
from types import ModuleType

from flash_attn_rocm._machine import spelling, variables

CPU_GFLOP = 50
DOCTOR = f"For the cause and its fix, run: {spelling.command('doctor')}"


def count(typed: str) -> int:
    """argparse names this function, and the next, in its error."""
    return int(variables.clean(typed))


def number(typed: str) -> float:
    return float(variables.clean(typed))


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time flash_attn_rocm beside its rivals",
        description="Times flash_attn_rocm beside every SDPA back end and sliced attention, and beside flash_attn, "
        "aiter, comfy-kitchen and SageAttention where installed. The groups masks, sparse and int8 show what skipping "
        "work or rounding gains over our own plain call. Prints Markdown.",
    )
    parser.add_argument(
        "patterns", nargs="*", type=variables.word, help="names or groups, their beginnings, or with * (default: all)"
    )
    parser.add_argument("--nearby", action="store_true", help="run another list, of odd lengths and other head counts")
    parser.add_argument("--device", type=variables.word, help="such as cuda:1, 1 or cpu (default: the largest GPU)")
    parser.add_argument("--rounds", type=count, default=15, help="timings of each contender (default: %(default)s)")
    parser.add_argument("--max-gflop", type=number, help=f"skip larger shapes (default: {CPU_GFLOP} on the CPU)")
    parser.add_argument("--chart", type=variables.path, metavar="FILE.svg", help="also draw the summary")
    parser.set_defaults(run=lambda options: _run(parser, options))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    load_for_timing(parser, "flash_attn_rocm._cli.bench.run").main(parser, options)
    return 0


def load_for_timing(parser: argparse.ArgumentParser, module: str) -> ModuleType:
    """Import a module that needs torch, with SDPA at its best, as ComfyUI runs it. torch reads the variable once."""
    variable = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    os.environ[variable] = variables.read(variable) or "1"
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        parser.exit(1, f"{error}\n{DOCTOR}\n")

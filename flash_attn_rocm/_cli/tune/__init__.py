"""Tuning on the user's GPU. This is the `tune` command, whose work is in `run`, which needs torch."""

import argparse

from flash_attn_rocm._machine import variables


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "tune",
        help="find the fastest kernels for your GPU",
        description="Checks and times each tile shape of our kernels, and PyTorch's SDPA, on your GPU. It takes about "
        "a minute, and three on Windows. Programs that start afterwards use the winners.",
    )
    parser.add_argument("--device", type=variables.word, help="a GPU, such as cuda:1 or 1 (default: the largest)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--show", action="store_true", help="print the stored results, and measure nothing")
    action.add_argument("--reset", action="store_true", help="go back to the defaults")
    parser.set_defaults(run=lambda options: _run(parser, options))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from flash_attn_rocm._cli.bench import load_for_timing

    return int(load_for_timing(parser, "flash_attn_rocm._cli.tune.run").main(parser, options))

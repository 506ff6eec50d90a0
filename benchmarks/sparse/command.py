"""The command line: `measure` writes JSON, and `chart` draws it."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.sparse import chart, errors, results, speeds, tables
from flash_attn_rocm._cli.bench.device import choose as choose_device
from flash_attn_rocm._cli.bench.workloads import VIDEO_480P
from flash_attn_rocm._functions.sparse import checked_keep

_KEEPS = [0.05, 0.1, 0.15, 0.2, 0.3, 0.5]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sparse", description="The error of sparse_attn_func on DINOv2, against its speed."
    )
    commands = parser.add_subparsers(required=True, metavar="{measure,chart}")

    measure = commands.add_parser("measure", help="the errors on photographs, and on a GPU the speeds")
    measure.add_argument("photographs", nargs="*", type=Path, help="without any, only the speeds are measured")
    measure.add_argument("--output", type=Path, required=True, metavar="FILE.json")
    measure.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder (default: %(default)s)")
    measure.add_argument("--side", type=int, default=1792, help="of the picture, in pixels (default: %(default)s)")
    measure.add_argument("--keep", type=float, nargs="+", default=_KEEPS, help="(default: %(default)s)")
    measure.add_argument("--int8", action="store_true", help="also in 8 bits, where that gains")
    measure.add_argument("--device", help="such as cuda:1, 1 or cpu (default: the largest GPU)")
    measure.add_argument("--rounds", type=int, default=15, help="timings of each call (default: %(default)s)")
    measure.set_defaults(run=_measure)

    draw = commands.add_parser("chart", help="draw error against speed")
    draw.add_argument("runs", nargs="+", type=Path, help="from `measure`; the last with errors gives them, and so on")
    draw.add_argument("--output", type=Path, required=True, metavar="FILE.svg")
    draw.add_argument("--peers", type=Path, help="a JSON list of objects with name, speed, error (as 0.17) and source")
    draw.set_defaults(run=_chart)
    return parser


def _measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    device = choose_device(parser, options.device)
    if device is None and options.device:
        parser.error(f"--device is {options.device}, but torch sees no GPU")
    device = device or torch.device("cpu")
    if device.type == "cpu" and not options.photographs:
        parser.error("name some photographs; speeds are measured only on a GPU")
    if missing := [str(path) for path in options.photographs if not path.is_file()]:
        parser.error(f"there is no such photograph: {', '.join(missing)}")
    if min(options.rounds, options.side) < 1:
        parser.error("--rounds and --side must be at least 1")
    keeps = sorted(set(map(checked_keep, options.keep)))

    found = results.Results()  # Written after each stage, so that a later one's failure loses nothing.
    if device.type == "cuda":
        timed = speeds.measure(VIDEO_480P, keeps, device, options.rounds, options.int8)
        print(tables.of_speeds(timed), flush=True)
        results.write(options.output, found := replace(found, speeds=timed))
    if options.photographs:
        compared = _errors_on_dinov2(options, keeps, device)
        print(tables.of_errors(compared), flush=True)
        results.write(options.output, replace(found, errors=compared))


def _errors_on_dinov2(options: argparse.Namespace, keeps: Sequence[float], device: torch.device) -> results.Errors:
    from benchmarks import layers  # Nothing else needs transformers and Pillow.
    from benchmarks.sparse import dinov2

    pictures = [(path.stem, dinov2.pixels(path, options.side)) for path in options.photographs]
    model = layers.load(options.model, device)
    if not (patches := dinov2.patches(model, options.side)):
        raise ValueError(f"--side is {options.side}, which is less than one patch")
    name = Path(options.model).resolve().name if Path(options.model).is_dir() else options.model
    data = f"q, k and v of each layer of {name} at {patches:,} patches of a photograph, bfloat16"
    found = ((stem, dinov2.layers(model, pixels)) for stem, pixels in pictures)
    return errors.measure(found, keeps, data + ", with int8=True" * options.int8, options.int8)


def _chart(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    found = results.read(options.runs)
    if not (found.errors and found.speeds):
        parser.error(f"no run has {'speeds, which need a GPU' if found.errors else 'errors, which need photographs'}")
    peers = results.read_peers(options.peers) if options.peers else []
    options.output.write_bytes(chart.draw(found.errors, found.speeds, peers).encode())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}; it must be a file in a folder that exists")
    try:
        options.run(parser, options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

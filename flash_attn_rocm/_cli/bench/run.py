"""Chooses the workloads, and checks and times each contender on them."""

import argparse
import fnmatch
import math
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_rocm._cli.bench import CPU_GFLOP, DOCTOR, chart, host, kernels, measure, report
from flash_attn_rocm._cli.bench.contenders import OURS, SHARED, Contender, contenders
from flash_attn_rocm._cli.bench.device import choose as choose_device
from flash_attn_rocm._cli.bench.workloads import NEARBY_WORKLOADS, SMALL_WORKLOADS, WORKLOADS, Workload
from flash_attn_rocm._passes.availability import is_out_of_memory

_WRONG = "wrong result"


def _verified(
    outcome: report.Outcome, found: list[Contender], stopwatch: measure.Stopwatch
) -> list[tuple[Contender, measure.Timer, float | None]]:
    """The contenders that run and are right, with their errors.

    Notes why the others are left out. A failure of ours ends the run.
    """
    passed = []
    for contender in found:
        try:
            timer, results = stopwatch.prepare(contender.call)
            is_right, deviation = contender.accepts(*results), contender.error(*results) if contender.error else None
        except Exception as error:  # A rival may fail in any way.
            if contender.name in (OURS, SHARED) and not is_out_of_memory(error):
                sys.exit(f"{outcome.workload.name}: {OURS} failed: {error}")
            outcome.left_out[contender.name] = str(error).partition("\n")[0][:80]
            continue
        if is_right:
            passed.append((contender, timer, deviation))
        else:
            size = "" if deviation is None else f" (error {report.percent(deviation)}%)"
            outcome.left_out[contender.name] = _WRONG + size
    for contender, *_ in passed:
        outcome.left_out.pop(contender.name, None)
    return passed


def _run(workload: Workload, device: torch.device, stopwatch: measure.Stopwatch, rounds: int) -> report.Outcome:
    outcome = report.Outcome(workload)
    with kernels.recorded() as outcome.kernels:
        passed = _verified(outcome, contenders(workload, device), stopwatch)

    times = stopwatch.median_seconds([timer for _, timer, _ in passed], rounds)
    for (contender, _, error), measured in zip(passed, times, strict=True):
        seconds = measured * contender.time_scale
        if contender.name not in outcome.results or seconds < outcome.results[contender.name].seconds:
            with kernels.recorded() as ran:
                extra_bytes = measure.extra_bytes(contender.call, device)
            outcome.results[contender.name] = report.Result(seconds, extra_bytes, error, ran)
    return outcome


def host_times(device: torch.device, stopwatch: measure.Stopwatch, rounds: int) -> str:
    """SDPA runs without cuDNN, which keeps the host longest."""
    found: dict[str, list[float] | str] = {}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for name, *calls in host.pairs(device):
            try:
                found[name] = stopwatch.median_seconds([measure.host_timer(call, device) for call in calls], rounds)
            except Exception as error:  # SDPA may fail in any way.
                found[name] = str(error).partition("\n")[0]
    return report.host_times(found)


def _matching(workloads: Sequence[Workload], pattern: str) -> set[Workload]:
    return {workload for workload in workloads if fnmatch.filter((workload.name, workload.group), pattern)}


def _with_stand_ins(listed: Sequence[Workload], most_flops: float) -> list[Workload]:
    too_large = {x.group for x in listed} - {x.group for x in listed if x.flops <= most_flops}
    return [*listed, *(small for small in SMALL_WORKLOADS if small.group in too_large)]


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[torch.device, list[Workload], int]:
    device = choose_device(parser, options.device)
    if device is None and options.device:
        parser.error(f"--device is {options.device}, but torch sees no GPU")
    device = device or torch.device("cpu")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; it must be at least 1")
    if options.chart and not (options.chart.lower().endswith(".svg") and Path(options.chart).parent.is_dir()):
        parser.error(f"--chart is {options.chart}; it must be an .svg file in a folder that exists")
    limit = options.max_gflop or (CPU_GFLOP if device.type == "cpu" else math.inf)
    listed = _with_stand_ins(NEARBY_WORKLOADS if options.nearby else WORKLOADS, limit * 1e9)
    eligible = [workload for workload in listed if workload.flops <= limit * 1e9]
    chosen = set()
    for pattern in " ".join(options.patterns).replace(",", " ").split() or ["*"]:
        matches = (_matching(listed, pattern) or _matching(listed, f"{pattern}*")).intersection(eligible)
        if not matches:
            names = ", ".join(workload.name for workload in eligible) or "none"
            parser.error(f"{pattern} matches no workload or group of up to {limit:g} GFLOP; those are: {names}")
        chosen |= matches
    if options.chart and all(workload.stands_apart for workload in chosen):
        parser.error("--chart leaves out the groups masks, sparse and int8; choose some other workload too")
    return device, [workload for workload in eligible if workload in chosen], options.rounds


def _run_all(device: torch.device, workloads: list[Workload], rounds: int) -> list[report.Outcome]:
    torch.manual_seed(0)
    outcomes = []
    with measure.own_stream(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SDPA explains each refusal at length.
        stopwatch = measure.Stopwatch(device)
        host_table = host_times(device, stopwatch, rounds)  # Not last: at exit, autograd's thread must be idle.
        for workload in workloads:
            try:
                outcomes.append(_run(workload, device, stopwatch, rounds))
            except torch.OutOfMemoryError:  # A small card still reports the other shapes.
                outcomes.append(report.Outcome(workload, left_out={"skipped": "out of memory"}))
            print(report.section(outcomes[-1]), end="\n\n", flush=True)
        print(host_table, end="\n\n")
    return outcomes


def main(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    device, workloads, rounds = _choose(parser, options)
    print(report.heading(device, rounds), end="\n\n", flush=True)
    try:
        outcomes = _run_all(device, workloads, rounds)
    except RuntimeError as error:  # Such as a torch that has no kernels for the GPU.
        sys.exit(f"{device} failed: {error}\n{DOCTOR}")
    ratios = report.ratios_by_group(outcomes)
    gains = report.gains(outcomes)
    print("\n\n".join(filter(None, (report.summary(ratios) if ratios or not gains else "", gains))))
    if options.chart:
        drawing = chart.draw(ratios, report.describe(device), report.versions(device))
        try:
            Path(options.chart).write_bytes(drawing.encode())
        except OSError as error:
            sys.exit(f"Cannot write {options.chart}: {error.strerror}")
    if wrong := [x.workload.name for x in outcomes if any(_WRONG in x.left_out.get(us, "") for us in (OURS, SHARED))]:
        sys.exit(f"{OURS} gave a wrong result in: {', '.join(wrong)}")

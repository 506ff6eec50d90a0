"""The work of the `tune` command."""

import argparse
import contextlib
import sys
import time
import warnings
from pathlib import Path

import torch

from flash_attn_rocm._cli import terminal
from flash_attn_rocm._cli.bench import DOCTOR, measure
from flash_attn_rocm._cli.bench.device import choose as choose_device
from flash_attn_rocm._cli.tune import report
from flash_attn_rocm._cli.tune.contest import Contest
from flash_attn_rocm._machine import build_info
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import choices, classes, store
from flash_attn_rocm._selection.verdict import INT8, SDPA

_AIMED_SECONDS, _MOST_SECONDS = 50, 100
_PATIENCE_WITH_REPEATS = 3  # Both are so many times longer where each timing takes many calls.
_FLUSH_BYTES_PER_MULTIPROCESSOR = 4 * 2**20  # About the most cache that a Radeon has for one.


def main(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    index = _choose_gpu(parser, options.device)
    if not (options.show or options.reset) and (problem := _problem_with(index)):
        sys.exit(f"cuda:{index} cannot be tuned: {problem}")
    key = choices.key_of(index)
    if key is None:
        sys.exit(f"This installation has no record of kernels for cuda:{index}. {build_info.describe()} {DOCTOR}")
    path = store.path_for(key)
    if path is None:
        sys.exit(f"Tuning is turned off, or you have no home folder. Set {store.VARIABLE} to a folder for its results.")

    terminal.write(report.heading(index, key) + "\n")
    try:
        if options.reset:
            _tell_of(store.forget(path, key))
            terminal.write("Programs that start from now on use the defaults.")
            return 0
        status = 0 if options.show else _tune(index, key, path)
        record = store.read(path, key)
    except store.UnusableFileError as error:
        sys.exit(f"{path} is ignored: {error}.")
    except OSError as error:
        sys.exit(f"Cannot write to {path.parent}: {error.strerror}. To use another folder, set {store.VARIABLE}.")
    if record is None:
        terminal.write("Not tuned for this build.")
    else:
        terminal.write(
            f"{report.results(record)}\n\nPrograms read {path} when they start. To undo it, run tune with --reset."
        )
    return status


def _choose_gpu(parser: argparse.ArgumentParser, word: str | None) -> int:
    device = choose_device(parser, word)
    if device is None:
        sys.exit(f"torch {torch.__version__} sees no GPU, and the CPU has nothing to tune. {DOCTOR}")
    if device.type == "cpu":
        parser.error("--device is cpu; it must be a GPU, such as cuda:1 or 1. The CPU has nothing to tune")
    return device.index


def _problem_with(index: int) -> str | None:
    try:
        return availability.gpu_problem(index, torch.float16, 64, 64)
    except RuntimeError:  # It raises nothing else.
        return "it is out of memory. Close the programs that are using it."


def _tell_of(moved: Path | None) -> None:
    if moved:
        terminal.write(f"The earlier file could not be used, and is kept as {moved}.\n")


def _tune(index: int, key: store.Key, path: Path) -> int:
    """Each class is saved as it ends, so that not even a crash of the driver loses it. Returns the exit status."""
    _tell_of(store.make_room(path, key))
    earlier = store.read(path, key)
    current = (
        {name for name, x in earlier.classes.items() if choices.is_current(x) and not x.raced} if earlier else set()
    )
    waiting = sorted(classes.CLASSES, key=lambda tuned: tuned.name in current)  # What an earlier run left comes first.
    finished: dict[str, store.Choice] = {}
    patience = _PATIENCE_WITH_REPEATS if measure.least_seconds() else 1
    notes, status, start = [], 0, time.monotonic()
    with torch.cuda.device(index), contextlib.closing(terminal.ProgressBar()) as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SDPA explains each refusal at length.
        try:
            flush_bytes = min(measure.FLUSH_BYTES, _FLUSH_BYTES_PER_MULTIPROCESSOR * key.multiprocessors)
            stopwatch = measure.Stopwatch(torch.device("cuda", index), flush_bytes)
            for done, tuned in enumerate(waiting):
                elapsed = (time.monotonic() - start) / patience
                if elapsed > _MOST_SECONDS:
                    notes.append(f"Time ran out with {len(waiting) - done} classes left. To go on, run tune again.")
                    break
                _show_progress(progress, tuned.name, done, len(waiting))
                timings = sum(len(x.kind.samples) for x in waiting[done:]) * (store.TILINGS + 2)
                stopwatch.enough_seconds = patience * (_AIMED_SECONDS - elapsed) / timings
                contest = Contest(tuned, index, stopwatch)
                try:
                    if choice := contest.run():
                        finished[tuned.name] = choice
                        store.save(path, key, finished)
                except RuntimeError as error:
                    if not availability.is_out_of_memory(error):
                        raise
                    notes.append(f"{tuned.name}: skipped, out of memory")
                finally:
                    notes += [
                        f"{tuned.name}: {_candidate_name(x)} left out: {why}" for x, why in contest.faults.items()
                    ]
                status |= any(candidate != SDPA for candidate in contest.faults)
        except KeyboardInterrupt:
            notes.append("Interrupted. The finished classes are kept; to go on, run tune again.")
            status = 130
        except RuntimeError as error:  # A GPU's errors stick, so nothing after it could be trusted.
            notes.append(f"The GPU failed, and tuning stopped: {choices.in_brief(error)}. {DOCTOR}")
            status = 1
    if notes:
        terminal.write("".join(f"- {note}\n" for note in notes))
    return status if finished else status or 1


def _candidate_name(candidate: int) -> str:
    return {SDPA: "SDPA", INT8: "the 8-bit kernel", 0: "the default"}.get(candidate, f"tiling {candidate}")


def _show_progress(progress: terminal.ProgressBar, name: str, done: int, total: int) -> None:
    progress.show(name, done, total)
    if not progress.is_visible and done % 10 == 0:
        print(f"tuning class {done + 1} of {total}", file=sys.stderr, flush=True)

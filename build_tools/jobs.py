"""Takes what it can from the cache, has ninja make the rest, and stores that."""

import dataclasses
import functools
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from build_tools import cache, ninja_file, process
from build_tools.ninja_file import Step, Tool

_FLAG_VARIABLES = ("CCC_OVERRIDE_OPTIONS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_PATH_IN_LINE_MARKER = re.compile(rb'(\n#(?:line)? \d+) "[^\n]*')


@dataclass(frozen=True)
class Job:
    """Steps that are cached as one. Nothing that they write may depend on an absolute path."""

    steps: Sequence[Step]
    outputs: Sequence[str]  # Those that are needed afterwards.
    preprocess: Sequence[str] = ()  # With these arguments the first step's tool prints its source and all it includes.


@functools.cache
def _program_digest(path: str, _modified: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _without_paths(arguments: Iterable[str]) -> list[str]:
    """What a path leads to counts by its contents, as an input or through the preprocessor."""
    return [argument for argument in arguments if not os.path.isabs(argument.removeprefix("-I"))]


def _identity(tool: Tool) -> list[str]:
    """Two builds of a compiler may share a version. A tool without one is Python, whose script is an input."""
    if not tool.version:
        return []
    program = shutil.which(tool.command[0]) or tool.command[0]
    return [tool.version, _program_digest(program, os.stat(program).st_mtime_ns), *_without_paths(tool.command[1:])]


def key_of(job: Job, folder: Path, environment: Mapping[str, str]) -> str | None:
    """Covers all that decides the outputs, and no path. None if the job will fail, which its own steps then report."""
    parts: list[object] = [environment.get(name) for name in _FLAG_VARIABLES]
    made = {step.output for step in job.steps}
    try:
        for step in job.steps:
            parts += [_identity(step.tool), _without_paths(step.arguments)]
            parts += [hashlib.sha256((folder / name).read_bytes()).digest() for name in step.inputs if name not in made]
        if job.preprocess:
            command = [*job.steps[0].tool.command, *job.preprocess]
            text = subprocess.run(command, input=b"", capture_output=True, cwd=folder, env=environment, check=True)
            parts.append(hashlib.sha256(_PATH_IN_LINE_MARKER.sub(rb"\1", b"\n" + text.stdout)).digest())
    except (OSError, subprocess.CalledProcessError):
        return None
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _restore(job: Job, key: str | None, folder: Path) -> bool:
    files = {name: contents for name in job.outputs if key and (contents := cache.load(f"{key} {name}")) is not None}
    if len(files) < len(job.outputs):
        return False
    for name, contents in files.items():
        ninja_file.supply(folder / name, contents)
    return True


def _modification_times(sources: Sequence[Path]) -> dict[Path, int]:
    """Empty if a file vanishes meanwhile, as an editor's may."""
    try:
        paths = (path for root in sources for path in (root, *root.rglob("*")) if not path.is_dir())
        return {path: path.lstat().st_mtime_ns for path in paths}
    except OSError:
        return {}


def run(
    jobs: Sequence[Job], folder: Path, sources: Sequence[Path], environment: Mapping[str, str] | None = None
) -> None:
    """Brings the outputs up to date. The caller holds `folder`'s lock. `sources` hold all that people may edit."""
    if not jobs:
        return
    before = _modification_times(sources)
    with ThreadPoolExecutor(ninja_file.job_count()) as pool:
        keys = list(pool.map(lambda job: key_of(job, folder, {**os.environ, **(environment or {})}), jobs))
        restored = pool.map(lambda job, key: _restore(job, key, folder), jobs, keys)
        missed = [(job, key) for job, key, hit in zip(jobs, keys, restored, strict=True) if not hit]
        if len(missed) < len(jobs):
            process.say(f"{folder.name}: {len(jobs) - len(missed)} of {len(jobs)} from the cache in {cache.folder()}")
        if not missed:
            return
        # With the key in each stamp, ninja keeps only what it made from these very contents.
        steps = [dataclasses.replace(step, key=key or "") for job, key in missed for step in job.steps]
        ninja_file.run(steps, folder, environment)
        if _modification_times(sources) != before:  # Then an output may be of other text than its key.
            for step in steps:
                ninja_file.forget(folder / step.output)
            return
        made = [(f"{key} {name}", folder / name) for job, key in missed if key for name in job.outputs]
        list(pool.map(lambda entry: cache.store(entry[0], entry[1].read_bytes()), made))
    cache.trim()

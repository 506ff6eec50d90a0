"""Writes a ninja file and runs it. Every step is one program with its arguments: no redirection, no `&&`."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools import BuildError, process
from build_tools.from_package import variables


@dataclass(frozen=True)
class Tool:
    """A program, with its sub-command if any."""

    command: tuple[str, ...]
    version: str  # What it made is made again when this changes.
    is_llvm: bool = True  # It reads response files with Windows quoting on request.


@dataclass(frozen=True)
class Step:
    """Runs in the build folder. What it makes is named relative to that."""

    tool: Tool
    arguments: Sequence[str]
    inputs: Sequence[str]
    output: str
    depfile: str = ""
    key: str = ""  # It runs again when this changes.


def escape_value(text: str) -> str:
    if "\n" in text or "\r" in text:
        raise BuildError(f"ninja cannot express the line break in {text!r}")
    return text.replace("$", "$$")


def escape_path(path: str) -> str:
    return escape_value(path).replace(" ", "$ ").replace(":", "$:").replace("|", "${bar}")


def render(steps: Sequence[Step], *, windows: bool) -> dict[str, str]:
    """build.ninja and the files that it refers to, by name."""
    files = {}
    lines = ["bar = |", "rule run", "  command = $line", "  description = $out", ""]
    for step in steps:
        # The stamp holds all that decides the output besides the sources. On Windows it is also the response file.
        if windows and step.tool.is_llvm:
            files[f"{step.output}.rsp"] = subprocess.list2cmdline(step.arguments)
            line = subprocess.list2cmdline([*step.tool.command, "--rsp-quoting=windows", f"@{step.output}.rsp"])
        elif windows:
            line = subprocess.list2cmdline([*step.tool.command, *step.arguments])
        else:
            line = shlex.join([*step.tool.command, *step.arguments])
        files[f"{step.output}.stamp"] = "\n".join([step.tool.version, step.key, *step.arguments])
        inputs = " ".join(map(escape_path, [*step.inputs, f"{step.output}.stamp"]))
        lines += [f"build {escape_path(step.output)}: run {inputs}", f"  line = {escape_value(line)}"]
        if step.depfile:
            lines += [f"  depfile = {escape_path(step.depfile)}"]
    return {**files, "build.ninja": "\n".join([*lines, ""])}


def write_if_changed(path: Path, data: bytes) -> None:
    """Keeps the time stamp of an unchanged file, so that nothing is rebuilt for it."""
    if not path.is_file() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def forget(output: Path) -> None:
    """Makes the step that wrote `output` run again, the next time that ninja is asked for it."""
    Path(f"{output}.stamp").unlink(missing_ok=True)


def supply(output: Path, data: bytes) -> None:
    """Writes an output in ninja's place."""
    forget(output)
    write_if_changed(output, data)


def find_ninja() -> str:
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    with contextlib.suppress(ImportError, AttributeError):
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    if found := shutil.which("ninja", path=os.pathsep.join(filter(None, folders))):
        return found
    raise BuildError("ninja was not found. Run `python -m pip install ninja`, or build without --no-build-isolation.")


def job_count() -> int:
    text = variables.read("MAX_JOBS")
    if not text:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not text.isdecimal() or len(text) > 6 or int(text) < 1:
        raise BuildError(f"MAX_JOBS is {text!r}; it must be a whole number of 1 or more, below a million.")
    return int(text)


def _encode_build_file(text: str, ninja: str) -> bytes:
    """ninja reads UTF-8, except before its version 1.11 or Windows 10 1903, where it reads the ANSI code page."""
    if sys.platform == "win32" and not text.isascii():
        if "UTF-8" in process.run([ninja, "-t", "wincodepage"], timeout=60).output:
            return text.encode()
        try:
            return text.encode("mbcs")
        except UnicodeEncodeError as error:
            raise BuildError(
                f"{ninja} cannot read the letters {text[error.start : error.end]!r} of a path. It needs ninja 1.11 and "
                "Windows 10 1903 or later for that; otherwise use a source folder and a TEMP with ASCII names."
            ) from None
    return os.fsencode(text)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Two builds in one folder would corrupt each other's outputs. The lock ends with the file or the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("ab") as file:
        if sys.platform == "win32":
            import msvcrt

            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    break
                except PermissionError:
                    time.sleep(1)
        else:
            import fcntl

            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def run(steps: Sequence[Step], folder: Path, environment: Mapping[str, str] | None = None) -> None:
    """Runs the steps that are out of date, and shows their progress. The caller holds `folder`'s lock."""
    ninja, jobs, started = find_ninja(), job_count(), time.monotonic()
    for name, text in render(steps, windows=sys.platform == "win32").items():
        data = _encode_build_file(text, ninja) if name == "build.ninja" else os.fsencode(text)
        write_if_changed(folder / name, data)
    env = {**os.environ, **(environment or {}), "NINJA_STATUS": "[%f/%t] "}
    failures: list[str] = []
    with subprocess.Popen(
        [ninja, f"-j{jobs}"], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        for raw_line in child.stdout or ():
            line = process.decode(raw_line).rstrip()
            process.say(line)
            if line.startswith(("FAILED:", "ninja: error", "ninja: fatal")) or "error:" in line:
                failures.append(line)
    if child.returncode:
        raise BuildError("\n".join([f"Compiling failed in {folder}; the full output is above.", *failures[:6]]))
    process.say(f"{folder.name}: up to date after {time.monotonic() - started:.0f} s with {jobs} jobs")


def try_steps(steps: Sequence[Step], folder: Path, environment: Mapping[str, str] | None = None) -> str:
    """Runs the steps in order, quietly. Returns what went wrong, or an empty string."""
    for step in steps:
        (folder / step.output).parent.mkdir(parents=True, exist_ok=True)
        command = [*step.tool.command, *step.arguments]
        outcome = process.run(command, timeout=300, cwd=folder, env={**os.environ, **(environment or {})})
        if outcome.failure:
            return outcome.summary()
        if not (folder / step.output).is_file():
            return f"it wrote no {step.output}"
    return ""

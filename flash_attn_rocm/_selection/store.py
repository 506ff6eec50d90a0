"""The stored results: one JSON file for each device and build, as docs/tuning.md describes it.

So installations never write to each other's files, and need no lock.
"""

import contextlib
import datetime
import hashlib
import itertools
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flash_attn_rocm._machine import variables

VARIABLE = "FLASH_ATTN_ROCM_TUNING"
TILINGS = 3  # FAR_TILINGS.
OURS = "ours"
_FORMAT, _VERSION = "flash_attn_rocm tuning", 1
_MOST_BYTES = 2**20
_REPLACE_ATTEMPTS = 20


class Key(NamedTuple):
    device: str
    target: str
    multiprocessors: int
    build: str


class Choice(NamedTuple):
    """The result for one class."""

    tiling: int = 0
    speedup: float | None = None  # The default's time over that tiling's.
    winner: str | None = None  # OURS or one of SDPA's back ends, if either is clearly ahead.
    sdpa_ratio: float | None = None  # SDPA's time over that tiling's.
    torch: str = ""  # The version whose SDPA that was.
    raced: bool = False  # It was timed on one call of a user's, and not by `tune`.
    int8: bool | None = None  # Whether calls that ask for 8 bits get them. None leaves that to the core's estimate.
    int8_speedup: float | None = None  # That tiling's time over the 8-bit kernel's.


class Record(NamedTuple):
    date: str
    classes: dict[str, Choice]


class UnusableFileError(Exception):
    pass


def folder() -> Path | None:
    """Return None if tuning is turned off, or the user has no home."""
    word = variables.read(VARIABLE).lower()
    if word in variables.OFF:
        return None
    if word and word not in variables.ON:
        return Path(variables.read_path(VARIABLE))
    variable, usual = (
        ("LOCALAPPDATA", "AppData/Local") if sys.platform == "win32" else ("XDG_STATE_HOME", ".local/state")
    )
    bases = (variables.read_path(variable), os.path.expanduser(f"~/{usual}"))
    return next((Path(base, "flash_attn_rocm") for base in bases if os.path.isabs(base)), None)


def path_for(key: Key) -> Path | None:
    place, digest = folder(), hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    return None if place is None else place / f"tuning-{key.target}-{digest}.json"


# ---- Reading ----


def read(path: Path, key: Key) -> Record | None:
    """Return None if there is no file, and raise UnusableFileError for one that must be ignored."""
    try:
        with path.open("rb") as file:
            return parse(file.read(_MOST_BYTES), key)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnusableFileError(f"it cannot be read ({error.strerror})") from None


def parse(contents: bytes, key: Key) -> Record:
    try:
        top = json.loads(contents)  # Of bytes, it takes a BOM and UTF-16 too.
    except (ValueError, RecursionError):
        raise UnusableFileError("it is damaged, or not JSON") from None
    if not isinstance(top, dict) or top.get("format") != _FORMAT:
        raise UnusableFileError("it is not a tuning file")
    version, date, classes = top.get("version"), top.get("date"), top.get("classes")
    if type(version) is int and version > _VERSION:
        raise UnusableFileError("it is from a newer release")
    if version != _VERSION or not (_is_text(date) and isinstance(classes, dict) and all(map(_is_text, classes))):
        raise UnusableFileError("it is damaged")
    if tuple(map(top.get, Key._fields)) != key:
        raise UnusableFileError("it is for another device or build")
    return Record(str(date), {name: _parse_choice(name, fields) for name, fields in classes.items()})


def _parse_choice(name: str, fields: Any) -> Choice:
    if isinstance(fields, dict):
        choice = Choice(**{field: fields[field] for field in Choice._fields if field in fields})
        if (
            type(choice.tiling) is int
            and 0 <= choice.tiling < TILINGS
            and all(
                x is None or (type(x) in (int, float) and 0 <= x < 1e9)
                for x in (choice.speedup, choice.sdpa_ratio, choice.int8_speedup)
            )
            and (choice.winner is None or _is_text(choice.winner))
            and _is_text(choice.torch)
            and type(choice.raced) is bool
            and (choice.int8 is None or type(choice.int8) is bool)
        ):
            return choice
    raise UnusableFileError(f'its class "{name}" is damaged')


def _is_text(value: object) -> bool:
    """Whether any terminal can show it."""
    return isinstance(value, str) and re.fullmatch(r"[ -~]{0,200}", value) is not None


# ---- Writing ----


def make_room(path: Path, key: Key) -> Path | None:
    """Make the folder. If an unusable file is in the way, move it, and return where."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return _read_or_set_aside(path, key)[1]


def save(path: Path, key: Key, classes: Mapping[str, Choice]) -> None:
    """Add `classes` to those in the file."""
    earlier, _ = _read_or_set_aside(path, key)
    merged = {**(earlier.classes if earlier else {}), **classes}
    top = {"format": _FORMAT, "version": _VERSION, **key._asdict(), "date": datetime.date.today().isoformat()}
    _write(path, json.dumps(top | {"classes": {name: _fields_of(choice) for name, choice in merged.items()}}, indent=1))


def _fields_of(choice: Choice) -> dict[str, Any]:
    optional, usual = ("raced", "int8", "int8_speedup"), Choice._field_defaults
    return {name: value for name, value in choice._asdict().items() if name not in optional or value is not usual[name]}


def forget(path: Path, key: Key) -> Path | None:
    """Delete the file. If it is unusable, move it instead, and return where."""
    earlier, moved = _read_or_set_aside(path, key)
    if earlier:
        path.unlink(missing_ok=True)
    return moved


def _read_or_set_aside(path: Path, key: Key) -> tuple[Record | None, Path | None]:
    try:
        return read(path, key), None
    except UnusableFileError:
        names = (path.with_name(f"{path.name}.ignored-{number}") for number in itertools.count(1))
        with contextlib.suppress(FileNotFoundError):  # Another process has just moved it.
            return None, path.rename(next(name for name in names if not os.path.lexists(name)))
        return None, None


def _write(path: Path, text: str) -> None:
    unfinished = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("x", encoding="ascii") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        for _ in range(_REPLACE_ATTEMPTS):
            with contextlib.suppress(PermissionError):  # Windows refuses while a reader or a virus scanner has it open.
                unfinished.replace(path)
                return
            time.sleep(0.05)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)

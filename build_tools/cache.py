"""The user's cache of compiled files. It is only ever a shortcut: whatever goes wrong with it counts as a miss."""

import contextlib
import hashlib
import os
import sys
import zlib
from pathlib import Path

from build_tools.from_package import variables

VARIABLE = "FLASH_ATTN_ROCM_CACHE"
LIMIT_BYTES = 1_000_000_000  # Several releases of every target.

_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".compiled"
_ENTRIES = "[0-9a-f]" * 2 * _DIGEST_BYTES + _SUFFIX  # The folder may hold the user's own files too.


def folder() -> Path | None:
    """None if the cache is turned off, or the user has no home."""
    setting = variables.read(VARIABLE).lower()
    if setting in variables.OFF:
        return None
    if setting and setting not in variables.ON:
        return Path(variables.read_path(VARIABLE)).absolute()
    variable, usual = ("LOCALAPPDATA", "AppData/Local") if sys.platform == "win32" else ("XDG_CACHE_HOME", ".cache")
    bases = (variables.read_path(variable), os.path.expanduser(f"~/{usual}"))
    return next((Path(base, "flash_attn_rocm", "compiled") for base in bases if os.path.isabs(base)), None)


def _entry(key: str) -> Path | None:
    place = folder()
    return place and place / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def _sealed(key: str, body: bytes) -> bytes:
    """The digest exposes a damaged, half-written or misplaced entry, so writers need no lock and no rename."""
    return hashlib.sha256(key.encode() + body).digest() + body


def load(key: str) -> bytes | None:
    if not (path := _entry(key)):
        return None
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if entry != _sealed(key, body := entry[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # For `trim`.
    return zlib.decompress(body)


def store(key: str, contents: bytes) -> None:
    if path := _entry(key):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_sealed(key, zlib.compress(contents, 1)))


def trim() -> None:
    """Deletes the entries that have gone unused for longest, down to the limit."""
    if not (place := folder()):
        return
    entries, total = [], 0
    with contextlib.suppress(OSError):
        for path in place.glob(_ENTRIES):
            with contextlib.suppress(OSError):  # Another build may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()

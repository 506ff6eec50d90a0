"""What the build decided. pip hides a successful build's output, so error messages repeat it from here."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from flash_attn_rocm._machine import PACKAGE, advice, copies, spelling

_UNKNOWN_SOURCE = "<the source folder>"


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


@functools.cache
def _info() -> dict[str, Any]:
    return _read_object(PACKAGE / "build_info.json")


def _strings(key: str) -> list[str]:
    value = _info().get(key)
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def built_targets() -> list[str]:
    """Return the GPU targets that this installation has kernels for."""
    # The kernels still work without their record.
    return _strings("targets") or sorted(path.name for path in PACKAGE.glob("code_objects/*"))


def digest(target: str) -> str | None:
    """Return what tells this build's kernels and planner for `target` from any other's."""
    digests = _info().get("digests")
    value = digests.get(target) if isinstance(digests, dict) else None
    return value if isinstance(value, str) else None


def describe() -> str:
    """Return the build's decisions, in one paragraph."""
    if not _info():
        return f"The build's record, {PACKAGE / 'build_info.json'}, is missing or damaged."
    built = ", ".join(["the CPU", *built_targets()])
    return " ".join([f"This installation was built for {built}.", *_strings("reasons")])


def _installation_files(name: str) -> list[Path]:
    return sorted(PACKAGE.parent.glob(f"flash_attn_rocm-*.dist-info/{name}"))


def _source() -> list[str]:
    """Return where this installation came from, as pip's arguments. The package's bare name would ask PyPI."""
    from urllib.request import url2pathname  # Slow to import, and needed only here.

    if (PACKAGE.parent / "build_tools" / "backend.py").is_file():
        return ["-e", str(PACKAGE.parent)]
    origin = next(map(_read_object, _installation_files("direct_url.json")), {})
    url, vcs = str(origin.get("url", "")), origin.get("vcs_info")
    if isinstance(vcs, dict):
        return [f"{vcs.get('vcs')}+{url}@{vcs.get('commit_id')}"]
    if not url or url.endswith(".whl"):
        return [_UNKNOWN_SOURCE]
    if not url.startswith("file:"):
        return [url]
    path = os.path.normpath(url2pathname(url.removeprefix("file:")))
    return [path if os.path.exists(path) else _UNKNOWN_SOURCE]


def rebuild_command(target: str) -> str:
    """Return a command that adds `target`, leaves torch alone, and bypasses the cache of earlier builds."""
    if any(path.read_bytes().strip() == b"uv" for path in _installation_files("INSTALLER")):  # It may have no pip.
        command = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-deps", "--no-cache"]
    else:
        command = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    targets = ",".join(dict.fromkeys([*built_targets(), target]))
    return spelling.join(*command, "--config-settings", f"archs={targets}", *_source())


def for_missing_kernels(target: str) -> str:
    """Return how to get kernels for `target`, as a sentence."""
    if (folder := copies.node_folder(PACKAGE)) and target in built_targets():
        return for_damage()
    if folder:
        return (
            f"Take a zip that has {target}, or delete {folder} and build the package from its source, as "
            "docs/install.md describes."
        )
    return f"To add them, run: {rebuild_command(target)}"


def for_damage() -> str:
    """Return how to replace this installation's files, as a sentence."""
    if copies.node_folder(PACKAGE):
        return "Close ComfyUI, and unpack the zip again in the same place."
    return f"Run: {rebuild_command(next(iter(built_targets()), 'native'))}"


def for_failed_torch(message: str) -> str:
    """Return what to do where importing torch raised `message`."""
    if blocked := advice.for_blocked_file(message):
        return blocked
    if copies.node_folder(PACKAGE):
        return f"Use ComfyUI's own Python. If {sys.executable} is that one, {advice.for_torch()}."
    otherwise = 'For any other machine, run pip install ".[torch]" in the source folder.'
    return f"For a Radeon, {advice.for_torch()}. {otherwise}"

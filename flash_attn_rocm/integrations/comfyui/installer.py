"""Copies the shim into custom_nodes, and removes it. A record of digests tells our files from the user's."""

import contextlib
import hashlib
import json
import os
import re
import sys
from pathlib import Path

from flash_attn_rocm._machine import PACKAGE, copies, variables

# Not the package's name, which it would shadow when another node puts custom_nodes on sys.path.
FOLDER = "ComfyUI-flash-attn-rocm"
RECORD = "installed_files.json"

_SHIM = Path(__file__).resolve().parent / "shim"
_RECORD_KEY = "flash_attn_rocm_sha256"
_RELATIVE_NAME = re.compile(r"(\w[\w -]*/)*\w[\w .-]*")  # It cannot leave the folder.
_ENVIRONMENTS = ("../python_embeded", "venv", ".venv")  # From the ComfyUI folder.
_ZIP_RULE = "The zip in {} has its own copy of the package. ComfyUI uses the installed one only if that is newer."
_ZIP_STAYS = "ComfyUI still loads the zip in {}. To remove that too, close ComfyUI and delete the folder."


class RefusalError(Exception):
    """The command cannot go on, and has changed nothing."""


def find_custom_nodes(typed: str) -> Path:
    """Accept the ComfyUI folder, the portable folder above it, or custom_nodes itself."""
    text = variables.path(typed)
    folder = Path(os.path.abspath(text))
    if not text or not folder.is_dir():
        raise RefusalError(f"'{text}' is not a folder. Give the ComfyUI folder, which holds custom_nodes.")
    if folder.name.lower() == "custom_nodes":
        return folder
    for root in (folder, *sorted(child for child in folder.iterdir() if child.name.lower() == "comfyui")):
        if (root / "custom_nodes").is_dir() or ((root / "main.py").is_file() and (root / "comfy").is_dir()):
            return root / "custom_nodes"
    raise RefusalError(f"{folder} is not a ComfyUI folder: it has neither custom_nodes nor ComfyUI/custom_nodes.")


def install(custom_nodes: Path) -> list[str]:
    """Write or update our files, and return the lines to print."""
    if own := copies.node_folder(PACKAGE):
        raise RefusalError(f"this copy came from the zip, and needs no command: put {own} in {custom_nodes}.")
    folder, files = custom_nodes / FOLDER, _shim_files()
    if _holds_zip(folder):
        return [f"Already installed, from the zip: {folder}", _ZIP_RULE.format(folder)]
    ours = _our_files(folder, files)
    if foreign := [name for name in files if name not in ours and os.path.lexists(folder / name)]:
        raise RefusalError(
            f"{folder} holds {', '.join(foreign)}, which this command did not write, or which changed since. "
            "Nothing was overwritten. Move what you want to keep elsewhere, and run the command again."
        )
    for name in ours.keys() - files.keys():
        _remove(folder, name)
    outdated = [name for name in files if ours.get(name) != _digest(files[name])]
    for name in outdated:
        _write(folder / name, files[name])
    record = {_RECORD_KEY: {name: _digest(content) for name, content in files.items()}}
    _write(folder / RECORD, json.dumps(record, indent=1).encode() + b"\n")

    outcome = "Already installed" if not outdated else "Updated" if ours else "Installed"
    return [
        f"{outcome}: {folder}",
        "Restart ComfyUI. Every workflow then uses it.",
        *map(_ZIP_RULE.format, copies.node_folders(custom_nodes)),
        *_other_python(custom_nodes.parent),
    ]


def uninstall(custom_nodes: Path) -> list[str]:
    """Remove the files that are still as we wrote them, and return the lines to print."""
    folder = custom_nodes / FOLDER
    if _holds_zip(folder):
        raise RefusalError(
            f"{folder} holds the zip's files, which this command did not write. Nothing was removed. "
            "Close ComfyUI, and delete that folder."
        )
    return [*_remove_ours(folder), *map(_ZIP_STAYS.format, copies.node_folders(custom_nodes))]


def _holds_zip(folder: Path) -> bool:
    """Unpacked there, the zip has replaced our two scripts with its own."""
    return any(other.is_relative_to(folder) for other in copies.node_folders(folder.parent))


def _remove_ours(folder: Path) -> list[str]:
    if not folder.is_dir():
        return [f"Nothing to remove: {folder} does not exist."]
    names = [*_our_files(folder, _shim_files()), *([RECORD] if (folder / RECORD).exists() else [])]
    for name in names:
        _remove(folder, name)
    if not folder.exists():
        return [f"Removed: {folder}"]
    return [
        f"Removed {len(names)} files from {folder}",
        *(f"Kept, because this command did not write it or it changed since: {path}" for path in _files_in(folder)),
        "ComfyUI will try to load that folder until you move or delete it.",
    ]


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def _shim_files() -> dict[str, bytes]:
    paths = (path for path in _files_in(_SHIM) if path.suffix in (".py", ".json"))
    return {path.relative_to(_SHIM).as_posix(): path.read_bytes() for path in paths}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # Git and editors change line ends unasked.


def _read_record(path: Path) -> dict[str, str]:
    if not os.path.lexists(path):
        return {}
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        digests = json.loads(path.read_bytes())[_RECORD_KEY]
        if isinstance(digests, dict) and all(
            _RELATIVE_NAME.fullmatch(name) and isinstance(digest, str) for name, digest in digests.items()
        ):
            return digests
    raise RefusalError(f"{path} is not a record that this command wrote. Move it elsewhere, and run the command again.")


def _our_files(folder: Path, shipped: dict[str, bytes]) -> dict[str, str]:
    """Return the digests of the files that are as some release wrote them.

    The record is written last, so after an interruption this release's files may be there without it.
    """
    known = {*_read_record(folder / RECORD).items(), *((name, _digest(content)) for name, content in shipped.items())}
    return {
        name: digest
        for name, digest in known
        if (path := folder / name).is_file() and not path.is_symlink() and _digest(path.read_bytes()) == digest
    }


def _write(path: Path, content: bytes) -> None:
    """All or nothing: half a file would look like the user's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove(folder: Path, name: str) -> None:
    """Remove a file, Python's cache of it, and the folders that this leaves empty."""
    path = folder / name
    cache = path.parent / "__pycache__"
    for file in (*cache.glob(f"{path.stem}.*.pyc"), path):
        file.unlink()
    for directory in (cache, *(folder / parent for parent in Path(name).parents)):
        with contextlib.suppress(OSError):
            directory.rmdir()


def other_environment(root: Path) -> Path | None:
    """The usual mistake is to install the package into the system's Python, which ComfyUI does not use."""
    found = [(root / name).resolve() for name in _ENVIRONMENTS if (root / name).is_dir()]
    return found[0] if found and Path(sys.prefix).resolve() not in found else None


def _other_python(root: Path) -> list[str]:
    if not (environment := other_environment(root)):
        return []
    return [
        f"Note: this ComfyUI seems to use the Python in {environment}, but this command ran on {sys.executable}.",
        "The nodes load only if flash_attn_rocm is installed in ComfyUI's Python.",
    ]

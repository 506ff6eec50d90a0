"""Chooses between the copies of the package that a ComfyUI has: those from its zips, and an installed one.

The zip's folder holds this file too, and runs it by its path before torch may be imported, so it imports only from
the standard library. An older zip reads a newer one's folder, so POINTER, INNER_FOLDER and this layout are permanent:

    <folder>/<POINTER>                 holds <copy>, a name that no other build has
    <folder>/<copy>/flash_attn_rocm/   beside its dist-info, as pip would install both

A zip that is unpacked over another thus shares no module, no cached bytecode and no locked library with it.
"""

import base64
import csv
import hashlib
import importlib.util
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from typing import NamedTuple

NAME = "flash_attn_rocm"
POINTER = "flash_attn_rocm_copy.txt"
INNER_FOLDER = "flash-attn-rocm"  # Also the Registry's id. As NAME it would shadow the package.
PRESTARTUP = "integrations/comfyui/prestartup.py"
WINDOWS_PATH_LIMIT = 260


class Copy(NamedTuple):
    package: Path
    version: str
    damage: str  # Empty if it is whole.

    def __str__(self) -> str:
        return " ".join(filter(None, [NAME, self.version, f"in {node_folder(self.package) or self.package}"]))


def node_folder(package: Path) -> Path | None:
    """Return the zip's folder that holds `package`, or None if it came another way."""
    folder = package.parent.parent
    return folder if os.path.isfile(folder / POINTER) else None


def node_folders(custom_nodes: Path) -> list[Path]:
    """Return the zips' folders that ComfyUI loads from there, whether or not unpacking added a level."""
    loaded = (child for child in sorted(custom_nodes.glob("*")) if not child.name.endswith(".disabled"))
    return [folder for child in loaded for folder in (child, child / INNER_FOLDER) if os.path.isfile(folder / POINTER)]


def record_digest(content: bytes) -> str:
    """As a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _verify(record: Path) -> None:
    """Code objects are not read: each has a seal that is checked on its first use, and most are for other GPUs."""
    for name, digest, _ in filter(None, csv.reader(record.read_text("utf-8").splitlines())):
        path = record.parent.parent / name
        if name.startswith(f"{NAME}/") and name.endswith((".py", *EXTENSION_SUFFIXES)) and digest.startswith("sha256="):
            content = path.read_bytes()
            # Git changes line ends unasked.
            if record_digest(content) != digest != record_digest(content.replace(b"\r\n", b"\n")):
                raise ValueError(f"{path} is damaged or was edited")
        elif digest and len(str(path)) >= WINDOWS_PATH_LIMIT:
            path.stat()


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.filename:
        return str(error)
    if sys.platform == "win32" and len(str(error.filename)) >= WINDOWS_PATH_LIMIT:
        return f"{error.filename} is too long a path for Windows, so ComfyUI needs a folder with a shorter one"
    return f"{error.filename} {'is missing' if isinstance(error, FileNotFoundError) else 'cannot be read'}"


def _examine(package: Path) -> Copy:
    """Reads it, since importing it would import torch."""
    version = ""
    try:
        if not (found := re.search(rb'^__version__ = "(\d[\w.+]*)"', (package / "__init__.py").read_bytes(), re.M)):
            raise ValueError(f"{package / '__init__.py'} is damaged")
        version = found[1].decode()
        record = package.with_name(f"{NAME}-{version}.dist-info") / "RECORD"
        if node_folder(package) or record.exists():  # A source folder has none.
            _verify(record)
        (package / PRESTARTUP).stat()
        if PathFinder.find_spec("_C", [str(package)]) is None:
            raise ValueError("it has no extension module for this system")
    except (OSError, ValueError, csv.Error) as error:
        return Copy(package, version, _explain(error))
    return Copy(package, version, "")


def _unpacked(folder: Path) -> Copy:
    try:
        name = (folder / POINTER).read_text("ascii", "replace").strip()
    except OSError as error:
        return Copy(folder, "", _explain(error))
    if not re.fullmatch(r"\w[\w.+-]*", name):
        return Copy(folder, "", f"{folder / POINTER} is damaged")
    return _examine(folder / name / NAME)


def _rank(copy: Copy) -> tuple[object, ...]:
    """The newest wins. Of equals it is the zip's, which has every GPU's kernels; the path settles the rest."""
    numbers, rest = re.findall(r"^(\d+(?:\.\d+)*)(.*)", copy.version)[0]
    stage = 1 if rest.startswith(".post") else -1 if rest[:1] not in ("", "+") else 0
    return [*map(int, numbers.split("."))], stage, node_folder(copy.package) is not None, str(copy.package)


def _unload(package: Path) -> None:
    """The folder of `comfyui install` may have started the installed copy already, as far as it goes without torch."""
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]
    for finder in list(sys.meta_path):
        code = getattr(getattr(finder, "find_spec", None), "__code__", None)
        if code and Path(code.co_filename).is_relative_to(package):
            sys.meta_path.remove(finder)


def choose(folder: Path, alone: bool = False) -> tuple[Path, list[str]]:
    """Make `import flash_attn_rocm` give the best whole copy, for the zip in `folder`. Raise ImportError if none is.

    Return that package, and what to tell the user. Other zips in the same custom_nodes compete too, unless `alone`,
    so that the outcome does not depend on which folder ComfyUI starts first.
    """
    spec = importlib.util.find_spec(NAME)
    visible = Path(spec.origin).parent if spec and spec.origin else None
    if visible and f"{NAME}._C" in sys.modules:
        return visible, [f"{NAME} in {visible} is used, because it was imported before {folder} started."]
    homes = [] if alone else [home for home in folder.parents[:2] if home.name.lower() == "custom_nodes"]
    folders = dict.fromkeys([folder, *(other for home in homes for other in node_folders(home))])
    own, *others = map(_unpacked, folders)
    if visible and visible not in (copy.package for copy in (own, *others)):
        others.append(_examine(visible))

    cure = "Unpack the zip again, or delete that folder."
    if not (whole := [copy for copy in (own, *others) if not copy.damage]):
        raise ImportError(f"{own} cannot be used: {own.damage}. {cure}", name=NAME)
    best = max(whole, key=_rank)
    notes = [f"{best} is used, and not {own}."] if best != own and not own.damage else []
    notes += [f"{own} is passed over: {own.damage}. {cure}"] if own.damage else []
    if best.package != visible:
        sys.path.insert(0, str(best.package.parent))  # Child processes get it as they get the rest of sys.path.
        for copy in others:
            if copy.package == visible:
                _unload(copy.package)
                notes.append(f"{best} is used, and not {copy}{f': {copy.damage}' if copy.damage else ''}.")
    return best.package, notes

"""`pip install .` builds nothing in the source folder, yet a Python started there finds that folder's package first."""

import importlib.util
import sys
import warnings
from importlib.machinery import PathFinder
from pathlib import Path

from flash_attn_rocm._machine import PACKAGE

_NAME = "flash_attn_rocm"
SOURCE_FOLDER = PACKAGE.parent


def _is_built(package: Path) -> bool:
    return PathFinder.find_spec("_C", [str(package)]) is not None


def is_unbuilt() -> bool:
    return (SOURCE_FOLDER / "build_tools" / "backend.py").is_file() and not _is_built(PACKAGE)


def _python_files(package: Path) -> dict[Path, list[bytes]]:
    return {path.relative_to(package): path.read_bytes().splitlines() for path in package.rglob("*.py")}


def defer_to_installation() -> None:
    """Make an import of the unbuilt source yield the installed package, whole, as it would in any other folder."""
    if not is_unbuilt():
        return
    installed = next(filter(_is_built, (Path(entry, _NAME).absolute() for entry in sys.path)), None)
    spec = installed and PathFinder.find_spec(_NAME, [str(installed.parent)])
    if not (installed and spec and spec.loader):
        return
    if _python_files(installed) != _python_files(PACKAGE):
        warnings.warn(
            f"Using the flash_attn_rocm in {installed.parent}, which differs from the unbuilt one in {SOURCE_FOLDER}. "
            'To use that one, run "python -m pip install ." there (add -e to work on the source).',
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
        del sys.modules[name]
    sys.modules[_NAME] = importlib.util.module_from_spec(spec)  # An import returns what it finds here at its end.
    spec.loader.exec_module(sys.modules[_NAME])

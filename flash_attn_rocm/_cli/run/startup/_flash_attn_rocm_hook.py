"""Applies the patch at the end of the program's own `import torch`, before any name can be taken from torch."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Every Python under `run` pays for what this imports.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_PACKAGE = "flash_attn_rocm"
_PACKAGES_FOLDER = os.path.abspath(os.path.join(__file__, *[os.pardir] * 5))
_TABLE = os.environ.get("FLASH_ATTN_ROCM_RUN_TABLE")
_IS_OWN_PYTHON = os.path.realpath(sys.prefix) == os.path.realpath(os.environ.get("FLASH_ATTN_ROCM_RUN_PREFIX", ""))


class _Finder:
    """It watches our package too, which imports torch and cannot patch anything until its own import has ended."""

    def __init__(self) -> None:
        self.searching: set[str] = set()
        self.loading = 0
        self.is_done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.is_done or name not in ("torch", _PACKAGE) or name in self.searching:
            return None
        from importlib.util import find_spec

        self.searching.add(name)  # The search comes past here again.
        try:
            # The program's sys.path may lack the copy that `run` belongs to, or hold another.
            is_ours = name == _PACKAGE and _IS_OWN_PYTHON
            spec = PathFinder.find_spec(name, [_PACKAGES_FOLDER]) if is_ours else find_spec(name)
        finally:
            self.searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        _finder.loading += 1
        try:
            self._loader.exec_module(module)
        except Exception as error:
            if module.__name__ == _PACKAGE and "torch" in sys.modules and not _finder.is_done and _finder.loading == 1:
                _give_up(error)
            raise
        finally:
            _finder.loading -= 1
        if not (_finder.loading or _finder.is_done):
            _engage()


def _engage() -> None:
    _finder.loading += 1
    try:
        if "torch" in sys.modules:  # Our own command line starts without it, and is left alone.
            __import__(f"{_PACKAGE}._cli.run.worker", fromlist=["engage"]).engage(_TABLE)
    except Exception as error:
        _give_up(error)
    _finder.is_done = True


def _give_up(error: Exception) -> None:
    _finder.is_done = True
    if _IS_OWN_PYTHON:  # The program might catch an ImportError, and go on.
        print(f"flash_attn_rocm: stopping, since the patch cannot be applied: {error}", file=sys.stderr)
        raise SystemExit(1) from error
    print(f"flash_attn_rocm: {sys.executable} runs without the patch: {error}", file=sys.stderr)


_finder = _Finder()
if _TABLE:
    sys.meta_path.insert(0, _finder)
    if "torch" in sys.modules:  # A .pth file has imported it.
        _engage()

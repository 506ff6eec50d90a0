"""Makes --use-flash-attention work. It imports no torch until ComfyUI has.

ComfyUI exits under that flag unless flash_attn is installed, so nodes take it for granted. We make it so for this
process: the whole package, its back end, and the metadata that libraries read. With only some of those, a node would
find the package and ask transformers for an attention that transformers cannot find.
"""

import importlib.metadata
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from flash_attn_rocm._machine import PACKAGE
from flash_attn_rocm.integrations.comfyui import settings

_NAME = "flash_attn"
_MODULES = (_NAME, "flash_attn_2_cuda")
_FOLDER = PACKAGE / "_compat"
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 2.8.3\n",
    "top_level.txt": "\n".join(_MODULES),
}


class Finder:
    """A finder of modules and of metadata, and the loader of the package's top module."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Until ComfyUI has chosen its device, importing torch would fix settings that it has yet to make.
        has_device = hasattr(sys.modules.get("comfy.model_management"), "get_torch_device")
        if name not in _MODULES or not has_device or not self.is_needed():
            return None
        try:
            _load_function()
        except ImportError:
            return None
        spec = PathFinder.find_spec(name, [str(_FOLDER)])
        if spec is not None and name == _NAME:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        is_named = (getattr(context, "name", None) or _NAME).lower().replace("-", "_") == _NAME
        is_for_this_process = getattr(context, "path", sys.path) == sys.path  # Not a listing of some folder.
        if is_named and is_for_this_process and self.is_needed() and self._installed_file() is None:
            yield _Distribution()

    def is_needed(self) -> bool:
        return bool(settings.options().use_flash_attention) and self.has_no_rival()

    def has_no_rival(self) -> bool:
        """The flash_attn from our own compat/ is none: it would exit where we turn the flag off."""
        return (file := self._installed_file()) is None or settings.is_ours(file)

    def _installed_file(self) -> str | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        # A spec without an origin is a bare folder, such as pip may leave behind.
        return next((spec.origin for finder in others if (spec := finder.find_spec(_NAME, None)) and spec.origin), None)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        function = _load_function()
        SourceFileLoader(_NAME, str(module.__file__)).exec_module(module)
        vars(module)["flash_attn_func"] = function


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA.get(filename)

    def locate_file(self, path: Any) -> Any:
        return _FOLDER / path


def _load_function() -> Callable[..., object]:
    try:
        from flash_attn_rocm.integrations.comfyui import attention, status

        status.describe_device()
    except Exception as error:
        # With the flag on, ComfyUI would exit. With it off, it picks the attention that suits this GPU.
        settings.options().use_flash_attention = False
        logging.warning("--use-flash-attention is ignored, because flash_attn_rocm cannot serve it: %s", error)
        raise ImportError(str(error), name=_NAME) from error
    return attention.flash_attn_func

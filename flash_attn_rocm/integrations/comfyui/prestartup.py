"""What the node folder runs, by this path, before ComfyUI may import torch."""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from flash_attn_rocm.integrations.comfyui import flash_flag, settings, trial


def main() -> None:
    if any(isinstance(finder, flash_flag.Finder) for finder in sys.meta_path):  # Two node folders may both be ours.
        return
    sys.meta_path.insert(0, finder := flash_flag.Finder())
    settings.start.why_off = settings.why_off(serves_flash_flag=finder.is_needed())
    if settings.start.why_off is None:
        trial.begin()
        sys.meta_path.insert(0, _AfterImport((settings.ATTENTION_MODULE, settings.VAE_MODULE), _take_over))


def _take_over(module: ModuleType) -> None:
    try:
        from flash_attn_rocm.integrations.comfyui import default

        default.take_over(module)
    except Exception as error:  # ComfyUI must start whatever is wrong with us. The start-up line tells.
        logging.getLogger("flash_attn_rocm").debug("flash_attn_rocm cannot take over", exc_info=True)
        settings.start.why_off = str(error)


class _AfterImport:
    """Changes modules once they have run, and before their importers take names from them."""

    def __init__(self, names: Sequence[str], change: Callable[[ModuleType], None]) -> None:
        self._names, self._change = names, change

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._names else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_change(module: ModuleType) -> None:
                run(module)
                self._change(module)

            loader.exec_module = run_and_change
        return spec

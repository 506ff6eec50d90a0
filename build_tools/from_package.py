"""The package's modules that the build needs too. Importing them by name would import torch and the extension."""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

from build_tools import ROOT

__all__ = ["advice", "copies", "manifest", "variables"]


def _load(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", ROOT / "flash_attn_rocm" / f"{name}.py")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from flash_attn_rocm import _manifest as manifest
    from flash_attn_rocm._machine import advice, copies, variables
else:
    manifest = _load("_manifest")
    advice, copies, variables = (_load(f"_machine/{name}") for name in ("advice", "copies", "variables"))

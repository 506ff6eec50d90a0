import shutil
from pathlib import Path

import pytest

import flash_attn_rocm
from flash_attn_rocm.__main__ import main

PACKAGE = Path(flash_attn_rocm.__file__).parent


@pytest.fixture
def root(tmp_path):
    """A ComfyUI folder with our shim. Its `packages` holds a copy of ours, and a library that looks for flash_attn."""
    root = tmp_path / "Comfy UI é"
    (root / "custom_nodes").mkdir(parents=True)
    assert main(["comfyui", "install", str(root)]) == 0
    shutil.copytree(PACKAGE, root / "packages" / PACKAGE.name, ignore=shutil.ignore_patterns("code_objects"))
    bystander = "import importlib.util\nsees_flash_attn = bool(importlib.util.find_spec('flash_attn'))"
    (root / "packages" / "bystander.py").write_text(bystander)
    return root

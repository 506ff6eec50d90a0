"""What the installed shim does while ComfyUI starts, with the package whole, damaged or gone."""

import json
import logging
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import flash_attn_rocm
from comfyui import stand_in_comfyui
from flash_attn_rocm._native import devices
from flash_attn_rocm.integrations.comfyui import flash_flag, installer, status

FLAG = "--use-flash-attention"
NODES = ["FlashAttnRocmModel", "FlashAttnRocmSparse", "FlashAttnRocmVAE"]
PACKAGE = Path(flash_attn_rocm.__file__).parent
TESTS = Path(__file__).parents[1]


def start(root, *flags, with_torch=True, **variables):
    """-S keeps an installed flash_attn_rocm from standing in for the copy."""
    folders = [root / "packages", *([Path(torch.__file__).parents[1]] if with_torch else [])]
    if not with_torch:
        (root / "packages" / "torch.py").write_text("device = str")
    if not any(flag.startswith("--device=cuda") for flag in flags):
        flags = (*flags, "--cpu")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONUTF8": "1"}
    command = [
        sys.executable,
        *(() if "FAKED_RADEON" in variables else ("-S",)),
        stand_in_comfyui.__file__,
        root,
        *flags,
    ]
    done = subprocess.run(command, env=environment | variables, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def start_up_line(routes):
    return f"INFO flash_attn_rocm {flash_attn_rocm.__version__} uses the CPU kernels, {routes}.\n"


def add_node(root, name, source):
    (root / "custom_nodes" / name).mkdir()
    (root / "custom_nodes" / name / "__init__.py").write_text(f"{source}\nNODE_CLASS_MAPPINGS = {{{name!r}: object}}")


def add_compat(root):
    shutil.copytree(TESTS.parent / "compat" / "flash_attn", root / "packages" / "flash_attn")


def test_the_flag_reaches_our_kernel(root):
    shutil.copytree(root / "custom_nodes" / installer.FOLDER, root / "custom_nodes" / "a second copy")
    found, log = start(root, FLAG)
    assert found == {
        "nodes": NODES,
        "flag": True,
        "provider": "flash_attn_rocm",
        "kernel calls": 1,
        "torch came early": False,
        "visible before": False,
        "visible to a bystander": True,
        "visible after": True,
        "fused budget": True,
    }
    assert log == start_up_line("for all attention")


def test_under_the_flag_nodes_and_libraries_find_the_whole_flash_attn(root):
    add_node(root, "Repeater", stand_in_comfyui.ATTENTION_MODULE)
    add_node(root, "Importer", (TESTS / "compat" / "importer.py").read_text())
    found, log = start(root, FLAG)
    assert log == start_up_line("for all attention")
    assert found["nodes"] == [*NODES, "Importer", "Repeater"]


@pytest.mark.parametrize("compat", [False, True])
def test_a_node_that_repeats_the_import_survives_a_device_without_kernels(root, compat):
    add_node(root, "Repeater", stand_in_comfyui.ATTENTION_MODULE)
    add_node(root, "Sceptic", "import importlib.metadata as m\nassert not list(m.distributions(name='flash_attn'))")
    if compat:
        add_compat(root)
    found, log = start(root, FLAG, "--device=mps")
    assert (found["nodes"], found["flag"]) == ([*NODES, "Repeater", "Sceptic"], False)
    assert found["visible to a bystander"] == found["visible after"] == compat
    assert log.count("--use-flash-attention is ignored") == 1


def test_without_the_flag_there_is_no_flash_attn(root):
    found, log = start(root)
    assert (found["nodes"], found["provider"], found["visible after"]) == (NODES, None, False)
    assert log == start_up_line("for all attention")


def test_a_real_flash_attn_keeps_the_flag(root):
    (root / "packages" / "flash_attn.py").write_text("def flash_attn_func(): ...")
    found, log = start(root, FLAG)
    assert (found["nodes"], found["provider"], found["visible after"]) == (NODES, "flash_attn", True)
    assert log == start_up_line("only through its nodes, since --use-flash-attention asks for another attention")


def test_our_own_compat_does_not(root):
    add_compat(root)
    assert start(root, FLAG)[1] == start_up_line("for all attention")


def test_a_leftover_folder_is_not_a_real_flash_attn(root):
    (root / "packages" / "flash_attn").mkdir()
    assert start(root, FLAG)[0]["kernel calls"] == 1


@pytest.mark.parametrize(
    ("files", "content", "cause"),
    [
        ("_C.*[do]", b"\0" * 100, "cannot load its extension"),
        ("__init__.py", b"raise OSError('DLL load failed')", "DLL load failed"),
        ("integrations/comfyui/prestartup.py", b"def (", "invalid syntax"),
    ],
    ids=["extension", "package", "prestartup"],
)
@pytest.mark.parametrize("compat", [False, True])
@pytest.mark.slow
def test_a_damaged_package_turns_the_flag_off_and_says_why(root, files, content, cause, compat):
    if compat:
        add_compat(root)
    (file,) = (root / "packages" / PACKAGE.name).glob(files)
    file.write_bytes(content)
    found, log = start(root, FLAG, with_torch=files != "__init__.py")
    assert found["flag"] is False
    assert cause in log.splitlines()[0]


@pytest.mark.parametrize("flash_attn", ["none", "real", "leftover folder", "compat"])
def test_the_shim_outlives_the_package(root, flash_attn):
    shutil.rmtree(root / "packages" / PACKAGE.name)
    if flash_attn == "real":
        (root / "packages" / "flash_attn.py").write_text("def flash_attn_func(): ...")
    elif flash_attn == "leftover folder":
        (root / "packages" / "flash_attn").mkdir()
    elif flash_attn == "compat":
        add_compat(root)
    found, log = start(root, FLAG, with_torch=False)
    assert (found["nodes"], found["flag"]) == ([], flash_attn == "real")
    assert f"is not installed for {sys.executable}" in log.splitlines()[0]


def test_the_folder_that_an_earlier_release_installed_still_works(root):
    """Users keep their copy of the shim, so changing ours does not free the names that it uses."""
    shutil.rmtree(root / "custom_nodes" / installer.FOLDER)
    shutil.copytree(TESTS / "comfyui" / "samples" / "first_release", root / "custom_nodes" / installer.FOLDER)
    add_node(root, "Repeater", stand_in_comfyui.ATTENTION_MODULE)
    found, log = start(root, FLAG)
    assert (found["nodes"], found["kernel calls"], found["fused budget"]) == ([*NODES, "Repeater"], 1, True)
    assert log == start_up_line("for all attention")


@pytest.fixture
def radeon(monkeypatch, tmp_path, caplog):
    """Return a function that makes ComfyUI's device a GPU. A launch on it would fail."""

    def plug_in(target, built):
        for name, module in stand_in_comfyui.host_modules(True, lambda: torch.device("cuda", 1)).items():
            monkeypatch.setitem(sys.modules, name, module)
        gpu = types.SimpleNamespace(name="Some Radeon", gcnArchName=f"{target}:xnack-", multi_processor_count=48)
        monkeypatch.setattr(torch.version, "hip", "7.2.0")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(devices, "native", types.SimpleNamespace(open_gpu=lambda *_: None))
        monkeypatch.setattr(devices, "open_gpu", devices.open_gpu.__wrapped__)
        monkeypatch.setattr(devices, "CODE_OBJECTS", tmp_path)
        (tmp_path / built).mkdir()
        caplog.set_level(logging.INFO)

    return plug_in


@pytest.mark.parametrize(
    ("target", "unit"), [("gfx1100", "WMMA"), ("gfx1201", "WMMA"), ("gfx1030", "vector"), ("gfx942", "MFMA")]
)
def test_the_line_names_the_gpu_and_its_kernels(radeon, caplog, target, unit):
    radeon(target, built=target)
    status.log_line()
    (line,) = caplog.messages
    assert f"uses the {target} {unit} kernels on Some Radeon (cuda:1)" in line
    assert ("SDPA" in line) == (target == "gfx942")


def test_a_gpu_without_kernels_keeps_its_default_attention_and_gets_the_fix(radeon, caplog):
    radeon("gfx1030", built="gfx1100")
    with pytest.raises(ImportError):
        flash_flag.Finder().exec_module(types.ModuleType("flash_attn"))
    assert not sys.modules["comfy.cli_args"].args.use_flash_attention
    status.log_line()
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING"]
    assert all("Some Radeon, gfx1030" in line and "To add them, run" in line for line in caplog.messages)

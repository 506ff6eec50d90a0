"""`comfyui install` and `uninstall`: which folders they accept, and that they touch only their own files."""

import compileall
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_attn_rocm
from flash_attn_rocm.__main__ import main
from flash_attn_rocm.integrations.comfyui import installer

WORKFLOW = "example_workflows/Flash Attention ROCm.json"
FILES = {"__init__.py", "prestartup_script.py", WORKFLOW, installer.RECORD}


@pytest.fixture
def portable(tmp_path):
    folder = tmp_path / "portable é [1]"
    (folder / "ComfyUI" / "custom_nodes" / "another").mkdir(parents=True)
    (folder / "ComfyUI" / "custom_nodes" / "another" / "__init__.py").write_text("# Somebody else's.")
    return folder


@pytest.fixture
def pack(portable):
    return portable / "ComfyUI" / "custom_nodes" / installer.FOLDER


def run(action, folder):
    return main(["comfyui", action, str(folder)])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def files(folder):
    return {name for name, content in contents(folder).items() if content is not False}


PASTED = ['"{}" ', '{}/"', "'{}'", "\u202a{}", '"\u202a{}\u202c"', "\ufeff{}\r\n", "\u201c{}\u201d", '"{}"/ComfyUI']


@pytest.mark.parametrize("typed", ["{}", "{}/ComfyUI/", "{}/ComfyUI/custom_nodes", ".", "~/ComfyUI", *PASTED])
def test_install_then_uninstall_leaves_no_trace(portable, pack, typed, monkeypatch):
    monkeypatch.chdir(portable)
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(portable))
    before = contents(portable)
    assert run("install", typed.format(portable)) == 0
    assert files(pack) == FILES
    assert compileall.compile_dir(pack, quiet=1)  # As ComfyUI's start does.
    assert run("UNINSTALL", typed.format(portable)) == 0
    assert contents(portable) == before


@pytest.mark.parametrize("typed", ["{}", "\u201c{}\u201d"])
def test_a_pasted_path_that_the_shell_split_at_its_spaces(portable, pack, typed):
    assert main(["comfyui", "install", *typed.format(portable).split(" ")]) == 0
    assert files(pack) == FILES


def test_both_may_be_repeated(portable, capsys):
    for action in ("install", "install", "uninstall", "uninstall"):
        assert run(action, portable) == 0
    outcomes = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if ":" in line]
    assert outcomes == ["Installed", "Already installed", "Removed", "Nothing to remove"]


def test_a_missing_custom_nodes_is_made(tmp_path):
    (tmp_path / "comfy").mkdir()
    (tmp_path / "main.py").touch()
    assert run("install", tmp_path) == 0
    assert files(tmp_path / "custom_nodes" / installer.FOLDER) == FILES


@pytest.mark.parametrize("action", ["install", "uninstall"])
@pytest.mark.parametrize(
    ("typed", "cause"),
    [("..", "not a ComfyUI folder"), ("missing", "not a folder"), ("", "not a folder"), (__file__, "not a folder")],
)
def test_other_folders_are_refused(portable, monkeypatch, capsys, action, typed, cause):
    monkeypatch.chdir(portable)
    before = contents(portable.parent)
    assert run(action, typed) == 1
    assert cause in capsys.readouterr().err
    assert contents(portable.parent) == before


@pytest.mark.parametrize("name", sorted(FILES))
@pytest.mark.parametrize("installed_before", [False, True])
def test_a_file_of_the_users_is_never_overwritten_or_deleted(portable, pack, capsys, name, installed_before):
    if installed_before:
        run("install", portable)
    (pack / name).parent.mkdir(parents=True, exist_ok=True)
    (pack / name).write_text("{}")
    before = contents(portable)
    assert run("install", portable) == 1
    assert name in capsys.readouterr().err
    assert contents(portable) == before
    run("uninstall", portable)
    assert (pack / name).read_text() == "{}"


def test_added_files_stay_and_are_named(portable, pack, capsys):
    run("install", portable)
    (pack / "example_workflows" / "mine.json").write_text("{}")
    assert run("uninstall", portable) == 0
    assert files(pack) == {"example_workflows/mine.json"}
    assert "mine.json" in capsys.readouterr().out
    assert run("install", portable) == 0


def test_an_older_release_is_updated(portable, pack, tmp_path, monkeypatch):
    older = shutil.copytree(installer._SHIM, tmp_path / "older")
    (older / "__init__.py").write_text("# Older.\n")
    (older / "retired.py").write_text("# Retired.\n")
    with monkeypatch.context() as patch:
        patch.setattr(installer, "_SHIM", older)
        run("install", portable)
    (pack / "__init__.py").write_bytes(b"# Older.\r\n")
    assert run("install", portable) == 0
    assert files(pack) == FILES
    assert (pack / "__init__.py").read_bytes() == (installer._SHIM / "__init__.py").read_bytes()


@pytest.mark.parametrize("action", ["install", "uninstall"])
def test_the_record_of_an_earlier_release_is_honoured(portable, pack, action):
    run(action, portable)
    expected = contents(portable)
    shutil.copytree(Path(__file__).with_name("samples") / "first_release", pack, dirs_exist_ok=True)
    assert contents(portable) != expected
    assert run(action, portable) == 0
    assert contents(portable) == expected


@pytest.mark.parametrize("action", ["install", "uninstall"])
def test_a_full_disk_is_reported_and_can_be_recovered_from(portable, pack, monkeypatch, capsys, action):
    def fill_up(path, content, write=Path.write_bytes):
        if path.name.startswith("prestartup"):
            write(path, content[:10])
            raise OSError(28, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        assert run("install", portable) == 1
    assert "No space left" in capsys.readouterr().err
    assert run(action, portable) == 0
    assert files(pack) == (FILES if action == "install" else set())


def test_the_record_cannot_name_a_file_elsewhere(portable, pack):
    run("install", portable)
    other = pack.parent / "another" / "__init__.py"
    record = {"flash_attn_rocm_sha256": {"../another/__init__.py": installer._digest(other.read_bytes())}}
    (pack / installer.RECORD).write_text(json.dumps(record))
    assert run("uninstall", portable) == 1
    assert other.exists()


@pytest.mark.parametrize("environment", ["python_embeded", "ComfyUI/.venv"])
def test_another_python_is_pointed_out(portable, capsys, monkeypatch, environment):
    (portable / environment).mkdir()
    run("install", portable)
    assert f"seems to use the Python in {(portable / environment).resolve()}" in capsys.readouterr().out
    monkeypatch.setattr(sys, "prefix", str(portable / environment))
    run("install", portable)
    assert "seems to use" not in capsys.readouterr().out


def test_the_command_needs_neither_torch_nor_unicode(portable, pack):
    environment = {**os.environ, "PYTHONPATH": str(Path(flash_attn_rocm.__file__).parents[1])}
    (portable / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "flash_attn_rocm", "comfyui", "install", "."]
    subprocess.run(command, cwd=portable, env=environment | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert files(pack) == FILES


def test_the_example_sends_the_model_and_the_vae_through_our_nodes():
    workflow = json.loads((installer._SHIM / WORKFLOW).read_bytes())
    nodes = {node["id"]: node for node in workflow["nodes"]}
    edges = set()
    for link, source, output, target, slot, _ in workflow["links"]:
        assert link in nodes[source]["outputs"][output]["links"]
        assert link == nodes[target]["inputs"][slot]["link"]
        edges.add((nodes[source]["type"], nodes[target]["type"]))
    assert {("FlashAttnRocmModel", "KSampler"), ("FlashAttnRocmVAE", "VAEDecode")} <= edges

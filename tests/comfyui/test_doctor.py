"""`doctor --comfyui`. The checks of the devices are tests/cli's, and are left out."""

import json
import shutil

import pytest

from comfyui.test_startup import TESTS
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.doctor import examine
from flash_attn_rocm.integrations.comfyui import installer, settings

START = r".\python_embeded\python.exe -s ComfyUI\main.py --windows-standalone-build"


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    monkeypatch.setattr(examine, "_survey", lambda *_: [])
    monkeypatch.delenv(settings.VARIABLE, raising=False)
    root = shutil.copytree(TESTS / "comfyui" / "stand_in", tmp_path / "My Portable é" / "ComfyUI")
    (root / "custom_nodes").mkdir()
    (root / "comfyui_version.py").write_text('__version__ = "0.33.0"\n')
    installer.install(root / "custom_nodes")
    return root


def report_on(folder, capsys):
    status = main(["doctor", "--json", "--comfyui", *f'"{folder}"'.split()])
    report = json.loads(capsys.readouterr().out)
    assert status == bool(report["problems"])
    return report, " ".join(f"{each['problem']} FIX {each['fix']}" for each in report["problems"])


def test_a_good_set_up_passes_and_shows_its_last_lines(comfy, capsys):
    lines = ["flash_attn_rocm 0.1.0 uses the CPU kernels, for all attention.", "flash_attn_rocm: 2 attention calls ran"]
    (comfy / "user").mkdir()
    (comfy / "user" / "comfyui.log").write_text("".join(f"[12:00] {line}\nother\n" for line in lines))
    report, problems = report_on(comfy.parent, capsys)
    folders = [str(comfy / "custom_nodes" / installer.FOLDER)]
    assert (problems, report["notes"]) == ("", [])
    assert report["comfyui"] == {"folder": str(comfy), "version": "0.33.0", "node_folders": folders, "log": lines}
    assert main(["doctor", "--comfyui", str(comfy)]) == 0
    assert f"0.33.0 in {comfy}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda _, pack: shutil.rmtree(pack), ["does not have the node pack", "comfyui install"]),
        (lambda _, pack: pack.rename(f"{pack}.disabled"), ["is disabled"]),
        (lambda _, pack: (pack / "prestartup_script.py").unlink(), ["lacks prestartup_script.py"]),
        (lambda root, _: (root / "venv").mkdir(), ["seems to use the Python in", "venv"]),
        (lambda root, _: (root / "comfy/ldm/modules/attention.py").write_text(""), ["lacks wrap_attn", "Update"]),
    ],
    ids=["absent", "disabled", "incomplete", "another python", "old comfyui"],
)
def test_each_fault_is_named_with_its_fix(comfy, capsys, damage, words):
    damage(comfy, comfy / "custom_nodes" / installer.FOLDER)
    report, problems = report_on(comfy, capsys)
    assert len(report["problems"]) == 1
    assert all(word in problems for word in words), problems


def test_the_switch(comfy, capsys, monkeypatch):
    monkeypatch.setenv(settings.VARIABLE, "Off")
    assert f"{settings.VARIABLE} is Off. FIX Unset" in report_on(comfy, capsys)[1]


@pytest.mark.parametrize(
    ("script", "why"),
    [
        (f"{START} --use-flash-attention", None),
        (f"REM {START} --use-split-cross-attention\r\n{START}", None),
        (f'set "{settings.VARIABLE}=on"\r\n{START}', None),
        (f"set {settings.VARIABLE}=\r\n{START}", None),
        (f'export {settings.VARIABLE}="${{MODE:-on}}"\n{START}', None),
        (f"set {settings.VARIABLE}=%MODE%\r\n{START}", None),
        (f'$env:{settings.VARIABLE} = "off"\r\n{START}', f"{settings.VARIABLE}=off"),
        (f"{START} --disable-all-custom-nodes --whitelist-custom-nodes {installer.FOLDER}", None),
        (f"{START} --cpu --use-quad-cross-attention", None),
        (f"{START} --cpu-vae --use-pytorch-cross-attention\r\npause", "--use-pytorch-cross-attention"),
        (f'set "{settings.VARIABLE.lower()}=OFF"\r\n{START}', f"{settings.VARIABLE}=OFF"),
        (f"{START} --disable-all-custom-nodes", "--disable-all-custom-nodes"),
    ],
)
def test_a_script_that_leaves_us_off_is_a_problem_unless_there_is_another(comfy, capsys, monkeypatch, script, why):
    (comfy.parent / "python_embeded").mkdir()
    monkeypatch.setattr("sys.prefix", str(comfy.parent / "python_embeded"))
    (comfy.parent / "run_amd_gpu.BAT").write_text(script)
    problems = report_on(comfy, capsys)[1]
    assert f"run_amd_gpu.BAT, ComfyUI leaves us off, since it has {why}." in problems if why else not problems
    (comfy / "start.sh").write_text("python main.py")
    report, problems = report_on(comfy, capsys)
    assert (problems, len(report["notes"])) == ("", bool(why))


def test_a_folder_that_is_no_comfyui_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--comfyui", str(tmp_path)])
    assert "is not a ComfyUI folder" in capsys.readouterr().err

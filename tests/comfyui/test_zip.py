"""The zip in custom_nodes: however it is unpacked, beside other copies of the package, and beside the installer."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.node_zips import unpack, write_wheel, write_zip

from comfyui import stand_in_comfyui
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._machine import copies
from flash_attn_rocm.integrations.comfyui import installer

FLAG = "--use-flash-attention"
NODES = {"FlashAttnRocmModel", "FlashAttnRocmSparse", "FlashAttnRocmVAE"}
INNER = copies.INNER_FOLDER
MODULE = "_C.pyd" if sys.platform == "win32" else "_C.abi3.so"
WITNESS = """
import json, os, sys
modules = [module for name, module in sys.modules.items() if name.startswith("flash_attn")]
seen = {"files": [module.__file__ for module in modules], "path": sys.path}
with open(os.path.join(os.path.dirname(__file__), "seen.json"), "w") as file:
    json.dump(seen, file)
"""


@pytest.fixture(scope="module")
def zips(tmp_path_factory):
    return functools.cache(functools.partial(write_zip, tmp_path_factory.mktemp("zips")))


class ComfyUI:
    """A folder with a hard name, and a Python that finds torch and what is in `site`, but no other copy of ours."""

    def __init__(self, root):
        self.root, self.nodes, self.site = root, root / "custom_nodes", root / "site"
        for path, text in (
            (self.site / "bystander.py", "sees_flash_attn = None"),
            (self.nodes / "zz/__init__.py", WITNESS),
        ):
            path.parent.mkdir(parents=True)
            path.write_text(text)
        self.path = [str(self.site), str(Path(torch.__file__).parents[1])]

    def pip_install(self, version):
        return unpack(write_wheel(self.root / "wheels", version), self.site) / "flash_attn_rocm"

    def python(self, *arguments):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(self.path), "PYTHONUTF8": "1"}
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(
            command, cwd=self.root, env=environment, capture_output=True, encoding="utf-8", check=False
        )

    def version(self, folder):
        """Return the version that the folder's command runs, and what it says about its choice."""
        done = self.python(folder / "command.py", "--version")
        return done.stdout.removeprefix("flash_attn_rocm").strip(), done.stderr

    def start(self):
        """Return the one package that served the nodes and the flag, the additions to sys.path, and the log."""
        done = self.python(stand_in_comfyui.__file__, self.root, FLAG)
        assert done.returncode == 0, done.stderr
        found, seen = json.loads(done.stdout), json.loads((self.nodes / "zz" / "seen.json").read_text())
        assert set(found["nodes"]) >= NODES, done.stderr
        assert (found["kernel calls"], found["torch came early"]) == (1, False)
        (package,) = {next(x for x in Path(file).parents if x.name == "flash_attn_rocm") for file in seen["files"]}
        return package, [Path(entry) for entry in seen["path"] if Path(entry).is_relative_to(self.nodes)], done.stderr


@pytest.fixture
def comfy(tmp_path):
    return ComfyUI(tmp_path / "Zoë's 测试 v1.2 [a&b] $x")


def package_in(folder):
    return folder / (folder / copies.POINTER).read_text().strip() / "flash_attn_rocm"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_in_a_folder_of_its_own_it_serves_and_only_the_package_is_on_the_path(comfy, zips):
    folder = unpack(zips("1.0.0"), comfy.nodes / "ComfyUI-flash-attn-rocm-1.0.0 (1)") / INNER
    if sys.platform != "win32":  # Windows' Mark of the Web, as a copy into WSL leaves it.
        for path in contents(folder):
            Path(f"{path}:Zone.Identifier").write_text("[ZoneTransfer]\nZoneId=3\n")
    package, added, log = comfy.start()
    assert (package, added) == (package_in(folder), [package.parent])
    assert {path.name for path in package.parent.iterdir()} == {"flash_attn_rocm", "flash_attn_rocm-1.0.0.dist-info"}
    assert "flash_attn_rocm 1.0.0 uses the CPU kernels" in log
    assert "WARNING" not in log


@pytest.mark.parametrize("name", ["__init__.py", "prestartup_script.py"])
@pytest.mark.parametrize("place", [".", "emptied"])
def test_the_files_around_the_folder_are_idle_where_comfyui_finds_it_itself(comfy, zips, name, place):
    around = unpack(zips("1.0.0"), comfy.nodes / place)
    (around / INNER).rename(comfy.nodes / INNER)
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['NODE_CLASS_MAPPINGS'], 'torch' in sys.modules)"
    assert comfy.python("-c", code, around / name).stdout == "{} False\n"


@pytest.mark.parametrize(
    ("installed", "used"),
    [("1.9.0", "1.10.0"), ("1.10.0rc1", "1.10.0"), ("1.10.0.post1",) * 2, ("1.11.0.dev0",) * 2, ("10.0.0",) * 2],
)
def test_the_newer_of_the_zip_and_the_installed_package_wins(comfy, zips, installed, used):
    comfy.pip_install(installed)
    version, notes = comfy.version(unpack(zips("1.10.0"), comfy.nodes) / INNER)
    assert version == used
    assert notes.startswith(f"flash_attn_rocm {used} in ")
    assert f"is used, and not flash_attn_rocm {({installed, '1.10.0'} - {used}).pop()} in " in notes


def test_of_equal_versions_the_zip_wins(comfy, zips):
    installed, folder = comfy.pip_install("1.0.0"), unpack(zips("1.0.0"), comfy.nodes) / INNER
    expected = f"flash_attn_rocm 1.0.0 in {folder} is used, and not flash_attn_rocm 1.0.0 in {installed}.\n"
    assert comfy.version(folder)[1] == expected


@pytest.mark.parametrize(("installed", "name"), [("0.9.0", "after"), ("0.9.0", "Before"), ("1.1.0", "Before")])
def test_beside_the_installers_folder_one_copy_serves_whole(comfy, zips, installed, name):
    """Folders start in the order of their names here, and capitals come first."""
    in_site = comfy.pip_install(installed)
    shutil.copytree(Path(__file__).with_name("samples") / "first_release", comfy.nodes / installer.FOLDER)
    in_zip = package_in(unpack(zips("1.0.0"), comfy.nodes / name) / INNER)
    assert comfy.start()[:2] == ((in_zip, [in_zip.parent]) if installed == "0.9.0" else (in_site, []))


def test_of_two_zips_only_the_newer_starts(comfy, zips, tmp_path):
    tripwire = {copies.PRESTARTUP: b"def main(): raise SystemExit('the older one started')"}
    older = unpack(write_zip(tmp_path, "0.9.0", tripwire), comfy.nodes / "first") / INNER
    newer = unpack(zips("1.0.0"), comfy.nodes / "second") / INNER
    package, added, log = comfy.start()
    assert (package, added) == (package_in(newer), [package.parent])
    assert f"is used, and not flash_attn_rocm 0.9.0 in {older}." in log


@pytest.mark.parametrize("name", ["newer.disabled", ".disabled"])
def test_a_disabled_zip_does_not_compete(comfy, zips, name):
    unpack(zips("1.10.0"), comfy.nodes / name)
    assert comfy.version(unpack(zips("1.0.0"), comfy.nodes) / INNER) == ("1.0.0", "")


def test_a_zip_unpacked_over_another_shares_no_file_with_it(comfy, zips, tmp_path):
    folder = unpack(write_zip(tmp_path, "1.0.0", {"retired.py": b""}), comfy.nodes) / INNER
    earlier = contents(package_in(folder))
    unpack(zips("1.0.0"), comfy.nodes)
    assert not (package_in(folder) / "retired.py").exists()
    assert earlier.items() <= contents(folder).items()
    unpack(zips("1.10.0"), comfy.nodes)
    assert comfy.version(folder) == ("1.10.0", "")


def test_an_update_that_stops_short_leaves_the_earlier_release_on(comfy, zips):
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    with zipfile.ZipFile(zips("1.10.0")) as archive:
        names = archive.namelist()
        last_of_the_copy = max(index for index, name in enumerate(names) if name.startswith(f"{INNER}/1.10.0"))
        archive.extractall(comfy.nodes, names[:last_of_the_copy])
    assert comfy.version(folder) == ("1.0.0", "")


DAMAGE = [
    (MODULE, b"cut short", "is damaged"),
    (MODULE, None, "is missing"),
    ("_native/passes.py", None, "is missing"),
    (copies.PRESTARTUP, b"def (", "is damaged"),
    ("__init__.py", b"", "is damaged"),
]


def damage(package, name, content):
    (package / name).unlink()
    if content is not None:
        (package / name).write_bytes(content)


@pytest.mark.parametrize(("name", "content", "cause"), DAMAGE)
def test_a_broken_installation_loses_though_it_is_newer(comfy, zips, name, content, cause):
    damage(installed := comfy.pip_install("2.0.0"), name, content)
    version, notes = comfy.version(unpack(zips("1.0.0"), comfy.nodes) / INNER)
    assert version == "1.0.0"
    assert f"{installed / name} {cause}" in notes


def test_an_unbuilt_source_folder_loses_though_it_is_newer(comfy, zips):
    damage(comfy.pip_install("2.0.0"), MODULE, None)
    shutil.rmtree(comfy.site / "flash_attn_rocm-2.0.0.dist-info")
    version, notes = comfy.version(unpack(zips("1.0.0"), comfy.nodes) / INNER)
    assert version == "1.0.0"
    assert "no extension module for this system" in notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [*DAMAGE[:3], (f"../../{copies.POINTER}", None, "is missing"), (f"../../{copies.POINTER}", b"../..", "is damaged")],
)
def test_a_broken_zip_says_so_and_gives_way(comfy, zips, name, content, cause):
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    damage(package_in(folder), name, content)
    for expected in ("", "0.9.0"):
        version, notes = comfy.version(folder)
        assert version == expected
        assert f"{Path(name).name} {cause}" in notes
        assert "Unpack the zip again" in notes
        assert "Traceback" not in notes
        comfy.pip_install("0.9.0")


def test_with_a_broken_zip_comfyui_starts_without_the_flag(comfy, zips):
    damage(package_in(unpack(zips("1.0.0"), comfy.nodes / "own") / INNER), MODULE, None)
    done = comfy.python(stand_in_comfyui.__file__, comfy.root, FLAG)
    found = json.loads(done.stdout)
    assert (found["nodes"], found["flag"]) == ([], False)
    assert f"{MODULE} is missing" in done.stderr.splitlines()[0]
    assert "No module named" not in done.stderr


def test_git_may_change_the_line_ends(comfy, zips):
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    for path, content in contents(folder).items():
        if path.suffix in (".py", ".txt", ""):
            path.write_bytes(content.replace(b"\n", b"\r\n"))
    assert comfy.version(folder) == ("1.0.0", "")


def test_a_path_that_is_too_long_for_windows_is_named(tmp_path, monkeypatch):
    """Explorer skips such files. The longest are kernels, whose absence would otherwise show only on some call."""
    kernel = f"code_objects/gfx1100/{'k' * 80}.hsaco"
    archive = write_zip(tmp_path, "1.0.0", {kernel: b""})
    package = package_in(unpack(archive, tmp_path / "custom_nodes") / INNER)
    (package / kernel).unlink()
    assert not copies._examine(package).damage
    monkeypatch.setattr(copies, "WINDOWS_PATH_LIMIT", len(str(package / kernel)))
    monkeypatch.setattr(sys, "platform", "win32")
    assert copies._examine(package).damage.startswith(f"{package / kernel} is too long a path for Windows")


def test_doctors_workers_use_the_zips_copy(comfy, zips):
    comfy.pip_install("0.9.0")
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    (comfy.site / "torch.py").write_text("import flash_attn_rocm as x; raise OSError(f'asked by {x.__file__}')")
    report = json.loads(comfy.python(folder / "command.py", "doctor", "--json").stdout)
    assert report["build"]["folder"] == str(package_in(folder))
    assert report["problems"][0]["problem"].endswith(f"asked by {package_in(folder) / '__init__.py'}")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell's quoting")
def test_advice_names_the_zips_command_and_no_pip(comfy, zips):
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    (comfy.site / "torch.py").write_text("raise OSError('no torch here')")
    for name in ("tune", "bench"):
        advised = shlex.split(comfy.python(folder / "command.py", name).stderr.rpartition("run: ")[2])
        assert [word for word in advised if word != "-s"] == [sys.executable, str(folder / "command.py"), "doctor"]
    diagnosis = comfy.python(*advised[1:]).stdout
    assert "Use ComfyUI's own Python" in diagnosis

    code = "import sys; sys.path.insert(0, sys.argv[1]); sys.argv[0] = 'flash-attn-rocm'; "
    code += "from flash_attn_rocm._cli.doctor import fixes; print(fixes.reinstall(), fixes.reinstall('gfx1100'))"
    cures = comfy.python("-c", code, package_in(folder).parent).stdout
    assert "unpack the zip again" in cures
    assert "a zip that has gfx1100" in cures
    assert "pip install" not in diagnosis + cures


@pytest.mark.parametrize("level_added", [False, True])
def test_the_installer_leaves_a_zip_that_was_unpacked_over_its_folder(comfy, zips, capsys, level_added):
    assert main(["comfyui", "install", str(comfy.root)]) == 0
    pack = comfy.nodes / installer.FOLDER
    unpacked = unpack(zips("1.0.0"), comfy.root / "downloads")
    shutil.copytree(unpacked if level_added else unpacked / INNER, pack, dirs_exist_ok=True)
    before = contents(comfy.root)
    assert main(["comfyui", "install", str(comfy.root)]) == 0
    assert main(["comfyui", "uninstall", str(comfy.root)]) == 1
    assert contents(comfy.root) == before
    out, err = capsys.readouterr()
    assert f"Already installed, from the zip: {pack}" in out
    assert f"{pack} holds the zip's files" in err


def test_the_installer_points_out_a_zip_beside_its_folder(comfy, zips, capsys):
    folder = unpack(zips("1.0.0"), comfy.nodes) / INNER
    before = contents(comfy.root)
    for action, words in (("install", "only if that is newer"), ("uninstall", "still loads the zip")):
        assert main(["comfyui", action, str(comfy.root)]) == 0
        (line,) = (line for line in capsys.readouterr().out.splitlines() if f"{folder}" in line)
        assert words in line
    assert contents(comfy.root) == before


def test_the_zips_command_removes_the_installers_folder_and_writes_none(comfy, zips):
    script = unpack(zips("1.0.0"), comfy.nodes) / INNER / "command.py"
    assert "needs no command" in comfy.python(script, "comfyui", "install", comfy.root).stderr
    assert not (comfy.nodes / installer.FOLDER).exists()
    assert main(["comfyui", "install", str(comfy.root)]) == 0
    assert comfy.python(script, "comfyui", "uninstall", comfy.root).returncode == 0
    assert not (comfy.nodes / installer.FOLDER).exists()

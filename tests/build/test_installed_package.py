"""Importing a damaged copy of the built package or its unbuilt source, and the rebuild command that it prints."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import AWKWARD_NAME, copy_source, linux_only

import flash_attn_rocm
from build_tools import ROOT

IMPORT = "try:\n import flash_attn_rocm\nexcept ImportError as error:\n print('refused:', ascii(str(error)))"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(Path(flash_attn_rocm.__file__).parent, tmp_path / "flash_attn_rocm"))


def run_beside(package, code, *options):
    result = subprocess.run(
        [sys.executable, *options, "-c", code], cwd=package.parent, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_import_needs_no_gpu_no_distributed_and_no_sound_files(copy):
    (copy / "build_info.json").write_bytes(b'{"targ\xff')
    (copy / "code_objects" / "gfx1100").mkdir(parents=True, exist_ok=True)
    for path in (copy / "code_objects/gfx1100/forward_fp16_d64.hsaco", *copy.glob("code_objects/*/*")):
        path.write_bytes(b"damaged")
    code = """
import sys, torch
del torch._C._c10d_init  # Now torch.distributed.is_available() is False, as in AMD's Windows builds.
sys.modules["torch._C._distributed_c10d"] = None
before = set(sys.modules)
import flash_attn_rocm
assert not [name for name in set(sys.modules) - before if name.startswith("torch.distributed")]
x = torch.ones(1, 2, 1, 8)
print(flash_attn_rocm.flash_attn_func(x, x, x).sum().item(), flash_attn_rocm.__file__)
"""
    assert run_beside(copy, code).split(maxsplit=1) == ["16.0", f"{copy / '__init__.py'}\n"]


@pytest.mark.parametrize("damage", ["garbage", "cut short"])
@pytest.mark.slow
def test_broken_extension_raises_import_error_with_the_builds_decisions(copy, damage):
    (module,) = (*copy.glob("_C.*so"), *copy.glob("_C.pyd"))
    module.write_bytes(b"garbage" if damage == "garbage" else module.read_bytes()[:8192])
    output = run_beside(copy, IMPORT)
    assert "refused:" in output
    assert "The module's compiler is" in output.replace("\\'", "'")


def test_broken_torch_raises_import_error(copy):
    (copy.parent / "torch.py").write_text("raise OSError('cannot load amdhip64_7.dll')")
    assert "cannot load amdhip64_7.dll" in run_beside(copy, IMPORT)


@pytest.fixture
def checkout(tmp_path):
    return copy_source(tmp_path / AWKWARD_NAME) / "flash_attn_rocm"


def test_unbuilt_source_folder_yields_the_whole_installed_package(checkout, copy):
    code = f"""
import sys, warnings
sys.path.insert(1, {str(copy.parent)!r})
warnings.filterwarnings("error", ".*flash_attn_rocm")
import flash_attn_rocm, torch
x = torch.ones(1, 2, 1, 8)
assert flash_attn_rocm.flash_attn_func(x, x, x).sum() == 16
files = [flash_attn_rocm.__file__, *(m.__file__ for n, m in sys.modules.items() if n.startswith("flash_attn_rocm"))]
print([file for file in files if not file.startswith(sys.path[1] + {os.sep!r} + "flash_attn_rocm")])
"""
    assert run_beside(checkout, code).strip() == "[]"


def test_command_line_in_an_edited_source_folder_runs_the_installed_one_and_says_so(checkout, copy):
    (checkout / "__main__.py").write_text("raise SystemExit('the edited one')")
    command, env = [sys.executable, "-m", "flash_attn_rocm", "--version"], os.environ | {"PYTHONPATH": str(copy.parent)}
    result = subprocess.run(command, cwd=checkout.parent, env=env, capture_output=True, check=True)
    assert flash_attn_rocm.__version__.encode() in result.stdout
    assert b"differs from the unbuilt one" in result.stderr


def test_unbuilt_source_folder_without_an_installation_says_what_to_run(checkout):
    output = run_beside(checkout, IMPORT, "-S", "-E")
    assert "neither built there nor installed" in output
    assert "pip install ." in output


def installed_build_info(site, record=b'{"targets": ["gfx1100"]}', origin=None, installer="pip"):
    """The module `build_info` as it would be in an installation with these files."""
    package, metadata = site / "flash_attn_rocm", site / "flash_attn_rocm-0.1.0.dist-info"
    (package / "code_objects" / "gfx1151").mkdir(parents=True)
    (package / "build_info.json").write_bytes(record)
    metadata.mkdir()
    (metadata / "INSTALLER").write_text(f"{installer}\n")
    (metadata / "direct_url.json").write_text(json.dumps(origin))
    path = ROOT / "flash_attn_rocm/_machine/build_info.py"
    spec = importlib.util.spec_from_file_location("copied_build_info", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.PACKAGE = package
    return module


@pytest.mark.parametrize(
    ("record", "description"),
    [
        *((record, "build_info.json, is missing or damaged.") for record in (b"", b"\xff\x00", b"[1]")),
        (b'{"targets": 3, "reasons": 5}', "This installation was built for the CPU, gfx1151."),
    ],
)
def test_damaged_record_falls_back_on_the_files(tmp_path, record, description):
    info = installed_build_info(tmp_path, record)
    assert info.built_targets() == ["gfx1151"]
    assert info.describe().endswith(description)


@linux_only
@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "git+https://example.org/a.git@c0",
        ),
        ({"url": "https://example.org/a.tar.gz"}, "https://example.org/a.tar.gz"),
        ({"url": "https://example.org/a.whl"}, "<the source folder>"),
        ({"url": "file:///deleted/since"}, "<the source folder>"),
        (None, "<the source folder>"),
    ],
)
def test_rebuild_command_names_the_origin_and_keeps_the_targets(tmp_path, origin, source):
    command = shlex.split(installed_build_info(tmp_path, origin=origin).rebuild_command("gfx1201"))
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert {"--no-deps", "--no-cache-dir", "--force-reinstall", "archs=gfx1100,gfx1201"} < set(command)
    assert command[-1] == source


@linux_only
def test_rebuild_command_for_uv_and_an_awkward_folder(tmp_path):
    (folder := tmp_path / AWKWARD_NAME).mkdir()
    info = installed_build_info(tmp_path, origin={"url": folder.as_uri()}, installer="uv")
    command = shlex.split(info.rebuild_command("gfx1100"))
    assert (command[0], command[-1]) == ("uv", str(folder))
    assert {"--no-deps", "--no-cache", "archs=gfx1100"} < set(command)

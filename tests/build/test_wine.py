"""The Windows install, under Wine. CPython, pip, ninja, the pinned compiler and torch are the real Windows builds."""

import json
import re
import zipfile
from pathlib import Path

import pytest
import wine
from fakes import (
    AWKWARD_NAME,
    SAMPLES,
    build_only,
    copy_source,
    linux_only,
    printing,
    release_for_the_cpu,
    unoptimised,
    write_llvm,
    write_program,
)
from support.c_api_cases import DEFAULT_TILING_SOURCES
from support.node_zips import unpack

from build_tools import kernels, seal, windows_imports
from build_tools.from_package import manifest

pytestmark = [pytest.mark.wine, pytest.mark.install, linux_only]

HERE = Path(__file__).parent
SDK = "Program Files/AMD/ROCm"


@pytest.fixture(scope="module")
def libraries(windows):
    """A stand-in HIP where ROCm's torch keeps it, a decoy where the driver keeps it, and the C API's caller."""
    places = [
        ("recording_hip.c", windows.home / "torch's own" / "amdhip64_7.dll"),
        ("recording_hip.c", windows.system32 / "amdhip64_7.dll"),
        ("c_api_caller.c", windows.home / "caller.dll"),
    ]
    for source, place in places:
        windows.build_dll(source, place)
    return [place for _, place in places]


@pytest.fixture(scope="module")
def installed(windows, libraries):
    """The package folder after a plain `pip install .`, in a shell with leftovers of other SDKs."""
    listing = (SAMPLES / "hipinfo.txt").read_text().replace("\n", "\r\n")
    for version, text in (("7.10", listing), ("7.2", listing.replace("gfx1100", "gfx1101"))):
        program = windows.drives["C"] / SDK / version / "bin" / "hipInfo"
        write_program(program, printing(text), windows.path(windows.python))
    source = copy_source(windows.home / "flash attn")
    build_only(source, DEFAULT_TILING_SOURCES)
    leftovers = {"HIP_PATH": r"C:\Program Files\AMD\ROCm\5.7\\", "CUDA_PATH": r"C:\Program Files\CUDA"}
    windows.run(windows.python, "-s", "-m", "pip", "install", ".", cwd=source, **leftovers)
    return windows.site / "flash_attn_rocm"


@pytest.fixture(scope="module")
def launch_report(windows, installed, libraries):
    output = windows.run(windows.python, HERE / "windows_launch.py", *libraries)
    return json.loads(output.splitlines()[-1])


def test_machine_is_as_hostile_as_intended(windows):
    code = "import json, locale, sys, tempfile; "
    code += "print(json.dumps([sys.flags.ignore_environment, locale.getpreferredencoding(), tempfile.gettempdir()]))"
    assert json.loads(windows.run(windows.python, "-c", code)) == [1, "cp1252", rf"C:\users\{AWKWARD_NAME}\Temp"]


def test_pip_install_finds_the_card_and_uses_the_pinned_compiler(installed):
    record = json.loads((installed / "build_info.json").read_text())
    assert record["targets"] == ["gfx1036", "gfx1100"]
    assert record["reasons"][0].startswith(r"C:\Program Files\AMD\ROCm\7.10\bin\hipInfo.exe listed gfx1036")
    assert "pinned" in record["compiler"]["amd"]
    assert "pinned" in record["compiler"]["host"]


def test_windows_builds_the_same_machine_code_as_linux(windows, installed, tmp_path):
    sources = windows.home / "flash attn" / "kernels"
    items = []
    for name in DEFAULT_TILING_SOURCES:
        subset = {"sources": [name], "dtypes": ["bf16"], "sizes": manifest.SOURCES[name].head_sizes[:1]}
        items += kernels.build_code_objects(["gfx1100"], tmp_path, **subset, kernels=sources)
    assert {"forward", "backward", "wide"} < {item.source for item in items}
    for item in items:
        expected = seal.sealed(item.path.read_bytes(), seal.sources_digest(sources))
        assert (installed / "code_objects" / item.name).read_bytes() == expected


def test_another_copy_of_the_source_builds_from_the_users_cache(windows, installed):
    source = build_only(copy_source(windows.home / "again"), DEFAULT_TILING_SOURCES)
    # A verbose pip cannot print this machine's paths into a pipe. Only under its progress bar is that fatal.
    output = windows.run(windows.python, "-s", "-m", "pip", "wheel", "-v", ".", cwd=source, PIP_PROGRESS_BAR="off")
    assert re.search(r"kernels: (\d+) of \1 from the cache in C:\\users\\.*\\flash_attn_rocm\\compiled", output)
    assert not re.search(r"\] gfx\d+/", output)


def test_attention_is_right_through_windows_torch(launch_report):
    assert r"site-packages\flash_attn_rocm" in launch_report["main job"]


def test_launch_goes_through_the_loaded_runtime_and_not_system32(launch_report):
    assert "has not loaded a HIP library" in launch_report["before loading"]
    assert launch_report["error"] == ""
    assert launch_report["launches"] == ["forward_plain_fp16_d32 on device 1, stream 1234567890", ""]
    assert launch_report["image is the file"]


def test_rest_of_the_os_layer(launch_report):
    assert launch_report["by path"] == ["", launch_report["launches"][0]]
    for case, code in (("missing library", 126), ("missing code object", 3)):
        assert AWKWARD_NAME in launch_report[case]
        assert f"(error {code})" in launch_report[case]
    message, error = launch_report["own threads"]
    assert message == ""
    assert error < 4e-3
    assert launch_report["heap is sound"]
    message, kernels_called = launch_report["pasted variable"]
    assert message == ""
    assert "cpu/forward_portable_fp16" in kernels_called


def test_every_declared_import_exists(windows):
    code = "import ctypes, json, sys; print([n for dll, names in json.loads(sys.argv[1]).items() "
    code += "for n in names if not hasattr(ctypes.CDLL(dll + '.dll'), n)])"
    assert windows.run(windows.python, "-c", code, json.dumps(windows_imports.imports())).strip() == "[]"


def test_driver_is_asked_when_no_tool_answers(windows, libraries):
    source = copy_source(windows.home / "driver")
    code = "import sys; sys.path.insert(0, ''); from build_tools import rocm, selection; rocm.roots = list; "
    code += "print(selection.select_targets().targets)"
    assert windows.run(windows.python, "-c", code, cwd=source).strip() == "['gfx1103', 'gfx1201']"


def test_rebuild_command_is_quoted_for_the_command_prompt(windows, launch_report):
    python, source = windows.path(windows.python), windows.path(windows.home / "flash attn")
    options = '--force-reinstall --no-deps --no-cache-dir --config-settings "archs=gfx1036,gfx1100,gfx1201"'
    assert launch_report["rebuild command"] == f'"{python}" -m pip install {options} "{source}"'


def test_sdk_compiler_serves_without_the_pinned_one(windows):
    """The SDK's clang.exe and lld.exe are launchers of the Windows LLVM inside ziglang."""
    hidden = windows.drives["C"] / "llvm"
    for wheel, prefixes in (("ziglang", ("ziglang/zig.exe", "ziglang/lib/include/")), ("ninja", ("ninja-",))):
        with zipfile.ZipFile(next(wine.KIT.glob(f"wheels/{wheel}-*.whl"))) as archive:
            archive.extractall(hidden, [name for name in archive.namelist() if name.startswith(prefixes)])
    zig, (ninja,) = windows.path(hidden / "ziglang" / "zig.exe"), hidden.rglob("ninja.exe")
    write_llvm(windows.drives["C"] / SDK / "6.4" / "bin", zig, windows_python=windows.path(windows.python))

    source = unoptimised(copy_source(windows.home / "fallback"))
    build_only(source, ["append"])
    command = (windows.python, "-m", "pip", "wheel", "--no-build-isolation", "--config-settings", "archs=gfx1201", ".")
    windows.run(*command, cwd=source, WINEPATH=windows.path(ninja.parent))
    with zipfile.ZipFile(next(source.glob("*-cp310-abi3-win_amd64.whl"))) as archive:
        record = json.loads(archive.read("flash_attn_rocm/build_info.json"))
    assert record["targets"] == ["gfx1201"]
    assert all(r"ROCm\6.4\bin\clang.exe" in record["compiler"][part] for part in ("amd", "host"))


@pytest.fixture(scope="module")
def release(windows):
    return release_for_the_cpu(windows.home / "cross")


def test_wheel_cross_built_on_linux_runs(windows, release):
    target = windows.home / "from the wheel"
    windows.run(windows.python, "-m", "pip", "install", "--target", target, *release.glob("*win_amd64.whl"))
    code = "import runpy, sys; sys.path.insert(0, sys.argv[1]); runpy.run_path(sys.argv[2])"
    assert "from the wheel" in windows.run(windows.python, "-X", "utf8", "-c", code, target, HERE / "main_job.py")


@pytest.fixture(scope="module")
def unpacked(windows, release):
    """The zip's folder, where Explorer's Extract All puts it."""
    (archive,) = release.glob("*.zip")
    return unpack(archive, windows.home / "ComfyUI" / "custom_nodes" / archive.stem) / "flash-attn-rocm"


def test_zip_serves_comfyui_on_the_portable_python(windows, unpacked):
    """Where earlier tests have installed the package, that has the same version, and so gives way."""
    (windows.site / "bystander.py").write_text("sees_flash_attn = None")
    (witness := unpacked.parents[1] / "witness").mkdir()
    (witness / "__init__.py").write_text("import flash_attn_rocm._C as module; print(module.__file__)")
    stand_in = HERE.parent / "comfyui" / "stand_in_comfyui.py"
    output = windows.run(windows.python, "-s", "-X", "utf8", stand_in, unpacked.parents[2], "--use-flash-attention")
    assert re.search(rf"{re.escape(windows.path(unpacked))}.*_C\.pyd", output), output
    assert '"kernel calls": 1' in output
    assert '"torch came early": false' in output


@pytest.fixture
def without_driver(windows, libraries):
    """To doctor, the decoy in System32 is a Radeon that this torch cannot use."""
    hidden = libraries[1].rename(windows.root / "decoy")
    yield
    hidden.rename(libraries[1])


@pytest.mark.usefixtures("without_driver")
def test_zips_doctor_passes_and_advises_a_command_that_runs(windows, unpacked):
    output = windows.run(windows.python, "-s", unpacked / "command.py", "doctor", "--json")
    report = json.loads(output[output.index("{") :])  # stderr comes first, and may name an installed copy.
    assert report["ok"]
    assert report["build"]["folder"].startswith(windows.path(unpacked))

    code = "import subprocess, sys; sys.path.insert(0, sys.argv[1]); sys.argv[0] = 'flash-attn-rocm'; "
    code += "from flash_attn_rocm._machine import spelling; subprocess.run(spelling.command('tune', '-h'), shell=True)"
    assert "usage: flash-attn-rocm tune" in windows.run(windows.python, "-c", code, *unpacked.glob("[0-9]*"))

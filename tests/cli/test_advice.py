"""The cures that errors and `doctor` name on machines that we can only describe."""

import ctypes
import platform
import sys
import types

import pytest
import torch

from flash_attn_rocm._cli.doctor import fixes, installation
from flash_attn_rocm._machine import advice, build_info
from flash_attn_rocm._machine.advice import Gpu
from flash_attn_rocm._native import devices

IGPU, RADEON = Gpu("AMD Radeon(TM) Graphics", "gfx1036", 1), Gpu("AMD Radeon RX 7900 XTX", "gfx1100", 48)
STRIX_HALO, RDNA2 = Gpu("Radeon 8060S", "gfx1151", 20), Gpu("AMD Radeon RX 6700 XT", "gfx1031", 20)


@pytest.fixture(autouse=True)
def _plain_linux(monkeypatch, tmp_path):
    for name in installation.overrides():
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "release", lambda: "6.18.4-arch1-1")
    monkeypatch.setattr(advice, "WSL_DEVICE", tmp_path / "dxg")
    monkeypatch.setattr(advice, "WSL_DRIVERS", tmp_path / "drivers")


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    blocked = "Eine Anwendungssteuerungsrichtlinie hat diese Datei blockiert."
    monkeypatch.setattr(ctypes, "FormatError", {4551: blocked}.get, raising=False)
    return blocked


def first_use(monkeypatch, tmp_path, hip, *gpus):
    """Return the error of a call on cuda:0, in an installation that has only sm_88's kernels."""
    properties = [
        types.SimpleNamespace(name=x.name, gcnArchName=x.target, major=8, minor=8, multi_processor_count=x[2])
        for x in gpus
    ]
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", properties.__len__)
    monkeypatch.setattr(devices, "CODE_OBJECTS", tmp_path)
    (tmp_path / "sm_88").mkdir(exist_ok=True)
    with pytest.raises(RuntimeError) as refusal:
        devices.open_gpu.__wrapped__(0)
    return str(refusal.value)


@pytest.mark.parametrize("name", ["AMD Radeon RX 7800 XT [ZLUDA]", "gfx1030 [ZLUDA]", "AMD Radeon RX 6600"])
def test_zluda_is_sent_to_a_rocm_torch(monkeypatch, tmp_path, name):
    message = first_use(monkeypatch, tmp_path, None, Gpu(name, "", 30))
    assert "install a ROCm build of torch" in message
    assert "archs=" not in message
    assert advice.for_zluda(Gpu("NVIDIA GeForce RTX 4090", "sm_89", 128)) is None


@pytest.mark.parametrize("target", ["gfx1036", "gfx803"])
def test_a_call_on_an_integrated_gpu_names_the_larger_one(monkeypatch, tmp_path, target):
    small = IGPU._replace(target=target)
    assert "HIP_VISIBLE_DEVICES=1." in first_use(monkeypatch, tmp_path, "7.2", small, RADEON)
    assert "VISIBLE_DEVICES" not in first_use(monkeypatch, tmp_path, "7.2", RADEON, small)


@pytest.mark.parametrize(
    ("present", "gpus", "kept"),
    [("", [IGPU, RADEON], "1"), ("", [RADEON, IGPU, RADEON], "0,2"), ("2, 0", [IGPU, RADEON], "0")],
)
def test_the_indices_to_keep_are_the_machines(monkeypatch, present, gpus, kept):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", present)
    assert advice.for_smaller_gpus(gpus).endswith(f"set HIP_VISIBLE_DEVICES={kept}.")


@pytest.mark.parametrize(
    "error",
    ["device kernel image is invalid", "no kernel image is available for execution", "invalid device function"],
)
def test_a_torch_without_kernels_is_not_blamed_on_the_driver(error):
    beside = fixes.for_failure("cuda:1", "gfx1100", f"HIP error: {error}", [IGPU, RADEON])
    alone = fixes.for_failure("cuda:0", "gfx1031", f"HIP error: {error}", [RDNA2])
    assert "HIP_VISIBLE_DEVICES=1" in beside
    assert "torch[device-gfx1031]" in alone
    assert "VISIBLE_DEVICES" not in alone
    assert "driver" not in beside + alone


def test_rdna2_on_windows_is_sent_to_therock(windows):
    assert "TheRock" in fixes.for_unseen_gpu(rocm_torch=True)
    crash = "the process died (status 0xc0000005)"
    assert "torch[device-gfx1031]" in fixes.for_failure("cuda:0", "gfx1031", crash, [RDNA2])
    assert "TheRock" not in fixes.for_failure("cuda:0", "gfx1100", crash, [RADEON])


def test_a_blocked_file_is_known_in_any_language(windows):
    assert "Smart App Control" in fixes.for_extension(f"DLL load failed while importing _C: {windows}")
    assert "Smart App Control" in build_info.for_failed_torch("[WinError 4551] ... Error loading amdhip64_7.dll")
    assert "pip install" in fixes.for_extension("DLL load failed while importing _C: Das Modul wurde nicht gefunden.")


def test_wsl(monkeypatch):
    assert "/dev/kfd" in fixes.for_unseen_gpu(rocm_torch=True)
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    fix = fixes.for_unseen_gpu(rocm_torch=True)
    assert "/dev/dxg" in fix
    assert "/dev/kfd" not in fix
    assert fixes.notes([STRIX_HALO]) == []  # Its kernel has no GPU driver to be too old.

    advice.WSL_DEVICE.touch()
    (folder := advice.WSL_DRIVERS / "u0420529.inf_amd64" / "B420000").mkdir(parents=True)
    assert not advice.has_amd_gpu_under_wsl()
    (folder / "amdxc64.so").touch()
    assert installation.has_amd_gpu()


@pytest.mark.parametrize(("release", "is_old"), [("6.8.0-51-generic", True), ("6.18.3", True), ("7.0.1", False)])
def test_strix_halo_needs_a_recent_kernel(monkeypatch, release, is_old):
    monkeypatch.setattr(platform, "release", lambda: release)
    assert ("6.18.4" in fixes.for_failure("cuda:0", "gfx1151", "the process hung", [STRIX_HALO])) == is_old
    assert (len(fixes.notes([STRIX_HALO])), fixes.notes([RADEON])) == (is_old, [])


def test_quotes_in_a_variable_that_others_read_get_a_note(monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_ROCM_LOOP", '"shared"')
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", '"1"')
    (note,) = fixes.notes([])
    assert note.startswith("HIP_VISIBLE_DEVICES is")
    assert note.endswith("set it to 1.")

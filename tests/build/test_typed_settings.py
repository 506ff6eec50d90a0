"""The build's variables, as they arrive from cmd.exe, a web page or Explorer."""

import pytest
from support.typed import AS_TYPED

from build_tools import BuildError, detection, ninja_file, rocm, toolchain
from build_tools.selection import select_targets


@pytest.mark.parametrize("form", AS_TYPED)
def test_each_setting_is_read_however_it_was_typed(machine, monkeypatch, form):
    def typed(name, value):
        monkeypatch.setenv(name, form.format(value))

    for name, target in (("GPU_ARCHS", "gfx1030"), ("FLASH_ATTN_ROCM_ARCHS", "gfx1201")):
        typed(name, f"GFX1100,{target}")
        assert select_targets().targets == ["gfx1100", target]
    typed("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert detection.find_override_targets([]) == ["gfx1030"]
    typed("FLASH_ATTN_ROCM_COMPILER", "pinned")
    assert toolchain.requested_compiler() == "pinned"
    for value, meant in (("0", False), ("Off", False), ("", False), ("1", True)):
        typed("FLASH_ATTN_ROCM_WERROR", value)
        assert toolchain.warnings_are_errors() == meant
    typed("MAX_JOBS", 7)
    assert ninja_file.job_count() == 7
    (folder := machine.root / "AMD's ROCm").mkdir()
    typed("HIP_PATH", folder)
    assert rocm.roots() == [folder]


def test_a_mistyped_switch_is_named(machine, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_ROCM_WERROR", "of")
    with pytest.raises(BuildError, match='FLASH_ATTN_ROCM_WERROR is "of"'):
        toolchain.warnings_are_errors()

"""Which targets get built, on fake machines with real child processes."""

import pytest
from fakes import SAMPLES, linux_only, printing, write_program

from build_tools import BuildError, detection
from build_tools.selection import select_targets
from build_tools.targets import AMD_TARGETS, RADEON_TARGETS

HIPINFO = (SAMPLES / "hipinfo.txt").read_text()
IN_HIPINFO = ["gfx1036", "gfx1100"]
OLD_IGPU = HIPINFO.replace("gfx1036", "gfx909")
ROCMINFO = (SAMPLES / "rocminfo.txt").read_text()
NO_DEVICE = 'checkHipErrors() HIP API error = 0100 "no ROCm-capable device is detected"\n'


def selected():
    selection = select_targets()
    return selection.targets, " ".join(selection.reasons)


@pytest.mark.parametrize("variable", ["FLASH_ATTN_ROCM_ARCHS", "GPU_ARCHS", "PYTORCH_ROCM_ARCH"])
@pytest.mark.parametrize(
    "setting",
    [
        "gfx1100;gfx1201",
        "gfx1100,gfx1201,",
        ' "GFX1100; Gfx1201" ',
        "'gfx1100' 'gfx1201'",
        "gfx1100:xnack-,gfx1201,gfx1100",
    ],
)
def test_list_is_read_however_it_is_typed(machine, monkeypatch, variable, setting):
    monkeypatch.setenv(variable, setting)
    assert selected()[0] == ["gfx1100", "gfx1201"]


def test_variables_outrank_each_other_and_detection(machine, monkeypatch):
    write_program(machine.path / "hipInfo", printing(HIPINFO))
    assert selected()[0] == IN_HIPINFO
    for name, target in (
        ("PYTORCH_ROCM_ARCH", "gfx1150"),
        ("GPU_ARCHS", "gfx1151"),
        ("FLASH_ATTN_ROCM_ARCHS", "sm_90"),
    ):
        monkeypatch.setenv(name, target)
        assert selected()[0] == [target]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("ALL", list(AMD_TARGETS)),
        ("Native", IN_HIPINFO),
        ("gfx1201 native", ["gfx1201", *IN_HIPINFO]),
        ("cpu", []),
        ('""', IN_HIPINFO),
    ],
)
@pytest.mark.parametrize("variable", ["FLASH_ATTN_ROCM_ARCHS", "GPU_ARCHS"])
def test_keywords(machine, monkeypatch, variable, setting, expected):
    write_program(machine.path / "hipInfo", printing(HIPINFO))
    monkeypatch.setenv(variable, setting)
    assert selected()[0] == expected


@pytest.mark.parametrize("word", ["gfx110", "gxf1100", "gfx902", "gfx11-generic", "sm_75", ":xnack-"])
def test_mistyped_target_lists_the_valid_ones(machine, monkeypatch, word):
    monkeypatch.setenv("FLASH_ATTN_ROCM_ARCHS", f"gfx1100;{word}")
    with pytest.raises(BuildError, match=f"but {word} is not a supported target.*{', '.join(AMD_TARGETS)}"):
        select_targets()


def test_unsupported_inherited_target_is_skipped(machine, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx902;gfx1101")
    targets, reasons = selected()
    assert targets == ["gfx1101"]
    assert "Skipped gfx902" in reasons


def test_inherited_list_with_nothing_for_us_leaves_it_to_detection(machine, monkeypatch):
    write_program(machine.path / "hipInfo", printing(HIPINFO))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx902")
    assert selected()[0] == IN_HIPINFO


def test_unsupported_integrated_gpu_is_skipped(machine):
    write_program(machine.sdk("7.1") / "bin" / "hipInfo", printing(OLD_IGPU))
    targets, reasons = selected()
    assert targets == ["gfx1100"]
    assert "gfx1100 (AMD Radeon RX 7900 XTX, 96 compute units)" in reasons
    assert "Skipped gfx909" in reasons


def test_every_gpu_is_built_for(machine):
    write_program(machine.site_packages / "_rocm_sdk_core" / "bin" / "rocminfo", printing(ROCMINFO))
    assert selected()[0] == ["gfx1103", "gfx1201"]


def test_only_an_unsupported_gpu_gives_a_cpu_build(machine):
    write_program(machine.sdk("7.1") / "bin" / "amdgpu-arch", printing("gfx803\n"))
    targets, reasons = selected()
    assert targets == []
    assert "Skipped gfx803" in reasons


@pytest.mark.parametrize(
    ("ending", "failure"), [("os._exit(139)", "exit status 139"), ("time.sleep(60)", "no answer in 3 s")]
)
def test_output_counts_when_the_tool_then_crashes_or_hangs(machine, monkeypatch, ending, failure):
    monkeypatch.setattr(detection, "TIMEOUT_SECONDS", 3)
    write_program(machine.path / "hipInfo", printing(HIPINFO, then=ending))
    targets, reasons = selected()
    assert targets == IN_HIPINFO
    assert f"then failed ({failure})" in reasons


@pytest.mark.parametrize(
    "source", ["", printing(NO_DEVICE, "sys.exit(1)"), printing(OLD_IGPU.partition("7900")[0], "os._exit(139)")]
)
def test_next_tool_is_asked_after_silence_an_error_or_half_a_listing(machine, source):
    write_program(machine.path / "hipInfo", source)
    write_program(machine.path / "offload-arch", printing("gfx1200\n"))
    assert selected()[0] == ["gfx1200"]


def test_tool_that_cannot_start_is_passed_over(machine):
    write_program(machine.path / "hipInfo", "").write_bytes(b"\0not a program")
    write_program(machine.path / "offload-arch", printing("gfx1200\n"))
    targets, reasons = selected()
    assert targets == ["gfx1200"]
    assert "cannot start" in reasons


@linux_only
def test_driver_is_asked_last(machine):
    nodes = machine.sysfs / "class/kfd/kfd/topology/nodes"
    machine.write(nodes / "0/properties", "cpu_cores_count 16\nsimd_count 0\ngfx_target_version 0\n")
    machine.write(nodes / "1/properties", (SAMPLES / "kfd_node.txt").read_text())
    assert selected()[0] == ["gfx1151"]
    write_program(machine.path / "amdgpu-arch", printing("gfx1200\n"))
    assert selected()[0] == ["gfx1200"]


def test_override_adds_its_target_to_the_real_one_and_hidden_gpus_count(machine, monkeypatch):
    steered = "{'HSA_OVERRIDE_GFX_VERSION', 'HIP_VISIBLE_DEVICES'} & set(os.environ)"
    write_program(machine.path / "amdgpu-arch", f"print('gfx1201' if {steered} else 'gfx1103')")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert selected()[0] == ["gfx1103", "gfx1100"]


def test_no_gpu_and_no_sign_gives_a_cpu_build(machine, monkeypatch):
    monkeypatch.setenv("HIP_PATH", str(machine.root / "uninstalled"))
    monkeypatch.setenv("CUDA_PATH", str(machine.root))
    machine.write(machine.site_packages / "torch/version.py", "cuda = '13.0'\nhip: Optional[str] = None\n")
    machine.write(machine.sysfs / "bus/pci/devices/0/vendor", "0x1002\n")
    machine.write(machine.sysfs / "bus/pci/devices/0/class", "0x010601\n")  # A disk controller.
    assert selected() == ([], "No GPU and no sign of ROCm was found.")


@pytest.mark.parametrize(
    "files",
    [
        {"Program Files/AMD/ROCm/6.4/bin/readme": ""},
        {"site-packages/_rocm_sdk_core/__init__.py": ""},
        {"site-packages/torch/version.py": "hip: Optional[str] = '7.2.26024'\n"},
        pytest.param({"opt/rocm/.info/version": ""}, marks=linux_only),
        pytest.param(
            {"sys/bus/pci/devices/0/vendor": "0x1002\n", "sys/bus/pci/devices/0/class": "0x030000\n"}, marks=linux_only
        ),
    ],
)
def test_no_gpu_but_a_sign_gives_every_radeon_target(machine, files):
    for name, text in files.items():
        machine.write(machine.root / name, text)
    assert selected()[0] == list(RADEON_TARGETS)


def test_nvidia_is_chosen_only_without_a_supported_amd_gpu(machine):
    write_program(machine.path / "nvidia-smi", printing("7.5\n9.0\n9.0\n"))
    targets, reasons = selected()
    assert targets == ["sm_90"]
    assert "Skipped sm_75" in reasons
    write_program(machine.path / "hipInfo", printing(HIPINFO))
    assert selected()[0] == IN_HIPINFO

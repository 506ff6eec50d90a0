"""Finds this machine's GPUs."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from build_tools import gpu_listings, process, rocm
from build_tools.from_package import advice, variables
from build_tools.gpu_listings import Gpu

TIMEOUT_SECONDS = 20.0
SYSFS = Path("/sys")  # Consulted on Linux only.
OVERRIDE_VARIABLE = re.compile(r"HSA_OVERRIDE_GFX_VERSION(_[0-9]+)?")

_Parser = Callable[[str], list[Gpu]]
_TOOLS: Sequence[tuple[str, _Parser]] = (
    ("hipInfo", gpu_listings.parse_hipinfo),
    ("rocminfo", gpu_listings.parse_rocminfo),
    ("offload-arch", gpu_listings.parse_target_lines),
    ("amdgpu-arch", gpu_listings.parse_target_lines),
)
_HIDING_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def _ask(command: Sequence[str | Path], parse: _Parser) -> tuple[list[Gpu], str]:
    """The GPUs as they really are: the installation outlives the variables of this shell."""
    env = {k: v for k, v in os.environ.items() if k not in _HIDING_VARIABLES and not OVERRIDE_VARIABLE.fullmatch(k)}
    outcome = process.run(command, timeout=TIMEOUT_SECONDS, env=env)
    gpus = parse(outcome.output)
    return gpus, outcome.failure if gpus or not outcome.failure else outcome.summary()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace")
    except OSError:  # A container may deny some of the nodes.
        return ""


def _windows_driver_libraries() -> list[Path]:
    windows = rocm.path_variable("SYSTEMROOT")
    return sorted((windows / "System32").glob("amdhip64*.dll"), key=rocm.numeric_version)[::-1] if windows else []


def _answers() -> Iterator[tuple[str, list[Gpu], str]]:
    """Who was asked, the GPUs they named, and what went wrong. Nobody is asked until their answer is needed."""
    for name, parse in _TOOLS:
        for program in rocm.find_programs(name):
            yield str(program), *_ask([program], parse)
    for library in _windows_driver_libraries():
        script = Path(__file__).with_name("ask_hip.py")
        yield str(library), *_ask([sys.executable, "-I", script, library], gpu_listings.parse_target_lines)
    if sys.platform != "win32" and (nodes := sorted(SYSFS.glob("class/kfd/kfd/topology/nodes/*"))):
        listings = (_read(node / "properties") for node in nodes)
        yield "The amdgpu driver", [gpu for text in listings for gpu in gpu_listings.parse_kfd_node(text)], ""


def find_amd_targets(notes: list[str]) -> list[str]:
    """The target of every AMD GPU, supported or not. Adds to `notes` what each source said."""
    targets = []
    for source, gpus, failure in _answers():
        listed = " and ".join(map(str, gpus)) or "no GPU"
        notes.append(f"{source} listed {listed}{f', then failed ({failure})' if failure else ''}.")
        targets += [gpu.target for gpu in gpus]
        if gpus and not failure:  # One that failed may have stopped after the integrated GPU.
            break
    return list(dict.fromkeys(targets))


def _overrides() -> dict[str, str]:
    return {name: value for name in os.environ if OVERRIDE_VARIABLE.fullmatch(name) and (value := variables.read(name))}


def find_override_targets(notes: list[str]) -> list[str]:
    """The targets that the runtime is told to report in place of the real ones."""
    targets = []
    for name, value in _overrides().items():
        target = gpu_listings.parse_override(value)
        notes.append(f"{name}={value} {f'asks for {target}' if target else 'is not a version such as 11.0.0'}.")
        targets += [target] if target else []
    return targets


def find_nvidia_targets(notes: list[str]) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    gpus, _ = _ask([program, "--query-gpu=compute_cap", "--format=csv,noheader"], gpu_listings.parse_nvidia_smi)
    targets = list(dict.fromkeys(gpu.target for gpu in gpus))
    notes.append(f"nvidia-smi listed {' and '.join(targets) or 'no GPU'}.")
    return targets


def _has_amd_display_adapter() -> bool:
    if sys.platform == "win32":
        import winreg

        for index in range(64):
            path = rf"{_DISPLAY_ADAPTERS}\{index:04}"
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                if "ven_1002" in str(winreg.QueryValueEx(key, "MatchingDeviceId")[0]).lower():
                    return True
        return False
    return advice.has_amd_gpu_under_wsl() or any(
        _read(device / "vendor").strip() == "0x1002" and _read(device / "class").startswith(("0x03", "0x12"))
        for device in SYSFS.glob("bus/pci/devices/*")
    )


def sign_of_amd() -> str | None:
    """A reason to expect an AMD GPU although none answered."""
    for path in (*rocm.roots(), *rocm.find_programs("hipInfo", "rocminfo", "hipcc"), *_windows_driver_libraries()):
        return f"{path} exists"
    for folder in rocm.site_folders():
        if re.search(r"^hip\b.*=\s*['\"]", _read(folder / "torch" / "version.py"), re.MULTILINE):
            return f"the torch in {folder} is a ROCm build"
    if _overrides():
        return "HSA_OVERRIDE_GFX_VERSION is set"
    return "an AMD graphics device is installed" if _has_amd_display_adapter() else None

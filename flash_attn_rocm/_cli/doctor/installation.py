"""What `doctor` can learn without torch."""

import os
import platform
import sys
import zlib
from pathlib import Path
from typing import Any

import flash_attn_rocm
from flash_attn_rocm._machine import PACKAGE, advice, build_info, variables

_VARIABLES = (
    *("FLASH_ATTN_ROCM_", "HSA_", "TORCH_ROCM_", "AMD_SERIALIZE_", "HIP_LAUNCH_BLOCKING", "GPU_DEVICE_ORDINAL"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
)


def versions() -> dict[str, str | None]:
    return {
        "flash_attn_rocm": flash_attn_rocm.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def overrides() -> dict[str, str]:
    """The variables that change which GPU is seen, or what runs on it."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)}


def build() -> dict[str, Any]:
    record = build_info._info()
    folder = PACKAGE / "code_objects"
    present = {path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_file()}
    recorded, compilers = (
        value if isinstance(value, dict) else {} for value in (record.get("kernels"), record.get("compiler"))
    )
    return {
        "folder": str(PACKAGE),
        "compilers": {part: compiler for part, compiler in compilers.items() if compiler},
        "code_objects": {
            target: sum(name.startswith(f"{target}/") for name in present) for target in build_info.built_targets()
        },
        "damaged": [name for name in sorted(recorded or present) if not _is_intact(folder / name)],
        "summary": build_info.describe(),
    }


def _is_intact(path: Path) -> bool:
    """A code object ends with its own checksum; see csrc/runtime/seal.h."""
    try:
        contents = path.read_bytes()
    except OSError:
        return False
    return contents[-4:] == zlib.crc32(contents[:-4]).to_bytes(4, "little")


def has_amd_gpu() -> bool:
    """Whether the system has AMD's GPU driver at work, whatever torch thinks."""
    if sys.platform == "win32":
        return any(Path(variables.read_path("SYSTEMROOT") or "C:/Windows", "System32").glob("amdhip64*.dll"))
    return Path("/dev/kfd").exists() or advice.has_amd_gpu_under_wsl()

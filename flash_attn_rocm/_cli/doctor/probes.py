"""What `doctor` asks of torch and the devices. It runs in the worker process, so arguments and results are JSON's."""

import ctypes
import importlib
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# The worker looks for these two here.
from flash_attn_rocm._cli.doctor.conformance import conformance as conformance
from flash_attn_rocm._cli.doctor.conformance import conformance_plan as conformance_plan
from flash_attn_rocm._machine import gpus


def torch_versions() -> dict[str, str | None]:
    return {"torch": str(torch.__version__), "hip": torch.version.hip, "cuda": torch.version.cuda}


def load_extension() -> None:
    importlib.import_module("flash_attn_rocm._api")


def devices() -> list[dict[str, Any]]:
    return [{"device": f"cuda:{index}", **gpu._asdict()} for index, gpu in enumerate(gpus.visible())]


def tuning(device: str) -> dict[str, Any]:
    from flash_attn_rocm._selection import choices, store

    key = choices.key_of(torch.device(device).index)
    path = None if key is None else store.path_for(key)
    found: dict[str, Any] = {"file": path and str(path), "date": None, "classes": 0, "note": None}
    if key is None or path is None:
        return found | {"note": "the build's record is damaged" if key is None else f"{store.VARIABLE} turns it off"}
    try:
        record = store.read(path, key)
    except store.UnusableFileError as error:
        return found | {"note": f"{path} is ignored: {error}"}
    if record is None:
        return found
    if tuned := sum(not choice.raced for choice in record.classes.values()):
        found |= {"date": record.date, "classes": tuned}
    if not all(map(choices.is_current, record.classes.values())):
        found["note"] = "SDPA was timed under another torch"
    return found


def runtime_libraries() -> list[str]:
    """The HIP or CUDA driver libraries in the process. The launcher binds to torch's."""
    torch.cuda.is_available()  # CUDA's is loaded on demand.
    if sys.platform == "win32":
        kernel32, path, paths = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(32768), []
        kernel32.GetModuleHandleW.restype = ctypes.c_void_p
        for name in ("amdhip64.dll", *(f"amdhip64_{major}.dll" for major in range(6, 20)), "nvcuda.dll"):
            handle = kernel32.GetModuleHandleW(name)
            if handle and kernel32.GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path)):
                paths.append(path.value)
        return paths
    maps = Path("/proc/self/maps").read_text(encoding="utf-8", errors="replace")
    return sorted(set(re.findall(r"(/.*/lib(?:amdhip64|cuda)[.-][^/\n]*)$", maps, re.MULTILINE)))


def sdpa_backend(device: str, backend: str) -> bool:
    """Whether that back end of PyTorch takes an ordinary fp16 call. It raises if it takes the call and then fails."""
    x = torch.ones(1, 2, 128, 64, dtype=torch.float16).to(device)
    with sdpa_kernel(getattr(SDPBackend, backend)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            out = torch.nn.functional.scaled_dot_product_attention(x, x, x).cpu()
        except RuntimeError as error:
            if re.search("No (available kernel|viable backend)", str(error)):
                return False
            raise
    if not torch.allclose(out.float(), torch.ones(()), atol=0.01):
        raise RuntimeError("its result is wrong")
    return True

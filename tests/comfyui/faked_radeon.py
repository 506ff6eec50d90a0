"""Gives a ComfyUI, and the processes that it starts, a simulated Radeon as soon as they import torch."""

import os
import shutil
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
_SITE = f"""
import sys
sys.path += {[str(TESTS), str(TESTS.parent)]!r}
from comfyui import faked_radeon
faked_radeon.after_torch()
"""


def install(folder, target, fault="none"):
    """Write into a folder of the PYTHONPATH. Return the variables to set."""
    from simulator import build

    source = "vector" if target.startswith("gfx10") else "forward"
    (folder / "code_objects" / target).mkdir(parents=True)
    shutil.copy(build.code_object(build.Host(), target, source, "fp16", 64), folder / "code_objects" / target)
    (folder / "sitecustomize.py").write_text(_SITE)
    return {"FAKED_RADEON": f"{target} {fault} {folder / 'code_objects'}"}


def after_torch():
    from importlib.machinery import PathFinder

    class Finder:
        def find_spec(self, name, path=None, _target=None):
            if name != "torch":
                return None
            spec = PathFinder.find_spec(name, path)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), _boot())
            return spec

    sys.meta_path.insert(0, Finder())


def _boot():
    import torch

    from flash_attn_rocm._native import devices

    target, fault, folder = os.environ["FAKED_RADEON"].split(" ", 2)
    devices.CODE_OBJECTS = Path(folder)
    from support import faked_machine

    rocm = faked_machine.boot(target)
    if fault != "none":
        rocm.faults = rocm.hip.launches(lambda _: os.abort() if fault == "crash" else 0)
        rocm.faults.__enter__()
    vars(torch.cuda).update(
        faked=rocm,
        get_device_properties=lambda _device: rocm._properties(0),
        # ComfyUI makes a device of it, and a build for the CPU makes none of a bare index.
        current_device=lambda: "cuda:0" if sys._getframe(1).f_code.co_name == "get_torch_device" else 0,
        mem_get_info=lambda _device=None: (2**34, 2**34),
        memory_stats=lambda _device=None: {f"{kind}_bytes.all.current": 0 for kind in ("reserved", "active")},
        get_device_name=lambda _device=None: "Simulated Radeon",
        get_allocator_backend=lambda: "native",
    )

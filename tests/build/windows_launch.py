"""Run by the Windows Python, with the paths of recording_hip.c's two copies and of c_api_caller.c. Prints JSON.

It runs the main job too, because importing torch under Wine is slow.
"""

import contextlib
import ctypes
import io
import json
import os
import runpy
import sys
from pathlib import Path

import torch

from flash_attn_rocm import _C, kernel_calls
from flash_attn_rocm._machine import build_info

with contextlib.redirect_stdout(io.StringIO()) as main_job_output:
    runpy.run_path(str(Path(__file__).with_name("main_job.py")))

torchs_path, decoy_path, caller_path = sys.argv[1:]
module, caller = ctypes.CDLL(_C.__file__), ctypes.CDLL(caller_path)
code_objects = Path(_C.__file__).with_name("code_objects")
x = torch.randn(1, 300, 4, 32).half()
out = torch.zeros_like(x)


def attend(target, runtime=None):
    error = ctypes.create_string_buffer(1024)
    texts = (text and os.fsencode(text) for text in (target, code_objects, runtime))
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, out))
    caller.attend(module.far_device_open, module.far_forward, *texts, *pointers, error)
    return error.value.decode()


def last_launch(hip):
    return (ctypes.c_char * 256).in_dll(hip, "last_launch").value.decode()


report = {"main job": main_job_output.getvalue(), "rebuild command": build_info.rebuild_command("gfx1201")}
report["before loading"] = attend("gfx1100")

# The worst order: someone has loaded the driver's copy before torch loads its own.
decoy, torchs = ctypes.CDLL(decoy_path), ctypes.CDLL(torchs_path)
report["error"] = attend("gfx1100")
report["launches"] = [last_launch(torchs), last_launch(decoy)]
image = (code_objects / "gfx1100" / "forward_fp16_d32.hsaco").read_bytes()
report["image is the file"] = ctypes.string_at(ctypes.c_void_p.in_dll(torchs, "loaded_image"), len(image)) == image

report["by path"] = [attend("gfx1100", decoy_path), last_launch(decoy)]
report["missing library"] = attend("gfx1100", str(code_objects / "absent.dll"))
report["missing code object"] = attend("gfx1201")

heads_first = x.transpose(1, 2).double()
expected = (heads_first @ heads_first.mT / 8).softmax(-1) @ heads_first
report["own threads"] = [attend("cpu"), (out.transpose(1, 2) - expected).abs().max().item()]

os.environ["FLASH_ATTN_ROCM_CPU_ISA"] = '\u202a"Portable" '  # The code page has no such mark.
report["pasted variable"] = [attend("cpu"), list(kernel_calls())]

kernel32 = ctypes.CDLL("kernel32")
kernel32.GetProcessHeap.restype = ctypes.c_void_p
report["heap is sound"] = kernel32.HeapValidate(ctypes.c_void_p(kernel32.GetProcessHeap()), 0, None)
print(json.dumps(report))

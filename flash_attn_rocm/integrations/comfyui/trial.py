"""The GPU's first check, in a process of its own: a fault on a GPU can end a process, and ComfyUI must start.

It runs while ComfyUI imports torch itself, and sees the same GPUs.
"""

import functools
import subprocess
import sys
from subprocess import DEVNULL, PIPE, STDOUT

from flash_attn_rocm._machine import PACKAGE
from flash_attn_rocm.integrations.comfyui import settings

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import torch, {__name__} as trial; trial.answer()"
_ANSWER = "flash_attn_rocm finds: "  # Libraries print to the same pipe.
_PATIENCE_SECONDS = 60  # Beyond the time that ComfyUI took for the same imports.

_started: list["subprocess.Popen[str]"] = []


def begin() -> None:
    if not settings.options().cpu:
        command = [sys.executable, "-X", "utf8", "-c", _PROGRAM, str(PACKAGE.parent), *sys.path]
        _started.append(
            subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace")
        )


@functools.cache
def problem() -> str | None:
    """Wait for the trial, if one has begun, and return what it found wrong."""
    for process in _started:
        try:
            noise, answered, found = process.communicate(timeout=_PATIENCE_SECONDS)[0].partition(_ANSWER)
        except subprocess.TimeoutExpired:
            process.kill()
            return f"the check of its kernels gave no answer in {_PATIENCE_SECONDS} seconds"
        if not answered:
            last_words = "".join(f": {line}" for line in noise.strip().splitlines()[-1:])
            return f"the check of its kernels ended its process, with status {process.returncode}{last_words}"
        return found.partition("\n")[0] or None
    return None


def answer() -> None:
    import torch

    from flash_attn_rocm._passes import availability

    try:
        found = availability.gpu_problem(torch.cuda.current_device(), torch.float16, 64, 64)
    except Exception as error:
        found = str(error) or type(error).__name__
    print(_ANSWER + " ".join((found or "").split()), flush=True)

"""Whether our kernels work on a device, found out by launching one."""

import re

import torch

from flash_attn_rocm._native import devices, passes
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._selection import loop, self_check
from flash_attn_rocm._torch import private

problems: dict[tuple[int, torch.dtype, int, int], str | None] = {}  # What gpu_problem has found.


def is_available(device: torch.device | str | int = "cuda") -> bool:
    """Return whether a kernel really launches on `device`, and passes the check on first use there.

    The default is torch's current GPU. The first call for a GPU waits for it. The `doctor` command explains a False.
    """
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        try:
            _launch(device, torch.float32, 8, 8)
        except (RuntimeError, ValueError):
            return False
        return True
    if device.type != "cuda" or not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return False
    index = torch.cuda.current_device() if device.index is None else device.index
    return gpu_problem(index, torch.float16, 64, 64) is None


def is_out_of_memory(error: BaseException) -> bool:
    """The runtime's own shortage, as when it loads a code object, arrives as a plain RuntimeError: its error 2."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(r"(?i)out.?of.?memory|\(error 2\)", str(error)))


def gpu_problem(index: int, dtype: torch.dtype, head_size: int, value_head_size: int) -> str | None:
    """Return why GPU `index` cannot serve such calls, or None. A lack of memory may pass, so it is raised instead."""
    key = (index, dtype, head_size, value_head_size)
    if key not in problems:
        try:
            devices.open_gpu(index)
            if self_check.is_capturing(index):
                return None
            with private.without_dispatch_modes():  # A tracer's tensors would launch nothing.
                size, value_size = (size + -size % 8 for size in (head_size, value_head_size))
                tiling = loop.default_tiling()
                self_check.guard(index, dtype, size, value_size, "forward", tiling)
                # The check may be turned off, which says nothing about whether the code object loads.
                _launch(torch.device("cuda", index), dtype, head_size, value_head_size, tiling)
            problems[key] = None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            problems[key] = str(error)
    return problems[key]


def _launch(device: torch.device, dtype: torch.dtype, head_size: int, value_head_size: int, tiling: int = 0) -> None:
    q, v = (torch.ones(1, 1, 1, size, dtype=dtype, device="cpu").to(device) for size in (head_size, value_head_size))
    passes.forward(q, q, v, Options(), passes.uncounted(tiling), 0)[0].cpu()

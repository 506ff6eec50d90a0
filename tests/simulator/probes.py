"""Runs probes.hip, and holds a model's matrix instructions against AMD's tables."""

import collections
import ctypes

import torch

from simulator import build

INPUTS = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "uint8": torch.uint8}


def run(hip, machine, target, name, buffer, threads, blocks=1):
    """Launch a probe on the current device, on the memory at the address `buffer`."""
    image = build.code_object(machine, target, "probes").read_bytes()
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    args = (ctypes.c_size_t * 256)(buffer)  # A far_forward_kernel_args, with room to spare.
    hip.call("hipModuleLoadData", ctypes.byref(module), image)
    try:
        hip.call("hipModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        arguments = ctypes.pointer(ctypes.pointer(args))
        hip.call("hipModuleLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, arguments, None)
        hip.call("hipDeviceSynchronize")
    finally:
        hip.call("hipModuleUnload", module)


def _tables(family):
    """Return, for A, B and D, the flat index of the element in each [lane, slot]."""
    tables = collections.defaultdict(list)
    for line in (build.HERE / "matrix_layouts.txt").read_text().splitlines():
        if line.startswith(family):
            _, matrix, _, *elements = line.split()
            tables[matrix].append([int(element, 16) for element in elements])
    return {matrix: torch.tensor(lanes) for matrix, lanes in tables.items()}


def matrix_registers(family, dtype):
    """Return a wave's registers for a matrix probe, and what they must hold afterwards."""
    is_bytes = dtype.itemsize == 1
    generator, tables = torch.Generator().manual_seed(0), _tables(f"iu8_{family}" if is_bytes else family)
    bounds = (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1) if is_bytes else (-50, 50)
    a, b, c = torch.randint(*bounds, (3, 16, 16), generator=generator).float()  # Every sum is exact.

    def registers(matrix, name, dtype):
        table = tables[name]
        padding = (0, 32 // dtype.itemsize - table.shape[1])
        return torch.nn.functional.pad(matrix.take(table), padding).to(dtype).view(torch.int32)

    operands = [registers(a, "A", dtype), registers(b, "B", dtype)]
    sum_dtype = torch.int32 if is_bytes else torch.float32
    return [torch.cat([*operands, registers(total, "D", sum_dtype)], 1) for total in (c, a @ b + c)]

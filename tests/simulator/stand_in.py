"""The stand-in HIP library, with what it offers to tests."""

import contextlib
import ctypes
import dataclasses
import math

import torch
from support import c_api
from support.hip_runtime import Hip

from simulator import build

# One card of each family that has code of its own, with its multiProcessorCount.
GPUS = {"gfx1100": 48, "gfx1201": 32, "gfx90a": 104, "gfx942": 304, "gfx1030": 36, "gfx1010": 20, "gfx906": 60}
GPUS |= {"gfx900": 56}

# Each target and dtype whose code differs. Matrix families run fp32 with gfx1030's or gfx906's code.
MATRIX_BUILDS = (
    *(("gfx1100", "fp16"), ("gfx1100", "bf16"), ("gfx1201", "fp16"), ("gfx1201", "bf16")),
    *(("gfx942", "bf16"), ("gfx90a", "fp16")),  # gfx90a takes subnormal inputs as zero, which only fp16 comes near.
)
VECTOR_BUILDS = (
    *((target, dtype) for target in ("gfx1030", "gfx906") for dtype in ("fp16", "bf16", "fp32")),
    *(("gfx1010", "fp16"), ("gfx900", "fp16")),  # No dot products.
)


@dataclasses.dataclass
class Launch:
    device: int
    stream: int
    kernel: str  # Like a key of kernel_calls().
    threads: int
    blocks: int
    first_block: int
    all_blocks: int  # What the kernel's arguments say the whole call has.


_Observer = ctypes.CFUNCTYPE(
    ctypes.c_uint, ctypes.c_int, ctypes.c_size_t, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.c_size_t
)
_Saboteur = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)


class SimulatedHip(Hip):
    guard_bytes = 0  # It checks loads as well as stores against each buffer's true bounds.

    def __init__(self):
        super().__init__(build.simulated_hip())

    def plug_in(self, index, target, multiprocessors=None):
        self.library.sim_plug_in(index, target.encode(), multiprocessors or GPUS[target.partition(":")[0]])

    def open_target(self, target, multiprocessors=None, kernels=build.KERNELS, core=c_api.CORE):
        """Make device 0 such a GPU, and return the launcher's device for it."""
        self.plug_in(0, target, multiprocessors)
        self.call("hipSetDevice", 0)
        return build.Device(build.Host(), target, self.path, self.properties(0)[1], kernels, core)

    def seed(self, value):
        """Choose the order in which workgroups and waves run from now on."""
        ctypes.c_uint.in_dll(self.library, "sim_seed").value = value

    def allocate_on(self, index, size):
        """Like hipMalloc, but whatever the current device."""
        self.library.sim_allocate_on.restype = ctypes.c_void_p
        start = self.library.sim_allocate_on(index, ctypes.c_size_t(size))
        assert start, "the stand-in is out of memory"
        return start

    @contextlib.contextmanager
    def untouched(self, shape, dtype):
        """Yield a tensor of zeros in device memory, which here is host memory too, and costs none until written."""
        size = math.prod(shape) * dtype.itemsize
        start = self.allocate(size)
        try:
            yield torch.frombuffer((ctypes.c_char * size).from_address(start), dtype=dtype).view(shape)
        finally:
            self.free(start)

    def loaded_modules(self):
        return ctypes.c_int.in_dll(self.library, "sim_loaded_modules").value

    def leftovers(self):
        """Return this thread's current device, its unread error and its capture mode, and clear the last two."""
        error, index, mode = self.library.hipGetLastError(), ctypes.c_int(), ctypes.c_int(0)
        self.call("hipGetDevice", ctypes.byref(index))
        self.call("hipThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        return index.value, error, mode.value

    def sabotage(self, should_fail):
        """From now on, fail each call for whose name `should_fail` is true. None ends that."""
        self._saboteur = should_fail and _Saboteur(lambda name: bool(should_fail(name.decode())))
        ctypes.c_void_p.in_dll(self.library, "sim_saboteur").value = ctypes.cast(self._saboteur, ctypes.c_void_p).value

    def fail_next(self, function):
        pending = {function: True}
        self.sabotage(lambda name: pending.pop(name, False))

    @contextlib.contextmanager
    def faulty_matrix_unit(self):
        """In the block, matrix instructions skip one lane: results are finite, but some are wrong."""
        lane = ctypes.c_int.in_dll(self.library, "sim_dead_lane")
        lane.value = 5
        try:
            yield
        finally:
            lane.value = -1

    @contextlib.contextmanager
    def launches(self, run_last=lambda launch: launch.blocks):
        """Yield the list of the launches made in the block. Of each, the last `run_last(launch)` workgroups run."""
        seen = []

        @_Observer
        def observe(device, stream, kernel, *rest):
            seen.append(Launch(device, stream, kernel.decode(), *rest))
            return run_last(seen[-1])

        observer = ctypes.c_void_p.in_dll(self.library, "sim_observer")
        observer.value = ctypes.cast(observe, ctypes.c_void_p).value
        try:
            yield seen
        finally:
            observer.value = None

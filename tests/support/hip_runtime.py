"""Drives a HIP library, real or stand-in, with CPU tensors, so that torch needs no GPU support."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import pytest

from support import c_api

LIBRARY = os.environ.get("FLASH_ATTN_ROCM_TEST_HIP_LIBRARY")
needs_library = pytest.mark.skipif(not LIBRARY, reason="needs HIP; set FLASH_ATTN_ROCM_TEST_HIP_LIBRARY to its library")

_TO_DEVICE, _TO_HOST = 1, 2
_BLOCKING_SYNC = 4  # hipDeviceScheduleBlockingSync
_PROPERTIES_BYTES, _MULTIPROCESSORS_AT, _TARGET_AT = 1472, 388, 1160  # hipDeviceProp_tR0600, of ROCm 6 and later.


class HipError(Exception):
    pass


class Hip:
    guard_bytes = 4096  # Of NaN on each side of a buffer, where stray loads spoil the result and stray stores show.

    def __init__(self, path):
        self.path, self.library = path, ctypes.CDLL(str(path))
        self.library.hipGetErrorString.restype = ctypes.c_char_p
        self.call("hipInit", 0)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            self.library.hipGetLastError()
            raise HipError(f"{name}: {self.library.hipGetErrorString(code).decode()} (error {code})")

    def wait_without_spinning(self):
        """Spinning would take a core from an emulator."""
        self.call("hipSetDeviceFlags", _BLOCKING_SYNC)

    def properties(self, index):
        """Return a device's gcnArchName and multiProcessorCount."""
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        self.call("hipGetDevicePropertiesR0600", properties, index)
        target = properties.raw[_TARGET_AT:].partition(b"\0")[0].decode()
        return target, ctypes.c_int.from_buffer(properties, _MULTIPROCESSORS_AT).value

    def open(self, index, code_objects):
        """Return the launcher's device, which also becomes the one that memory is allocated on."""
        self.call("hipSetDevice", index)
        target, multiprocessors = self.properties(index)
        return c_api.Device(target, code_objects, self.path, index, multiprocessors)

    def allocate(self, size):
        start = c_void_p()
        self.call("hipMalloc", byref(start), c_size_t(size))
        return start.value

    def free(self, start):
        self.call("hipFree", c_void_p(start))

    def write(self, start, data):
        self.call("hipMemcpy", c_void_p(start), data, c_size_t(len(data)), _TO_DEVICE)

    def read(self, start, size):
        data = ctypes.create_string_buffer(size)
        self.call("hipMemcpy", data, c_void_p(start), c_size_t(size), _TO_HOST)
        return data.raw


class Mirror:
    """Copies of CPU tensors in device memory, each from its first element to its last and no further."""

    torch_device, stream = "cpu", None

    def __init__(self, hip):
        self.hip, self.guard, self.copies = hip, b"\xff" * hip.guard_bytes, []
        self.changed = []  # The tensors that the last finish() found changed.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self.copies:
            self.hip.free(self.copies.pop()[1])

    def address(self, tensor):
        if tensor.numel() == 0:
            return None
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        data = self.guard + ctypes.string_at(tensor.data_ptr(), span * tensor.element_size()) + self.guard
        start = self.hip.allocate(len(data))
        self.copies.append((tensor, start, len(data)))
        self.hip.write(start, data)
        return start + len(self.guard)

    def finish(self):
        """Copy everything back, the inputs too, so that a test can see if they changed."""
        self.hip.call("hipDeviceSynchronize")
        self.changed = []
        for tensor, start, size in self.copies:
            data = self.hip.read(start, size)
            assert data.startswith(self.guard), "a kernel wrote before a buffer"
            assert data.endswith(self.guard), "a kernel wrote past a buffer"
            contents = data[len(self.guard) : size - len(self.guard)]
            if contents != ctypes.string_at(tensor.data_ptr(), len(contents)):
                self.changed.append(tensor)
            ctypes.memmove(tensor.data_ptr(), contents, len(contents))


class PinnedHip(Hip):
    """Allocates host memory that the GPU can reach, as the stand-in's is: simulator/fake_rocm.py needs that."""

    def allocate_on(self, _index, size):
        start = c_void_p()
        self.call("hipHostMalloc", byref(start), c_size_t(size), 0)
        return start.value

    def free(self, start):
        self.call("hipDeviceSynchronize")  # torch frees a workspace while its kernel is still queued.
        self.call("hipHostFree", c_void_p(start))

"""Makes this process's torch look like a ROCm build whose GPUs are a HIP library's. It cannot be undone."""

import contextlib
import ctypes
import functools
import types
import warnings
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map

from flash_attn_rocm._torch import private

_DLPACK_CPU, _DLPACK_GPU = 1, 10 if torch.version.hip else 2
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(tensor, device_type, index=0):
    """Return a tensor on the same memory that claims another device."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)  # After the data pointer.
    device[:] = device_type, index
    return torch.utils.dlpack.from_dlpack(capsule)


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


class FakeRocm:
    """Has just the operators that a forward call needs. `hip` allocates memory that the host can reach too."""

    def __init__(self, hip):
        self.hip = hip
        self.streams = {}  # Device index to torch's current stream.
        self.capturing = set()  # The devices whose current stream is being captured.

        torch.version.hip, torch.version.cuda = "7.2.0", None
        torch.cuda._lazy_init = lambda: None
        torch.cuda.get_device_properties = self._properties
        torch.cuda.device = self._device
        torch.cuda.is_current_stream_capturing = lambda: self.current_device() in self.capturing
        torch._C._cuda_getCurrentRawStream = lambda index: self.streams.get(index, 0)
        private.current_stream = lambda index: torch._C._cuda_getCurrentRawStream(index)  # noqa: PLW0108 (tests patch it)

        # CUDA gets the CPU's device guard, which does nothing. So only the launcher can select a device.
        guards = (ctypes.c_void_p * 2).in_dll(
            ctypes.CDLL(torch._C.__file__), "_ZN3c104impl26device_guard_impl_registryE"
        )
        guards[1] = guards[0]

        self._operators = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A GPU build of torch says that its kernels are being replaced.
            self._register_operators()

    def current_device(self):
        index = ctypes.c_int()
        self.hip.call("hipGetDevice", ctypes.byref(index))
        return index.value

    @contextlib.contextmanager
    def _device(self, index):
        previous = self.current_device()
        self.hip.call("hipSetDevice", index)
        try:
            yield
        finally:
            self.hip.call("hipSetDevice", previous)

    def _on_host(self, value):
        return _relabel(value.detach(), _DLPACK_CPU) if _is_on_gpu(value) else value

    def _properties(self, index):
        target, multiprocessors = self.hip.properties(index)
        return types.SimpleNamespace(name="Simulated Radeon", gcnArchName=target, multi_processor_count=multiprocessors)

    def _empty_strided(self, size, stride, *, dtype=None, device, **_):
        """Each tensor is an allocation of its own, so the simulator knows its bounds and its device."""
        size_in_bytes = max(1, torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes())
        start = self.hip.allocate_on(device.index, size_in_bytes)
        memory = (ctypes.c_char * size_in_bytes).from_address(start)
        weakref.finalize(memory, self.hip.free, start)
        storage = torch.frombuffer(memory, dtype=torch.uint8).fill_(0xFF).untyped_storage()
        return _relabel(torch.empty(0, dtype=dtype).set_(storage, 0, size, stride), _DLPACK_GPU, device.index)

    def _empty(self, size, *, memory_format=None, **options):
        return self._empty_strided(
            size, torch.empty(size, memory_format=memory_format, device="meta").stride(), **options
        )

    def _register_operators(self):
        def view(operator):
            return lambda *arguments: operator.redispatch(_CPU_KEY, *arguments)

        def in_place(operator):
            def run(tensor, *arguments):
                operator(*map(self._on_host, (tensor, *arguments)))
                return tensor

            return run

        aten = torch.ops.aten
        kernels = {aten.empty.memory_format: self._empty, aten.empty_strided.default: self._empty_strided}
        kernels |= {operator: view(operator) for operator in (aten.as_strided.default, aten.view.default)}
        kernels |= {op: in_place(op) for op in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default)}
        for operator, kernel in kernels.items():
            self._operators.impl(operator, kernel, "CUDA")


class WholeFakeRocm(FakeRocm):
    """Enough for `doctor`, on the first GPU of a real runtime. It needs a CPU build of torch, which has no GPU kernels.

    Our kernels run on the GPU. All of torch's operators run on the host, and a loop stands in for autograd's engine.
    """

    def __init__(self, hip):
        super().__init__(hip)
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda.current_device = self.current_device
        self._real_grad, torch.autograd.grad = torch.autograd.grad, self._grad

        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(self._run_on_host, "CUDA")
        aten = torch.ops.aten
        for operator in (aten.arange.default, aten.randint.default):  # They would resize an empty tensor.
            self._operators.impl(operator, functools.partial(self._run_on_host, operator), "CUDA")
        self._operators.impl(aten._reshape_alias.default, torch.as_strided, "CUDA")

    def _on_host(self, value):
        if _is_on_gpu(value):
            self.hip.call("hipDeviceSynchronize")
        return torch.device("cpu") if isinstance(value, torch.device) else super()._on_host(value)

    def _run_on_host(self, operator, *arguments, **options):
        assert not operator.is_view, f"{operator} would return a copy"
        given = tree_leaves((arguments, options))
        on_host = tree_map(self._on_host, (arguments, options))
        originals = {id(ours): theirs for ours, theirs in zip(tree_leaves(on_host), given, strict=True)}

        def on_gpu(result):
            if not isinstance(result, torch.Tensor):
                return result
            return originals[id(result)] if id(result) in originals else result.to("cuda:0")

        # A wrapped scalar arrives as a number, which may need another overload.
        return tree_map(on_gpu, operator.overloadpacket(*on_host[0], **on_host[1]))

    def _grad(self, output, leaves, gradient):
        """The engine wants a real GPU's streams. This follows each path from the output to a leaf by itself."""
        if not output.is_cuda:
            return self._real_grad(output, leaves, gradient)
        found, pending = {}, [(output.grad_fn, output.output_nr, gradient)]
        while pending:
            node, place, gradient = pending.pop()
            if hasattr(node, "variable"):
                assert id(node.variable) not in found, "two paths lead to one leaf"
                found[id(node.variable)] = gradient
                continue
            incoming = [gradient if index == place else None for index in range(len(node._input_metadata))]
            with torch.no_grad():
                outgoing = tree_leaves(getattr(node, "apply", node)(*incoming))
            edges = zip(node.next_functions, outgoing, strict=False)  # A Function also answers for its non-tensors.
            pending += [(*edge, each) for edge, each in edges if edge[0] is not None]
        return tuple(found[id(leaf)] for leaf in leaves)

"""What test_sanitizer.py runs under a sanitizer: `python -m simulator.sanitized <what> [<fault>]`."""

import sys
import tempfile

from support import c_api_cases, torch_api
from support.c_api_cases import NAMED, every_kernel, with_head_size
from support.common import kernels_run

from flash_attn_rocm._manifest import DTYPES, SOURCES, code_objects
from flash_attn_rocm._selection.loop import shared_loop
from simulator import build, on_nvidia
from simulator.on_nvidia import TARGETS, TorchMemory

SIZES = (128, 512)
# Ragged in every axis, and padded to the same code objects.
_RAGGED = (
    *("mask-bool-odd-keys", "mask-bias_fp32", "mask-decode", "packed-dropout", "packed-paged"),
    *("cache-leftpad-chunk", "paged-across-pages", "gradients-mask-bool-odd-keys", "gradients-packed-dropout"),
    *("gradients-one-key-head-causal", "survey-odd-rows", "survey-transposed", "gradients-blocks-and-a-key-mask"),
    *("int8-odd-rows", "int8-surveyed-keys", "int8-rows-without-keys"),
)
CASES = (
    *(
        case
        for source, size in (("forward", 128), ("wide", 512), ("backward", 128), ("sparse", 128), ("int8", 128))
        for case in every_kernel(source, size)
    ),
    *(with_head_size(NAMED[name], 120) for name in _RAGGED),
    with_head_size(NAMED["mask-wide"], 392),
    *(with_head_size(NAMED[name], 128) for name in ("sparse-protected-keys", "int8-sparse-protected")),
)
FAULTS = tuple(with_head_size(case, 120) for case in c_api_cases.FAULTS if str(case).endswith(f"-is-{2**31 - 1}"))


class PublicFunctions:
    """Runs one case on the kernels built for this GPU, in the place of a c_api.Device."""

    def __init__(self, case):
        self.case = c_api_cases.forward_of(case)

    def attention(self, _memory, *inputs):
        return torch_api.attention(self.case, *inputs)

    def gradients(self, _memory, tensors, options, *result_gradients):
        options = {name: value for name, value in options.items() if name != "gradient_splits"}  # The C API's.
        return torch_api.gradients(self.case, tensors, options, *result_gradients)


def run_cases(device_for, dtypes, cases=CASES):
    """Return the kernels that ran. The reference is on the CPU, where the sanitizer does not slow it."""
    with kernels_run() as ran:
        for dtype in dtypes:
            for case in cases:
                c_api_cases.check(c_api_cases.run(device_for(case), TorchMemory(), case, dtype), case, dtype)
        for case in FAULTS:
            c_api_cases.run_with_fault(device_for(case), TorchMemory(), case, "fp16")
    return set(ran)


def run_native():
    with shared_loop():
        return run_cases(PublicFunctions, DTYPES)


def run_hopper():
    """Head size 64 has the tallest tile, and 256 another way to store."""
    sources = (("hopper", 64), ("hopper", 256), ("hopper_backward", 128))
    more = (case for source, size in sources for case in every_kernel(source, size))
    with on_nvidia.open_hopper(c_api_cases.HOPPER_MULTIPROCESSORS["hopper"]) as device:
        ran = run_cases(lambda _: device, ["fp16"], (*CASES, *more))
    with on_nvidia.open_hopper(c_api_cases.HOPPER_MULTIPROCESSORS["hopper_cluster"]) as device:
        return ran | run_cases(lambda _: device, ["fp16"], every_kernel("hopper_cluster", 128))


def run_radeon(target):
    dtypes = [dtype for dtype in DTYPES if target in TARGETS[dtype]]
    wanted = [
        (source, dtype, size)
        for source, dtype, size in code_objects(target)
        if dtype in dtypes and (size in SIZES or source in ("append", "survey"))
    ]
    on_nvidia.build_at_once((target, *variant) for variant in wanted)
    with on_nvidia.open_target(target) as device:
        alternatives = {source for source, _, _ in wanted if SOURCES[source].tiling}
        more = (case for source in sorted(alternatives) for case in every_kernel(source, 128))
        ran = run_cases(lambda _: device, dtypes, (*CASES, *more))
    expected = set().union(*(c_api_cases.manifest_kernels(target, *variant) for variant in wanted))
    c_api_cases.assert_same_kernels(ran, expected)
    return ran


class ShiftedMemory(TorchMemory):
    @staticmethod
    def address(tensor):
        return tensor.data_ptr() + 16


def run_faulty(target, fault):
    with tempfile.TemporaryDirectory() as folder:
        kernels, memory = build.KERNELS, ShiftedMemory()
        if fault == "race":
            barrier = r"__builtin_amdgcn_s_barrier\(\);"
            kernels = build.changed_kernels(folder, "arch/amdgcn.h", "void workgroup_barrier", barrier, "")
            memory = TorchMemory()
        with on_nvidia.open_target(target, kernels) as device:
            c_api_cases.run(device, memory, CASES[0], "fp16")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run_faulty(*sys.argv[1:])
    else:
        run = {"native": run_native, "hopper": run_hopper}.get(sys.argv[1], lambda: run_radeon(sys.argv[1]))
        print(*sorted(run()), sep="\n")

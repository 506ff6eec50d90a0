"""The tests that test_rocm_branch.py runs in a process of their own.

Code objects stay loaded, so a test of loading has a head size to itself.
"""

import contextlib
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from simulator import build
from simulator.fake_rocm import FakeRocm
from simulator.stand_in import SimulatedHip
from support import c_api, cases
from support.common import at_once, kernels_run
from support.host_memory import assert_flat, needs_heap_figures

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._functions import attention
from flash_attn_rocm._manifest import SOURCES
from flash_attn_rocm._native import devices
from flash_attn_rocm._native.extension import native
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import loop, probes, self_check

CASES = {case.name: case for case in cases.SMALL}
TWO_GPUS = os.environ["FAKE_ROCM_GPUS"].split()  # A desktop's integrated GPU and its card, in either order.
DEVICES = {target: index for index, target in enumerate([*TWO_GPUS, "gfx1151", "gfx803"])}
CALLERS_DEVICE = DEVICES["gfx1151"]


@pytest.fixture(scope="module")
def faked(tmp_path_factory):
    devices.CODE_OBJECTS = tmp_path_factory.mktemp("code objects é")
    for target in TWO_GPUS:
        (devices.CODE_OBJECTS / target).mkdir()
    hip = SimulatedHip()
    for target, index in DEVICES.items():
        hip.plug_in(index, f"{target}:xnack-" if target == "gfx1201" else target, 1 if target == "gfx1036" else 32)
    return FakeRocm(hip)


@pytest.fixture
def rocm(faked, monkeypatch):
    monkeypatch.setenv(self_check.VARIABLE, "0")
    faked.streams.clear()
    faked.capturing.clear()
    faked.hip.call("hipSetDevice", CALLERS_DEVICE)
    return faked


@pytest.fixture
def guarded(rocm, monkeypatch):
    """Like `rocm`, with the guard as a new process has it."""
    monkeypatch.delenv(self_check.VARIABLE)
    self_check.settled.clear()
    install("gfx1201", 64)
    return rocm


def install(target, size, dtype="fp16"):
    source = "vector" if target == "gfx1036" or dtype == "fp32" else "forward" if size <= 256 else "wide"
    size = min(padded for padded in SOURCES[source].head_sizes if padded >= size)
    return Path(
        shutil.copy(build.code_object(build.Host(), target, source, dtype, size), devices.CODE_OBJECTS / target)
    )


def assert_undisturbed(rocm):
    assert rocm.hip.leftovers() == (CALLERS_DEVICE, 0, 0)


def run_and_check(rocm, case, target, dtype=torch.float16):
    """Return the kernel calls that were counted, and the launches that were not."""
    index = DEVICES[target]
    tensors, options = case.inputs(dtype, f"cuda:{index}")
    with kernels_run() as ran, rocm.hip.launches() as launches:
        out, lse, _ = flash_attn_func(*tensors, **options, return_attn_probs=True)
    assert out.device == lse.device == tensors[0].device == torch.device("cuda", index)
    assert out.is_contiguous()
    case.check(out.cpu(), lse.cpu(), dtype)
    assert {name.partition("/")[0] for name in ran} == ({target} if case.queries else set())
    assert all((launch.device, launch.stream) == (index, rocm.streams.get(index, 0)) for launch in launches)
    uncounted = len(launches) - sum(ran.values())
    assert {launch.kernel for launch in launches[uncounted:]} == set(ran)
    assert_undisturbed(rocm)
    return ran, launches[:uncounted]


def refusal(rocm, case, target):
    """Return the message of a call that must fail and leave no trace."""
    tensors, options = case.inputs(torch.float16, f"cuda:{DEVICES[target]}")
    with kernels_run() as ran, rocm.hip.launches() as launches, pytest.raises(RuntimeError) as failure:
        flash_attn_func(*tensors, **options)
    assert not ran
    assert not launches
    assert_undisturbed(rocm)
    return str(failure.value)


def test_eight_threads_make_the_first_call_on_their_own_streams(guarded, monkeypatch):
    """It comes first, so that the GPU is not yet open."""
    case, index, own, streams = CASES["one-by-one"], DEVICES["gfx1201"], threading.local(), range(64, 9 * 64, 64)
    tensors, _ = case.inputs(torch.float16, f"cuda:{index}")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: own.stream)

    def call(stream):
        own.stream = stream
        guarded.hip.call("hipSetDevice", CALLERS_DEVICE)
        out = flash_attn_func(*tensors)
        assert_undisturbed(guarded)
        return out

    with kernels_run() as ran, guarded.hip.launches() as launches:
        outputs = at_once(call, streams)
    for out in outputs:
        case.check(out.cpu(), None, torch.float16)
    assert sum(ran.values()) == 8
    assert len({launch.stream for launch in launches[:-8]}) == 1  # The one check, which the others waited for.
    assert sorted(launch.stream for launch in launches[-8:]) == list(streams)


@needs_heap_figures
def test_host_memory_stays_flat(rocm):
    install("gfx1201", 64)
    tensors, _ = CASES["decode-d64"].inputs(torch.float16, f"cuda:{DEVICES['gfx1201']}")
    with rocm.hip.launches(lambda _: 0) as launches:
        assert_flat(lambda: (flash_attn_func(*tensors), launches.clear()), 300)


def test_two_gpus_each_call_goes_to_its_tensors_device_and_the_current_stream(rocm):
    for target in TWO_GPUS:
        install(target, 64, "bf16")
    for callers_stream in (0, 0x7F12_3456_7800):
        rocm.streams.update({index: callers_stream + 64 * index for index in DEVICES.values()})
        for target in TWO_GPUS:
            stem = f"{target}/{'vector' if target == 'gfx1036' else 'forward'}"
            expected = {f"{stem}_decode_bf16_d64": 1, f"{stem}_merge_bf16_d64": 1}
            assert run_and_check(rocm, CASES["decode-d64"], target, torch.bfloat16) == (expected, [])


def test_two_gpus_are_each_checked_once_without_a_word_or_a_count(guarded, capfd, recwarn):
    guarded.streams.update({index: 0x7F00 + 64 * index for index in DEVICES.values()})
    for target in TWO_GPUS:
        install(target, 64)
        (first, checks), (second, later_checks) = (
            run_and_check(guarded, CASES["one-by-one"], target) for _ in range(2)
        )
        assert len(checks) >= len(probes.PROBES)
        assert not later_checks
        assert first == second
        assert sum(first.values()) == 1
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def test_the_guard_reports_a_faulty_gpu(guarded):
    tensors, _ = CASES["one-by-one"].inputs(torch.float16, f"cuda:{DEVICES['gfx1201']}")
    for _ in range(2):  # A failure settles nothing.
        with guarded.hip.faulty_matrix_unit(), kernels_run() as ran, pytest.raises(RuntimeError) as failure:
            flash_attn_func(*tensors)
        assert not ran
        report = r"wrong answers.*Simulated Radeon, gfx1201.*failed: .*error \d.*HIP 7\.2\.0.*" + self_check.VARIABLE
        assert re.search(report, str(failure.value), re.DOTALL)
        assert_undisturbed(guarded)


def test_the_guard_reports_a_gpu_that_drops_a_workgroup(guarded):
    tensors, _ = CASES["one-by-one"].inputs(torch.float16, f"cuda:{DEVICES['gfx1201']}")
    with guarded.hip.launches(lambda launch: launch.blocks - 1), pytest.raises(RuntimeError, match="error nan"):
        flash_attn_func(*tensors)


def test_the_guard_waits_for_the_end_of_a_capture_on_the_tensors_device(guarded):
    guarded.capturing = {DEVICES["gfx1201"]}
    assert not run_and_check(guarded, CASES["one-by-one"], "gfx1201")[1]
    guarded.capturing = {CALLERS_DEVICE}
    assert run_and_check(guarded, CASES["one-by-one"], "gfx1201")[1]


def test_the_variable_turns_the_guard_off(guarded, monkeypatch):
    monkeypatch.setenv(self_check.VARIABLE, "0")
    assert not run_and_check(guarded, CASES["one-by-one"], "gfx1201")[1]


@pytest.fixture
def tilings(monkeypatch):
    """A list that gets (pass, tiling, whether it is a user's call) for each pass on a GPU."""
    seen = []

    def watch(name):
        function = getattr(native, name)

        def watched(q, k, v, options, choose, *rest):
            def choose_and_note(use, *facts):
                choice = choose(use, *facts)
                if use[1] >= 0:
                    seen.append((name, choice[0], not choice[3]))
                return choice

            return function(q, k, v, options, choose_and_note, *rest)

        monkeypatch.setattr(native, name, watched)

    watch("forward")
    watch("backward")
    return seen


def infer(q, k, v):
    flash_attn_func(q, k, v)


def infer_with_a_mask(q, k, v):
    flash_attn_func(q, k, v, attn_mask=torch.ones(1, dtype=torch.bool).to(q.device))


def train(q, k, v):
    out = flash_attn_func(q.requires_grad_(), k, v)
    with torch.no_grad():  # Autograd's engine wants a real GPU.
        out.grad_fn.apply(out, None)


def ask_if_it_works(q, *_):
    availability.problems.clear()
    assert availability.gpu_problem(q.get_device(), q.dtype, 64, 64) is None


@pytest.mark.parametrize(
    ("call", "ways"),
    [
        (infer, ["forward"]),
        (infer_with_a_mask, ["forward"]),
        (train, ["forward", "backward"]),
        (ask_if_it_works, []),
    ],
)
def test_each_loop_is_checked_before_its_first_use(guarded, tilings, monkeypatch, call, ways):
    shutil.copy(build.code_object(build.Host(), "gfx1201", "backward", "fp16", 64), devices.CODE_OBJECTS / "gfx1201")
    for name, suite in probes.SUITES.items():  # The whole suites are tested elsewhere.
        monkeypatch.setitem(probes.SUITES, name, suite._replace(probes=(probes.Probe("plain", 3, 5),)))
    tensors, _ = CASES["one-by-one"].inputs(torch.float16, f"cuda:{DEVICES['gfx1201']}")
    for block, tiling in ((contextlib.nullcontext, 0), (loop.shared_loop, -1)):
        settled = len(self_check.settled)
        for _ in range(2):
            tilings.clear()
            with block():
                call(*tensors)
            assert {seen for _, seen, _ in tilings} == {tiling}
            assert [way for way, _, is_users in tilings if is_users] == ways
            assert len(self_check.settled) == settled + max(len(ways), 1)


def test_a_fault_in_the_shared_loop_is_found_after_the_other_has_passed(guarded):
    run_and_check(guarded, CASES["one-by-one"], "gfx1201")
    with loop.shared_loop(), guarded.hip.faulty_matrix_unit(), pytest.raises(RuntimeError, match="wrong answers"):
        run_and_check(guarded, CASES["one-by-one"], "gfx1201")


def test_a_split_call_gets_its_workspace_without_the_checked_way(rocm, monkeypatch):
    monkeypatch.setattr(attention, "attend_checked", None)
    install("gfx1201", 64)
    ran, _ = run_and_check(rocm, CASES["decode-d64"], "gfx1201")
    assert "gfx1201/forward_merge_fp16_d64" in ran


def test_two_gpus_do_not_mix(rocm):
    first, second = (torch.ones(1, 1, 1, 64).half().to(f"cuda:{index}") for index in range(2))
    for other in (second, first.cpu()):
        with pytest.raises(ValueError, match=f"v is on {other.device}; it must be on q's device, cuda:0"):
            flash_attn_func(first, first, other)


@pytest.mark.parametrize(("target", "dtype"), [("gfx1201", "fp16"), ("gfx1036", "fp32")])
@pytest.mark.parametrize(
    "name",
    [
        *("padded-d59", "d59-values-d3", "no-keys", "no-queries", "window-causal", "split-decode-batch"),
        *("layout-mixed", "layout-odd_offset", "layout-channels_apart", "layout-broadcast", "layout-odd-unit-strides"),
        *("mask-bool-padding", "mask-axes-bhqk-T", "mask-axes-k-odd", "mask-no-keys", "padded-wide-d257"),
    ],
)
def test_options_and_layouts(rocm, name, target, dtype):
    case = CASES[name]
    for size in (case.head_size, case.value_head_size or case.head_size):
        install(target, size, dtype)
    run_and_check(rocm, case, target, c_api.DTYPE_NAMED[dtype])


def test_fp32_on_a_gpu_with_a_matrix_unit(rocm):
    install("gfx1201", 64, "fp32")
    ran, _ = run_and_check(rocm, CASES["alibi"], "gfx1201", torch.float32)
    assert ran == {"gfx1201/vector_general_fp32_d64": 1}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("gfx803", r"cuda:3 \(Simulated Radeon, gfx803\).*does not support.*gfx1100"),
        ("gfx1151", r"cuda:2 \(Simulated Radeon, gfx1151\).*no kernels.*pip install.*archs=\S*gfx1151"),
    ],
    ids=["unsupported", "not-built"],
)
def test_a_gpu_without_kernels(guarded, target, message):
    assert re.search(message, refusal(guarded, CASES["one-by-one"], target))
    run_and_check(guarded, CASES["one-by-one"], "gfx1201")


@pytest.mark.parametrize(
    ("function", "size", "action"),
    [
        ("hipSetDevice", 64, "select the GPU"),
        ("hipModuleLoadData", 80, r"load .*forward_fp16_d80\.hsaco"),
        ("hipModuleGetFunction", 96, "find forward_decode_fp16_d96"),
        ("hipModuleLaunchKernel", 64, "launch an attention kernel"),
    ],
)
def test_a_failing_hip_call(rocm, function, size, action):
    case = CASES[f"decode-d{size}"]
    install("gfx1201", size)
    rocm.hip.fail_next(function)
    assert re.search(
        f"HIP could not {action} on device {DEVICES['gfx1201']}: a failure that was asked for",
        refusal(rocm, case, "gfx1201"),
    )
    run_and_check(rocm, case, "gfx1201")


def test_a_missing_or_foreign_code_object(rocm):
    case, path = CASES["decode-d160"], install("gfx1201", 160)
    whole = path.read_bytes()
    path.unlink()
    assert f"cannot open {path}" in refusal(rocm, case, "gfx1201")
    shutil.copy(install("gfx1036", 64), path)
    assert "built for another target (error 209)" in refusal(rocm, case, "gfx1201")
    path.write_bytes(whole)
    run_and_check(rocm, case, "gfx1201")

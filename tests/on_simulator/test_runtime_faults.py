"""Whatever fails beneath the launcher, the error is clear, nothing leaks or sticks, and the next call works."""

import contextlib
import ctypes
import itertools
import re
import shutil
import sys
import threading

import pytest
import torch
from support import c_api
from support.c_api_cases import same_bits
from support.cases import Case
from support.common import at_once
from support.hip_runtime import Mirror
from support.sequence_cases import CacheCase

from build_tools import ROOT, seal, twins

if sys.platform != "linux":
    pytest.skip("the lane simulator needs Linux", allow_module_level=True)

from simulator import build
from simulator.stand_in import SimulatedHip

TARGET, CALLERS_DEVICE = "gfx1100", 1
SPLIT = Case("split", 1, 300, 32)
SOURCES = {"forward": 32, "backward": 32, "append": 1024}


def forward(device, memory):
    return device.attention(memory, *SPLIT.inputs(torch.float16))


def backward(device, memory):
    case = Case("tiny", 3, 5, 32, heads=2)
    return device.gradients(memory, *case.inputs(torch.float16), *case.result_gradients(torch.float16))


def append(device, memory):
    tensors, options = CacheCase("step", 1, (5,), 32, appended=1).inputs(torch.float16)
    device.append(memory, tensors, options)
    return tensors


class Bench:
    """Our GPU is device 0, and the caller has another selected."""

    def __init__(self, folder):
        self.hip, self.core, self.folder = SimulatedHip(), build.slow_core(), folder
        for index in (0, CALLERS_DEVICE):
            self.hip.plug_in(index, TARGET)
        (folder / TARGET).mkdir()
        for source, size in SOURCES.items():
            shutil.copy(build.code_object(build.Host(), TARGET, source, "fp16", size), folder / TARGET)
        self.file = folder / TARGET / "forward_fp16_d32.hsaco"
        self.hip.allocate = lambda size: self.hip.allocate_on(0, size)
        self.memory = Mirror(self.hip)

    def heap(self, name):
        return ctypes.c_int.in_dll(self.core, f"heap_{name}")

    def open(self, core=None):
        self.hip.call("hipSetDevice", CALLERS_DEVICE)
        return c_api.Device(TARGET, self.folder, self.hip.path, 0, 2, core or self.core)

    def results(self, run):
        with self.open() as device:
            return run(device, self.memory)

    @contextlib.contextmanager
    def without_a_leak(self):
        before = self.heap("live").value, self.hip.loaded_modules()
        yield
        assert (self.heap("live").value, self.hip.loaded_modules()) == before

    def refusal(self, device, run):
        with pytest.raises(c_api.FarError) as failure:
            run(device, self.memory)
        self.hip.sabotage(None)
        return failure.value


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.hip.sabotage(None)
    bench.hip.call("hipSetDevice", 0)


# ---- The runtime and the heap ----

ACTIONS = {
    "hipGetDevice": "select the GPU",
    "hipSetDevice": "select the GPU|restore the caller's GPU",
    "hipModuleLoadData": r"load \S+\.hsaco",
    "hipModuleGetFunction": r"find \w+_fp16_d\d+",
    "hipModuleLaunchKernel": "launch an attention kernel",
}
SUBMISSION = dict.fromkeys(("hipStreamIsCapturing", "hipStreamQuery"), "submit an attention kernel")
EXCHANGE, RELAXED = "hipThreadExchangeStreamCaptureMode", 2


def first_call(bench, run):
    """Return the results, and the HIP functions that were called for them."""
    calls = []
    with bench.open() as device:
        bench.hip.sabotage(calls.append)
        results = run(device, bench.memory)
        bench.hip.sabotage(None)
    assert set(calls) == {*ACTIONS, EXCHANGE, *(() if run is append else SUBMISSION)}  # Appending is brief.
    return results, calls


def fail_one_call(hip, turn):
    turns = itertools.count()
    hip.sabotage(lambda _: next(turns) == turn)


@pytest.mark.parametrize("run", [forward, backward, append])
def test_each_hip_call_fails_in_turn(bench, run):
    expected, calls = first_call(bench, run)
    for turn, name in enumerate(calls):
        if name == EXCHANGE:
            continue
        with bench.without_a_leak(), bench.open() as device:
            fail_one_call(bench.hip, turn)
            error = bench.refusal(device, run)
            action = (ACTIONS | SUBMISSION)[name]
            assert re.match(f"HIP could not ({action}) on device 0: a failure that was asked for", str(error))
            assert error.status == (c_api.OUT_OF_MEMORY if name == "hipModuleLoadData" else c_api.RUNTIME_ERROR)
            assert bench.hip.leftovers() == (0 if "restore" in str(error) else CALLERS_DEVICE, 0, 0), error
            assert same_bits(run(device, bench.memory), expected), error


def test_a_capture_mode_that_does_not_change_stops_nothing(bench):
    expected, calls = first_call(bench, append)
    exchanges = [turn for turn, name in enumerate(calls) if name == EXCHANGE]
    for turn, mode in zip(exchanges, itertools.cycle([0, RELAXED])):  # Every second one puts the mode back.
        with bench.open() as device:
            fail_one_call(bench.hip, turn)
            assert same_bits(append(device, bench.memory), expected)
            assert bench.hip.leftovers() == (CALLERS_DEVICE, 0, mode)


def test_the_runtime_does_not_start(bench):
    with bench.without_a_leak():
        bench.hip.fail_next("hipInit")
        with pytest.raises(c_api.FarError, match="HIP could not start the runtime"):
            bench.open()
    assert bench.hip.leftovers() == (CALLERS_DEVICE, 0, 0)
    SPLIT.check(*bench.results(forward), torch.float16)


@pytest.mark.parametrize(
    ("library", "message"), [("/absent.so", "cannot load /absent.so"), ("libm.so.6", "the HIP library lacks hipInit")]
)
def test_a_runtime_that_is_none(bench, library, message):
    bench.hip.path = library
    with bench.without_a_leak(), pytest.raises(c_api.FarError, match=message):
        bench.open()


def test_each_host_allocation_fails_in_turn(bench):
    expected = bench.results(forward)  # The first use also adds the kernels' counters, which live for ever.
    requests, failing = bench.heap("requests"), bench.heap("failing_request")
    requests.value = 0
    bench.results(forward)
    assert requests.value >= 5
    for failing.value in range(requests.value):
        requests.value = 0
        with bench.without_a_leak(), pytest.raises(c_api.FarError, match=r"out of (host )?memory") as failure:
            bench.results(forward)
        assert failure.value.status == c_api.OUT_OF_MEMORY
        assert bench.hip.leftovers() == (CALLERS_DEVICE, 0, 0)
    failing.value = -1
    assert same_bits(bench.results(forward), expected)


@pytest.mark.parametrize("failures", [0, 1])
def test_eight_threads_wait_for_one_load(bench, failures):
    """No load ends before all have entered the launcher. If it fails, only its own thread hears of it."""
    expected, entered, loads, all_entered = bench.results(forward), [], [], threading.Event()

    def hold_loads(name):
        if name == "hipGetDevice":
            entered.append(name)
            if len(entered) == 8:
                all_entered.set()
        if name != "hipModuleLoadData":
            return False
        loads.append(name)
        all_entered.wait(120)
        return len(loads) <= failures

    def is_right(device):
        with contextlib.suppress(c_api.FarError):
            return same_bits(forward(device, Mirror(bench.hip)), expected)

    with bench.without_a_leak(), bench.open(c_api.CORE) as device:
        bench.hip.sabotage(hold_loads)
        outcomes = at_once(is_right, [device] * 8)
    assert (outcomes.count(True), outcomes.count(None), len(loads)) == (8 - failures, failures, 1 + failures)


# ---- Code objects ----


def changed(contents, start, new):
    return contents[:start] + new + contents[start + len(new) :]


DAMAGE = {
    "empty": lambda whole: b"",
    "only a seal": lambda whole: seal.sealed(b"", seal.ANY_SOURCES),
    "half": lambda whole: whole[: len(whole) // 2],
    "a byte short": lambda whole: whole[:-1],
    "without a seal": lambda whole: whole[:-8],
    "zeros": lambda whole: bytes(len(whole)),
    "a lost block": lambda whole: changed(whole, len(whole) // 2, bytes(4096)),
    "a flipped bit": lambda whole: changed(whole, 9000, bytes([whole[9000] ^ 1])),
    "converted line ends": lambda whole: whole.replace(b"\n", b"\r\n"),
}


def assert_refused_until_repaired(bench, spoil, message):
    whole = bench.file.read_bytes()
    expected = bench.results(forward)
    with bench.without_a_leak(), bench.open() as device:
        spoil(whole)
        with bench.without_a_leak(), bench.hip.launches() as launches:
            error = bench.refusal(device, forward)
        assert message in str(error)
        assert (error.status, launches) == (c_api.RUNTIME_ERROR, [])
        assert bench.hip.leftovers() == (CALLERS_DEVICE, 0, 0)
        if bench.file.is_dir():
            bench.file.rmdir()
        bench.file.write_bytes(whole)
        assert same_bits(forward(device, bench.memory), expected)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_code_object(bench, damage):
    message = f"{bench.file} is damaged or cut short"
    assert_refused_until_repaired(bench, lambda whole: bench.file.write_bytes(DAMAGE[damage](whole)), message)


def test_a_missing_code_object(bench):
    assert_refused_until_repaired(bench, lambda _: bench.file.unlink(), f"cannot open {bench.file}: No such file")


def test_a_folder_in_a_code_objects_place(bench):
    assert_refused_until_repaired(bench, lambda _: (bench.file.unlink(), bench.file.mkdir()), "Is a directory")


def test_a_code_object_under_anothers_name(bench):
    other = bench.file.with_name("append_fp16_d1024.hsaco")
    assert_refused_until_repaired(bench, lambda _: shutil.copy(other, bench.file), "could not find forward_decode")


def test_only_code_objects_of_the_modules_own_sources_run(bench, tmp_path):
    """As when the package is upgraded beneath a running program. The module must be built from today's kernels/."""
    image = bench.file.read_bytes()[:-8]
    other = build.changed_kernels(tmp_path, "abi/args.h", "struct", "batch, query_length", "query_length, batch")
    with bench.open(c_api.CORE) as device:
        bench.file.write_bytes(seal.sealed(image, seal.sources_digest(other)))
        assert f"{bench.file} is from another build" in str(bench.refusal(device, forward))
        bench.file.write_bytes(seal.sealed(image, seal.sources_digest(ROOT / "kernels")))
        SPLIT.check(*forward(device, bench.memory), torch.float16)


# ---- Twins ----


@pytest.fixture
def original(bench):
    """Turns bench.file into the twin of this file, which differs in its first byte and so could not be loaded."""
    whole, original = bench.file.read_bytes(), bench.folder / "gfx1102" / bench.file.name
    other = seal.sealed(changed(whole[:-8], 0, b"?"), seal.ANY_SOURCES)
    files = twins.shrink({f"gfx1102/{original.name}": other, f"{TARGET}/{original.name}": whole}, seal.ANY_SOURCES)
    original.parent.mkdir()
    for name, contents in files.items():
        (bench.folder / name).write_bytes(contents)
    assert bench.file.stat().st_size < 100
    return original


def test_a_twin_runs(bench, original):
    with bench.without_a_leak():
        SPLIT.check(*bench.results(forward), torch.float16)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda twin, _: twin.write_bytes(twin.read_bytes()[:-4]), "{twin} is damaged"),
        (lambda _, original: original.write_bytes(original.read_bytes()[:-1]), "{original} is damaged"),
        (lambda _, original: original.write_bytes(seal.sealed(b"intact", seal.ANY_SOURCES)), "{twin} is damaged"),
        (lambda _, original: original.unlink(), "cannot open {original}"),
    ],
    ids=["cut short", "original cut short", "another original", "no original"],
)
def test_a_twin_that_cannot_be_restored(bench, original, spoil, message):
    spoil(bench.file, original)
    with bench.without_a_leak(), bench.open() as device:
        assert message.format(twin=bench.file, original=original) in str(bench.refusal(device, forward))

"""The guard on first use. The CPU stands in for a GPU, and a corrupted forward pass for a miscompiled kernel."""

import concurrent.futures
import platform
import time
import types

import pytest
import torch
from support import cases, int8_cases, sequence_cases, sparse_cases, torch_api
from support.common import kernels_run, needs_gpu

import flash_attn_rocm
from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._machine import build_info
from flash_attn_rocm._native.options import DEFAULTS
from flash_attn_rocm._native.passes import append, both, forward
from flash_attn_rocm._selection import choices, self_check
from flash_attn_rocm._selection.probes import PROBES, SUITES
from flash_attn_rocm._selection.self_check import VARIABLE

CPU = torch.device("cpu")
USE = (0, torch.float16, 64, 64)
KEY = (*USE, "forward", 0)
PASSES = {"sequences": forward, "paged": forward, "backward": both, "append": append}
CALL = cases.Case("call", 50, 70)


def with_element(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


def swapped(tensor, axis):
    order = torch.arange(tensor.shape[axis])
    order[:2] = torch.tensor([1, 0])
    return tensor.index_select(axis, order)


CORRUPTIONS = {
    "one-nan": ("output", lambda out: with_element(out, torch.nan)),
    "one-infinity": ("output", lambda out: with_element(out, torch.inf)),
    "zeros": ("output", torch.zeros_like),
    "untouched": ("output", lambda out: torch.full_like(out, 0.25)),
    "two-rows-swapped": ("output", lambda out: swapped(out, 1)),
    "two-heads-swapped": ("output", lambda out: swapped(out, 2)),
    "two-channels-swapped": ("output", lambda out: swapped(out, 3)),
    "a-fifth-too-small": ("output", lambda out: out * 0.8),
    "lse-nan": ("LSE", lambda lse: with_element(lse, torch.nan)),
    "lse-infinity": ("LSE", lambda lse: with_element(lse, torch.inf)),
    "lse-zeros": ("LSE", torch.zeros_like),
    "lse-in-base-two": ("LSE", lambda lse: lse * 1.4427),
}


def corrupted(probe, part, corrupt):
    def tested(q, k, *arguments, **options):
        out, lse = forward(q, k, *arguments, **options)[:2]
        if k.shape[1] != probe.keys:
            return out, lse
        return (corrupt(out), lse) if part == "output" else (out, corrupt(lse))

    return tested


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(self_check, "settled", set())


@pytest.fixture
def checks(monkeypatch):
    """The arguments of each check that runs, after the two forward functions."""
    seen, check = [], self_check.check
    monkeypatch.setattr(self_check, "check", lambda *arguments: seen.append(arguments[2:]) or check(*arguments))
    return seen


@pytest.fixture
def stand_in(monkeypatch):
    """Send the guard's checks to the CPU."""
    gpu, check = types.SimpleNamespace(capturing=False, forward=forward, checks=0), self_check.check

    def check_on_cpu(_tested, trusted, _device, *problem):
        gpu.checks += 1
        time.sleep(0.01)  # Lets other threads arrive.
        check(gpu.forward, trusted, CPU, *problem)

    monkeypatch.setattr(self_check, "check", check_on_cpu)
    monkeypatch.setattr(self_check, "is_capturing", lambda _: gpu.capturing)
    return gpu


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(8, 8), (64, 64), (192, 128), (8, 704), (1024, 1024)], ids=str)
def test_a_correct_kernel_passes_with_room_to_spare(dtype, sizes, monkeypatch):
    monkeypatch.setitem(self_check._LIMITS, dtype, self_check._LIMITS[dtype] / 4)

    def trusted(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv("FLASH_ATTN_ROCM_CPU_ISA", "portable")  # Rounds differently, in fp32 too.
            return forward(*arguments, **options)

    with kernels_run() as ran:
        self_check.check(forward, trusted, CPU, dtype, *sizes)
    assert not ran


@pytest.mark.parametrize("size", [8, 264])
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_each_corruption_of_each_kernel_is_caught(corruption, probe, size):
    """In bf16, whose limit is the loosest."""
    part, corrupt = CORRUPTIONS[corruption]
    with pytest.raises(RuntimeError, match=f"failed: {probe.name}, {part}: error ") as caught:
        self_check.check(corrupted(probe, part, corrupt), forward, CPU, torch.bfloat16, size, size)
    assert str(caught.value).count("failed: ") == 1


@pytest.mark.parametrize("name", ["alibi_slopes", "attn_mask", "softcap", "causal", "window_size"])
def test_an_ignored_option_is_caught(name):
    def tested(q, k, v, options, choose):
        return forward(q, k, v, options._replace(**{name: getattr(DEFAULTS, name)}), choose)

    with pytest.raises(RuntimeError, match="failed: general"):
        self_check.check(tested, forward, CPU, torch.bfloat16, 64, 64)


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(8, 8), (64, 64), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("suite", PASSES)
def test_the_other_suites_pass_with_room_to_spare(suite, dtype, sizes, monkeypatch):
    monkeypatch.setitem(self_check._LIMITS, dtype, self_check._LIMITS[dtype] / 4)
    with kernels_run() as ran, torch.device("meta"):
        self_check.check(PASSES[suite], PASSES[suite], CPU, dtype, *sizes, suite)
    assert not ran


@pytest.mark.parametrize("corruption", [name for name, (part, _) in CORRUPTIONS.items() if part == "output"])
@pytest.mark.parametrize("which", range(3), ids=["dq", "dk", "dv"])
def test_each_corruption_of_each_gradient_is_caught(corruption, which):
    def tested(*arguments):
        gradients = both(*arguments)
        if gradients[which].shape[2] > 1 or "heads" not in corruption:
            gradients[which] = CORRUPTIONS[corruption][1](gradients[which])
        return gradients

    with pytest.raises(RuntimeError, match=f"failed: general backward, d{'qkv'[which]}: error ") as caught:
        self_check.check(tested, both, CPU, torch.bfloat16, 64, 64, "backward")
    assert "failed: plain backward" in str(caught.value) or "heads" in corruption


@pytest.mark.parametrize(
    ("suite", "field", "spoil"),
    [
        ("sequences", "dropout_seed", lambda seed: seed.flip(0)),
        ("sequences", "key_offsets", lambda offsets: offsets + torch.tensor([0, 1, 0], dtype=torch.int32)),
        ("sequences", "key_starts", torch.zeros_like),
        ("sequences", "key_batches", lambda batches: batches.flip(0)),
        ("paged", "block_table", lambda table: table.flip(1)),
        ("paged", "key_lengths", lambda lengths: lengths + 1),
        ("backward", "dropout_seed", lambda seed: seed.flip(0)),
        ("append", "block_table", lambda table: table.flip(1)),
        ("append", "key_lengths", lambda lengths: lengths + 1),
        ("append", "rotary_sin", torch.neg),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misread_array_is_caught(suite, field, spoil):
    def misread(group):
        array = getattr(group, field, None)
        return group if array is None else group._replace(**{field: spoil(array)})

    def tested(*arguments, **options):
        return PASSES[suite](*map(misread, arguments), **{name: misread(x) for name, x in options.items()})

    with pytest.raises(RuntimeError, match="wrong answers"):
        self_check.check(tested, PASSES[suite], CPU, torch.bfloat16, 64, 64, suite)


def test_each_suite_is_settled_apart(stand_in):
    for suite in ("forward", "paged", "paged", "forward"):
        self_check.guard(*USE, suite=suite)
    assert stand_in.checks == 2


def test_torchs_global_state_neither_matters_nor_changes():
    def record_inputs():
        seen = []

        def tested(*arguments, **options):
            seen.extend(x for x in arguments if isinstance(x, torch.Tensor))
            return forward(*arguments, **options)

        self_check.check(tested, forward, CPU, torch.float16, 40, 24)
        return seen

    random_state = torch.get_rng_state()
    usual = record_inputs()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            unusual = record_inputs()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(unusual, usual, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("suite", ["forward", "backward"])
def test_it_runs_inside_a_vectorised_jacobian(suite):
    class Checks(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            self_check.check(SUITES[suite].run, SUITES[suite].run, CPU, torch.float16, 64, 64, suite)
            return gradient

    assert torch.equal(torch.autograd.functional.jacobian(Checks.apply, torch.ones(2), vectorize=True), torch.eye(2))


def test_the_report_holds_what_a_maintainer_needs(monkeypatch):
    gpu = types.SimpleNamespace(name="AMD Radeon RX 7900 XTX", gcnArchName="gfx1100", multi_processor_count=48)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: gpu}.get)
    monkeypatch.setattr(torch.version, "hip", "7.1.2")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    report = self_check._report(torch.device("cuda", 1), "the problem", ["the failure"])
    for fact in (
        "AMD Radeon RX 7900 XTX, gfx1100, cuda:1, 48 multiprocessors",
        "the problem",
        "the failure",
        f"flash_attn_rocm {flash_attn_rocm.__version__}, torch {torch.__version__}, HIP 7.1.2",
        platform.platform(),
        build_info.describe(),
        "HSA_OVERRIDE_GFX_VERSION=11.0.0",
        f"{VARIABLE}=0",
    ):
        assert fact in report


def test_threads_that_arrive_together_share_one_check(stand_in):
    def arrive(_):
        self_check.guard(*USE)
        return KEY in self_check.settled

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(arrive, range(8)))
    assert stand_in.checks == 1


def test_a_failure_is_raised_every_time(stand_in):
    stand_in.forward = corrupted(PROBES[0], "output", torch.zeros_like)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)torch.float16, head sizes 64 and 64.*, limit 0.00391"):
            self_check.guard(*USE)
    assert not self_check.settled


def test_a_capture_puts_the_check_off(stand_in):
    stand_in.capturing = True
    self_check.guard(*USE)
    assert (stand_in.checks, self_check.settled) == (0, set())
    stand_in.capturing = False
    self_check.guard(*USE)
    assert (stand_in.checks, self_check.settled) == (1, {KEY})


@pytest.mark.parametrize(
    ("value", "runs"),
    [*((value, 0) for value in ("0", "off", " False ", "NO\n")), *((value, 1) for value in ("", " ", "1", "On"))],
)
def test_the_variable(value, runs, stand_in, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    self_check.guard(*USE)
    assert (stand_in.checks, self_check.settled) == (runs, {KEY})


def test_an_unknown_value_is_refused(stand_in, monkeypatch):
    monkeypatch.setenv(VARIABLE, "of")
    with pytest.raises(RuntimeError, match=f'{VARIABLE} is "of"; it must be one of 1, on, true, yes, 0, off'):
        self_check.guard(*USE)
    assert (stand_in.checks, self_check.settled) == (0, set())


def test_a_cpu_call_is_not_checked(checks):
    flash_attn_func(*CALL.inputs(torch.float16)[0])
    assert not checks


@needs_gpu
def test_gpu_check_runs_once_and_is_not_counted(checks):
    with kernels_run() as ran:
        for dtype in (torch.float16, torch.float16, torch.bfloat16):
            flash_attn_func(*CALL.inputs(dtype, "cuda")[0])
    assert checks == [(torch.device("cuda", 0), dtype, 64, 64, "forward", 0) for dtype in cases.HALF_DTYPES]
    assert sum(ran.values()) == 3


@needs_gpu
def test_gpu_checks_each_suite_at_its_own_first_use(checks):
    def new_suites(case, differentiate=False):
        checks.clear()
        arguments = (case, *case.inputs(torch.float16, "cuda"))
        for _ in range(2):
            if differentiate:
                torch_api.gradients(*arguments, *case.result_gradients(torch.float16, "cuda"))
            else:
                torch_api.attention(*arguments)
        return [suite for *_, suite, _tiling in checks]

    assert new_suites(sequence_cases.CacheCase("paged", 1, (50,), page_size=16)) == ["paged"]
    assert new_suites(CALL) == ["forward"]
    assert new_suites(CALL, differentiate=True) == ["backward"]
    assert new_suites(sequence_cases.CacheCase("append", 1, (50,), appended=1)) == ["append", "sequences"]
    assert new_suites(cases.Case("mask", 40, 70, mask=("bool", "qk"))) == ["masks"]
    assert new_suites(sparse_cases.SparseCase("sparse", 128, 256)) == ["sparse"]
    assert new_suites(int8_cases.Int8Case("int8", 128, 256)) == ["int8"]
    assert new_suites(int8_cases.SparseInt8Case("both", 128, 256)) == ["sparse int8"]
    assert {key[-2] for key in self_check.settled} == set(SUITES)


@needs_gpu
def test_gpu_check_waits_for_the_end_of_a_capture(checks):
    tensors, _ = CALL.inputs(torch.float16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_func(*tensors)
    graph.replay()
    assert not checks
    assert torch.equal(flash_attn_func(*tensors), out)
    assert len(checks) == 1


@needs_gpu
def test_gpu_check_is_turned_off_by_the_variable(checks, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    flash_attn_func(*CALL.inputs(torch.float16, "cuda")[0])
    assert not checks


@needs_gpu
def test_gpu_mismatch_stops_the_call(monkeypatch):
    monkeypatch.setitem(self_check._LIMITS, torch.float16, 0.0)
    tensors, _ = CALL.inputs(torch.float16, "cuda")
    with kernels_run() as ran, pytest.raises(RuntimeError, match="self-check on cuda:0") as caught:
        flash_attn_func(*tensors)
    assert torch.cuda.get_device_name(0) in str(caught.value)
    assert not ran


@needs_gpu
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("size", [128, 512])
def test_gpu_check_reaches_the_kernels_that_calls_do(size, dtype, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")

    def counted(q, k, v, options, _choose):
        return forward(q, k, v, options, choices.choose)

    with kernels_run() as checked:
        self_check.check(counted, forward, torch.device("cuda", 0), dtype, size, size)
    with kernels_run() as used:
        for case in (
            cases.Case("plain", 300, 300, size),
            cases.Case("key-mask", 300, 300, size, mask=("bool", "k")),
            cases.Case("general", 300, 300, size, softcap=5.0),
            cases.Case("decode", 1, 5000, size),
            cases.Case("masked-decode", 1, 5000, size, mask=("bool", "k")),
        ):
            tensors, options = case.inputs(dtype, "cuda")
            flash_attn_func(*tensors, **options)
    assert set(checked) == set(used)

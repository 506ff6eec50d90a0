"""The tests that test_tuning.py runs in a process of their own.

The kernels are the real ones, on the simulator, and the classes are shrunk to suit it. The CPU stands in for torch's
own GPU kernels, and a table for the clock.
"""

import re
import shutil
import types
from unittest import mock

import pytest
import torch
from simulator import build
from support import faked_machine
from support.common import kernels_run
from support.routes import routed
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_rocm import flash_attn_func, flash_attn_with_kvcache, int8_attn_func
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.bench import checks, measure, workloads
from flash_attn_rocm._cli.doctor import probes, text
from flash_attn_rocm._cli.tune import contest, run
from flash_attn_rocm._machine import build_info
from flash_attn_rocm._native import devices, extension
from flash_attn_rocm._native.extension import native
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import choices, classes, self_check, store
from flash_attn_rocm._selection import probes as _probes
from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations import host, routing, sdpa, torch_backends
from flash_attn_rocm.integrations.comfyui import attention as comfyui

RADEON, CDNA, UNBUILT = range(3)
SMALL, DECODE, TRAINING = "small fp16 d64", "decode fp16 d64", "training fp16 d64"
QUERIES, KEYS = 66, 17  # The least of a class. Up to 64 rows would go to a decode kernel.
SAMPLES = {
    SMALL: (classes.Sample(QUERIES, KEYS, heads=1), classes.Sample(QUERIES + 1, KEYS, heads=1)),
    DECODE: (classes.Sample(1, 20, heads=8, group=8),),
    TRAINING: (classes.Sample(QUERIES, QUERIES, heads=1),),
}
CLASSES = {
    x.name: x._replace(kind=x.kind._replace(samples=SAMPLES[x.name])) for x in classes.CLASSES if x.name in SAMPLES
}
torch_sdpa = torch.nn.functional.scaled_dot_product_attention


def on_cpu(function):
    def move(x):
        return x.cpu() if torch.is_tensor(x) else tuple(map(move, x)) if isinstance(x, tuple) else x

    return lambda *arguments, **options: function(*map(move, arguments), **options)


class OutputCheckOnCpu(checks.OutputCheck):
    def __init__(self, *arguments):
        on_cpu(super().__init__)(*arguments)

    def __call__(self, out):
        return super().__call__(out.cpu())

    def is_in_8_bits(self, out):
        return super().is_in_8_bits(out.cpu())


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    devices.CODE_OBJECTS = tmp_path_factory.mktemp("code_objects")
    for target in ("gfx1201", "gfx942"):
        faked_machine.install(devices.CODE_OBJECTS, target)
    for source in ("forward_t1", "forward_t2", "backward", "backward_t1", "int8"):
        shutil.copy(build.code_object(build.Host(), "gfx1201", source, "fp16", 64), devices.CODE_OBJECTS / "gfx1201")
    return faked_machine.boot("gfx1201", "gfx942", "gfx1151")


@pytest.fixture(autouse=True)
def world(machine, monkeypatch, tmp_path):
    """What a test may change: the clock, and how SDPA behaves."""
    world = types.SimpleNamespace(hip=machine.hip, machine=machine, folder=tmp_path / "tuned é", sdpa_calls=[])
    world.seconds = {"default": 1.0, "t1": 0.8, "t2": 0.9, "sdpa": 2.0, "int8": 1.5}
    world.backend, world.sdpa_gain, world.digest = SDPBackend.FLASH_ATTENTION, 1.0, "first"

    def fake_sdpa(q, *arguments, **options):
        world.sdpa_calls.append(q.shape)
        return (on_cpu(torch_sdpa)(q, *arguments, **options) * world.sdpa_gain).to(q.device)

    def fake_grad(out, inputs, gradient):
        """Autograd's engine wants a real GPU."""
        if "Attention" in out.grad_fn.name():
            with torch.no_grad():
                return out.grad_fn.apply(gradient, None)[:3]
        leaves = [x.detach().cpu().requires_grad_() for x in inputs]
        torch_sdpa(*(x.transpose(1, 2) for x in leaves)).transpose(1, 2).backward(gradient.cpu())
        return [x.grad for x in leaves]

    def fake_choice(*_, **__):
        return (world.backend if torch.backends.cuda.flash_sdp_enabled() else SDPBackend.MATH).value

    def fake_timer(_stopwatch, call):
        with kernels_run() as ran:
            call()
        tilings = re.findall(r"_(t\d)_", " ".join([name for name in ran if "backward" in name] or ran))
        kinds = tilings or ["int8" if "int8" in name else "default" for name in ran] or ["sdpa"]
        return lambda: world.seconds[kinds[-1]]

    monkeypatch.setattr(workloads.Workload, "inputs_on", lambda w, device: w.inputs(w.dtype, device))
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.randn(x.shape).to(x))
    monkeypatch.setattr(contest, "OutputCheck", OutputCheckOnCpu)
    monkeypatch.setattr(contest, "GradientCheck", lambda *x: on_cpu(on_cpu(checks.GradientCheck)(*x)))
    monkeypatch.setattr(measure, "FLUSH_BYTES", 4)
    monkeypatch.setattr(measure.Stopwatch, "eager_timer", fake_timer)
    for module in (torch_backends, sdpa):
        monkeypatch.setattr(module, "torch_sdpa", fake_sdpa)
    monkeypatch.setattr(torch.autograd, "grad", fake_grad)
    monkeypatch.setattr(private, "choose_sdpa_backend", fake_choice)
    monkeypatch.setattr(torch_backends, "can_use_flash_attention", lambda call: True)
    monkeypatch.setattr(build_info, "digest", lambda target: world.digest)
    for name, value in {"_LEAST_QUERIES": QUERIES, "_LONG_TOKENS": 100, "_FEW_KEYS": KEYS - 1}.items():
        monkeypatch.setattr(classes, name, value)
    for name in ("_LEAST_FILL", "_LONG_FILL"):
        monkeypatch.setattr(classes, name, 1)
    monkeypatch.setattr(classes, "CLASSES", (CLASSES[SMALL],))
    for name, suite in _probes.SUITES.items():  # The whole suites are tested elsewhere.
        monkeypatch.setitem(
            _probes.SUITES, name, suite._replace(probes=(_probes.Probe("plain", QUERIES, KEYS, heads=1),))
        )
    monkeypatch.setenv(store.VARIABLE, str(world.folder))
    machine.capturing.clear()
    restart()
    return world


def restart():
    """Forget all that a new process would not know."""
    for cache in (availability.problems, torch_backends._launches, routing._counts, self_check.settled):
        cache.clear()
    for function in (choices.on_gpu, choices._stored, routing._int8_works, torch_backends._backend_for):
        function.cache_clear()


@pytest.fixture
def tune(capsys):
    def tune(*arguments, status=0):
        assert main(["tune", *arguments]) == status
        restart()
        return capsys.readouterr().out

    return tune


def file_of(index=RADEON):
    return store.path_for(choices.key_of(index)), choices.key_of(index)


def stored():
    return {name: (choice.tiling, choice.winner) for name, choice in store.read(*file_of()).classes.items()}


def plant(name=SMALL, index=RADEON, **fields):
    store.make_room(*file_of(index))
    store.save(*file_of(index), {name: store.Choice(**{"torch": str(torch.__version__)} | fields)})


def tensors(queries=QUERIES + 3, keys=KEYS + 5, heads=1, index=RADEON):
    torch.manual_seed(0)
    return [torch.randn(1, n, heads, 64).half().to(f"cuda:{index}") for n in (queries, keys, keys)]


def tilings_run(function, *arguments, **options):
    """Return the sources of the kernels that ran, like forward_t1."""
    with kernels_run() as ran:
        function(*arguments, **options)
    return {re.search(r"/([a-z8]+(_t\d)?)_", name)[1] for name in ran}


def attend_by_names(q, k, v, fallback, fallback_is_sdpa=True, **options):
    return routing.attend(q, k, v, Options(**options), fallback=fallback, fallback_is_sdpa=fallback_is_sdpa)


def route(q, k, v, attend=attend_by_names, **options):
    """Check an integration's result, and return the reasons for which it was handed over."""
    exact = torch_sdpa(*(x.cpu().transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    with routed() as (ran, handed_over):
        out = attend(q, k, v, **{"fallback": lambda: exact} | options)
    assert bool(ran) != bool(handed_over)
    if options.keys() <= {"fallback", "fallback_is_sdpa"}:
        torch.testing.assert_close(out.cpu(), exact, rtol=0, atol=2**-8)
    return set(handed_over)


# ---- The command ----


def test_from_untuned_to_tuned_and_back(world, tune, monkeypatch):
    def diagnosis():
        return " ".join(text._tuning_lines("cuda:0", probes.tuning("cuda:0")))

    def both_passes():
        q, k, v = tensors(keys=QUERIES)
        torch.autograd.grad(flash_attn_func(q.requires_grad_(), k, v), q, q.detach())

    monkeypatch.setattr(classes, "CLASSES", tuple(CLASSES.values()))
    assert tilings_run(both_passes) == {"forward", "backward"}
    assert "Not tuned" in tune("--show")
    assert re.search("not tuned.*flash_attn_rocm tune --device cuda:0", diagnosis())
    assert not world.folder.exists()

    world.seconds["t2"] = 0.5
    monkeypatch.setattr(contest, "decide", decide := mock.Mock(wraps=contest.decide))
    printed = tune("--device", "CUDA:0")
    assert set(decide.call_args.args[0]) == {0, 1, contest.SDPA}  # The backward pass has no tiling 2 to time.
    assert stored() == {SMALL: (2, "ours"), DECODE: (2, "ours"), TRAINING: (1, "ours")}
    assert re.search(rf"estimates.*\| {SMALL} +\| +tiling 2 \| +2.00 \| +4.00 \|.*3 of 3 classes", printed, re.DOTALL)
    assert tune("--show") == printed
    assert re.fullmatch(r"3 classes, tuned on [\d-]{10}", diagnosis())
    assert tilings_run(both_passes) == {"forward_t2", "backward_t1"}

    tune("--reset")
    assert tilings_run(both_passes) == {"forward", "backward"}
    assert not any(world.folder.iterdir())


def dropping(world, source):
    """In the block, those kernels write nothing."""
    return world.hip.launches(lambda launch: 0 if source in launch.kernel else launch.blocks)


@pytest.mark.parametrize(("check", "reason"), [("1", "wrong answers in plain"), ("0", "wrong result")])
def test_a_wrong_tiling_never_wins(world, tune, monkeypatch, check, reason):
    monkeypatch.setenv(self_check.VARIABLE, check)
    with dropping(world, "forward_t1"):
        assert f"{SMALL}: tiling 1 left out: {reason}" in tune(status=1)
    assert stored() == {SMALL: (2, "ours")}


@pytest.mark.parametrize(("seconds", "source"), [(0.5, "int8"), (0.79, "forward_t1")])
def test_a_call_that_asks_for_8_bits_gets_the_faster_kernel(world, tune, seconds, source):
    world.seconds["int8"] = seconds
    assert tilings_run(int8_attn_func, *tensors()) == {"forward"}  # By the core's estimate.
    assert f"{0.8 / seconds:.2f}" in tune()
    assert tilings_run(int8_attn_func, *tensors()) == {source}
    assert tilings_run(flash_attn_func, *tensors()) == tilings_run(route, *tensors()) == {"forward_t1"}


def test_a_wrong_8_bit_kernel_never_wins(world, tune):
    world.seconds["int8"] = 0.5
    with dropping(world, "int8_plain"):
        assert f"{SMALL}: the 8-bit kernel left out: wrong result" in tune(status=1)
    assert tilings_run(int8_attn_func, *tensors()) == {"forward_t1"}


def test_an_answer_left_in_reused_memory_does_not_pass(world, tune, monkeypatch):
    """As with torch's allocator, each candidate gets the output of the one before."""
    monkeypatch.setenv(self_check.VARIABLE, "0")
    outputs = {}

    def reuse(tensor):
        fresh = torch.empty_like(tensor)
        return outputs.setdefault(tensor.shape, fresh) if tensor.is_cuda else fresh

    native.bind(types.SimpleNamespace(**vars(extension._objects_to_bind()) | {"empty_like": reuse}))
    try:
        with dropping(world, "forward_t1"):
            assert "tiling 1 left out: wrong result" in tune(status=1)
    finally:
        native.bind(extension._objects_to_bind())
    assert outputs


def test_sdpa_wins_only_if_it_is_right_and_fused(world, tune):
    world.seconds["sdpa"] = 0.4
    assert "SDPA, flash" in tune()
    assert stored() == {SMALL: (1, "flash")}
    world.sdpa_gain = 1.05
    assert f"{SMALL}: SDPA left out: wrong result" in tune()
    assert stored() == {SMALL: (1, "ours")}
    world.backend = SDPBackend.MATH
    world.sdpa_calls.clear()
    assert "SDPA was not timed" in tune()
    assert (stored(), world.sdpa_calls) == ({SMALL: (1, None)}, [])


@pytest.mark.parametrize(
    ("failure", "status", "note"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (torch.OutOfMemoryError(), 0, f"{DECODE}: skipped, out of memory"),
        (RuntimeError("HIP error: an illegal memory access"), 1, "tuning stopped: HIP error: an illegal"),
    ],
    ids=["ctrl-c", "memory", "fault"],
)
def test_a_run_that_is_cut_short_loses_nothing(world, tune, monkeypatch, failure, status, note):
    plant(DECODE, tiling=2)
    monkeypatch.setattr(classes, "CLASSES", (CLASSES[DECODE], CLASSES[SMALL]))  # The untuned one must come first.
    monkeypatch.setattr(workloads.Workload, "draw_options", mock.Mock(side_effect=[{}, {}, failure]))
    assert note in tune(status=status)
    assert stored() == {DECODE: (2, None), SMALL: (1, "ours")}


def test_a_slow_gpu_stops_in_time_and_goes_on_later(tune, monkeypatch):
    monkeypatch.setattr(classes, "CLASSES", (CLASSES[DECODE], CLASSES[SMALL]))
    for expected in ({DECODE}, {DECODE, SMALL}):
        monkeypatch.setattr(run, "time", mock.Mock(**{"monotonic.side_effect": [0, 0, 101]}))
        assert "Time ran out with 1 classes left" in tune()
        assert set(stored()) == expected


def test_a_damaged_file_gets_one_notice_and_is_kept(world, tune, caplog):
    plant(tiling=2)
    file_of()[0].write_text("{")
    assert tilings_run(flash_attn_func, *tensors()) == tilings_run(route, *tensors()) == {"forward"}
    assert [f"ignores {file_of()[0]}: it is damaged" in message for message in caplog.messages] == [True]
    assert "is ignored: it is damaged" in probes.tuning("cuda:0")["note"]
    assert "is kept as" in tune()
    assert stored() == {SMALL: (1, "ours")}
    assert [path.read_text() for path in world.folder.glob("*.ignored-1")] == ["{"]


@pytest.mark.parametrize(
    ("device", "folder", "message"),
    [
        (UNBUILT, "", "cuda:2 cannot be tuned: .*no kernels"),
        (7, "", "sees only cuda:0, cuda:1, cuda:2"),
        ("cpu", "", "it must be a GPU"),
        (0, "off", "turned off"),
        (0, f"{__file__}/folder", "Cannot write to .*Not a directory"),
    ],
)
def test_refusals(monkeypatch, capsys, device, folder, message):
    if folder:
        monkeypatch.setenv(store.VARIABLE, folder)
    with pytest.raises(SystemExit) as refusal:
        main(["tune", "--device", str(device)])
    assert re.search(message, f"{refusal.value} {capsys.readouterr().err}")


def test_the_largest_gpu_is_the_default(world, tune):
    world.hip.plug_in(CDNA, "gfx942", 304)
    try:
        assert "(cuda:1, gfx942)" in tune("--show")
    finally:
        world.hip.plug_in(CDNA, "gfx942", 32)


def test_a_full_gpu(monkeypatch):
    monkeypatch.setattr(availability, "_launch", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(SystemExit, match="cuda:0 cannot be tuned: it is out of memory"):
        main(["tune"])


# ---- Calls ----


def test_only_members_of_the_class_get_its_tiling(world, monkeypatch):
    plant(tiling=1)
    assert tilings_run(flash_attn_func, *tensors()) == {"forward_t1"}
    assert tilings_run(flash_attn_func, *tensors(keys=KEYS - 1)) == {"forward"}
    assert tilings_run(flash_attn_func, *tensors(), window_size=(9, 9)) == {"forward"}
    assert tilings_run(flash_attn_func, *tensors(index=CDNA)) == {"forward"}
    world.digest = "second"
    restart()
    assert tilings_run(flash_attn_func, *tensors()) == {"forward"}
    world.digest = "first"
    monkeypatch.setenv(store.VARIABLE, "off")
    restart()
    assert tilings_run(flash_attn_func, *tensors()) == {"forward"}


def test_a_tiling_that_splits_further_gets_its_workspace(world, monkeypatch):
    monkeypatch.setenv(self_check.VARIABLE, "0")
    plant("long fp16 d64", tiling=1)
    with dropping(world, "forward"):
        assert tilings_run(flash_attn_func, *tensors(512, 16384)) == {"forward_t1"}


def test_decoding_gets_its_tiling():
    plant(DECODE, tiling=2)
    q, k, v = tensors(1, 300, 8)
    assert tilings_run(route, q, k, v) == {"forward_t2"}
    assert tilings_run(flash_attn_with_kvcache, q, k, v, cache_seqlens=20) == {"forward_t2"}
    assert tilings_run(flash_attn_with_kvcache, q, k, v, cache_seqlens=20, num_splits=1) == {"forward"}


def test_the_guard_checks_a_tiling_once_and_not_in_a_capture(world):
    def checked():
        with world.hip.launches() as launches:
            assert tilings_run(flash_attn_func, *tensors()) == {"forward_t1"}
        return ["_t1_" in launch.kernel for launch in launches[:-1]]

    plant(tiling=1)
    world.machine.capturing.add(RADEON)
    assert checked() == []
    world.machine.capturing.clear()
    assert [checked(), checked()] == [[False, True], []]


def test_a_tiling_that_has_gone_wrong_gives_way_to_the_default(world, caplog):
    plant(tiling=1)
    with dropping(world, "forward_t1"):
        assert tilings_run(route, *tensors()) == tilings_run(route, *tensors()) == {"forward"}
    assert [f"tuned kernel for {SMALL} calls: wrong answers" in message for message in caplog.messages] == [True]


# ---- The integrations ----


def test_a_class_that_sdpa_won_goes_there_counted_and_said_once(caplog):
    plant(tiling=1, winner="flash")
    assert route(*tensors(), fallback=pytest.fail) == route(*tensors(heads=2)) == {"tuning"}
    assert routing.fallback_calls() == {"tuning": 2}
    assert ["SDPA was timed as faster" in message for message in caplog.messages] == [True]
    assert tilings_run(flash_attn_func, *tensors()) == {"forward_t1"}


def test_calls_unlike_those_that_sdpa_won_stay(monkeypatch):
    plant(winner="flash")
    plant("padding fp16 d64", winner="flash")
    q, k, v = tensors(heads=2)
    padding = torch.zeros(k.shape[1]).to(q.device)
    assert route(q, k, v, attn_mask=padding.cpu().half().to(q.device)) == {"tuning"}
    for options in ({"attn_mask": padding}, {"fallback_is_sdpa": False}, {"softcap": 9.0}, {"window_size": (9, 9)}):
        assert not route(q, k, v, **options)
    assert not route(*tensors(keys=KEYS - 1))
    assert not route(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
    assert not route(q, k.mT.contiguous().mT, v)
    monkeypatch.setattr(routing, "_MOST_SDPA_FLOPS", 100)
    assert not route(q, k, v)


def test_a_host_that_asks_for_8_bits_gets_the_fastest_of_all(world, monkeypatch, caplog):
    def sources(**fields):
        plant(**fields)
        restart()
        q, k, v = tensors()
        return tilings_run(sdpa.scaled_dot_product_attention, *(x.transpose(1, 2) for x in (q, k, v)))

    monkeypatch.setattr(host, "policy", host.Policy(int8=True))
    monkeypatch.setattr(routing, "FEWEST_INT8_TOKENS", KEYS)
    assert sources(int8=True, int8_speedup=1.5, winner="flash", sdpa_ratio=0.8) == {"int8"}
    assert sources(int8=True, int8_speedup=1.1, winner="flash", sdpa_ratio=0.8) == set()
    assert sources(int8=False, tiling=1) == {"forward_t1"}
    monkeypatch.setitem(_probes.SUITES, "int8", _probes.SUITES["int8"]._replace(probes=_probes.INT8_PROBES[:1]))
    with dropping(world, "int8_plain"):
        assert sources(int8=True) == {"forward"}
    assert "stays exact, since its 8-bit kernel failed" in caplog.messages[-1]


def test_sdpa_gets_nothing_unless_the_kernel_that_won_would_run(world):
    plant(winner="flash")
    with sdpa_kernel(SDPBackend.MATH):
        assert not route(*tensors())
    assert route(*tensors()) == {"tuning"}
    for world.backend in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION):  # The first as without AOTriton's variable.
        restart()
        assert not route(*tensors())
    plant(tiling=1, winner="efficient", torch="2.0.0")
    restart()
    assert tilings_run(route, *tensors()) == {"forward_t1"}


def test_sdpa_gets_four_dimensions_whatever_the_caller_had(world):
    """On three it would take its math back end."""
    plant(winner="flash")
    q, k, v = (x[:, :, 0] for x in tensors())
    torch.testing.assert_close(
        sdpa.scaled_dot_product_attention(q, k, v).cpu(), on_cpu(torch_sdpa)(q, k, v), rtol=0, atol=2**-8
    )
    assert world.sdpa_calls == [(1, 1, *q.shape[1:])]


@pytest.mark.parametrize(
    ("original", "reasons"),
    [("attention_pytorch", {"tuning"}), ("attention_flash", {"tuning"}), ("attention_sub_quad", set())],
)
def test_comfyui_keeps_away_from_sdpa_where_it_does_so_itself(original, reasons):
    def attend(q, k, v, fallback):
        function = mock.Mock(__name__=original, side_effect=AssertionError)
        return comfyui.ModelOverride(None)(function, *(x.flatten(2) for x in (q, k, v)), 2).view(q.shape)

    plant(winner="flash")
    assert route(*tensors(heads=2), attend=attend) == reasons


@pytest.mark.parametrize(("winner", "reasons"), [("ours", set()), ("flash", {"tuning"}), (None, {"cdna"})])
def test_on_cdna_a_measurement_overrides_the_rule(winner, reasons):
    plant(index=CDNA, winner=winner)
    assert route(*tensors(index=CDNA)) == reasons
    assert route(*tensors(keys=KEYS - 1, index=CDNA)) == {"cdna"}


def test_compiled_code_follows_the_class_of_each_length(monkeypatch):
    """The faked GPUs have none of what the compiler asks of a real one, so only its tracer runs."""

    def backend(graph, _):
        sdpa_won = not any("flash_attn_rocm" in str(node.target) for node in graph.graph.nodes)
        return (lambda *_: ["sdpa"]) if sdpa_won else graph.forward

    plant("long fp16 d64", winner="flash")
    plant(tiling=1)
    monkeypatch.setattr(torch_backends, "torch_sdpa", torch_sdpa)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    attend = torch.compile(
        lambda *x: routing.attend(*x, Options(), fallback=None), backend=backend, fullgraph=True, dynamic=True
    )
    assert attend(*tensors(100, 110, 2)) == attend(*tensors(120, 130, 2)) == "sdpa"
    assert tilings_run(attend, *tensors(heads=2)) == {"forward_t1"}
    assert routing.fallback_calls() == {"tuning": 1}

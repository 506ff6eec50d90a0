"""The benchmark's checks and report, on shapes too small to say anything about speed."""

import functools
import itertools
import re
import sys
import types
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import flash_attn_rocm
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.bench import chart, measure, rivals
from flash_attn_rocm._cli.bench import run as benchmark
from flash_attn_rocm._cli.bench.contenders import OURS, SHARED
from flash_attn_rocm._cli.bench.report import FASTEST, Outcome, Result, ratios_by_group
from flash_attn_rocm._cli.bench.workloads import BF16, FP16, FP32, MASKS, WORKLOADS, Workload
from flash_attn_rocm._compat import sageattention
from flash_attn_rocm._machine import gpus
from flash_attn_rocm._machine.advice import Gpu

TINY = (
    Workload("tiny-causal", 70, 70, 40, 2, 4, 2, group="causal", dtype=BF16, causal=True),
    Workload("tiny-decode", 1, 90, 64, 1, 4, 4, group="decode", dtype=FP16),
    Workload("tiny-padding", 30, 90, 64, 1, 2, 2, group="masked", dtype=FP16, mask=MASKS["padding"]),
    Workload("tiny-bias", 30, 90, 64, 1, 2, 2, group="masked", dtype=FP32, mask=MASKS["bias"]),
)
BEYOND_FORWARD = (
    Workload("tiny-backward", 150, 150, 40, 2, 4, 2, group="backward", dtype=BF16, causal=True, backward=True),
    Workload("tiny-varlen", 50, 50, 32, 2, 4, 2, group="varlen", dtype=FP16, causal=True, lengths=(7, 70, 23)),
    Workload("tiny-paged", 1, 96, 32, 2, 4, 2, group="paged", dtype=BF16, page_size=16),
)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        assert main(["bench", "--device", "CPU", "--rounds", "1", *arguments]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(benchmark, "WORKLOADS", TINY)
    return run


def test_the_report(run):
    report = run()
    assert report.count("- our kernels: cpu/") == len(TINY)
    assert len(re.findall(r"\| flash_attn_rocm +\| +[\d.]+ \| +[\d.]+ \|", report)) == len(TINY)
    assert re.search(rf"\| all forward .*\| +[\d.]+ \([\d.]+, {len(TINY)}\) \|", report)
    host_times = report.partition("### Host time of one eager call")[2].partition("###")[0]
    assert len(re.findall(r"^\| \w[^|]*(\| +[\d.]+ ){3}\|$", host_times, re.MULTILINE)) == 8
    tables = [block.splitlines() for block in report.split("\n\n") if block.startswith("|")]
    assert len(tables) == len(TINY) + 2
    for lines in tables:
        assert re.fullmatch(r"(\| -+:? )+\|", lines[1])
        assert len({line.count("|") for line in lines}) == 1


def test_the_chart_shows_the_summary_and_the_hardware(run, tmp_path):
    report = run("decode", "--chart", str(tmp_path / "chart.SVG"))
    words = " | ".join(filter(str.strip, ElementTree.parse(tmp_path / "chart.SVG").getroot().itertext()))
    assert report.splitlines()[0].removeprefix("## ") in words
    assert "decode | " + re.search(r"\| decode +\| +([\d.]+) ", report)[1] in words
    for name in ("chart.png", "nowhere/chart.svg"):
        with pytest.raises(SystemExit, match="2"):
            run("--chart", str(tmp_path / name))


def test_each_loop_has_its_own_ratios():
    seconds = {OURS: 1, "ours-no-mask": 0.5, SHARED: 2, "ours-no-mask-shared-loop": 3, "sdpa-a": 8, "sdpa-b": 4}
    outcome = Outcome(TINY[2], {name: Result(value, 0) for name, value in seconds.items()})
    ratios = ratios_by_group([outcome])
    assert ratios["masked"] == {"ours-no-mask": [0.5], "sdpa-a": [8], "sdpa-b": [4], FASTEST: [4]}
    assert ratios["masked, shared loop"] == {"ours-no-mask": [1.5], "sdpa-a": [4], "sdpa-b": [2], FASTEST: [2]}


def test_a_bar_runs_from_one_to_its_ratio():
    ratios = {"a": {"sdpa-flash": [2.0, 8.0], "sdpa-cudnn": [0.5]}, "b": {"ours-dense": [1.0]}}
    *_, faster, slower = ElementTree.fromstring(chart.draw(ratios, "<R&D>", "1.0")).findall("{*}rect")
    (one, two_octaves), (half, one_octave) = ([float(bar.get(x)) for x in ("x", "width")] for bar in (faster, slower))
    assert (half + one_octave, 2 * one_octave) == (one, two_octaves)


def test_choosing_workloads(run):
    assert re.findall(r"^### (tiny-\w+)", run("*-BIAS,decode"), re.MULTILINE) == ["tiny-decode", "tiny-bias"]
    with pytest.raises(SystemExit, match="2"):
        run("no-such-shape")


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        ("SDXL", "sdxl-self-64 sdxl-self-32 sdxl-cross"),
        ("flux-1024", "flux-1024"),
        ("vae,sd15-self-1", "sd15-self-16 vae-1024 vae-1024-fp32"),
        ("maske", "flux-1024-padding flux-1024-bias"),
    ],
)
def test_a_word_is_a_whole_name_or_else_a_beginning(monkeypatch, typed, chosen):
    monkeypatch.setattr(benchmark, "_run_all", lambda _, found, __: sys.exit(" ".join(x.name for x in found)))
    with pytest.raises(SystemExit, match=f"^{chosen}$"):
        main(["bench", typed, "--device", "cpu", "--max-gflop", "inf"])


def test_nearby_shapes_take_the_place_of_the_list(run, monkeypatch):
    monkeypatch.setattr(benchmark, "NEARBY_WORKLOADS", BEYOND_FORWARD)
    assert re.findall(r"^### (tiny-\w+)", run("--nearby", "*d*"), re.MULTILINE) == ["tiny-backward", "tiny-paged"]


def test_backward_packed_and_paged_calls_stand_beside_their_rivals(run, monkeypatch):
    monkeypatch.setattr(benchmark, "WORKLOADS", BEYOND_FORWARD)
    _, *sections, _host_times, summary = run().split("### ")
    assert [re.findall(r"^\| ([\w-]+) +\| +\d", section, re.MULTILINE) for section in sections] == [
        ["flash_attn_rocm", "sdpa-flash", "sdpa-math"],
        ["flash_attn_rocm", "ours-dense"],
        ["flash_attn_rocm", "ours-contiguous", "ours-unpaged-cache"],
    ]
    assert "cpu/backward" in sections[0]
    assert re.search(r"\| backward +\| +[\d.]+ \(", summary)


def test_packed_workloads_match_their_dense_batches():
    for workload in (workload for workload in WORKLOADS if workload.group == "varlen"):
        assert sum(workload.lengths) == workload.batch * workload.queries
        assert workload.flops == pytest.approx(workload.as_dense().flops, rel=0.01)
        assert max(workload.lengths) > 10 * min(workload.lengths)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("flash_attn_func", "tiny-causal"),
        ("flash_attn_varlen_func", "tiny-varlen"),
        ("flash_attn_with_kvcache", "tiny-paged"),
    ],
)
def test_a_wrong_result_is_never_timed(run, monkeypatch, capsys, function, name):
    real = getattr(flash_attn_rocm, function)
    monkeypatch.setattr(benchmark, "WORKLOADS", TINY + BEYOND_FORWARD)
    monkeypatch.setattr(flash_attn_rocm, function, lambda *inputs, **options: real(*inputs, **options) * 1.05)
    with pytest.raises(SystemExit, match=f"flash_attn_rocm gave a wrong result in: {name}"):
        run(name)
    assert "| flash_attn_rocm" not in capsys.readouterr().out


@pytest.mark.parametrize("spoiled", range(3), ids=["dq", "dk", "dv"])
def test_one_wrong_row_of_a_gradient_is_found(run, monkeypatch, spoiled):
    real = flash_attn_rocm.flash_attn_func

    def attention(*inputs, **options):
        inputs[spoiled].register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([100]), 0))
        return real(*inputs, **options)

    monkeypatch.setattr(benchmark, "WORKLOADS", BEYOND_FORWARD)
    monkeypatch.setattr(flash_attn_rocm, "flash_attn_func", attention)
    with pytest.raises(SystemExit, match="wrong result in: tiny-backward"):
        run("backward")


def test_a_rival_that_fails_is_left_out(run, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", mock.Mock(side_effect=OSError("broken")))
    assert re.search(r"\| flash_attn_rocm .*- sdpa-flash: broken", run("causal"), re.DOTALL)


@pytest.fixture
def install(monkeypatch):
    """Return a function that puts packages in place for one run."""
    monkeypatch.setattr(rivals, "_installed", functools.cache(rivals._installed.__wrapped__))

    def install(package, **functions):
        monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(**functions))

    return install


def attend_roughly(q, k, v, mask, noise):
    """Head-major, with a relative error of `noise`."""
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    return out * (1 + noise * torch.randn_like(out).sign())


def fake_kitchen(spoil=lambda out: out):
    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        return spoil(attend_roughly(q, k, v, attn_mask, 0.015))

    return int8_attention


def fake_sage_1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    if smooth_k:
        k.zero_()
    assert tensor_layout == "NHD"
    return attend_roughly(*(x.transpose(1, 2) for x in (q, k, v)), None, 0.04).transpose(1, 2)


def errors_in(section):
    rows = [[cell.strip() for cell in line.split("|")] for line in section.splitlines() if line.startswith("|")]
    return {row[1]: float(row[5]) for row in rows[2:] if row[5]}


def test_comfyuis_rivals_race_with_their_errors(run, install, monkeypatch):
    diffusion = Workload("tiny-diffusion", 70, 50, 40, 2, 3, 3, group="diffusion", dtype=BF16)
    monkeypatch.setattr(benchmark, "WORKLOADS", (diffusion, TINY[3], TINY[0]))
    monkeypatch.setattr(rivals, "_SLICE_BYTES", 10_000)  # Several slices, and a shorter last one.
    install("comfy_kitchen", int8_attention=fake_kitchen())
    install("sageattention", sageattn=fake_sage_1)
    _, plain, masked, causal, *_, summary = run().split("### ")
    found = errors_in(plain)
    assert (found["comfy-kitchen"], found["sageattention"]) == pytest.approx((1.5, 4), rel=0.1)
    assert 0.1 < found["sliced"] < 0.3 > found[OURS] > 0.1  # The rounding of bf16.
    assert errors_in(masked)["comfy-kitchen"] == pytest.approx(1.5, rel=0.01)
    assert errors_in(masked)["sliced"] < 1e-3
    assert "- sageattention: not tried: it would ignore the mask" in masked
    assert not re.search("kitchen|sage|sliced", causal)
    assert re.search(r"comfy-kitchen \| +sageattention \| +sliced \|", summary)


def test_a_sageattention_that_names_the_mask_gets_it(run, install):
    install(
        "sageattention", sageattn=lambda *x, attn_mask, **rest: sageattention.sageattn(*x, attn_mask=attn_mask, **rest)
    )
    assert errors_in(run("tiny-bias").split("### ")[1])["sageattention"] < 1e-3


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (torch.zeros_like, r"wrong result \(error 100%\)"),
        (lambda out: out * 1.1, r"wrong result \(error (9\.|10)"),
        (lambda out: out.index_put([torch.tensor(0)] * 3, out[0, 0, 0] * 0.7), r"wrong result \(error [2-7]\."),
        (lambda out: out.index_fill(2, torch.tensor([2]), torch.nan), "wrong result"),
        (lambda out: out[..., :5], "The size of tensor"),
    ],
    ids=["zeros", "too rough", "one row", "nan outside the sample", "shape"],
)
def test_an_approximate_rivals_garbage_is_never_timed(run, install, spoil, note):
    install("comfy_kitchen", int8_attention=fake_kitchen(spoil))
    report = run("tiny-bias")
    assert re.search(f"- comfy-kitchen: {note}", report)
    assert "| comfy-kitchen" not in report


def test_our_stand_ins_are_no_rivals(run, install):
    install("sageattention", sageattn=sageattention.sageattn)
    install("flash_attn", flash_attn_func=flash_attn_rocm.flash_attn_func)
    install("aiter", flash_attn_func=lambda: None)
    assert "sageattention" not in run("masked")
    assert [name for name, _ in rivals.flash_attentions(False)] == ["aiter"]


def test_a_package_that_lacks_its_function_is_named_once(run, install):
    install("comfy_kitchen")
    assert run("masked").count("comfy_kitchen is installed but unusable") == 1


def test_other_rivals_leave_the_ratio_to_sdpa_alone():
    seconds = {OURS: 2, "sdpa-math": 8, "comfy-kitchen": 1, "sliced": 4}
    outcome = Outcome(TINY[2], {name: Result(value, 0) for name, value in seconds.items()})
    assert outcome.ratios() == {"sdpa-math": 4, FASTEST: 4, "comfy-kitchen": 0.5, "sliced": 2}


def test_the_chart_has_room_for_every_rival():
    names = list(chart._COLOURS)
    ratios = {"fused": {name: [2.0] for name in names}, "unfused": {"sdpa-math": [4.0], "sliced": [4.0]}}
    drawing = ElementTree.fromstring(chart.draw(ratios, "", ""))
    places = {text.text: (float(text.get("x")), float(text.get("y"))) for text in drawing.findall("{*}text")}
    assert len({places[name] for name in names}) == len(names)
    assert all(places[name][0] < int(drawing.get("width")) - 100 for name in names)
    assert [text.text for text in drawing.findall("{*}text")].count("2.00") == len(names) - 2


def test_a_failure_of_ours_ends_the_run_with_its_whole_message(run, monkeypatch):
    monkeypatch.setattr(flash_attn_rocm, "flash_attn_func", mock.Mock(side_effect=RuntimeError("no kernels\nRun pip")))
    with pytest.raises(SystemExit, match="no kernels\nRun pip"):
        run()


def test_a_shape_that_does_not_fit_is_skipped(run, monkeypatch):
    monkeypatch.setattr(Workload, "draw_options", mock.Mock(side_effect=[torch.OutOfMemoryError, {}]))
    report = run("causal", "decode")
    assert re.search("tiny-causal.*skipped: out of memory.*tiny-decode.*our kernels", report, re.DOTALL)


def fake_gpu_timer(monkeypatch, system, call_seconds, host_seconds=0.0, flush_seconds=1.0, errors=(0.0,)):
    """Return the timer of a call on a scripted GPU, whose readings are off by each of `errors` in turn."""
    clock, errors = {"host": 0.0, "gpu": 0.0}, itertools.cycle(errors)  # The GPU's is when it will have done all.

    def queue(seconds):
        clock["gpu"] = max(clock.values()) + seconds
        return clock["gpu"]

    def launch():
        clock["host"] += host_seconds
        queue(call_seconds)

    def event(**_):
        made = mock.Mock(record=lambda: setattr(made, "time", queue(0.0)), query=lambda: made.time <= clock["host"])
        made.synchronize = lambda: clock.update(host=made.time)
        made.elapsed_time = lambda end: 1000 * (end.time - made.time + next(errors))
        return made

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(measure, "sys", mock.Mock(platform=system))
    return measure._gpu_timer(launch, mock.Mock(sum=lambda: queue(flush_seconds)))


@pytest.mark.parametrize(("host_seconds", "measured"), [(0.5, 3.0), (11.5, 3.0), (100.0, 71.0)])
def test_a_slow_host_does_not_count_as_gpu_time(monkeypatch, host_seconds, measured):
    assert fake_gpu_timer(monkeypatch, "linux", 3.0, host_seconds)() == measured


@pytest.mark.parametrize("errors", [(-1.78e-3,), (-1.78e-3, 0.0, 1e-3), (0.0, 0.0, -1.0)], ids=str)
@pytest.mark.parametrize("seconds", [1e-5, 3e-4, 1.79e-3, 0.5])
def test_windows_event_clock_gives_no_false_time(monkeypatch, seconds, errors):
    timer = fake_gpu_timer(monkeypatch, "win32", seconds, host_seconds=2e-5, flush_seconds=5e-4, errors=errors)
    for _ in range(10):
        assert timer() == pytest.approx(seconds, rel=0.09)


def test_a_reading_of_nothing_is_taken_again_and_a_dead_clock_is_an_error(monkeypatch):
    assert fake_gpu_timer(monkeypatch, "linux", 1.0, errors=(-1.0, -3.0, 0.0))() == 1.0
    with pytest.raises(RuntimeError, match="the GPU's clock is unusable"):
        fake_gpu_timer(monkeypatch, "win32", 0.0)()


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        (None, "cuda:1"),
        ("cuda", "cuda:1"),
        ("0", "cuda:0"),
        ('"CUDA:2"', "cuda:2"),
        ("\u202ahip:0 ", "cuda:0"),
        ("'cpu'", "cpu"),
        ("cuda:3", None),
        ("radeon", None),
    ],
)
def test_the_device_is_the_largest_gpu_or_the_one_named(monkeypatch, typed, chosen):
    monkeypatch.setattr(gpus, "visible", lambda: [Gpu("", "", count) for count in (1, 48, 48)])
    monkeypatch.setattr(benchmark.report, "heading", lambda device, _: sys.exit(str(device)))
    with pytest.raises(SystemExit) as end:
        main(["bench", *(["--device", typed] if typed else [])])
    assert end.value.code == (chosen or 2)


def test_a_pasted_path_for_the_chart(run, tmp_path):
    run('"Decode"', "--chart", f'\u202a"{tmp_path / "my chart.svg"}"')
    assert (tmp_path / "my chart.svg").is_file()

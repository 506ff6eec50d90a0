"""The benchmark's groups `masks`, `sparse` and `int8`."""

import re
import sys
from dataclasses import replace

import pytest
import torch

import flash_attn_rocm
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.bench import report, workloads
from flash_attn_rocm._cli.bench import run as benchmark
from flash_attn_rocm._cli.bench.contenders import EXACT, OURS, SHARED
from flash_attn_rocm._cli.bench.report import Outcome, Result

CPU = torch.device("cpu")
LISTED = {workload.name: workload for workload in workloads.WORKLOADS}
MASKED = [replace(x, queries=600, keys=600, heads=2, head_size=16) for x in LISTED.values() if x.group == "masks"]
SHORT = workloads.video("sparse-short", (2, 8, 9), 2)
DENSE = workloads.Workload("dense", 70, 70, group="diffusion", dtype=torch.float16)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(listed, *arguments):
        monkeypatch.setattr(benchmark, "WORKLOADS", listed)
        assert main(["bench", "--device", "cpu", "--rounds", "1", *arguments]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(benchmark, "host_times", lambda *_: "")
    return run


def gains_in(output):
    """The cells of each row, by its first."""
    lines = output.partition("### Speed over our plain call")[2].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    return {row[0]: row[1:] for row in rows[2:]}


def test_each_mask_stands_beside_the_unmasked_call(run):
    output = run(MASKED)
    assert list(gains_in(output)) == [workload.name for workload in MASKED]
    assert all(0 < float(row[-1]) < 0.4 for row in gains_in(output).values())  # The rounding of bf16.
    assert ["| sdpa-flash" in section for section in output.split("### ")[1:7]] == [True] * 5 + [False]
    assert not re.search("wrong result|Geomean", output)


@pytest.mark.parametrize("workload", MASKED[1:], ids=str)
def test_a_mask_that_is_ignored_is_found(run, monkeypatch, workload):
    real = flash_attn_rocm.flash_attn_func
    monkeypatch.setattr(flash_attn_rocm, "flash_attn_func", lambda *inputs, **_: real(*inputs))
    with pytest.raises(SystemExit, match=f"wrong result in: {workload.name}"):
        run([workload])


def test_the_masks_keep_what_their_names_say():
    _, triangle, diagonal, padding, *_ = (x.inputs_on(CPU)[1].get("attn_mask") for x in MASKED)
    assert torch.equal(triangle[0, 0], torch.ones(600, 600, dtype=torch.bool).tril())
    assert torch.equal(diagonal[0, 0], torch.block_diag(*[torch.ones(150, 150, dtype=torch.bool)] * 4))
    assert padding.tolist() == [[[[True] * 300 + [False] * 300]]] * 2

    workload = LISTED["masks-blocks"]
    blocks = workload.draw_options(1, workload.dtype, CPU, workload.generator())["block_mask"]
    assert blocks.shape == (1, 12, 512, 512)
    assert float(blocks.float().mean()) == pytest.approx(0.15, abs=0.001)
    assert not torch.equal(blocks[0, 0], blocks[0, 1])


def test_synthetic_video_repeats_and_is_smooth_along_each_axis():
    workload = workloads.video("video", (16, 18, 20), 1)
    inputs, again = (workload.inputs_on(CPU)[0] for _ in range(2))
    assert all(map(torch.equal, inputs, again))
    q, k, _ = (x.float().view(16, 18, 20, -1) for x in inputs)
    for axis in range(3):
        near, far = (torch.cosine_similarity(q, k.roll(step, axis), -1).mean() for step in (1, 8))
        assert near > 0.5 > 0.3 > far


def test_sparse_attention_is_timed_with_its_error(run, monkeypatch):
    monkeypatch.setattr(benchmark, "contenders", lambda *x, real=benchmark.contenders: real(*x)[:2])  # No rivals.
    output = run([replace(workloads.video("sparse-long", (4, 32, 32), 1), head_size=64)])
    ((name, row),) = gains_in(output).items()
    assert name == "sparse-long (keep 0.15, approximate)"
    assert float(row[-1]) > 0.5
    assert re.search(r"\| flash_attn_rocm \(keep 0.15, approximate\).*\| ours-exact.*synthetic", output, re.DOTALL)


def test_a_call_that_ran_exact_says_so_and_enters_no_mean_or_chart(run, tmp_path):
    output = run([DENSE, SHORT], "--chart", str(tmp_path / "chart.svg"))
    assert list(gains_in(output)) == ["sparse-short (keep 0.15, ran exact)"]
    assert re.search(r"\| flash_attn_rocm \(keep 0.15, ran exact\).*\| ours-exact.*\| sdpa-flash", output, re.DOTALL)
    means = output.partition("### Geomean")[2].partition("###")[0]
    assert set(re.findall(r", (\d+)\)", means)) == {"1"}
    assert "sparse" not in means + (tmp_path / "chart.svg").read_text(encoding="utf-8")
    with pytest.raises(SystemExit, match="2"):
        run([SHORT], "--chart", str(tmp_path / "chart.svg"))


@pytest.mark.parametrize(
    "spoil", [lambda out: out * 0.7, lambda out: out.index_fill(1, torch.tensor([1]), torch.nan)], ids=["rough", "nan"]
)
def test_sparse_garbage_is_never_timed(run, monkeypatch, capsys, spoil):
    real = flash_attn_rocm.sparse_attn_func
    monkeypatch.setattr(flash_attn_rocm, "sparse_attn_func", lambda *x, **options: spoil(real(*x, **options)))
    with pytest.raises(SystemExit, match="wrong result in: sparse-short"):
        run([workloads.video("sparse-short", (6, 10, 10), 1)])  # Its second token is outside the sample.
    assert not gains_in(capsys.readouterr().out)


@pytest.mark.usefixtures("cpu_runs_8_bits")
def test_8_bits_are_timed_with_their_error_and_garbage_is_not(run, monkeypatch):
    workload = replace(LISTED["int8-flux-1024"], name="int8-small", key_heads=1, queries=512, keys=1024, heads=1)
    ((name, row),) = gains_in(run([workload])).items()
    assert name == "int8-small (8 bits)"
    assert 1 < float(row[-1]) < 1.6
    real = flash_attn_rocm.int8_attn_func
    monkeypatch.setattr(flash_attn_rocm, "int8_attn_func", lambda *x, **options: real(*x, **options) * 0.96)
    with pytest.raises(SystemExit, match="wrong result in: int8-small"):
        run([workload])


def test_each_loop_gains_over_its_own_exact_call():
    results = {
        OURS: Result(0.004, 0, 0.002, ["forward"]),
        EXACT: Result(0.005, 0),
        SHARED: Result(0.002, 0, 0.03, ["forward_sparse"]),
        f"{EXACT}-shared-loop": Result(0.009, 0),
    }
    assert gains_in(report.gains([Outcome(SHORT, results)])) == {
        "sparse-short (keep 0.15, ran exact)": ["1x2x144x128", "4.0000", "5.0000", "1.25", "0.2"],
        "sparse-short, shared loop (keep 0.15, approximate)": ["1x2x144x128", "2.0000", "9.0000", "4.50", "3"],
    }


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        ("sparse --max-gflop inf", "sparse-16k sparse-32k sparse-75k"),
        ("sparse --max-gflop 4000", "sparse-16k"),
        ("sparse masks-b", "masks-bias-small masks-blocks-small sparse-small"),
    ],
)
def test_small_shapes_stand_in_for_a_group_that_is_too_large(monkeypatch, arguments, chosen):
    monkeypatch.setattr(benchmark, "_run_all", lambda _, found, __: sys.exit(" ".join(x.name for x in found)))
    with pytest.raises(SystemExit, match=f"^{chosen}$"):
        main(["bench", *arguments.split(), "--device", "cpu"])

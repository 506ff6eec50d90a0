"""The classes, the rule that picks winners, and `tune` itself: without a GPU, on a faked ROCm and on a real GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.child_pytest import Child
from support.common import needs_gpu

from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.tune.contest import INT8, SDPA, decide, workload_for
from flash_attn_rocm._selection import classes, store

RX_7900_XTX = 48  # Multiprocessors.
RACING = Child(Path(__file__).parents[1] / "fake_rocm" / "racing_on_rocm.py")
ON_ROCM = Child(Path(__file__).parents[1] / "fake_rocm" / "tuning_on_rocm.py")


def class_of(batch, queries, keys, heads, size, key_heads=None, mask=None, causal=False, training=False, **more):
    options = {"dtype": more.get("dtype", torch.float16), "device": "meta"}
    q, k = (
        torch.empty(batch, queries, heads, size, **options),
        torch.empty(batch, keys, key_heads or heads, size, **options),
    )
    mask = None if mask is None else torch.empty(mask, **options)
    v = k[..., : more.get("value_size")]
    return classes.class_of_tensors(q, k, v, mask, causal, training, more.get("multiprocessors", RX_7900_XTX))


@pytest.mark.parametrize(
    ("expected", "sizes", "options"),
    [
        ("long fp16 d40", (2, 4096, 4096, 8, 40), {}),  # SD1.5.
        ("small fp16 d64", (2, 988, 988, 20, 64), {}),  # SDXL at 832 x 1216,
        ("cross fp16 d64", (2, 988, 77, 20, 64), {}),  # and its prompt.
        ("long bf16 d128", (1, 32760, 32760, 12, 128), {"dtype": torch.bfloat16}),  # Wan.
        ("small fp16 d128", (1, 4608, 4608, 24, 128), {"multiprocessors": 304}),  # Flux does not fill an MI300X.
        ("padding fp16 d128", (2, 4608, 4608, 24, 128), {"mask": (2, 1, 1, 4608)}),
        ("padding fp16 d128", (1, 4608, 4608, 24, 128), {"mask": (4608,)}),
        ("bias fp16 d128", (1, 4608, 4608, 24, 128), {"mask": (4608, 4608)}),
        ("vae fp32 d512", (1, 16384, 16384, 1, 512), {"dtype": torch.float32}),
        ("causal fp16 d128", (1, 2048, 2048, 32, 128, 8), {"causal": True}),
        ("decode fp16 d128", (1, 1, 2048, 32, 128, 8), {"causal": True}),
        ("training fp16 d64", (2, 4096, 4096, 10, 64), {"training": True}),
        ("causal-training fp16 d128", (1, 2048, 2048, 32, 128), {"training": True, "causal": True}),
        ("other 1024x512x512 fp16 d64", (64, 257, 257, 16, 64), {}),  # Short sequences.
        (None, (1, 1024, 1024, 2, 64), {}),  # A GPU that is mostly idle.
        (None, (2, 4096, 4, 10, 64), {}),  # An image prompt's four keys.
        (None, (1, 4608, 4608, 24, 128), {"value_size": 64}),
        ("other head-bias 32x8192x8192 fp16 d128", (1, 4608, 4608, 24, 128), {"mask": (24, 4608, 4608)}),
        (None, (1, 4608, 4608, 24, 128), {"mask": (4608, 1)}),
        (None, (1, 4608, 4608, 24, 128), {"mask": ()}),
        (None, (1, 4608, 4608, 24, 128), {"mask": (4608,), "causal": True}),
        (
            "other padding training 32x8192x8192 fp16 d128",
            (1, 4608, 4608, 24, 128),
            {"mask": (4608,), "training": True},
        ),
        (None, (2, 4096, 77, 10, 64), {"training": True}),
        (None, (1, 1024, 4096, 32, 128), {"causal": True}),
        (None, (1, 1, 100, 32, 128), {}),
        (None, (1, 1, 2048, 32, 128), {"mask": (2048,)}),
        (None, (1, 1, 2048, 64, 128, 1), {}),
    ],
)
def test_the_classes_of_real_calls(expected, sizes, options):
    assert class_of(*sizes, **options) == expected
    assert expected is None or expected.startswith("other") != (expected in {tuned.name for tuned in classes.CLASSES})


@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 4, 6, 8, 14, 16, 20, 27, 30, 32, 40, 48, 60, 104, 132, 304])
def test_each_timed_shape_is_of_its_class_and_short_on_any_gpu(multiprocessors):
    for tuned in {(x.kind.name, x.head_size): x for x in classes.CLASSES}.values():
        for sample in tuned.kind.samples:
            w = workload_for(tuned, sample, multiprocessors)
            mask = w.mask and w.mask_shape(w.mask[1])
            sizes = (w.batch, w.queries, w.keys, w.heads, w.head_size, w.key_heads)
            more = {"dtype": w.dtype, "multiprocessors": multiprocessors}
            assert class_of(*sizes, mask, w.causal, w.backward, **more) == tuned.name
            assert w.flops / multiprocessors < 20e9  # Half a second at the planner's figure for the slowest family.


@pytest.mark.parametrize(
    ("seconds", "tiling", "winner"),
    [
        ({0: [100, 10], 1: [98, 9.8]}, 0, None),  # Within the noise.
        ({0: [100, 10], 1: [50, 10.1]}, 0, None),  # Behind on one shape.
        ({0: [100, 10], 1: [95, 9.5], 2: [90, 9]}, 2, None),
        ({0: [100, 10], 1: [95, 9.5], 2: [50, 11]}, 1, None),
        ({1: [200, 20], 2: [300, 30]}, 1, None),  # The default was wrong.
        ({0: [100, 10], SDPA: [90, 9]}, 0, "flash"),
        ({0: [100, 10], SDPA: [96, 9.6]}, 0, None),
        ({0: [100, 10], SDPA: [50, 11]}, 0, None),
        ({0: [100, 10], SDPA: [110, 11]}, 0, "ours"),
        ({0: [100, 10], 1: [80, 8], SDPA: [90, 9]}, 1, "ours"),
        ({0: [100, 10], 1: [-1.78, 9], SDPA: [0, 0]}, 0, None),  # No time at all is no win.
        ({0: [100, -1.78], 1: [80, 8], SDPA: [50, 5]}, 0, None),
    ],
)
def test_only_a_clear_lead_wins(seconds, tiling, winner):
    choice = decide(seconds, "flash", sdpa_is_faulty=False, sdpa_margin=1.05)
    assert (choice.tiling, choice.winner) == (tiling, winner)


@pytest.mark.parametrize(
    ("seconds", "int8"),
    [
        ({0: [100, 10], INT8: [90, 9]}, True),
        ({0: [100, 10], INT8: [97, 9.7]}, False),  # Not worth its error.
        ({0: [100, 10], INT8: [50, 10.1]}, False),
        ({0: [100, 10], 1: [80, 8], INT8: [90, 9]}, False),
        ({0: [100, 10], INT8: [0, 9]}, None),
        ({0: [100, 10]}, None),
    ],
)
def test_8_bits_must_beat_the_best_tiling_on_every_shape(seconds, int8):
    choice = decide(seconds, "flash", sdpa_is_faulty=False, sdpa_margin=1.05)
    assert (choice.int8, choice.tiling) == (int8, int(1 in seconds))


@pytest.mark.parametrize("arguments", [[], ["--show"], ["--device", "CUDA:0"]])
def test_without_a_gpu(monkeypatch, arguments):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit, match=r"sees no GPU.*flash_attn_rocm doctor"):
        main(["tune", *arguments])


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ROCM.names)
def test_tuning_on_rocm(tmp_path_factory, name):
    ON_ROCM.check(name, tmp_path_factory)


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize("name", RACING.names)
def test_racing_on_rocm(tmp_path_factory, name):
    RACING.check(name, tmp_path_factory)


@needs_gpu
def test_gpu_is_tuned_and_a_later_process_follows_the_results(tmp_path):
    variables = {store.VARIABLE: str(tmp_path), "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    command = [sys.executable, "-m", "flash_attn_rocm", "tune"]
    for arguments in (command, [sys.executable, Path(__file__).parent / "tuned_program.py"], [*command, "--reset"]):
        subprocess.run(arguments, env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    assert not any(tmp_path.iterdir())

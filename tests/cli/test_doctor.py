"""The `doctor` command: on this machine, on broken installations, and on faked Radeons."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flash_attn_rocm
from flash_attn_rocm import __version__
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.doctor import cases, conformance, installation, text, worker
from flash_attn_rocm._native.extension import native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
ONE_SMALL_CASE = """
from flash_attn_rocm._cli.doctor import cases
cases.DTYPES, cases.CASES = ["float16"], [cases.Trial("small", 64, queries=20, keys=40)]
"""


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(installation.PACKAGE, tmp_path / "flash_attn_rocm"))


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs one small case, after `prelude` in each worker."""

    def run(prelude=""):
        start, _, serve = worker._PROGRAM.partition("\n")
        monkeypatch.setattr(worker, "_PROGRAM", "\n".join((start, prelude, ONE_SMALL_CASE, serve)))
        status, report = main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
        assert status == bool(report["problems"]) == (not report["ok"])
        return report

    monkeypatch.setattr(installation, "has_amd_gpu", lambda: False)
    return run


@pytest.fixture
def radeons(doctor, monkeypatch, tmp_path):
    """Like `doctor`, on faked GPUs, in an installation that was built for gfx1201."""
    from support import faked_machine

    folder = tmp_path / "code_objects"

    def run(*targets, prelude=""):
        boot = f"from support import faked_machine; rocm = faked_machine.boot(*{targets})"
        install = f"from flash_attn_rocm._native import devices; devices.CODE_OBJECTS = Path({str(folder)!r})"
        return doctor(f"from pathlib import Path\n{boot}\n{install}\n{prelude}")

    run.code_object = Path(faked_machine.install(folder, "gfx1201"))
    record = installation.build_info._info() | {
        "targets": ["gfx1201"],
        "kernels": {"gfx1201/" + run.code_object.name: {}},
    }
    monkeypatch.setattr(installation.build_info, "_info", lambda: record)
    monkeypatch.setattr(installation, "PACKAGE", tmp_path)
    monkeypatch.setenv("FLASH_ATTN_ROCM_SELF_CHECK", "0")
    return run


def command(*arguments, folder=installation.PACKAGE.parent, **options):
    return subprocess.run([sys.executable, "-m", "flash_attn_rocm", *arguments], cwd=folder, check=False, **options)


def problems(report):
    return [f"{item['problem']} FIX {item['fix']}".replace("\n", " ") for item in report["problems"]]


def assert_problems(report, *patterns):
    found = problems(report)
    assert len(found) == len(patterns), found
    for pattern, problem in zip(patterns, found, strict=True):
        assert re.search(pattern, problem), problem


def test_every_real_device_passes():
    done = command("doctor", "--json", capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (not report["ok"], b"")
    assert all("is not a ROCm build" in problem for problem in problems(report)), report["problems"]
    assert (report["versions"]["flash_attn_rocm"], report["versions"]["torch"]) == (__version__, torch.__version__)
    assert "host" in report["build"]["compilers"]
    assert len(report["devices"]) == torch.cuda.device_count() + 1
    assert bool(report["runtime_libraries"]) >= torch.cuda.is_available()
    for device in report["devices"]:
        assert len(device["cases"]) == len(cases.CASES) * len(cases.DTYPES)
        assert all(case["ok"] and case["kernels"][0].startswith(device["target"]) for case in device["cases"])
        assert device["sdpa"]["math"] == "launches"
    assert f"all {len(device['cases'])} cases passed" in text.render(report)


def fails(name):
    result = conformance.conformance("cpu", "bfloat16", name)
    return result["error"] is None or result["error"] > result["limit"]


@pytest.mark.parametrize("spoiled", range(3), ids=["dq", "dk", "dv"])
@pytest.mark.parametrize("value", [0, torch.nan])
def test_one_wrong_row_of_a_gradient_fails(monkeypatch, spoiled, value):
    real = native.backward

    def backward(*arguments):
        real(*arguments)
        arguments[-1][spoiled][..., -60, 0, :] = value

    monkeypatch.setattr(native, "backward", backward)
    assert fails("backward")
    assert fails("backward, varlen batch")


@pytest.mark.parametrize(
    ("name", "function", "option", "spoil"),
    [
        ("backward, dropout", "flash_attn_func", "dropout_p", lambda chance: chance / 2),
        ("paged cache, decoding", "flash_attn_with_kvcache", "block_table", lambda table: table.roll(1, 1)),
        ("paged cache, prompt", "flash_attn_with_kvcache", "cache_seqlens", lambda lengths: lengths - 1),
    ],
)
def test_an_option_that_goes_astray_fails(monkeypatch, name, function, option, spoil):
    real = getattr(flash_attn_rocm, function)
    monkeypatch.setattr(
        flash_attn_rocm,
        function,
        lambda *inputs, **options: real(*inputs, **options | {option: spoil(options[option])}),
    )
    assert fails(name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('cannot load amdhip64_7.dll \\u00e9')", "cannot load amdhip64_7.dll"),
        ("import os; print('last words', flush=True); os._exit(9)", r"the process died \(status 9\)\s+last words"),
    ],
)
def test_a_torch_that_cannot_be_imported(copy, source, cause):
    (copy.parent / "torch.py").write_text(source)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = command("doctor", folder=copy.parent, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(rf"PROBLEM +torch cannot be imported: {cause}.*\n  fix +For a Radeon, install", done.stdout)


def test_bench_without_torch_points_to_the_doctor(copy):
    (copy.parent / "torch.py").write_text("raise ImportError('no torch here')")
    done = command("bench", folder=copy.parent, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("no torch here\n.*flash_attn_rocm doctor\n", done.stderr)


def test_a_damaged_extension_and_record(copy):
    for path in (*copy.glob("_C.*so"), *copy.glob("_C.pyd"), copy / "build_info.json"):
        path.write_bytes(b"garbage")
    done = command("doctor", "--json", folder=copy.parent, capture_output=True)
    assert done.returncode == 1
    assert re.search("cannot load its extension.*FIX.*pip install", problems(json.loads(done.stdout))[-1])


@linux_only
def test_a_terminal_gets_a_progress_bar(copy):
    (copy.parent / "torch.py").write_text("raise ImportError")
    screen, terminal = os.openpty()
    done = command("doctor", "--json", folder=copy.parent, stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    assert re.fullmatch(rb"\[-+\] starting torch *\r +\r", os.read(screen, 4096))
    os.close(screen)
    assert not json.loads(done.stdout)["ok"]


def test_a_hang_is_reported(doctor, monkeypatch):
    monkeypatch.setattr(worker, "_PATIENCE_SECONDS", 0.1)
    assert_problems(doctor("import threading; threading.Event().wait()"), "the process hung")


@pytest.mark.slow
def test_an_amd_gpu_beside_a_torch_without_rocm(doctor, monkeypatch):
    monkeypatch.setattr(installation, "has_amd_gpu", lambda: True)
    report = doctor("import torch; torch.version.hip = None; torch.cuda.is_available = lambda: False")
    assert_problems(report, "is not a ROCm build.*FIX.*install a ROCm build")


@linux_only
def test_a_rocm_torch_that_sees_no_gpu(radeons, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    report = radeons()
    assert_problems(report, "sees no GPU.*FIX.*Unset HIP_VISIBLE_DEVICES")
    assert report["overrides"]["HIP_VISIBLE_DEVICES"] == "3"


@linux_only
@pytest.mark.slow
def test_a_working_an_unbuilt_and_an_unsupported_gpu(radeons):
    # Of PyTorch's back ends on a GPU, one works, one refuses, and one takes the process down.
    prelude = """
import os, torch
def sdpa(x, *_):
    if x.is_cuda and x.device.index == 0 and torch.backends.cuda.flash_sdp_enabled():
        os.kill(os.getpid(), 9)
    if torch.backends.cuda.mem_efficient_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return x
torch.nn.functional.scaled_dot_product_attention = sdpa
"""
    report = radeons("gfx1201:xnack-", "gfx1151", "gfx803", prelude=prelude)
    assert_problems(
        report,
        r"no kernels for cuda:1 \(Simulated Radeon, gfx1151\).*FIX.*pip install.*archs=gfx1201,gfx1151",
        r"cuda:2 .*gfx803\) is not supported.*FIX.*HIP_VISIBLE_DEVICES",
    )
    radeon = report["devices"][0]
    assert [device["ok"] for device in report["devices"]] == [True, False, False, True]
    assert radeon["cases"][0]["kernels"][0].startswith("gfx1201/forward_")
    assert radeon["sdpa"] == {
        "flash": "fails: the process died (Killed)",
        "efficient": "unavailable",
        "math": "launches",
    }
    shown = text.render(report)
    assert shown.count("not tuned for this build") == 1
    assert all(words in shown for words in ("libamdhip64-simulated.so", "1 for gfx1201", "7.2.0", "2 problems found"))


FAKE_SDPA = "import torch; torch.nn.functional.scaled_dot_product_attention = lambda x, *_: x"


@linux_only
@pytest.mark.slow
def test_a_damaged_code_object(radeons):
    radeons.code_object.write_bytes(radeons.code_object.read_bytes()[:1000])
    assert_problems(
        radeons("gfx1201", prelude=FAKE_SDPA),
        "missing or damaged: gfx1201/forward_fp16_d64.hsaco.*FIX.*pip install",
        "cuda:0.*failed the conformance run.*is damaged.*FIX.*pip install",
    )


@linux_only
def test_a_gpu_that_gives_wrong_answers(radeons, monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "12.0.1")
    report = radeons("gfx1201", prelude=f"{FAKE_SDPA}\nfault = rocm.hip.faulty_matrix_unit(); fault.__enter__()")
    assert_problems(report, r"cuda:0.*small \(float16, head size 64\): error \d.*FIX Unset HSA_OVERRIDE_GFX_VERSION")
    assert report["devices"][0]["tuning"] is None
    assert "FAILED: 0 of 1 cases passed" in text.render(report)


@linux_only
def test_an_integrated_gpu_that_stops_torch(radeons):
    """As on a Ryzen desktop, where torch's own kernels then fail on the Radeon too."""
    prelude = f"""{FAKE_SDPA}
rocm.hip.plug_in(0, "gfx1036", 1)
import flash_attn_rocm
def fail(q, *_, **__):
    raise RuntimeError("HIP error: device kernel image is invalid")
real = flash_attn_rocm.flash_attn_func
flash_attn_rocm.flash_attn_func = lambda q, *rest, **options: (fail if q.is_cuda else real)(q, *rest, **options)
"""
    report = radeons("gfx1036", "gfx1201", prelude=prelude)
    assert_problems(report, "no kernels for cuda:0", "cuda:1.*image is invalid.*FIX.*set HIP_VISIBLE_DEVICES=1\\.")
    assert re.search("note +Most programs run on cuda:0.*HIP_VISIBLE_DEVICES=1", text.render(report))


def test_zluda(doctor):
    prelude = """
import torch, types
torch.version.hip, torch.cuda.is_available, torch.cuda.device_count = None, lambda: True, lambda: 1
radeon = types.SimpleNamespace(name="AMD Radeon RX 7800 XT [ZLUDA]", major=8, minor=8, multi_processor_count=30)
torch.cuda.get_device_properties = lambda index: radeon
"""
    report = doctor(prelude)
    assert_problems(report, "cuda:0 .* runs under ZLUDA. FIX .*install a ROCm build of torch")
    assert "archs=" not in text.render(report)


@pytest.mark.parametrize("blocked", ["torch.py", "flash_attn_rocm/_C.py"])
def test_a_file_that_windows_blocks(copy, blocked):
    for path in (*copy.glob("_C.*so"), *copy.glob("_C.pyd")):
        path.unlink()
    (copy.parent / blocked).write_text("raise ImportError('An Application Control policy has blocked this file.')")
    done = command("doctor", "--json", folder=copy.parent, capture_output=True)
    assert "Smart App Control" in json.loads(done.stdout)["problems"][-1]["fix"]
    done = subprocess.run(
        [sys.executable, "-c", "import flash_attn_rocm"], cwd=copy.parent, capture_output=True, check=False
    )
    assert b"Smart App Control" in done.stderr.splitlines()[-1]

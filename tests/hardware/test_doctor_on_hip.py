"""`doctor`, whole, through the public functions and a real HIP runtime, on a card or an emulator.

    FLASH_ATTN_ROCM_TEST_HIP_LIBRARY=/opt/rocm/lib/libamdhip64.so pytest tests/hardware/test_doctor_on_hip.py

A CPU build of torch is made to look like a ROCm build. A real one is left as it is.
"""

import json

import pytest
import torch
from support.hip_runtime import LIBRARY, needs_library

from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli.doctor import cases, text, worker
from flash_attn_rocm._selection import self_check

FAKE_ROCM = f"""
from simulator.fake_rocm import WholeFakeRocm
from support.hip_runtime import PinnedHip
rocm = WholeFakeRocm(PinnedHip({LIBRARY!r}))
rocm.hip.wait_without_spinning()
"""
PATIENCE_SECONDS = 1800  # An emulator needs minutes for one of the fp32 cases.

pytestmark = [needs_library, pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU or ROCm build of torch")]


def test_doctor_passes(monkeypatch, capsys):
    if not torch.version.hip:
        start, _, serve = worker._PROGRAM.partition("\n")
        monkeypatch.setattr(worker, "_PROGRAM", "\n".join((start, FAKE_ROCM, serve)))
    monkeypatch.setattr(worker, "_PATIENCE_SECONDS", PATIENCE_SECONDS)
    monkeypatch.delenv(self_check.VARIABLE, raising=False)

    status, report = main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
    print(text.render(report))
    assert (status, report["problems"]) == (0, [])
    assert any("libamdhip64" in path for path in report["runtime_libraries"])
    gpu = report["devices"][0]
    assert gpu["target"].startswith("gfx")
    assert len(gpu["cases"]) == len(cases.CASES) * len(cases.DTYPES)
    for case in gpu["cases"]:
        assert any(kernel.startswith(f"{gpu['target']}/") for kernel in case["kernels"]), case
        assert not any(kernel.startswith("cpu/") for kernel in case["kernels"]), case
    assert gpu["tuning"] is not None
    assert gpu["sdpa"]["math"] == "launches"

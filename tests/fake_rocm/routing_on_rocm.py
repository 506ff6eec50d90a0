"""The tests that test_routing.py runs in a process of their own."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import faked_machine
from support.routes import routed

from flash_attn_rocm import is_available, scaled_dot_product_attention
from flash_attn_rocm._native import devices
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import self_check
from flash_attn_rocm.integrations import routing, sdpa, torch_backends, torch_varlen

# A code object stays loaded on its device, so a test of loading has a Radeon to itself.
TARGETS = ("gfx1201", "gfx942:sramecc+:xnack-", "gfx1151", "gfx803", "gfx1201", "gfx1201")
RADEON, CDNA, UNBUILT, UNSUPPORTED, DAMAGED, FULL = range(len(TARGETS))
torch_sdpa = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    devices.CODE_OBJECTS = tmp_path_factory.mktemp("code_objects")
    for target in ("gfx1201", "gfx942"):
        faked_machine.install(devices.CODE_OBJECTS, target)
    return faked_machine.boot(*TARGETS)


@pytest.fixture(autouse=True)
def rocm(machine, monkeypatch):
    """The faked GPUs have no SDPA, so the CPU's stands in for it."""

    def on_the_cpu(*arguments, **options):
        return torch_sdpa(*(x.cpu() if torch.is_tensor(x) else x for x in arguments), **options)

    monkeypatch.setattr(sdpa, "torch_sdpa", on_the_cpu)
    monkeypatch.setattr(torch_backends, "torch_sdpa", on_the_cpu)
    monkeypatch.setattr(torch_backends, "can_use_flash_attention", lambda call: call.attn_mask is None)
    monkeypatch.setattr(torch_backends, "can_use_efficient_attention", lambda call: False)
    monkeypatch.setenv(self_check.VARIABLE, "0")
    monkeypatch.delenv("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", raising=False)
    for cache in (availability.problems, torch_backends._launches, routing._counts, self_check.settled):
        cache.clear()
    machine.capturing.clear()
    return machine


def route(index, masked=False, **options):
    """Check one call's result, and return the targets whose kernels ran and the reasons for handing it over."""
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 1, 2, 20, 64).half(), *[torch.rand(20, 20) > 0.3] * masked]
    with routed() as (ran, handed_over):
        out = scaled_dot_product_attention(*(x.to(f"cuda:{index}") for x in inputs), **options)
    torch.testing.assert_close(out.cpu(), torch_sdpa(*inputs, **options), rtol=0, atol=2**-8)
    return {name.partition("/")[0] for name in ran}, handed_over


def test_a_radeon_keeps_calls_that_sdpa_could_launch():
    assert route(RADEON) == route(RADEON, masked=True) == route(RADEON, is_causal=True) == ({"gfx1201"}, {})
    assert "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL" not in os.environ


def test_varlen_attn_goes_to_pytorch_on_cdna_and_without_kernels(monkeypatch):
    monkeypatch.setattr(torch_backends, "backend_for", lambda *_: "flash")

    def reasons(index, **options):
        q = torch.ones(20, 2, 64).half().to(f"cuda:{index}")
        offsets = torch.tensor([0, 20], dtype=torch.int32).to(q.device)
        with routed() as (_, handed_over):
            accepted = torch_varlen._accept(q, q, q, offsets, offsets, 20, 20, **options)
        assert (accepted is None) == bool(handed_over)
        return handed_over

    assert reasons(RADEON) == reasons(CDNA, window_size=[4, 0]) == {}
    assert reasons(CDNA) == reasons(CDNA, is_causal=True, window_size=[-1, 0]) == {"cdna": 1}
    assert reasons(UNBUILT) == {f"cuda:{UNBUILT}": 1}


def test_cdna_hands_over_only_what_sdpa_takes():
    assert route(CDNA) == route(CDNA, is_causal=True) == (set(), {"cdna": 1})
    assert route(CDNA, masked=True) == ({"gfx942"}, {})


def test_cdna_keeps_a_call_that_sdpa_takes_but_cannot_launch(monkeypatch):
    launch = mock.Mock(side_effect=RuntimeError("HIP error: invalid device function"))
    monkeypatch.setattr(torch_backends, "torch_sdpa", launch)
    assert route(CDNA) == route(CDNA) == ({"gfx942"}, {})
    assert launch.call_count == 1


@pytest.mark.parametrize(
    ("options", "is_sdpa"), [({}, False), ({"softcap": 5.0}, True), ({"window_size": (3, 0)}, True)]
)
def test_cdna_keeps_a_call_whose_fallback_would_not_be_fused(options, is_sdpa):
    x = torch.ones(1, 4, 2, 64, dtype=torch.float16).to(f"cuda:{CDNA}")
    assert routing.attend(x, x, x, Options(**options), fallback=pytest.fail, fallback_is_sdpa=is_sdpa).cpu().eq(1).all()


@pytest.mark.parametrize("key_shape", [(2, 20, 64), (1, 1, 2, 20, 64), (1, 1, 20, 64)], ids=str)
def test_cdna_keeps_shapes_that_sdpa_would_not_fuse(key_shape):
    q, k = (torch.ones(shape, dtype=torch.float16).to(f"cuda:{CDNA}") for shape in ((1, 2, 20, 64), key_shape))
    with routed() as (ran, handed_over):
        assert scaled_dot_product_attention(q, k, k).cpu().eq(1).all()
    assert ran
    assert not handed_over


def test_cdna_keeps_a_call_that_sdpa_takes_only_without_gradients(monkeypatch):
    monkeypatch.setattr(torch_backends, "can_use_flash_attention", lambda call: not call.query.requires_grad)
    assert route(CDNA) == (set(), {"cdna": 1})
    x = torch.ones(1, 4, 2, 64, dtype=torch.float16).to(f"cuda:{CDNA}").requires_grad_()
    assert routing.attend(x, x, x, Options(), fallback=pytest.fail).requires_grad


def test_a_capture_records_only_the_callers_launch(rocm):
    rocm.capturing.add(CDNA)
    with rocm.hip.launches() as launches:
        assert route(CDNA) == ({"gfx942"}, {})
    assert len(launches) == 1
    rocm.capturing.clear()
    assert route(CDNA) == (set(), {"cdna": 1})


@pytest.mark.parametrize(("index", "advice"), [(UNBUILT, "archs="), (UNSUPPORTED, "does not support")])
def test_a_gpu_without_kernels(index, advice, caplog):
    assert not is_available(index)
    assert route(index) == route(index) == (set(), {f"cuda:{index}": 1})
    assert [advice in message for message in caplog.messages] == [True]


def test_a_damaged_code_object(caplog):
    path = Path(faked_machine.install(devices.CODE_OBJECTS, "gfx1201"))
    path.write_bytes(path.read_bytes()[:1000])
    try:
        assert not is_available(DAMAGED)
        assert route(DAMAGED) == (set(), {f"cuda:{DAMAGED}": 1})
        assert f"{path} is damaged" in caplog.text
    finally:
        faked_machine.install(devices.CODE_OBJECTS, "gfx1201")


def test_a_gpu_that_gives_wrong_answers(rocm, monkeypatch, caplog):
    monkeypatch.delenv(self_check.VARIABLE)
    with rocm.hip.faulty_matrix_unit():
        assert not is_available(RADEON)
        assert route(RADEON) == (set(), {f"cuda:{RADEON}": 1})
    assert "wrong answers" in caplog.text


def test_a_lack_of_memory_reaches_the_caller_who_may_retry(rocm):
    rocm.hip.fail_next("hipModuleLoadData")
    with pytest.raises(RuntimeError, match="could not load"):
        route(FULL)
    assert not routing.fallback_calls()
    assert route(FULL) == ({"gfx1201"}, {})


def test_is_available_launches_a_kernel_and_does_not_count_it(rocm):
    with rocm.hip.launches() as launches, routed() as counted:
        assert is_available() is is_available("cuda:0") is is_available(torch.device("cuda", CDNA)) is True
    assert [launch.device for launch in launches] == [RADEON, CDNA]
    assert counted == ({}, {})
    assert not is_available(len(TARGETS))

"""The race of a class's first call, in the world of tuning_on_rocm.py. Each call moves a scripted clock."""

import logging
import types
from unittest import mock

import pytest
import torch
from fake_rocm.tuning_on_rocm import (  # noqa: F401
    CDNA,
    KEYS,
    QUERIES,
    RADEON,
    SMALL,
    TRAINING,
    dropping,
    file_of,
    machine,
    plant,
    restart,
    route,
    stored,
    tensors,
    tilings_run,
    tune,
    world,
)
from torch.nn.attention import SDPBackend

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._cli.doctor import probes
from flash_attn_rocm._selection import store
from flash_attn_rocm._selection.verdict import SDPA
from flash_attn_rocm.integrations import host, race, routing


@pytest.fixture(autouse=True)
def track(world, monkeypatch, caplog):  # noqa: F811
    track = types.SimpleNamespace(now=0.0, seconds={0: 0.020, 1: 0.016, 2: 0.018, SDPA: 0.040}, calls=[], free=2**30)
    call = race._Race._call

    def timed(self, candidate):
        track.calls.append(candidate)
        track.now += track.seconds[candidate]
        return call(self, candidate)

    monkeypatch.setattr(race._Race, "_call", timed)
    monkeypatch.setattr(race, "time", types.SimpleNamespace(perf_counter=lambda: track.now))
    monkeypatch.setattr(race, "_free_bytes", lambda _: track.free)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(host, "policy", host.Policy(races=True))
    race.allow_retries()
    race._loaded.clear()
    caplog.set_level(logging.INFO)
    return track


def test_the_first_call_races_and_the_winner_is_stored(track, caplog, tune):  # noqa: F811
    assert tilings_run(route, *tensors()) == {"forward_t1"}
    assert set(track.calls) == {0, 1, 2, SDPA}
    assert stored() == {SMALL: (1, "ours")}
    (line,) = caplog.messages
    assert f"timed {SMALL} calls for 0.56 s: ours, in tiling 1, runs, since SDPA takes 2.50 times as long" in line
    assert not routing.fallback_calls()

    track.calls.clear()
    for forget in (lambda: None, race.allow_retries, restart):
        forget()
        assert tilings_run(route, *tensors(heads=2)) == {"forward_t1"}
    assert not track.calls
    assert probes.tuning("cuda:0")["date"] is None  # `doctor` still advises `tune`.
    assert f"{SMALL}, raced" in tune("--show")
    assert "raced" not in tune()


@pytest.mark.parametrize("index", [RADEON, CDNA])
@pytest.mark.parametrize(("lead", "reasons"), [(1.01, {"tuning"}), (0.99, set())])
def test_whichever_is_ahead_at_all_gets_the_first_call_too(track, index, lead, reasons):
    track.seconds |= {1: 0.02, 2: 0.02, SDPA: 0.02 / lead}
    q, k, v = tensors(heads=2, index=index)
    assert route(q.transpose(1, 2).contiguous().transpose(1, 2), k, v) == route(q, k, v) == reasons


@pytest.mark.parametrize("slowest", [0.03, 0.08, 0.14, 0.17])
def test_it_keeps_to_a_second(track, slowest):
    track.seconds = {0: slowest, 1: slowest, 2: slowest, SDPA: 0.9 * slowest}
    assert route(*tensors()) == {"tuning"}
    assert 0.5 < track.now <= 1


def test_it_stores_nothing_if_sdpa_has_had_no_turn(track, world):  # noqa: F811
    track.seconds[0] = 0.6
    assert not route(*tensors())
    assert (track.calls, world.folder.exists()) == ([0], False)


def test_the_time_to_load_a_kernel_decides_nothing(track, world, monkeypatch):  # noqa: F811
    track.seconds[SDPA], call = 0.001, race._Race._call

    def slow_at_first(self, candidate):
        track.now += 0.7 * (candidate == SDPA and SDPA not in track.calls)
        return call(self, candidate)

    monkeypatch.setattr(race._Race, "_call", slow_at_first)
    assert not route(*tensors())
    assert (track.now <= 1, world.folder.exists()) == (True, False)
    race.allow_retries()
    assert route(*tensors()) == {"tuning"}


def test_an_sdpa_too_slow_to_run_twice_loses_on_the_second_try(track, world):  # noqa: F811
    track.seconds[SDPA] = 0.45
    assert not route(*tensors())
    assert not world.folder.exists()
    race.allow_retries()
    assert not route(*tensors())
    assert stored()[SMALL][1] == "ours"


def test_a_wrong_or_failing_candidate_never_wins(track, world, monkeypatch):  # noqa: F811
    track.seconds[SDPA], world.sdpa_gain = 0.001, 1.1
    monkeypatch.setenv("FLASH_ATTN_ROCM_SELF_CHECK", "0")
    with dropping(world, "forward_t1"):
        assert not route(*tensors())
    assert stored() == {SMALL: (2, "ours")}

    store.forget(*file_of())
    restart()
    race.allow_retries()
    monkeypatch.setattr(race.torch_backends, "torch_sdpa", mock.Mock(side_effect=RuntimeError("invalid argument")))
    assert not route(*tensors())
    assert stored() == {SMALL: (1, "ours")}


@pytest.mark.parametrize(
    "reason", ["not asked", "tuned", "tuning off", "capture", "no fused kernel", "avoided", "wide", "flash_attn_func"]
)
def test_there_is_no_race(track, world, monkeypatch, reason):  # noqa: F811
    host.policy.races = reason != "not asked"
    host.policy.widest_sdpa_head = 32 if reason == "wide" else 256
    world.backend = SDPBackend.MATH if reason == "no fused kernel" else world.backend
    if reason == "tuned":
        plant(tiling=2)
    if reason == "tuning off":
        monkeypatch.setenv(store.VARIABLE, "off")
    if reason == "capture":
        world.machine.capturing.add(RADEON)
    if reason == "flash_attn_func":
        flash_attn_func(*tensors())
    else:
        assert not route(*tensors(), fallback_is_sdpa=reason != "avoided")
    assert (track.calls, world.sdpa_calls, world.folder.exists()) == ([], [], reason == "tuned")


@pytest.mark.parametrize("reason", ["no fused kernel", "avoided", "raced"])
def test_later_calls_take_the_direct_way(world, monkeypatch, reason):  # noqa: F811
    world.backend = SDPBackend.MATH if reason == "no fused kernel" else world.backend
    route(*tensors(), fallback_is_sdpa=reason != "avoided")
    monkeypatch.setattr(routing, "_decide_and_attend", None)
    assert not route(*tensors(), fallback_is_sdpa=reason != "avoided")


def test_a_compiled_call_does_not_race(track, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    attend = torch.compile(routing.attend, backend=lambda graph, _: graph.forward, fullgraph=True)
    assert tilings_run(attend, *tensors(), routing.Options(), fallback=None) == {"forward"}
    assert not track.calls


def test_short_memory_puts_it_off_until_the_next_prompt(track, caplog):
    track.free = 2**20
    assert not route(*tensors())
    track.free = 2**30
    assert not route(*tensors())
    assert (track.calls, ["memory is short" in line for line in caplog.messages]) == ([], [True])
    race.allow_retries()
    route(*tensors())
    assert stored() == {SMALL: (1, "ours")}


def test_under_a_new_torch_only_sdpa_is_timed_again(track):
    plant(tiling=2, speedup=1.2, winner="ours", torch="2.0.0")
    plant("long fp16 d64", tiling=1)
    track.seconds[SDPA] = 0.01
    assert route(*tensors()) == {"tuning"}
    assert set(track.calls) == {2, SDPA}
    assert stored() == {SMALL: (2, "flash"), "long fp16 d64": (1, None)}


def test_a_result_that_cannot_be_stored_holds_for_the_process(track, monkeypatch, caplog):
    monkeypatch.setenv(store.VARIABLE, f"{__file__}/folder")
    track.seconds[SDPA] = 0.01
    assert route(*tensors()) == route(*tensors()) == {"tuning"}
    assert sum("cannot be stored" in line for line in caplog.messages) == 1


def test_training_races_both_passes(track):
    q, k, v = tensors(keys=QUERIES)
    routing.attend(q.requires_grad_(), k, v, routing.Options(), fallback=None)
    assert set(track.calls) == {0, 1, SDPA}
    assert stored() == {TRAINING: (1, "ours")}

"""The AMD kernel sources on the lane simulator, through the real planner and launcher. sites.py says where."""

import dataclasses
import functools
import itertools
import sys

import pytest
import torch
from support import c_api, c_api_cases, int8_cases, rules
from support.c_api_cases import NAMED, Gradients
from support.cases import SUMMED, Case
from support.ci import IN_CI, LONG
from support.common import kernels_run
from support.gradient_properties import FULL_NANS, PROPERTIES, SPOILT, WITH_FP32_INPUTS, check_that_any_nan_counts
from support.hip_runtime import Mirror
from support.sequence_cases import CacheCase, PackedCase
from support.sparse_cases import SparseCase

from flash_attn_rocm._manifest import SOURCES
from flash_attn_rocm._native import passes
from flash_attn_rocm._reference.sequences import append
from flash_attn_rocm._selection import self_check

if sys.platform != "linux":
    pytest.skip("the lane simulator needs Linux", allow_module_level=True)

from simulator import sites
from simulator.stand_in import SimulatedHip

ONE_PER_FAMILY = [
    sites.Site(*site)
    for site in (("gfx1100", "fp16", 32), ("gfx1201", "bf16", 32), ("gfx90a", "fp16", 32), ("gfx1030", "fp32", 40))
]


@pytest.fixture
def hip():
    hip = SimulatedHip()
    hip.seed(0)
    return hip


@pytest.fixture
def device(hip, site):
    with hip.open_target(site.target) as device:
        yield device


def slow_when_large(pairs):
    """Each pair starts with a site. A plain run builds few code objects above the head size of most models."""
    return [pytest.param(*pair, marks=pytest.mark.slow if pair[0].size > sites.MODELS_SIZE else ()) for pair in pairs]


def assert_all_ran(ran, device, source, site):
    size = sites.padded(site.size, SOURCES[source].head_sizes)
    c_api_cases.assert_reached(ran, device.target, source, site.dtype, size)


@pytest.mark.parametrize(
    ("site", "source"),
    slow_when_large((site, source) for site in sites.MATRIX + sites.VECTOR for source in site.sources)
    + list(sites.OTHERS)
    + list(sites.ALTERNATIVES),
    ids=str,
)
def test_every_kernel(hip, device, site, source):
    with kernels_run() as ran:
        for case in c_api_cases.every_kernel(source, site.size):
            c_api_cases.run_and_check(device, Mirror(hip), case, site.dtype)
    assert_all_ran(ran, device, source, site)


@pytest.mark.parametrize(
    "case",
    [
        Case("no-alternative-size", 40, 70, 32),
        Case("no-alternative-options", 40, 70, softcap=3.0),
        CacheCase("no-alternative-paged", 1, (20, 35), 64, page_size=16),
        Gradients(Case("no-alternative-gradients", 40, 70, softcap=3.0)),
    ],
    ids=str,
)
def test_a_kernel_without_the_tiling_runs_as_without_it(hip, case):
    site = next(site for site in sites.MATRIX if site.size == c_api_cases.sizes(case)[0])
    runs = []
    with hip.open_target(site.target) as device:
        for each in (case, c_api_cases.Tiled(case, 1)):
            with kernels_run() as ran:
                c_api_cases.run_and_check(device, Mirror(hip), each, site.dtype)
            runs.append(ran)
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("site", "case"),
    slow_when_large(sites.in_turns(c_api_cases.OTHER_SMALL) + sites.int8_in_turns(int8_cases.OTHER_SMALL)),
    ids=str,
)
def test_accuracy(hip, device, site, case):
    c_api_cases.run_and_check(device, Mirror(hip), case, site.dtype)


@pytest.mark.parametrize("site", [sites.Site("gfx1201", "bf16", 64), sites.Site("gfx1030", "bf16", 64)], ids=str)
def test_a_lone_key_under_dropout_gets_no_gradient_from_rounding(hip, device, site):
    c_api_cases.run_and_check(device, Mirror(hip), NAMED["gradients-dropout-one-key"], site.dtype)


@pytest.mark.parametrize("mask", [None, ("bool", "k"), ("bool", "qk"), ("bias", "qk")], ids=str)
@pytest.mark.parametrize("site", [sites.Site("gfx1201", "bf16", 32), sites.Site("gfx1030", "bf16", 64)], ids=str)
def test_an_error_in_delta_does_not_meet_the_keys_offset(hip, device, site, mask):
    """A real matrix unit's sums lose a little with each key. Here delta lacks the output's remainder instead."""
    case = Case("offset", 8, 4200, site.size, data="offset", mask=mask)
    tensors, options = case.inputs(torch.bfloat16)
    out_gradient, _ = case.result_gradients(torch.bfloat16)
    exact = rules.ExpectedGradients(*tensors, out_gradient, **options).exact[0]

    def error(**more):
        dq = device.gradients(Mirror(hip), tensors, options | {"out_remainder": None} | more, out_gradient)[0]
        return (dq - exact).norm() / exact.norm()

    assert error() < error(has_all_keys=False) / 20


@pytest.mark.parametrize(
    ("site", "case"),
    [(site, case) for case in SUMMED for site in itertools.chain(*sites.serving(case)) if site.dtype == "fp16"],
    ids=str,
)
def test_the_rounding_of_fp16_weights_does_not_meet_the_keys_offset(hip, device, site, case):
    c_api_cases.run_and_check(device, Mirror(hip), Gradients(case), site.dtype)


def backward_kernels(hip, case, multiprocessors, **more):
    tensors, options = case.inputs(torch.bfloat16, "cpu")
    with hip.open_target("gfx1201", multiprocessors) as device, hip.launches(lambda _: 0) as launches:
        device.gradients(Mirror(hip), tensors, options | more, *case.result_gradients(torch.bfloat16, "cpu"))
    return [launch.kernel for launch in launches if "backward" in launch.kernel]


def splits_dk(hip, case, multiprocessors, **more):
    """In seven products, which a softcap calls for."""
    return "merge" in backward_kernels(hip, case, multiprocessors, **more | {"softcap": 30.0})[-1]


@pytest.mark.parametrize("name", ["many-queries-few-keys", "one-key-head-causal", "few-keys-every-option"])
@pytest.mark.parametrize(("multiprocessors", "splits"), [(48, True), (1, False)])
def test_dk_is_split_only_on_a_gpu_that_it_would_not_fill(hip, name, multiprocessors, splits):
    assert splits_dk(hip, dataclasses.replace(NAMED[f"gradients-{name}"].case, batch=2), multiprocessors) == splits


@pytest.mark.parametrize(("window", "splits"), [((-1, 0), True), ((500, 0), False)])
def test_only_tiles_that_taper_are_split_on_a_full_gpu(hip, window, splits):
    assert splits_dk(hip, Case("long", 2048, 2048, 32, heads=8, key_heads=1), 8, window_size=window) == splits


@pytest.mark.parametrize(("queries", "keys", "first"), [(900, 19, "keys"), (19, 900, "queries")])
def test_the_backward_loop_with_fewer_tiles_starts_first(hip, queries, keys, first):
    assert f"backward_{first}" in backward_kernels(hip, Case("uneven", queries, keys, 32, softcap=3.0), 1)[1]


@pytest.mark.parametrize(("causal", "splits"), [(False, True), (True, False)])
def test_queries_that_see_no_key_call_for_no_split(hip, causal, splits):
    assert splits_dk(hip, Case("tall", 4096, 16, 32, heads=1, key_heads=1, causal=causal), 48) == splits


@pytest.mark.parametrize(("option", "splits"), [("gradient_splits", True), ("num_splits", False)])
def test_dk_is_split_by_its_own_argument(hip, option, splits):
    assert splits_dk(hip, Case("short", 139, 35, 32, heads=1, key_heads=1), 1, **{option: 3}) == splits


@pytest.mark.parametrize("case", c_api_cases.PANELS, ids=str)
@pytest.mark.parametrize("site", [ONE_PER_FAMILY[2], ONE_PER_FAMILY[3]], ids=str)
def test_loops_that_never_pass_ds_resume_their_sums(hip, device, site, case):
    """Their columns are cut as for Windows. gfx90a's sums count in units."""
    c_api_cases.run_and_check(device, Mirror(hip), c_api_cases.with_head_size(case, 32), site.dtype)


@pytest.mark.parametrize("data", ["normal", "rising"])
def test_sharing_out_the_last_tiles_changes_no_bit(hip, data):
    """Three tiles on two multiprocessors leave one, which takes two workgroups."""
    site = next(site for site in sites.MATRIX if site.target == "gfx1201" and site.size == 64)
    case, results, blocks = Case("halves", 128, 200, 64, heads=3, data=data), [], []
    for multiprocessors in (3, 2):
        with hip.open_target(site.target, multiprocessors) as device, hip.launches() as launches:
            results.append(c_api_cases.run_and_check(device, Mirror(hip), case, site.dtype))
        blocks.append(launches[-1].blocks)
    assert blocks == [3, 4]
    assert c_api_cases.same_bits(*results)


@pytest.mark.parametrize("case", [NAMED["sink"], c_api_cases.FAINT_GRADIENTS], ids=str)
def test_small_weights_survive_gfx90a(hip, case):
    with hip.open_target("gfx90a") as device:
        c_api_cases.run_and_check(device, Mirror(hip), case, "fp16")


@pytest.mark.parametrize("case", c_api_cases.SUBNORMAL_GRADIENTS, ids=str)
def test_subnormal_output_gradients_survive_gfx90a(hip, case):
    """The usual rules allow errors of this size, so the measure is what rounding the exact gradients costs."""
    with hip.open_target("gfx90a") as device:
        gradients = c_api_cases.run(device, Mirror(hip), case, "fp16")
    seeds = case.case.result_gradients(torch.float16)
    expected = case.case.expect(rules.ExpectedGradients, torch.float16, "cpu", *seeds)
    for gradient, exact in zip(gradients, expected.exact, strict=True):
        assert (gradient - exact).norm() <= 2 * (exact.half() - exact).norm()


@pytest.mark.parametrize(("check", "case"), PROPERTIES, ids=[str(case) for _, case in PROPERTIES])
@pytest.mark.parametrize("site", ONE_PER_FAMILY, ids=str)
def test_gradient_properties(hip, device, site, check, case):
    check(case, c_api.DTYPE_NAMED[site.dtype], "cpu", lambda *inputs: device.gradients(Mirror(hip), *inputs))


@pytest.mark.parametrize(
    ("site", "case"),
    slow_when_large(
        (site, c_api_cases.with_head_size(WITH_FP32_INPUTS, site.size))
        for site in sites.MATRIX
        if site.dtype == "bf16" and "backward" in site.sources
    ),
    ids=str,
)
def test_no_tile_rounds_a_nan_away(hip, device, site, case):
    check_that_any_nan_counts(case, torch.bfloat16, "cpu", functools.partial(device.gradients, Mirror(hip)))


@pytest.mark.parametrize(
    ("case", "name"), [(SPOILT[0], "lse"), (SPOILT[1], "lse"), (SPOILT[1], "lse_remainder")], ids=str
)
@pytest.mark.parametrize(
    "site", [sites.Site(target, "bf16", 32) for target in ("gfx1100", "gfx1201", "gfx942")], ids=str
)
def test_a_callers_nan_in_the_row_statistics_counts(hip, device, site, case, name):
    """A plain kernel reads the remainder only beside a huge LSE."""

    def spoil(statistics):
        statistics[name].view(torch.int32)[0, 0, :2] = torch.tensor(FULL_NANS)

    out_gradient, _ = case.result_gradients(torch.bfloat16)
    dq, dk, dv = device.gradients(Mirror(hip), *case.inputs(torch.bfloat16), out_gradient, between=spoil)
    assert all(spoilt.isnan().all() for spoilt in (dq[0, :2, 0], dk[0, :, 0], dv[0, :, 0]))
    assert all(gradient[:, :, 1].isfinite().all() for gradient in (dq, dk, dv))


@pytest.mark.parametrize("name", ["gqa", "huge-scores"])
@pytest.mark.parametrize("site", ONE_PER_FAMILY, ids=str)
def test_gradients_need_no_remainder_and_no_promise(hip, device, site, name):
    """As for a C program that leaves those fields 0. Huge scores then only stay finite."""
    case, dtype = NAMED[name], c_api.DTYPE_NAMED[site.dtype]
    tensors, options = case.inputs(dtype)
    options |= {"out_remainder": None, "lse_remainder": None, "has_all_keys": False}
    gradients = device.gradients(Mirror(hip), tensors, options, *case.result_gradients(dtype))
    assert all(x.isfinite().all() for x in gradients)
    if name == "gqa":
        case.check_gradients(gradients, dtype)


_ORDERED = (
    *(NAMED[name] for name in ("mask-keys-per-head", "split-decode-many", "paged-chunk-general", "survey-faint")),
    Gradients(Case("order-plain", 35, 139, 32, heads=4, key_heads=1, causal=True)),
    Gradients(Case("order-split", 139, 35, 32), splits=3),
    NAMED["gradients-in-2-panels-split"],
    Gradients(PackedCase("order-general", (40, 9), (70, 5), 32, softcap=4.0, alibi="shared", dropout_p=0.17)),
)


@pytest.mark.parametrize(
    ("site", "case"),
    [
        *itertools.product(ONE_PER_FAMILY, _ORDERED),
        *sites.in_turns(
            [
                SparseCase("order-sparse", 150, 700, structure="none"),
                NAMED["mask-wide"],
                Case("order-forward-pairs", 139, 75, 256, data="rising"),
                Gradients(Case("order-pairs", 75, 70, 256)),
            ]
        ),
        *sites.int8_in_turns(NAMED[f"int8-{name}"] for name in ("gqa", "surveyed-rows", "sparse-protected")),
    ],
    ids=str,
)
def test_the_order_of_waves_and_workgroups_changes_no_bit(hip, device, site, case):
    results = []
    for seed in (1, 2):
        hip.seed(seed)
        results.append(c_api_cases.run(device, Mirror(hip), case, site.dtype))
    assert c_api_cases.same_bits(*results)


# ---- Bad values on the device ----


@pytest.mark.parametrize(("site", "case"), slow_when_large(sites.in_turns(c_api_cases.FAULTS)), ids=str)
def test_a_bad_value_gives_nan_for_its_sequence_alone(hip, device, site, case):
    c_api_cases.run_with_fault(device, Mirror(hip), case, site.dtype)


@pytest.mark.parametrize(
    "fault",
    [
        *(("cache_seqlens", 1, value) for value in (-1, -(2**31), 48, 2**31 - 1)),
        *(("cache_batch_idx", 1, value) for value in (-1, -(2**31), 3, 2**31 - 1)),
        *(("block_table", (1, 2), value) for value in (-1, -(2**31), 7, 2**31 - 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("site", ONE_PER_FAMILY, ids=str)
def test_an_append_with_no_valid_slot_changes_none(hip, device, site, fault):
    """The second sequence has the fault. The first must still get its keys."""
    case = CacheCase("no-slot", 1, (20, 35), 32, heads=2, appended=2, spare=11, fault=fault)
    addressing = {"page_size": 16} if fault[0] == "block_table" else {"entries": (1, 0)}
    tensors, options = dataclasses.replace(case, **addressing).inputs(c_api.DTYPE_NAMED[site.dtype])
    indices = {name: options.get(name) for name in ("block_table", "cache_batch_idx")}
    expected = append(*tensors, options["k"], options["v"], case.keys[:1], False, **indices)
    device.append(Mirror(hip), tensors, options)
    assert c_api_cases.same_bits(tensors, expected)


@pytest.mark.parametrize("site", ONE_PER_FAMILY, ids=str)
def test_a_query_beyond_the_rotary_table_gives_nan(hip, device, site):
    case = CacheCase("past-the-table", 5, (9, 29), 32, appended=1, spare=0, causal=True, rotary_size=16)
    tensors, options = case.inputs(c_api.DTYPE_NAMED[site.dtype])
    options |= {name: options[name][: case.room + 2] for name in ("rotary_cos", "rotary_sin")}
    out, _ = device.attention(Mirror(hip), tensors, options)
    assert out.isnan().all(-1)[..., 0].tolist() == [[False] * 5, [False] * 3 + [True] * 2]


# ---- The guard on first use ----


def as_options(record):
    """Give the package's private arguments the names that the public functions have."""
    names = {
        **{field: name for name, field in c_api.ARRAYS.items()},
        "most_queries": "max_seqlen_q",
        "most_keys": "max_seqlen_k",
        "splits": "num_splits",
    }
    return {names.get(field, field): value for field, value in record._asdict().items() if value is not None}


def guarded_passes(device, memory):
    """Return for each suite the pass on the simulator, and the CPU's."""

    def forward(q, k, v, options, _choose):
        out, lse = device.attention(memory, (q, k, v), as_options(options))
        return out.reshape(*q.shape[:3], -1), lse.view(len(q), -1, q.shape[1])

    def backward(q, k, v, options, _choose, out_gradient):
        return device.gradients(
            memory, (q, k, v), as_options(options) | {"gradient_splits": options.splits}, out_gradient
        )[:3]

    def append(q, k, v, options, _choose, new):
        return device.append(memory, (q, k, v), as_options(options) | new._asdict() | {"k": new.new_k, "v": new.new_v})

    return {
        **dict.fromkeys(("masks", "sparse", "sparse int8", "paged"), (forward, passes.forward)),
        "backward": (backward, passes.both),
        "append": (append, passes.append),
    }


@pytest.mark.parametrize(
    ("site", "source"),
    [
        *((site, source) for site in (sites.SMALLEST if IN_CI or LONG else ONE_PER_FAMILY) for source in site.sources),
        *((site, source) for site in ONE_PER_FAMILY for source in ("append", "survey")),
        *{source: (site, source) for site, source in sites.OTHERS if "sparse" in source}.values(),
        *((site, "int8") for site in sites.INT8[:: 1 if IN_CI or LONG else 3]),
        *{
            source: (site, source)
            for site in sites.MATRIX + sites.VECTOR
            if site.size == 64
            for source in site.sources[:1]
        }.values(),
        (next(site for site in sites.MATRIX if "wide" in site.sources), "wide"),
    ],
    ids=str,
)
def test_the_guard_reaches_every_kernel_and_raises_no_false_alarm(hip, device, site, source):
    suites = {"forward": ["masks", "paged"], "vector": ["masks", "paged"], "wide": ["masks"], "survey": ["masks"]}
    suites |= dict.fromkeys(("sparse", "vector_sparse", "int8"), ("sparse int8",))
    pairs, problem = guarded_passes(device, Mirror(hip)), (c_api.DTYPE_NAMED[site.dtype], site.size, site.size)
    with kernels_run() as ran:
        for suite in suites.get(source, [source.removeprefix("vector_")]):
            self_check.check(*pairs[suite], torch.device("cpu"), *problem, suite)
    assert_all_ran(ran, device, source, site)

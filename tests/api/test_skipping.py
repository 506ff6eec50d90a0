"""A GPU leaves out what masks hide, and nothing else. The CPU's own tiles are tested in cpu/.

A weight of 0 times NaN is NaN, so a NaN in v shows whether its tile was computed.
"""

import pytest
import torch
from support.cases import Case
from support.common import kernels_run, on_each_device
from support.rules import Expected
from support.runners import on_each_gpu

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._selection.loop import shared_loop

HIDING = [False, -torch.inf, "lowest", -1e4]


@pytest.fixture(autouse=True)
def _not_in_hoppers_own_loops():
    with shared_loop():
        yield


def as_mask(visible, hiding, dtype):
    if hiding is False:
        return visible
    value = torch.finfo(dtype).min if hiding == "lowest" else hiding
    return torch.full(visible.shape, -0.0, dtype=dtype).masked_fill(~visible, value)


@on_each_gpu
@pytest.mark.parametrize("hiding", [*HIDING, "blocks"], ids=str)
def test_hidden_tiles_are_not_computed(run, hiding):
    """The first 128 rows see the first 384 keys, and the others the rest. Every step divides 384."""
    case = Case("two-documents", 140, 400, prepares=True)
    (q, k, v), options = case.inputs(run.dtype)
    visible = (torch.arange(140)[:, None] < 128) == (torch.arange(400) < 384)
    if hiding == "blocks":
        options["block_mask"] = visible[::64, ::64]
    else:
        options["attn_mask"] = as_mask(visible, hiding, run.dtype)
    out_gradient = case.result_gradients(run.dtype)[0]
    clean = run(case, (q, k, v), options), *run(case, (q, k, v), options, out_gradient, None)
    v[:, 384:] = out_gradient[:, 128:] = torch.nan
    spoilt = run(case, (q, k, v), options), *run(case, (q, k, v), options, out_gradient, None)
    for before, after, end in zip(clean, spoilt, (128, 128, 384, 384), strict=True):
        assert torch.equal(after[:, :end], before[:, :end])
        assert after[:, end:].isnan().all()


@on_each_gpu
def test_padded_keys_are_not_computed(run):
    case = Case("padded", 40, 400, prepares=True)
    (q, k, v), options = case.inputs(run.dtype)
    expected = Expected(q, k[:, 384:], v[:, 384:])
    v[:, :384] = torch.nan
    expected.check(
        run(case, (q, k, v), options | {"attn_mask": as_mask(torch.arange(400) >= 384, "lowest", run.dtype)})
    )


@on_each_gpu
@pytest.mark.parametrize("hiding", [False, "lowest"], ids=str)
@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("place", [(0, 192), (15, 255), (34, 262)], ids=str)
def test_one_element_makes_a_tile_count(run, place, kept, hiding):
    case = Case("one-element", 35, 263, prepares=True)
    (q, k, v), options = case.inputs(run.dtype)
    k[:, place[1]] = q[:, place[0]]  # That key would have most of the row's weight.
    visible = (torch.arange(263) < 64).repeat(35, 1) | kept
    visible[place] = not kept
    mask = as_mask(visible, hiding, run.dtype)
    Expected(q, k, v, attn_mask=mask).check(run(case, (q, k, v), options | {"attn_mask": mask}))


@on_each_gpu
@pytest.mark.parametrize("cause", ["query", "key", "negative-scale", "negative-slope", "window", "deep-anchor"])
def test_a_key_under_a_faint_bias_counts_where_it_can(run, cause):
    """Row 5 gives all its weight to key 0, despite a bias of -8192."""
    case = Case("outweighed", 40, 400, prepares=True)
    (q, k, v), options = case.inputs(run.dtype)
    mask = options["attn_mask"] = as_mask(torch.arange(400).expand(40, 400) >= 384, -8192.0, run.dtype)
    q[..., 0] = k[..., 0] = 0
    sizes = {"query": (2**15, 4), "key": (4, 2**15), "negative-scale": (-512, 256), "negative-slope": (0, 0)}
    q[0, 5, 0, 0], k[0, 0, 0, 0] = sizes.get(cause, (32, 32))
    options |= {
        "negative-scale": {"softmax_scale": -0.125},
        "negative-slope": {"alibi_slopes": torch.tensor([-30.0])},
        "window": {"causal": True},
    }.get(cause, {})
    if cause == "deep-anchor":
        mask[5, 384:] = -8192
    torch.testing.assert_close(run(case, (q, k, v), options)[:, 5], v[:, 0])


@on_each_gpu
def test_a_nan_in_a_hidden_part_of_the_mask_counts(run):
    case = Case("nan", 40, 400, prepares=True)
    tensors, options = case.inputs(run.dtype)
    options["attn_mask"] = as_mask(torch.arange(400).expand(40, 400) >= 384, -torch.inf, run.dtype)
    options["attn_mask"][3, 7], options["attn_mask"][21, 200] = torch.nan, -torch.nan
    assert run(case, tensors, options).isnan().any(-1).flatten().nonzero().flatten().tolist() == [3, 21]


# ---- flash_attn_func's argument ----

X = torch.ones(1, 130, 2, 8)


@pytest.mark.parametrize(
    ("mask", "kind", "message"),
    [
        (torch.ones(3, 3), TypeError, "block_mask has dtype torch.float32; it must be torch.bool"),
        (torch.ones(2, 3, dtype=torch.bool), ValueError, r"block_mask has shape \(2, 3\).*\(1, 2, 3, 3\)"),
        (torch.ones(130, 130, dtype=torch.bool), ValueError, r"ceil\(queries / 64\)"),
        ([[True]], TypeError, "block_mask is a list"),
    ],
)
def test_a_bad_block_mask_is_refused(mask, kind, message):
    with pytest.raises(kind, match=message):
        flash_attn_func(X, X, X, block_mask=mask)


@on_each_device
def test_a_block_mask_is_compiled_with_its_gradients(device):
    (q, k, v), options = Case("compiled", 130, 200, heads=2, blocks="hqk").inputs(torch.bfloat16, device)
    results = []
    for function in (flash_attn_func, torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")):
        with kernels_run() as ran:
            out = function(q.requires_grad_(), k, v, **options)
        assert ran
        results.append((out, *torch.autograd.grad(out, q, q.detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)

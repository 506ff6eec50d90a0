"""Properties of the backward pass that need altered inputs, for every tier.

Each takes a case, a dtype, a device and `differentiate(tensors, options, out_gradient, lse_gradient=None)`, which
returns dq, dk, dv and any sinks' gradient.
"""

import itertools

import torch

from support.cases import MOST_OFFSET_ERROR, Case
from support.rules import ExpectedGradients

SPOILT = (
    Case("spoilt", 70, 90, 32, heads=2),
    Case("spoilt-general", 70, 90, 32, heads=2, softcap=9.0, alibi="shared"),
)
# Each hides all keys but a few from every row.
HIDING = (
    Case("hidden-by-a-mask", 8, 2100, 32, mask=("bool", "k")),
    Case("hidden-by-a-finite-mask", 8, 2100, 32, mask=("lowest", "k")),
    Case("hidden-by-each-row's-mask", 8, 2100, 32, mask=("bool", "qk")),
    Case("hidden-by-a-window", 8, 2100, 32, window_size=(20, 0)),
    Case("hidden-by-a-window-in-few-keys", 8, 1000, 32, window_size=(20, 0)),
    Case("hidden-by-blocks", 8, 2047, 32, blocks="qk"),
    Case("hidden-from-one-head-of-two", 8, 2100, 32, heads=2, key_heads=1, mask=("bool", "hqk")),
    Case("hidden-from-one-head-in-few-keys", 8, 64, 32, heads=2, key_heads=1, mask=("bool", "hqk")),
    Case("hidden-from-one-head-of-many", 2, 2100, 32, heads=11, key_heads=1, mask=("bool", "hqk")),
    Case("hidden-from-one-head-by-blocks", 2, 2047, 32, heads=3, key_heads=1, blocks="hqk"),
)
IN_HALVES = Case("masked-in-halves", 128, 128, 32, heads=2, key_heads=1, data="offset_summed")
BETWEEN_SAMPLES = Case("masked-between-samples", 32, 128, 32, heads=2, key_heads=1, data="offset_summed")
ON_ITSELF = Case("peaked-on-itself", 64, 64, 32)
WITH_FP32_INPUTS = Case("nan-payloads", 20, 24, 32, heads=2)
IN_A_GROUP = Case("nan-in-a-group", 20, 20, 32, heads=4, key_heads=2, window_size=(0, 0), softcap=9.0)
IN_A_MASK = Case("nan-in-a-mask", 32, 32, 32, heads=2, key_heads=1, data="offset", mask=("bias", "hqk"))
FULL_NANS = (0x7FFFFFFF, -1)  # As int32. Adding half an ulp of bf16 carries them over into a zero.


def check_that_nan_reaches_dv(case, dtype, device, differentiate):
    """A row with a NaN score has no finite probability, so all of its head's dV is NaN, as in PyTorch."""
    out_gradient, _ = case.result_gradients(dtype, device)
    clean = differentiate(*case.inputs(dtype, device), out_gradient)
    for which in (0, 1):
        tensors, options = case.inputs(dtype, device)
        tensors[which][0, 5, 1, 3] = torch.nan
        gradients = differentiate(tensors, options, out_gradient)
        assert gradients[2][:, :, 1].isnan().all()
        assert gradients[0][0, 5, 1].isnan().all()
        assert all(torch.equal(ours[:, :, 0], other[:, :, 0]) for ours, other in zip(gradients, clean, strict=True))


def check_that_any_nan_counts(case, dtype, device, differentiate):
    """Only fp32 inputs have room for a long payload. Each gets one in the first row of the first head."""
    (q, k, v), options = case.inputs(dtype, device)
    out_gradient, _ = case.result_gradients(dtype, device)
    rows = (case.batch, case.heads, case.queries)
    shapes = {"attn_mask": (*rows, case.keys), "alibi_slopes": rows[1:2], "sinks": rows[1:2], "lse_gradient": rows}
    for (name, shape), bits in itertools.product(shapes.items(), FULL_NANS):
        given = {name: torch.zeros(shape, device=device)}
        given[name].view(torch.int32).view(-1)[0] = bits
        lse_gradient = given.pop("lse_gradient", None)
        dq, dk, dv, *_ = differentiate((q, k, v), options | given, out_gradient, lse_gradient)
        assert dq[0, 0, 0].isnan().all(), name
        assert dk[0, :, 0].isnan().all(), name
        assert (dv[0, :, 0].isnan() == (lse_gradient is None)).all(), name
        assert all(gradient[:, :, 1].isfinite().all() for gradient in (dq, dk, dv)), name


def check_that_nan_spares_its_group(case, dtype, device, differentiate):
    """The rows of a group's heads share a wave, and its branches. Each sees one key, so its dQ is all rounding."""
    tensors, options = case.inputs(dtype, device)
    out_gradient, _ = case.result_gradients(dtype, device)
    clean = differentiate(tensors, options, out_gradient)[0]
    tensors[0][0, 1, 1, 3] = torch.nan
    dq = differentiate(tensors, options, out_gradient)[0]
    assert dq[0, 1, 1].isnan().all()
    assert torch.equal(dq[:, :, 0], clean[:, :, 0])


def check_that_nan_in_a_mask_spares_its_group(case, dtype, device, differentiate):
    """The heads of a group share the keys' centre. Each key is a sample for it here."""
    tensors, options = case.inputs(dtype, device)
    out_gradient, _ = case.result_gradients(dtype, device)
    options["attn_mask"][:, :, 5] = -torch.inf
    options["attn_mask"][0, 5, 5] = 0  # Only this entry shows the key.
    clean = differentiate(tensors, options, out_gradient)[0]
    options["attn_mask"][0, 5, 5] = torch.nan
    assert torch.equal(differentiate(tensors, options, out_gradient)[0][:, :, 1], clean[:, :, 1])


def check_that_hidden_keys_do_not_spoil_dq(case, dtype, device, differentiate):
    """Most samples for the keys' centre fall on hidden keys here, or all of them."""
    (q, k, v), options = case.inputs(dtype, device)
    shown = slice(-30, None)
    if (mask := options.get("attn_mask")) is not None:
        shown = slice(1000, 1020) if case.keys > 1020 else slice(32, None)
        hidden, kept = (False, True) if mask.dtype == torch.bool else (torch.finfo(dtype).min, 0)
        mask.fill_(hidden)[..., shown] = kept
    elif case.blocks:
        shown = slice(960, 1024)
        (mask := options["block_mask"]).fill_(False)[..., 15] = True
    else:
        k[:, -1] = 0  # The one visible key that is sure to be a sample then has no weight.
    if case.heads > 1:  # The others see only the huge keys.
        mask[1:] = ~mask[1:]
    usual = k[:, shown].clone()
    k.fill_(1e4)[:, shown] = usual
    out_gradient, _ = case.result_gradients(dtype, device)
    exact = ExpectedGradients(q, k, v, out_gradient, **options).exact[0][:, :, 0]
    dq = differentiate((q, k, v), options, out_gradient)[0][:, :, 0]
    assert (dq - exact).norm() <= MOST_OFFSET_ERROR * exact.norm()


def check_that_masks_leave_the_keys_centre(case, dtype, device, differentiate):
    """No key is seen by both heads, or by the row on its diagonal."""
    tensors, options = case.inputs(dtype, device)
    out_gradient, _ = case.result_gradients(dtype, device)
    crossed = ~torch.eye(2, dtype=torch.bool, device=device)
    for blocks in (crossed[:, None].repeat(1, 2, 1), crossed):
        whole = blocks.repeat_interleave(64, -1).repeat_interleave(64, -2)
        exact = ExpectedGradients(*tensors, out_gradient, attn_mask=whole).exact[0]
        for mask in ({"attn_mask": whole}, {"block_mask": blocks}):
            dq = differentiate(tensors, options | mask, out_gradient)[0]
            assert (dq - exact).norm() <= MOST_OFFSET_ERROR * exact.norm()


def check_that_unsampled_keys_have_a_centre(case, dtype, device, differentiate):
    """Every fourth key is a sample, counted from either end. The first head sees none of them."""
    tensors, options = case.inputs(dtype, device)
    out_gradient, _ = case.result_gradients(dtype, device)
    unsampled = torch.arange(case.keys, device=device) % 4 == 1
    for second in (unsampled, ~unsampled, torch.zeros_like(unsampled)):
        mask = {"attn_mask": torch.stack([unsampled, second])[:, None]}
        exact = ExpectedGradients(*tensors, out_gradient, **mask).exact[0]
        dq = differentiate(tensors, options | mask, out_gradient)[0]
        assert (dq - exact).norm() <= MOST_OFFSET_ERROR * exact.norm()


def check_that_tiny_probabilities_count(case, dtype, device, differentiate):
    """Each query is its own key, and the others together have about a millionth of its weight. dQ is all theirs."""
    (q, _, v), options = case.inputs(torch.float32, device)
    q, v = (q * (2 * case.head_size**0.5) / q.norm(dim=-1, keepdim=True)).to(dtype), v.to(dtype)
    out_gradient, _ = case.result_gradients(dtype, device)
    exact = ExpectedGradients(q, q, v, out_gradient, **options).exact[0]
    dq = differentiate((q, q.clone(), v), options, out_gradient)[0]
    assert (dq - exact).norm() <= 0.1 * exact.norm()


PROPERTIES = (
    (check_that_tiny_probabilities_count, ON_ITSELF),
    *((check_that_nan_reaches_dv, case) for case in SPOILT),
    (check_that_any_nan_counts, WITH_FP32_INPUTS),
    (check_that_nan_spares_its_group, IN_A_GROUP),
    (check_that_nan_in_a_mask_spares_its_group, IN_A_MASK),
    (check_that_masks_leave_the_keys_centre, IN_HALVES),
    (check_that_unsampled_keys_have_a_centre, BETWEEN_SAMPLES),
    *((check_that_hidden_keys_do_not_spoil_dq, case) for case in HIDING),
)

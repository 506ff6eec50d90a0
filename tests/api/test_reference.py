"""The shipped reference against torch's math SDPA in fp64, with each option written out as a dense bias."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_rocm._reference import addressing, sequences
from flash_attn_rocm._reference import attention as reference
from flash_attn_rocm._reference.case import Case

GROUPED = {"head_size": 8, "batch": 2, "heads": 4, "key_heads": 2}
CASES = (
    Case("plain", 13, 21, 8),
    Case("grouped", 13, 21, **GROUPED, value_head_size=5, softmax_scale=-0.7),
    Case("causal-more-keys", 13, 21, **GROUPED, causal=True),
    Case("causal-empty-rows", 21, 13, **GROUPED, causal=True),
    Case("window", 13, 21, **GROUPED, window_size=(4, 2)),
    Case("window-causal", 13, 21, **GROUPED, window_size=(4, 2), causal=True),
    Case("alibi", 13, 21, **GROUPED, alibi="per_batch"),
    Case("softcap", 13, 21, **GROUPED, softcap=1.5, alibi="shared"),
    Case("bool-mask", 13, 21, **GROUPED, mask=("most_keys", "b1qk"), causal=True),
    Case("bias", 13, 21, **GROUPED, mask=("normal", "hqk")),
    Case("padding", 13, 71, **GROUPED, mask=("padded_end", "111k")),
    Case("dropout", 13, 21, **GROUPED, causal=True, dropout_p=0.3),
)
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def by_sdpa(case, q, k, v, options):
    """Return the output and the LSE. SDPA on an identity matrix gives the weights, to which dropout applies."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(case.heads // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * (case.softmax_scale or case.head_size**-0.5)
    bias = case.softcap * (scores / case.softcap).tanh() - scores if case.softcap else torch.zeros_like(scores)
    shift, (left, right) = case.keys - case.queries, case.window_size
    if case.alibi:
        distances = torch.tensor([[abs(i + shift - j) for j in range(case.keys)] for i in range(case.queries)])
        bias = bias - options["alibi_slopes"].double()[..., None, None] * distances
    seen = torch.ones(case.queries, case.keys, dtype=torch.bool)
    seen = seen.triu(shift - left) if left >= 0 else seen
    seen = seen.tril(shift) if case.causal else seen.tril(shift + right) if right >= 0 else seen
    if case.mask and options["attn_mask"].dtype == torch.bool:
        seen = seen & options["attn_mask"]
    elif case.mask:
        bias = bias + options["attn_mask"]
    bias = bias.masked_fill(~seen, -math.inf)
    identity = torch.eye(case.keys, dtype=q.dtype).expand(*k.shape[:3], -1)
    with sdpa_kernel(SDPBackend.MATH):
        weights = torch.nn.functional.scaled_dot_product_attention(q, k, identity, bias, scale=case.softmax_scale)
    if case.dropout_p:
        weights = weights * keeps(case, options) / (1 - case.dropout_p)
    lse = (scores + bias).detach().logsumexp(-1).nan_to_num(neginf=math.inf)
    return (weights @ v).transpose(1, 2), lse


def keeps(case, options):
    rows = torch.arange(math.prod(case.mask_shape("bhq"))).view(case.mask_shape("bhq"))
    return reference.dropout_keeps(options["dropout_seed"], rows, case.keys, case.dropout_p)


def assert_agree(case, found, expected):
    tolerance = 2e-6 if case.mask and case.mask[0] != "most_keys" else 1e-12  # A biased score is rounded to fp32.
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@each_case
def test_results_and_gradients_agree_with_sdpa(case):
    tensors, options = case.inputs(torch.float64)
    leaves = [x.requires_grad_() for x in tensors]
    found, expected = reference.attention(*leaves, **options), by_sdpa(case, *leaves, options)
    assert_agree(case, found, expected)
    out_gradient = torch.randn(found[0].shape, generator=case.generator("gradients")).double()
    assert_agree(case, *(torch.autograd.grad(out, leaves, out_gradient) for out, _ in (found, expected)))


@each_case
@pytest.mark.parametrize("scores_per_chunk", [1, 2**24])
def test_a_sample_of_queries_keeps_its_places(case, scores_per_chunk, monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", scores_per_chunk)
    tensors, options = case.inputs(torch.bfloat16)
    sample = torch.tensor([12, 0, 5, 6])
    out, lse = by_sdpa(case, *(x.double() for x in tensors), options)
    found = reference.attention(*tensors, **options, queries=sample, dtype=torch.float64)
    assert_agree(case, found, (out[:, sample], lse[:, :, sample]))


def test_a_sample_costs_only_its_own_rows():
    q, (_, k, v) = torch.ones(()).expand(1, 2**40, 1, 8), CASES[0].inputs(torch.float32)[0]
    out, _ = reference.attention(q, k, v, causal=True, queries=torch.tensor([0, 2**40 - 21]), dtype=torch.float64)
    assert torch.equal(out[:, 0], torch.zeros(1, 1, 8))
    assert torch.equal(out[:, 1], v[:, 0])


def test_dropout_takes_a_mask_in_place_of_a_seed():
    case = CASES[-1]
    tensors, options = case.inputs(torch.float64)
    expected, mask = by_sdpa(case, *tensors, options), keeps(case, options)
    del options["dropout_seed"]
    assert_agree(case, reference.attention(*tensors, **options, dropout_mask=mask), expected)
    with pytest.raises(ValueError, match="dropout needs"):
        reference.attention(*tensors, **options)


@pytest.mark.parametrize("case", [case for case in CASES if not (case.mask or case.dropout_p)], ids=str)
def test_packing_and_paging_change_no_result(case):
    (q, k, v), options = case.inputs(torch.float64)
    expected, _ = by_sdpa(case, q, k, v, options)
    packing = addressing.packing([case.queries] * case.batch, [case.keys] * case.batch, q.device)
    packed, _ = sequences.packed_attention(*(x.flatten(0, 1) for x in (q, k, v)), **packing, **options)
    assert_agree(case, packed.view_as(expected), expected)
    *pages, table = addressing.paginate(k, v, 4, case.generator("pages"))
    paged, _ = sequences.cached_attention(q, *pages, [case.keys] * case.batch, block_table=table, **options)
    assert_agree(case, paged, expected)


def test_the_reference_needs_no_extension():
    """Under the command's name, the package itself imports nothing."""
    program = """
import sys
sys.argv[0], sys.modules["flash_attn_rocm._C"] = "flash-attn-rocm", None
from flash_attn_rocm._reference import addressing, attention, case, sequences
print(*attention.attention(*case.Case("small", 2, 3).inputs(attention.torch.float64)[0])[0].shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"2", b"1", b"64"]

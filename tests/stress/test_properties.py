"""What holds for any call, on the CPU and on each simulated family. All memory around the tensors holds NaN."""

import dataclasses
import math

import back_ends
import effort
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import Problem, problems
from support import c_api_cases
from support.cases import Case
from support.rules import Expected, ExpectedGradients
from support.sequence_cases import CacheCase, PackedCase, SequenceCase

from flash_attn_rocm._reference.sequences import cache_slots

# ---- The accuracy rules ----

REDRAWS = 15


def run_with_reference(back_end, problem):
    case, dtype = problem.case, back_end.dtype
    tensors, options, gradients = problem.inputs(dtype)
    results = back_end.run(problem, tensors, options, gradients)
    if isinstance(case, CacheCase):
        case.check_caches(*tensors[1:], dtype)
    if problem.backward:
        return [results], case.expect(ExpectedGradients, dtype, "cpu", *case.result_gradients(dtype))
    return [x[None] if isinstance(case, PackedCase) else x for x in results], case.expect(Expected, dtype, "cpu")


def as_one_batch(*parts):
    """Join results, or references, along their first axis."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(parts)
    if isinstance(first, list | tuple):
        return list(map(as_one_batch, *parts))
    if isinstance(first, Expected | ExpectedGradients):
        joined = object.__new__(type(first))
        vars(joined).update({name: as_one_batch(*(vars(part)[name] for part in parts)) for name in vars(first)})
        return joined
    return first if isinstance(first, torch.dtype) else max(parts)


def settle_ties(result, exact):
    """Either neighbour of a tie is right. That matters where weights such as 1 or 1/4 leave plain PyTorch no error."""
    rounded = exact.to(result.dtype)
    return torch.where((result - exact).abs() <= (rounded - exact).abs() + 1e-6, rounded, result)


def meets_the_rules(back_end, data):
    """The rules compare largest errors, and over a few values plain PyTorch's may be small by luck. So a problem that
    misses them is judged again within a larger batch, whose other entries differ from it in their values alone."""
    problem = data.draw(problems(back_end.room))
    results, expected = run_with_reference(back_end, problem)
    try:
        expected.check(*results)
    except AssertionError:
        cases = (dataclasses.replace(problem.case, name=f"{problem.case}-{draw}") for draw in range(REDRAWS))
        others = (run_with_reference(back_end, dataclasses.replace(problem, case=case)) for case in cases)
        results, expected = as_one_batch((results, expected), *others)
        if problem.backward:
            results = [list(map(settle_ties, results[0], expected.exact))]
        expected.check(*results)


@effort.examples(120)
@given(back_ends.cpus, st.data())
def test_the_cpu_meets_the_rules(back_end, data):
    meets_the_rules(back_end, data)


@back_ends.on_each_family
@effort.examples(14)
@given(data=st.data())
def test_a_gpu_meets_the_rules(target, data):
    meets_the_rules(data.draw(back_ends.simulated(target)), data)


@back_ends.on_each_kind
def test_a_subnormal_softcap_has_gradients(back_end):
    case = Case("subnormal-softcap", 20, 21, 16, softcap=1e-39)
    results, expected = run_with_reference(back_end, Problem(case, True, 0, False))
    expected.check(*results)


# ---- NaN and infinity ----


def tokens_of(case, sequence, k, options):
    """Return the indices of a sequence's tokens in q and in k, up to the axis of the heads."""
    queries = keys = (sequence, slice(None))
    if isinstance(case, PackedCase):
        queries, keys = ((slice(*options[f"cu_seqlens_{side}"][sequence:][:2].tolist()),) for side in "qk")
    if isinstance(case, CacheCase) or "block_table" in options:
        addressing = {name: options.get(name) for name in ("block_table", "cache_batch_idx")}
        keys = cache_slots(k, sequence, range(case.keys[sequence]), **addressing)
    return queries, keys


def assert_isolated(back_end, problem, value, sequence, head, whole_group):
    """Fill all inputs with `value`, but for what one query head of one sequence reads, or its `whole_group`. Its
    results must keep their bits; the gradients of its key head only if no query head that shares it was spoilt."""
    case, clean = problem.case, back_end.run(problem, *problem.inputs(back_end.dtype))
    (q, k, v), options, gradients = inputs = problem.inputs(back_end.dtype)
    queries, keys = tokens_of(case, sequence, k, options)
    group = case.heads // case.key_heads
    key_head = head // group
    heads = slice(key_head * group, (key_head + 1) * group) if whole_group else slice(head, head + 1)
    in_q, in_k, in_lse = (*queries, heads), (*keys, key_head), (*queries[:-1], heads, queries[-1])

    spared = [(q, in_q), (k, in_k), (v, in_k), *zip(gradients, (in_q, in_lse), strict=False)]
    spared += [(options.get(new), (sequence, slice(None), key_head)) for new in "kv"]
    if case.alibi == "per_batch":
        spared.append((options["alibi_slopes"], (sequence, heads)))
    if case.mask and case.mask[1].startswith("bh") and options["attn_mask"].is_floating_point():
        spared.append((options["attn_mask"], (sequence, heads)))
    for tensor, index in spared:
        if tensor is not None:
            kept = tensor[index].clone()
            tensor.fill_(value)[index] = kept
    spoilt = back_end.run(problem, *inputs)

    places = (in_q, in_lse) if not problem.backward else (in_q, in_k, in_k) if whole_group else (in_q,)
    for before, after, index in zip(clean, spoilt, places, strict=False):
        assert c_api_cases.same_bits([before[index]], [after[index]])
    if math.isnan(value):  # Where it is, it must not vanish either.
        clean[0][in_q] = 0
        assert spoilt[0][clean[0] != 0].isnan().all()


def is_isolated(back_end, data):
    problem = data.draw(problems(back_end.room, least=2))
    case = problem.case
    batch = len(case.keys) if isinstance(case, SequenceCase) else case.batch
    choices = ([math.nan, math.inf, -math.inf], range(batch), range(case.heads), [True, False])
    assert_isolated(back_end, problem, *data.draw(st.tuples(*map(st.sampled_from, choices))))


@effort.examples(120)
@given(back_ends.cpus, st.data())
def test_a_nan_stays_in_its_place_on_the_cpu(back_end, data):
    is_isolated(back_end, data)


@pytest.mark.skipif(not effort.LONG, reason="only for a long run; set FLASH_ATTN_ROCM_TEST_EFFORT")
@back_ends.on_each_family
@effort.examples(6)
@given(data=st.data())
def test_a_nan_stays_in_its_place_on_a_gpu(target, data):
    is_isolated(data.draw(back_ends.simulated(target)), data)


# Wherever a tile, a step or a merge holds neighbours: the case, whether for gradients, and whether a group is spared.
_GQA = {"head_size": 24, "heads": 4, "key_heads": 2}
NEIGHBOURS = (
    (Case("rows-of-a-group", 19, 21, batch=2, **_GQA, mask=("bias", "bhqk"), alibi="per_batch"), True, False),
    (PackedCase("packed", (19, 3), (21, 5), **_GQA, causal=True, lse_gradient=True), True, True),
    (CacheCase("split", 1, (150, 70), **_GQA, appended=1, splits=3, leftpad=(5, 0), rotary_size=8), False, False),
    (CacheCase("paged", 18, (21, 5), **_GQA, appended=2, page_size=16), False, False),
)


@back_ends.on_each_family
@pytest.mark.parametrize(("case", "backward", "whole_group"), NEIGHBOURS, ids=str)
def test_a_nan_stays_out_of_its_neighbours_on_a_gpu(target, case, backward, whole_group):
    back_end = back_ends.Simulated(back_ends.sites_of(target)[0])
    assert_isolated(back_end, Problem(case, backward, 0, False), math.nan, 0, 1, whole_group)

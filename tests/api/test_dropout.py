"""Dropout's randomness. test_accuracy.py holds the kernels to the same mask that is examined here."""

import math

import pytest
import torch
from support.cases import Case
from support.common import needs_gpu, on_each_device
from support.sequence_cases import PackedCase

from flash_attn_rocm import flash_attn_func, flash_attn_varlen_func
from flash_attn_rocm._reference.attention import dropout_keeps

MOST_DEVIATIONS = 5.5  # A fair draw goes beyond this once in 26 million.


def keeps(seed=(1, 0), rows=1024, keys=1024, dropout_p=0.5, first_row=0):
    return dropout_keeps(torch.tensor(seed), first_row + torch.arange(rows), keys, dropout_p)


def coins(**options):
    return keeps(**options).float() * 2 - 1


def assert_fair(coins, dim=None):
    sums = coins.sum(dim)
    assert sums.abs().max() < MOST_DEVIATIONS * math.sqrt(coins.numel() / sums.numel())


def kept_by_the_kernel(q, keys, attend):
    """With equal scores and the identity for v, the output is the mask. Return it beside S_dmask."""
    v = torch.eye(keys, dtype=q.dtype, device=q.device)[:, None].expand(*q.shape[:-3], keys, q.shape[-2], keys)
    out, _, signs = attend(q, v[..., : q.shape[-1]], v)
    return (out > 0).transpose(-3, -2), signs


@pytest.mark.parametrize("dropout_p", [0.001, 0.17, 0.5, 0.99])
def test_the_rate_overall_and_in_each_row_and_key(dropout_p):
    deviations = (~keeps(dropout_p=dropout_p)).double().sub(dropout_p) / math.sqrt(dropout_p * (1 - dropout_p))
    assert_fair(deviations)
    for dim in (0, 1):  # Sums that vary too little would be as wrong as ones that vary too much.
        assert deviations.sum(dim).square().mean() / 1024 == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("seed", [(0, 0), (1, 0), (2**62 - 1, 12345)])
def test_no_two_rows_and_no_two_keys_are_correlated(seed):
    draws = coins(seed=seed)
    for vectors in (draws, draws.T):
        products = (vectors @ vectors.T).fill_diagonal_(0) / math.sqrt(1024)
        assert products.abs().max() < MOST_DEVIATIONS + 0.5  # There are half a million pairs.
        assert products.square().mean() == pytest.approx(1, abs=0.02)


def test_no_shift_along_rows_and_keys_repeats_the_mask():
    autocorrelation = torch.fft.irfft2(torch.fft.rfft2(coins().double()).abs().square()).flatten()[1:] / 1024
    assert autocorrelation.abs().max() < MOST_DEVIATIONS + 0.5


@pytest.mark.parametrize("rows_apart", [1024, 4096, 2**20, 2**29])
def test_heads_are_independent(rows_apart):
    agreement = coins(rows=256) * coins(rows=256, first_row=rows_apart)
    for dim in (None, 0, 1):
        assert_fair(agreement, dim)


def test_seeds_that_differ_in_one_bit_are_independent():
    first = coins(seed=(0, 0), rows=32)
    for bit in range(62):
        for seed in ((1 << bit, 0), (0, 1 << bit)):
            assert_fair(first * coins(seed=seed, rows=32))


@on_each_device
def test_s_dmask_shows_what_the_kernel_dropped(device):
    q = torch.zeros(2, 150, 3, 8, dtype=torch.bfloat16, device=device)
    kept, signs = kept_by_the_kernel(q, 72, lambda *x: flash_attn_func(*x, 0.17, return_attn_probs=True))
    assert (signs.shape, signs.dtype) == ((2, 3, 256, 128), q.dtype)
    assert torch.equal(signs[:, :, :150, :72] >= 0, kept)
    assert kept.float().mean().item() == pytest.approx(0.83, abs=0.01)


@on_each_device
def test_s_dmask_of_a_packed_batch(device):
    (q, _, _), options = PackedCase("signs", (30, 0, 140), (40, 9, 23), 8, heads=2).inputs(torch.float16, device)
    kept, signs = kept_by_the_kernel(
        torch.zeros_like(q), 72, lambda *x: flash_attn_varlen_func(*x, **options, dropout_p=0.4, return_attn_probs=True)
    )
    assert signs.shape == (3, 2, 256, 128)
    assert torch.equal(signs[0, :, :30, :40] >= 0, kept[:, :30, :40])
    assert torch.equal(signs[2, :, :140, :23] >= 0, kept[:, 30:, 49:])


@on_each_device
def test_the_mask_follows_torchs_generator(device):
    tensors, _ = Case("seeded", 40, 40).inputs(torch.float16, device)

    def two_calls(seed):
        torch.manual_seed(seed)
        flash_attn_func(*tensors)  # Draws nothing.
        return torch.stack([flash_attn_func(*tensors, 0.5) for _ in range(2)])

    first = two_calls(1)
    torch.manual_seed(1)
    assert torch.equal(flash_attn_func(*tensors, 0.5), first[0])
    assert torch.equal(two_calls(1), first)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(two_calls(2)[0], first[0])


@on_each_device
@pytest.mark.slow
def test_each_compiled_call_has_its_own_mask_in_both_passes(device):
    def twice(q, v):
        return torch.stack([flash_attn_func(q, q, v, 0.5) for _ in range(2)])

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True)
    q, v = torch.zeros(1, 32, 1, 32, device=device), torch.eye(32, device=device).view(1, 32, 1, 32).requires_grad_()
    outs = [compiled(q, v) for _ in range(2)]
    assert len(torch.cat(outs).detach().unique(dim=0)) == 4
    for out in outs:  # The output is the dropped probabilities, whose column sums are v's gradient.
        (gradient,) = torch.autograd.grad(out.sum(), v)
        torch.testing.assert_close(gradient[0, :, 0, 0], out.sum((0, 1, 2, 3)))


@needs_gpu
def test_each_replay_of_a_graph_has_its_own_mask():
    q = torch.zeros(1, 150, 2, 8, dtype=torch.float16, device="cuda")
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        kept, signs = kept_by_the_kernel(q, 72, lambda *x: flash_attn_func(*x, 0.5, return_attn_probs=True))
    for _ in range(2):
        graph.replay()
        assert torch.equal(signs[:, :, :150, :72] >= 0, kept)
        masks.append(kept.float() * 2 - 1)
    assert_fair(masks[0] * masks[1])

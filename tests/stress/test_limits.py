"""The limits of docs/api.md: far above real use, refused at once beyond, and memory that is linear up to them."""

import contextlib
import functools

import back_ends
import pytest
import torch
from problems import Problem
from support.cases import Case
from support.common import kernels_run, on_each_device
from support.rules import Expected, ExpectedGradients

from flash_attn_rocm import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func, flash_attn_with_kvcache

MOST = 2**29
MILLION = 2**20


@contextlib.contextmanager
def allocations():
    """Yield a list that, after the block, holds the bytes that each of torch's ops allocated."""
    sizes = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield sizes
    for event in profile.function_events:
        sizes += [size for size in (event.self_cpu_memory_usage, event.self_device_memory_usage) if size > 0]


# ---- Beyond the limits ----


def vast(*shape, dtype=torch.float16, **options):
    """One element, so that a copy or an output would be the first large allocation."""
    return torch.zeros((), dtype=dtype, **options).expand(shape)


def indices(*shape):
    return vast(*shape, dtype=torch.int32)


def dense(batch=1, queries=1, keys=1, heads=1, key_heads=1, **options):
    k = vast(batch, keys, key_heads, 1, **options)
    return flash_attn_func, (vast(batch, queries, heads, 1), k, k), {"window_size": (0, 0), "dropout_p": 0.1}


def packed(batch=1, queries=1, keys=1, heads=1):
    k = vast(keys, 1, 1)
    return flash_attn_varlen_func, (vast(queries, heads, 1), k, k, *[indices(batch + 1)] * 2, 1, 1), {}


def cached(entries=1, room=16, batch=1, **options):
    cache = vast(entries, room, 1, 2)
    return flash_attn_with_kvcache, (vast(batch, 1, 1, 2), cache, cache), {"cache_seqlens": 0, **options}


def appending(batch=1, tokens=1, **options):
    cache, new = torch.zeros(1, tokens, 1, 2).half(), vast(batch, tokens, 1, 2)
    options |= {"cache_seqlens": 0, "cache_batch_idx": indices(batch)}
    return flash_attn_with_kvcache, (vast(batch, 1, 1, 2), cache, cache, new, new), options


# The call, and what the error must name: the count, its value and its limit.
BEYOND = {
    "queries": (lambda: dense(queries=MOST + 1), "q's number of tokens", MOST + 1, MOST),
    "keys": (lambda: dense(keys=MOST + 1), "k's number of tokens", MOST + 1, MOST),
    "heads": (lambda: dense(batch=2, heads=MOST // 2 + 1), "batch size times .* heads", MOST + 2, MOST),
    "rows": (lambda: dense(batch=2, queries=MOST // 2 + 1, heads=2), "q's number of rows", 2 * MOST + 4, 2 * MOST),
    "rows of k": (
        lambda: dense(keys=MOST, heads=3, key_heads=3, requires_grad=True),
        *("with gradients, k's number of rows", 3 * MOST, 2 * MOST),
    ),
    "stacked": (lambda: (flash_attn_qkvpacked_func, [vast(1, MOST + 1, 3, 1, 1)], {}), "tokens", MOST + 1, MOST),
    "packed queries": (lambda: packed(queries=MOST + 1), "q's number of tokens", MOST + 1, MOST),
    "packed keys": (lambda: packed(keys=MOST + 1), "k's number of tokens", MOST + 1, MOST),
    "packed heads": (lambda: packed(batch=MOST // 2 + 1, heads=2), "batch size times .* heads", MOST + 2, MOST),
    "packed rows": (lambda: packed(queries=MOST, heads=3), "q's number of rows", 3 * MOST, 2 * MOST),
    "room": (lambda: cached(room=MOST + 1), "k_cache's number of tokens", MOST + 1, MOST),
    "entries": (lambda: cached(MOST + 1, cache_batch_idx=indices(1)), "k_cache's number of entries", MOST + 1, MOST),
    "pages": (lambda: cached(MOST + 1, block_table=indices(1, 1)), "k_cache's number of pages", MOST + 1, MOST),
    "paged room": (lambda: cached(block_table=indices(1, MOST // 16 + 1)), "room in block_table", MOST + 16, MOST),
    "appended": (lambda: appending(MOST // 2, 3), "k's number of rows", 3 * MOST // 2, MOST),
    "rotary": (
        lambda: appending(rotary_cos=vast(MOST + 1, 1), rotary_sin=vast(MOST + 1, 1)),
        *("rotary_cos's number of positions", MOST + 1, MOST),
    ),
}


@on_each_device
@pytest.mark.parametrize("limit", BEYOND)
def test_a_size_beyond_a_limit_is_refused_before_any_allocation(device, limit):
    make_call, name, value, most = BEYOND[limit]
    with torch.device(device):
        function, arguments, options = make_call()
    refusal = pytest.raises(ValueError, match=f"{name}.* is {value}; it must be at most {most}")
    with kernels_run() as ran, allocations() as sizes, refusal:
        function(*arguments, **options)
    assert not ran
    assert not sizes


@back_ends.on_each_kind
@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "tiled"])
def test_the_longest_sequence_of_keys_works(back_end, queries):
    """All keys are the same, and a window that ends with them sees as many of 200."""
    case = Case("longest", queries, 200, 8, window_size=(100, 5), alibi="shared")
    (q, k, v), options = case.inputs(back_end.dtype)
    k, v = (x[:, :1].expand(1, MOST, 1, 8) for x in (k, v))
    results = back_end.run(Problem(case, False, 0, False), (q, k, v), options, ())
    Expected(q, k[:, :200], v[:, :200], **options).check(*results)


# ---- A million tokens ----


def test_a_million_queries_and_keys_in_both_passes():
    """Under this window the last tokens are a problem of their own, once its first rows have no gradient."""
    generator, tail = torch.Generator().manual_seed(0), 300
    q, k, v, out_gradient = (torch.randn(1, MILLION, 1, 4, generator=generator) for _ in range(4))
    out_gradient[:, -tail - 20 : -tail] = 0
    options = {"window_size": (9, 0), "alibi_slopes": torch.tensor([0.3])}
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = flash_attn_func(*leaves, **options)
    gradients = torch.autograd.grad(out, leaves, out_gradient)

    q, k, v, out_gradient = (x[:, -tail - 10 :] for x in (q, k, v, out_gradient))
    Expected(q[:, -tail:], k, v, **options).check(out[:, -tail:].detach())
    ExpectedGradients(q, k, v, out_gradient, **options).check([x[:, -tail - 10 :] for x in gradients])


@pytest.mark.parametrize("queries", [1, 13], ids=["decode", "tiled"])
def test_a_row_sums_a_million_keys(queries):
    """Values with a mean show any sum that stops growing."""
    case = Case("million", queries, MILLION, 2, data="mean_three")
    tensors, _ = case.inputs(torch.float32)
    Expected(*tensors).check(*flash_attn_func(*tensors, return_attn_probs=True)[:2])


@back_ends.on_each_kind
@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "tiled"])
def test_a_window_is_found_among_a_million_keys(back_end, queries):
    case = Case("million", queries, 200, 8, window_size=(100, 0), alibi="shared")
    (q, *near), options = case.inputs(back_end.dtype)
    k, v = (torch.cat([x.new_full((1, MILLION, 1, 8), torch.nan), x], 1) for x in near)
    case.check(*back_end.run(Problem(case, False, 0, False), (q, k, v), options, ()), back_end.dtype)


# ---- Memory ----


def train(length, device, **options):
    qkv = torch.zeros(3, 1, length, 2, 8, device=device, requires_grad=True)
    flash_attn_func(*qkv, window_size=(9, 0), **options).sum().backward()


def train_packed(length, device):
    qkv = torch.zeros(3, length, 2, 8, device=device, requires_grad=True)
    offsets = torch.tensor([0, 5, length], dtype=torch.int32, device=device)
    flash_attn_varlen_func(*qkv, offsets, offsets, length, length, 0.1, window_size=(9, 0)).sum().backward()


def prefill(length, device):
    q, k, v, *caches = torch.zeros(5, 1, length, 2, 8, device=device)
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, window_size=(9, 0))


WORK = {
    "plain": train,
    "key padding": lambda length, device: train(length, device, attn_mask=torch.zeros(length, device=device)),
    "packed with dropout": train_packed,
    "cache": prefill,
}


def requested_bytes(call, device):
    """On a GPU the profiler would count whole blocks, which may be a megabyte larger when they are used again."""
    if device == "cpu":
        with allocations() as sizes:
            call()
        return sum(sizes)
    torch.cuda.reset_accumulated_memory_stats()
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.allocated"]


@on_each_device
@pytest.mark.parametrize("work", WORK)
def test_ten_times_the_length_takes_ten_times_the_memory(device, work):
    """What the C code allocates for itself is counted in test_native.py."""
    WORK[work](16, device)  # The check on first use allocates too.
    totals = [requested_bytes(functools.partial(WORK[work], length, device), device) for length in (4096, 40960)]
    assert 5 * totals[0] < totals[1] <= 10 * totals[0]

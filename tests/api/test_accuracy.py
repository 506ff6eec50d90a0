"""Every case through the public functions, on each CPU instruction set and on the GPU if there is one."""

import contextlib
import dataclasses

import pytest
import torch
from support import cases, int8_cases, sparse_cases, torch_api
from support import sequence_cases as sequences
from support.common import IS_HOPPER, kernels_run, needs_gpu, on_each_device
from support.gradient_properties import PROPERTIES
from support.int8_cases import Int8Case
from support.rules import Expected, ExpectedGradients
from support.runners import on_each_runner

from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._selection.loop import shared_loop

# The CPU's decode kernel reads masks in a way of its own.
FEW_ROW_MASKS = tuple(
    dataclasses.replace(case, name=f"{case}-few-rows", queries=5) for case in cases.SMALL if case.mask
)
FORWARD = (
    *(*cases.SMALL, *cases.MEDIUM, *cases.SMALL_DROPOUT, *cases.MEDIUM_DROPOUT),
    *(*sequences.SMALL_PACKED, *sequences.MEDIUM_PACKED, *sequences.SMALL_CACHES, *sequences.MEDIUM_CACHES),
    *(*sparse_cases.SMALL, *sparse_cases.MEDIUM, *int8_cases.SMALL, *int8_cases.MEDIUM),
)
FULL_FORWARD = (
    *cases.FULL,
    *cases.FULL_DROPOUT,
    *sequences.FULL_PACKED,
    *sequences.FULL_CACHES,
    *sparse_cases.FULL,
    *int8_cases.FULL,
)
BACKWARD = (
    *(*cases.SMALL_GRADIENTS, *cases.MEDIUM_GRADIENTS),
    *sequences.differentiable(sequences.SMALL_PACKED + sequences.MEDIUM_PACKED),
)
FULL_BACKWARD = cases.FULL_GRADIENTS + sequences.differentiable(sequences.FULL_PACKED)
ISAS = ("avx512", "avx2", "portable")  # Caps: a machine runs the best that it has, up to each.


@pytest.fixture(params=["auto", "shared"])
def loop(request, dtype):
    """On Hopper, the loop that all GPUs share runs plain 16-bit cases only on request."""
    if request.param == "shared" and (not IS_HOPPER or dtype == torch.float32):
        pytest.skip("the GPU has one loop for this dtype")
    with shared_loop() if request.param == "shared" else contextlib.nullcontext():
        yield


each_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


def each_case_and_dtype(all_cases):
    """A plain run gives each case one dtype, in turn. The others count as slow."""
    runs = [
        pytest.param(case, dtype, marks=() if index == turn % len(cases.DTYPES) else pytest.mark.slow)
        for turn, case in enumerate(all_cases)
        for index, dtype in enumerate(cases.DTYPES)
    ]
    return pytest.mark.parametrize(("case", "dtype"), runs, ids=str)


def run_and_check(case, dtype, device, inputs=None):
    tensors, options = inputs or case.inputs(dtype, device)
    with kernels_run() as ran:
        out, lse = torch_api.attention(case, tensors, options)
    assert bool(ran) == (out.numel() > 0)
    assert all(name.startswith("cpu/") == (device == "cpu") for name in ran)
    assert any("sparse" in name for name in ran) == isinstance(case, sparse_cases.SparseCase)
    assert any("int8" in name for name in ran) == ("int8" in options)
    assert out.is_contiguous()
    case.check(out, lse, dtype, device)
    if isinstance(case, sequences.CacheCase):
        case.check_caches(*tensors[1:], dtype, device)
    if type(case) is cases.Case and not (case.dropout_p or case.prepares):
        assert torch.equal(out, flash_attn_func(*tensors, **options))  # Without the LSE.
    else:
        assert torch.equal(out, torch_api.attention(case, tensors, options)[0])


def differentiate_and_check(case, dtype, device, repeat=True):
    arguments = (case, *case.inputs(dtype, device), *case.result_gradients(dtype, device))
    with kernels_run() as ran:
        gradients = torch_api.gradients(*arguments)
    assert any("backward" in name for name in ran) == any(x.numel() for x in gradients)
    case.check_gradients(gradients, dtype, device)
    if repeat:
        assert all(map(torch.equal, gradients, torch_api.gradients(*arguments)))


@each_case_and_dtype(FORWARD + FEW_ROW_MASKS)
def test_cpu(case, dtype, monkeypatch):
    inputs = None if isinstance(case, sequences.CacheCase) else case.inputs(dtype)
    for isa in ISAS:
        monkeypatch.setenv("FLASH_ATTN_ROCM_CPU_ISA", isa)
        run_and_check(case, dtype, "cpu", inputs)


@each_case_and_dtype(BACKWARD)
def test_cpu_gradients(case, dtype, monkeypatch):
    for isa in ISAS:
        monkeypatch.setenv("FLASH_ATTN_ROCM_CPU_ISA", isa)
        differentiate_and_check(case, dtype, "cpu", repeat=isa == ISAS[0])


@needs_gpu
@pytest.mark.usefixtures("loop")
@each_dtype
@pytest.mark.parametrize("case", FORWARD, ids=str)
def test_gpu(case, dtype):
    run_and_check(case, dtype, "cuda")


@needs_gpu
@pytest.mark.usefixtures("loop")
@each_dtype
@pytest.mark.parametrize("case", BACKWARD, ids=str)
def test_gpu_gradients(case, dtype):
    differentiate_and_check(case, dtype, "cuda")


@needs_gpu
@pytest.mark.usefixtures("loop")
@each_dtype
@pytest.mark.parametrize("case", FULL_FORWARD, ids=str)
def test_gpu_at_full_size(case, dtype):
    run_and_check(case, dtype, "cuda")


@needs_gpu
@pytest.mark.usefixtures("loop")
@each_dtype
@pytest.mark.parametrize("case", FULL_BACKWARD, ids=str)
def test_gpu_gradients_at_full_size(case, dtype):
    differentiate_and_check(case, dtype, "cuda")


@needs_gpu
@pytest.mark.usefixtures("loop")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", [None, ("bool_padding", "k")], ids=str)
@pytest.mark.parametrize(
    ("data", "tokens"), [("offset", 75_600), ("offset_summed", 16_384), ("sink_about_zero", 16_384)]
)
def test_gpu_long_sums_do_not_spoil_dq(data, tokens, mask, dtype):
    """A matrix unit's sums lose a little with each key, and with so many rows the keys are not split."""
    case, rows = cases.Case("long-sums", tokens, tokens, 128, heads=2, data=data, mask=mask), slice(256)
    (q, k, v), options = case.inputs(dtype, "cuda")
    out_gradient, _ = case.result_gradients(dtype, "cuda")
    exact = ExpectedGradients(q[:, rows], k, v, out_gradient[:, rows], **options).exact[0]
    dq = torch_api.gradients(case, (q, k, v), options, out_gradient)[0][:, rows]
    if data.startswith("offset"):
        assert (dq - exact).norm() <= cases.MOST_OFFSET_ERROR * exact.norm()
    else:
        assert (dq - exact).norm() <= cases.MOST_PEAKED_ERROR * (exact.to(dtype) - exact).norm()


@on_each_device
@pytest.mark.usefixtures("loop")
@each_dtype
@pytest.mark.parametrize(("check", "case"), PROPERTIES, ids=[str(case) for _, case in PROPERTIES])
def test_gradient_properties(check, case, dtype, device):
    check(case, dtype, device, lambda *inputs: torch_api.gradients(case, *inputs))


def test_the_reference_agrees_with_sdpa():
    (q, k, v), _ = cases.Case("sdpa", 50, 50, heads=4, key_heads=2).inputs(torch.float64)
    leaves = torch_api.leaves((q, k, v))
    q_, k_, v_ = (x.transpose(1, 2) for x in leaves)
    sdpa = torch.nn.functional.scaled_dot_product_attention(q_, k_, v_, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(Expected(q, k, v, causal=True).out, sdpa.transpose(1, 2))
    gradients = torch.autograd.grad(sdpa, leaves, q.flip(1).transpose(1, 2))
    torch.testing.assert_close(ExpectedGradients(q, k, v, q.flip(1), causal=True).exact, gradients)


def test_the_rules_catch_one_wrong_small_row():
    (q, k, v), _ = cases.Case("small-row", 64, 64, heads=2).inputs(torch.bfloat16)
    v[:, :, 1] /= 1024
    expected = Expected(q, k, v)
    out = expected.out.bfloat16()
    expected.check(out)
    out[0, 5, 1] = 0
    with pytest.raises(AssertionError, match="worst row"):
        expected.check(out)


def test_the_rules_catch_truncated_probabilities():
    case = next(case for case in cases.SMALL if case.name == "mean-three")
    q, k, v = (x.float().transpose(1, 2) for x in case.inputs(torch.bfloat16)[0])
    scores = q @ k.mT * case.head_size**-0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    truncated = (weights.view(torch.int32) & -(2**16)).view(torch.float32)
    out = (truncated @ v / weights.sum(-1, keepdim=True)).transpose(1, 2).bfloat16()
    with pytest.raises(AssertionError, match="mean signed error"):
        case.check(out, None, torch.bfloat16)


@pytest.mark.parametrize("which", range(3), ids=["dq", "dk", "dv"])
def test_the_rules_catch_wrong_gradients(which):
    case = cases.Case("wrong-gradients", 200, 200, causal=True)
    expected = case.expect(ExpectedGradients, torch.bfloat16, "cpu", *case.result_gradients(torch.bfloat16))
    gradients = [x.bfloat16() for x in expected.exact]
    expected.check(gradients)
    with pytest.raises(AssertionError, match="error"):
        expected.check([x * 1.05 if i == which else x for i, x in enumerate(gradients)])
    row = gradients[which][0, 150, 0]
    row += 0.02 * torch.randn(64, generator=case.generator()).sign()  # Too little for FlashAttention's rule.
    with pytest.raises(AssertionError, match="worst row"):
        expected.check(gradients)


@on_each_runner
@pytest.mark.parametrize("value", [torch.nan, 40.0])
@pytest.mark.parametrize("kind", [cases.Case, Int8Case])
def test_one_query_head_changes_no_bit_of_its_group(run, kind, value):
    """The heads of a group share a wave, its choice to rescale, and the bytes of K."""
    case = kind("spoilt-query", 70, 300, heads=2, key_heads=1)
    (q, k, v), options = case.inputs(run.dtype)
    clean = run(case, (q, k, v), options)
    q[:, ::3, 0, 5] = value
    assert torch.equal(run(case, (q, k, v), options)[:, :, 1], clean[:, :, 1])


@on_each_runner
@pytest.mark.parametrize("prepares", [False, True])
def test_rows_without_keys_may_have_any_gradient(run, prepares):
    case = cases.Case("keyless", 45, 20, causal=True, prepares=prepares)
    tensors, options = case.inputs(run.dtype)
    out_gradient, _ = case.result_gradients(run.dtype)
    clean = run(case, tensors, options, out_gradient)
    out_gradient[:, :25] = torch.nan
    for gradient, expected in zip(run(case, tensors, options, out_gradient)[1:], clean[1:], strict=True):
        assert torch.equal(gradient, expected)

"""torch.nn.attention.varlen through PyTorch's registry."""

import dataclasses
import inspect
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.attention as registry
from support import torch_api
from support.common import kernels_run, needs_gpu, on_each_device
from support.rules import ExpectedGradients
from support.sequence_cases import PackedCase, in_slots

from flash_attn_rocm import fallback_calls
from flash_attn_rocm._passes import availability
from flash_attn_rocm._torch import varlen_ops
from flash_attn_rocm.integrations import torch_varlen

varlen = pytest.importorskip("torch.nn.attention.varlen", reason="this torch has no varlen_attn")

CASE = PackedCase("documents", (50, 0, 23), (70, 9, 23), 40, heads=2, key_heads=2)
CASES = [
    CASE,
    dataclasses.replace(CASE, name="causal", causal=True),
    dataclasses.replace(CASE, name="window", window_size=(20, 5), softmax_scale=0.3),
    dataclasses.replace(CASE, name="grouped", heads=4),
    dataclasses.replace(CASE, name="head-major", layout="bhnd"),
]


@pytest.fixture(autouse=True)
def active():
    registry.activate_flash_attention_impl("rocm_fa")
    yield
    registry.restore_flash_attention_impl()


def attend(tensors, options, function=varlen.varlen_attn, **extra):
    """Return (out, lse) for flash_attn_varlen_func's arguments."""
    extra |= {name: options[name] for name in ("seqused_k", "block_table") if name in options}
    if tensors[-3].shape[-2] != tensors[-2].shape[-2]:
        extra["enable_gqa"] = True
    if lacking := set(extra) - set(inspect.signature(varlen.varlen_attn).parameters):
        pytest.skip(f"this torch's varlen_attn has no {', '.join(sorted(lacking))}")
    lengths = [options[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    window = (-1, 0) if options.get("causal") else options.get("window_size", (-1, -1))
    aux, scale = varlen.AuxRequest(lse=True), options.get("softmax_scale")
    out, lse = function(*tensors, *lengths, return_aux=aux, scale=scale, window_size=window, **extra)
    return out, lse


def check(case, out, lse, dtype, device):
    case.check(out, lse if lse.ndim == 2 else None, dtype, device)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_forward_and_backward(device, dtype, case):
    tensors, options = case.inputs(dtype, device)
    leaves, (seed, _) = torch_api.leaves(tensors), case.result_gradients(dtype, device)
    with kernels_run() as ran:
        out, lse = attend(leaves, options)
        gradients = torch.autograd.grad(out, leaves, seed)
    assert {"backward" in name for name in ran} == {False, True}
    check(case, out.detach(), lse.detach(), dtype, device)
    case.expect(ExpectedGradients, dtype, device, seed).check(gradients)


@on_each_device
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("splits", [None, 1, 3])
def test_caches_and_out(device, page_size, splits):
    case = dataclasses.replace(CASE, causal=True, page_size=page_size)
    tensors, options, _ = in_slots(case, torch.float16, device)
    check(case, *attend(tensors, options, num_splits=splits), torch.float16, device)
    out = torch.empty_like(tensors[0])
    check(case, out, attend((out, *tensors), options, varlen.varlen_attn_out, num_splits=splits)[1], out.dtype, device)


@on_each_device
@pytest.mark.parametrize("case", [CASES[1], CASES[-1]], ids=str)
def test_compiled(device, case):
    """Inductor asserts the shapes and strides that torch has declared."""
    tensors, options = case.inputs(torch.float16, device)
    seed, _ = case.result_gradients(torch.float16, device)

    def results(function):
        leaves = torch_api.leaves(x.clone() for x in tensors)
        out, lse = attend(leaves, options, function)
        return out, lse, *torch.autograd.grad(out, leaves, seed)

    torch.compiler.reset()
    compiled = torch.compile(varlen.varlen_attn, fullgraph=True)
    torch.testing.assert_close(results(compiled), results(varlen.varlen_attn), rtol=0, atol=0)


def test_the_padded_lse_of_rocms_older_torch(monkeypatch):
    tensors, options = dataclasses.replace(CASE, spare=(3, 2)).inputs(torch.float32)
    monkeypatch.setattr(varlen_ops, "has_padded_lse", lambda: False)
    _, flat = attend(tensors, options)
    monkeypatch.setattr(varlen_ops, "has_padded_lse", lambda: True)
    _, padded = attend(tensors, options)
    assert padded.shape == (3, 2, 50)
    for rows, (first, end) in zip(padded, itertools.pairwise(options["cu_seqlens_q"].tolist()), strict=True):
        assert torch.equal(rows[:, : end - first], flat[:, first:end])
        assert rows[:, end - first :].isposinf().all()


@pytest.mark.parametrize(
    ("change", "error", "pattern"),
    [
        (lambda q, k, v: (q.double(), k.double(), v.double()), TypeError, "q has dtype torch.float64"),
        (lambda q, k, v: (q, k, v[..., :8]), ValueError, "value has head size 8; .* the query's, 40"),
        (lambda *all: [x.repeat(1, 1, 8) for x in all], NotImplementedError, "the backward pass goes up to 256"),
    ],
)
def test_what_cannot_be_served_is_refused(change, error, pattern):
    tensors, options = CASE.inputs(torch.float32)
    with pytest.raises(error, match=pattern):
        attend(change(*torch_api.leaves(tensors)), options)[0].sum().backward()


def test_an_argument_of_a_newer_torch_sends_the_call_to_torchs_kernel(monkeypatch):
    names = varlen_ops._argument_names(varlen_ops.FORWARD)
    monkeypatch.setattr(varlen_ops, "_argument_names", lambda _: [x.replace("window_size", "new") for x in names])
    before = fallback_calls().get("arguments", 0)
    with pytest.raises(NotImplementedError, match=r"aten::_flash_attention_forward.*'CPU'"):  # It has only a GPU's.
        attend(*CASE.inputs(torch.float32))
    assert fallback_calls()["arguments"] == before + 1


@needs_gpu
def test_a_gpu_without_our_kernels_keeps_torchs(monkeypatch):
    monkeypatch.setattr(availability, "gpu_problem", lambda *_: "there are no kernels")
    case = PackedCase("square", (50, 23), (50, 23), 64, heads=2, key_heads=2, causal=True)
    tensors, options = case.inputs(torch.float16, "cuda")
    leaves, (seed, _) = torch_api.leaves(tensors), case.result_gradients(torch.float16, "cuda")
    before = sum(fallback_calls().values())
    with kernels_run() as ran:
        out, _ = attend(leaves, options)
        gradients = torch.autograd.grad(out, leaves, seed)
    assert not ran
    assert sum(fallback_calls().values()) == before + 2
    case.check(out.detach(), None, torch.float16, "cuda")
    case.expect(ExpectedGradients, torch.float16, "cuda", seed).check(gradients)


@on_each_device
def test_sdpas_flash_back_end_stays_torchs(device):
    q = torch.randn(1, 2, 64, 64, dtype=torch.float16, device=device, requires_grad=True)
    with kernels_run() as ran, registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()
    assert not ran


def test_activating_twice_and_restoring():
    registry.activate_flash_attention_impl("rocm_fa")
    kept = torch_varlen._replace_kernels()  # As torch 2.11 does, which removes nothing first.
    check(CASE, *attend(*CASE.inputs(torch.float32)), torch.float32, "cpu")
    kept.remove()
    registry.restore_flash_attention_impl()
    with pytest.raises(NotImplementedError, match="'CPU'"):
        attend(*CASE.inputs(torch.float32))


def test_importing_only_registers_and_another_choice_is_kept():
    program = """
import sys, types, torch, flash_attn_rocm
from torch.nn import attention
from flash_attn_rocm.integrations.torch_varlen import activate
assert "rocm_fa" in attention.list_flash_attention_impls() and attention.current_flash_attention_impl() is None
attention.register_flash_attention_impl("other", register_fn=lambda: types.SimpleNamespace(remove=list))
attention.activate_flash_attention_impl("other")
activate()
assert attention.current_flash_attention_impl() == "other"
attention.restore_flash_attention_impl()
activate()
assert "torch._dynamo" not in sys.modules
from torch.nn.attention.varlen import varlen_attn
q, offsets = torch.ones(3, 1, 8), torch.tensor([0, 3], dtype=torch.int32)
print(varlen_attn(q, q, q, offsets, offsets, 3, 3).sum().item(), sum(flash_attn_rocm.kernel_calls().values()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout == "24.0 1\n", done.stderr
    assert "overrid" not in done.stderr.lower()  # torch warns when a kernel replaces another.

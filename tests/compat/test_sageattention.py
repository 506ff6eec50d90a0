"""SageAttention's functions against fp64, with the meaning that their arguments have there."""

import inspect
import itertools
import warnings

import pytest
import torch
from support.common import kernels_run, on_each_device
from support.int8_cases import GAUSSIAN_ERROR
from support.rules import Expected, ExpectedGradients, ExpectedOfBytes
from support.torch_api import leaves

from flash_attn_rocm._compat import sageattention
from flash_attn_rocm._compat.sageattention import sageattn, sageattn_varlen

# What follows q, k and v by position in SageAttention 2.2.
CUDA = "tensor_layout is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k"
DENSE = {
    "sageattn": "tensor_layout is_causal sm_scale return_lse",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout quantization_backend is_causal attn_mask sm_scale smooth_k "
    "return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": f"{CUDA} smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": f"{CUDA} smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": f"{CUDA} return_lse",
}
QUANTISING = {"quantization_backend": "cuda", "qk_quant_gran": "per_warp", "pv_accum_dtype": "fp32+fp32"}
QUANTISING |= {"smooth_k": True, "smooth_v": True}
each_layout = pytest.mark.parametrize("layout", ["HND", "NHD"])


def draw(queries=37, keys=50, dtype=torch.float32, device="cpu"):
    """Token-major, with two query heads for each key head. Smoothing would change these keys, whose mean is 1."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, tokens, heads, 40) for tokens, heads in ((queries, 4), (keys, 2), (keys, 2)))
    return [x.to(device, dtype) for x in (q, k + 1, v)]


def as_layout(layout, *tensors):
    """Also its own inverse."""
    return [x.transpose(1, 2) if layout == "HND" else x for x in tensors]


def top_left(q, k):
    return torch.ones(q.shape[-3], k.shape[-3], dtype=torch.bool, device=q.device).tril()


@on_each_device
@each_layout
@pytest.mark.parametrize("name", DENSE)
def test_each_name_takes_its_arguments_by_position(name, layout, device):
    q, k, v = inputs = draw(50, 50, torch.bfloat16, device)
    function, mask = getattr(sageattention, name), torch.rand(2, 1, 1, 50, device=device) < 0.8
    given = QUANTISING | {"tensor_layout": layout, "is_causal": True, "sm_scale": 0.3, "return_lse": True}
    given |= {"attn_mask": mask}
    by_position = [given.pop(parameter) for parameter in DENSE[name].split()]
    with kernels_run() as ran, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        out, lse = function(*as_layout(layout, *inputs), *by_position, **given)
    Expected(q, k, v, softmax_scale=0.3, causal=True, attn_mask=mask).check(*as_layout(layout, out), lse)
    assert out.is_contiguous()
    assert sum(ran.values()) == 1
    assert all(map(torch.equal, inputs, draw(50, 50, torch.bfloat16, device)))
    assert "attn_mask" in inspect.signature(function).parameters
    assert function.__name__ == name


@pytest.mark.parametrize("name", DENSE)
def test_the_defaults(name):
    q, k, v = draw(dtype=torch.float16)
    Expected(q, k, v).check(getattr(sageattention, name)(*as_layout("HND", q, k, v)).transpose(1, 2))


@on_each_device
@each_layout
@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(37, 50), (50, 37), (1, 9)])
def test_causal_is_aligned_to_the_top_left(queries, keys, mask_dtype, layout, device):
    q, k, v = draw(queries, keys, device=device)
    mask, whole = None, top_left(q, k)
    if mask_dtype == torch.bool:
        mask = torch.rand(keys, device=device) < 0.8
        whole = whole & mask
    elif mask_dtype:
        mask = torch.randn(4, 1, keys, device=device)
        whole = mask + whole.float().log()
    tensors, out_gradient = leaves((q, k, v)), torch.randn_like(q)
    out, lse = sageattn(*as_layout(layout, *tensors), layout, True, return_lse=True, attn_mask=mask)
    assert out.is_contiguous()
    (out,) = as_layout(layout, out)
    Expected(q, k, v, attn_mask=whole).check(out, lse)
    ExpectedGradients(q, k, v, out_gradient, attn_mask=whole).check(torch.autograd.grad(out, tensors, out_gradient))


@pytest.mark.usefixtures("cpu_runs_8_bits")
def test_gradients_under_vmap_are_exact():
    q, k, v = tensors = leaves(draw(300, 300))
    out = torch.vmap(lambda *x: sageattn(*(y[None] for y in x), "NHD")[0])(q, k, v)
    ExpectedGradients(q, k, v, q.detach()).check(torch.autograd.grad(out, tensors, q.detach()))


@each_layout
@pytest.mark.usefixtures("cpu_runs_8_bits")
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_long_call_runs_in_8_bits_unless_it_needs_gradients(is_causal, layout):
    q, k, v = draw(300, 300)
    with kernels_run() as ran:
        out, lse = sageattn(*as_layout(layout, q, k, v), layout, is_causal, return_lse=True)
    assert any("int8" in name for name in ran)
    assert out.is_contiguous()
    ExpectedOfBytes(q, k, v, GAUSSIAN_ERROR, causal=is_causal).check(*as_layout(layout, out), lse)
    out = sageattn(*as_layout(layout, *leaves((q, k, v))), layout, is_causal)
    Expected(q, k, v, causal=is_causal).check(*as_layout(layout, out.detach()))


@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_mask_of_any_float_type(mask_dtype):
    q, k, v = draw(dtype=torch.float16)
    mask = torch.randn(2, 1, 37, 50).to(mask_dtype)
    mask[..., 40:] = -torch.finfo(mask_dtype).max
    Expected(q, k, v, attn_mask=mask.float()).check(sageattn(q, k, v, "nhd", attn_mask=mask))


def test_in_sdpas_place():
    q, k, v = as_layout("HND", *draw())
    options = {"attn_mask": torch.randn(37, 50), "dropout_p": 0.0, "is_causal": False, "scale": 0.7, "enable_gqa": True}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = sageattn(q, k, v, **options)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, **options))


@pytest.mark.parametrize("keyword", [{"dropout_p": 0.5}, {"window_size": (3, 3)}, {"bias": torch.ones(2)}], ids=str)
def test_an_unknown_keyword_is_ignored_aloud(keyword):
    inputs = draw()
    with pytest.warns(UserWarning, match=f"has no argument {next(iter(keyword))}") as caught:
        out = sageattn(*inputs, "NHD", **keyword)
    assert caught[0].filename == __file__
    assert torch.equal(out, sageattn(*inputs, "NHD"))


def offsets(lengths, dtype=torch.int32, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("key_lengths", [None, (30, 4, 9, 5, 0)], ids=["self", "cross"])
def test_varlen(key_lengths, is_causal, dtype, device):
    lengths = (7, 20, 9, 0, 3)
    queries = offsets(lengths, dtype, device)
    keys = queries if key_lengths is None else offsets(key_lengths, dtype, device)
    q, k, v = (x[0] for x in draw(int(queries[-1]), int(keys[-1]), device=device))
    blocks = [torch.ones(shape, dtype=torch.bool) for shape in zip(lengths, key_lengths or lengths, strict=True)]
    mask = torch.block_diag(*(x.tril() if is_causal else x for x in blocks)).to(device)
    batch, options = (q[None], k[None], v[None]), {"softmax_scale": 0.3, "attn_mask": mask}
    tensors, out_gradient = leaves(batch), torch.randn_like(batch[0])
    out = sageattn_varlen(*(x[0] for x in tensors), queries, keys, 20, torch.tensor(30), is_causal, 0.3, True)[None]
    Expected(*batch, **options).check(out)
    ExpectedGradients(*batch, out_gradient, **options).check(torch.autograd.grad(out, tensors, out_gradient))


def as_nodes_call_it(q, k, v, mask, queries, keys):
    heads_first = as_layout("HND", q, k, v)
    return (
        sageattn(*heads_first, attn_mask=mask, dropout_p=0.0, smooth_k=False),
        *sageattention.sageattn_qk_int8_pv_fp8_cuda(*heads_first, is_causal=True, return_lse=True, unknown=1),
        sageattention.sageattn_qk_int8_pv_fp16_triton(q, k, v, "NHD", is_causal=True, attn_mask=mask, sm_scale=0.2),
        sageattn_varlen(q[0], k[0], v[0], queries, keys, 30, 30, is_causal=True),
    )


@pytest.mark.filterwarnings("ignore:sageattention has no argument unknown")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_into_one_graph(backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(as_nodes_call_it, backend=backend, fullgraph=True, dynamic=dynamic)
    for queries, keys in ((37, 50), (45, 33)):
        packing = offsets((9, queries - 9), torch.int64), offsets((20, keys - 20), torch.int64)
        arguments = (*draw(queries, keys), torch.randn(queries, keys).half(), *packing)
        with kernels_run() as ran:
            results = compiled(*arguments)
        assert sum(ran.values()) >= 5
        torch.testing.assert_close(results, as_nodes_call_it(*arguments), rtol=0, atol=0, check_stride=True)


X, OFFSETS = torch.zeros(1, 2, 3, 8), offsets((2,))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, X, X, "BHSD"), {}, 'tensor_layout is \'BHSD\'; it must be "HND" or "NHD"'),
        ((X, X, X, None), {}, "tensor_layout is None"),
        ((X[0], X, X), {}, r"q has shape \(2, 3, 8\); as \"HND\" it must be \[batch, heads, tokens, head_size\]"),
        ((X, X[..., :4], X), {}, r"k has shape \(1, 3, 2, 4\); it must have q's head size, 8 .*shown as \"NHD\""),
        ((X, None, X), {"attn_mask": X}, "k is a NoneType"),
        ((X, X, X.half()), {}, "v has dtype torch.float16"),
        ((X, X, X), {"sm_scale": float("nan")}, "sm_scale is nan"),
        ((X, X, X), {"attn_mask": torch.ones(3, 3, dtype=torch.int64)}, "attn_mask has dtype torch.int64"),
        ((X[:, :, :2], X, X, "HND", True), {"attn_mask": torch.ones(5)}, r"attn_mask has shape \(5,\)"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sageattn(*arguments, **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [[0, 2], OFFSETS.float(), offsets((1, 1))], ids=["list", "float", "longer"])
def test_bad_offsets(keys, is_causal):
    with pytest.raises((TypeError, ValueError), match="cu_seqlens_k"):
        sageattn_varlen(X[0], X[0], X[0], OFFSETS, keys, 2, 2, is_causal)

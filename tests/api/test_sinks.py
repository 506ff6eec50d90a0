"""Attention sinks, beyond the accuracy cases that every tier runs."""

import pytest
import torch
from support.common import on_each_device

import flash_attn_rocm as far
from flash_attn_rocm._reference.attention import attention


def inputs(device="cpu"):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 19, 4, 16, device=device)
    return q, k, v, torch.nn.Parameter(2 * torch.randn(4, device=device))


def int32(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def as_one_more_key(q, k, v, sinks):
    """PyTorch's own attention, with a key of zeros whose bias is the sink."""
    q, k, v = (torch.nn.functional.pad(x.transpose(1, 2), (0, 0, 0, x is not q)) for x in (q, k, v))
    bias = torch.nn.functional.pad(sinks[:, None, None], (k.shape[2] - 1, 0))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def test_the_reference_takes_a_sink_for_a_key_without_a_value():
    q, k, v, sinks = (x.double() for x in inputs())
    torch.testing.assert_close(attention(q, k, v, sinks=sinks)[0], as_one_more_key(q, k, v, sinks))


def varlen(function, *tensors, sinks):
    offsets = int32(0, 19, 38, device=sinks.device)
    lengths = (offsets, 19) if len(tensors) == 1 else (offsets, offsets, 19, 19)
    return function(*(x.flatten(0, 1) for x in tensors), *lengths, sinks=sinks).unflatten(0, (2, 19))


FUNCTIONS = {
    "dense": lambda q, k, v, sinks: far.flash_attn_func(q, k, v, sinks=sinks),
    "copied": lambda q, k, v, sinks: far.flash_attn_func(
        q, k, v.mT.contiguous().mT, sinks=sinks.repeat(2, 1).T.contiguous()[:, 0]
    ),
    "qkv": lambda q, k, v, sinks: far.flash_attn_qkvpacked_func(torch.stack((q, k, v), 2), sinks=sinks),
    "kv": lambda q, k, v, sinks: far.flash_attn_kvpacked_func(q, torch.stack((k, v), 2), sinks=sinks),
    "varlen": lambda q, k, v, sinks: varlen(far.flash_attn_varlen_func, q, k, v, sinks=sinks),
    "varlen-qkv": lambda q, k, v, sinks: varlen(
        far.flash_attn_varlen_qkvpacked_func, torch.stack((q, k, v), 2), sinks=sinks
    ),
    "varlen-kv": lambda q, k, v, sinks: varlen(
        far.flash_attn_varlen_kvpacked_func, q, torch.stack((k, v), 2), sinks=sinks
    ),
}


@on_each_device
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_sinks_alone_may_require_a_gradient(device, name, compiled):
    arguments = inputs(device)
    function = torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager") if compiled else FUNCTIONS[name]
    ours, theirs = function(*arguments), as_one_more_key(*(x.double() for x in arguments)).float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), arguments[3]) for x in (ours, theirs)), rtol=1e-5, atol=1e-5
    )


@on_each_device
def test_a_sink_of_minus_infinity_is_none(device):
    q, k, v, sinks = inputs(device)
    with_none = far.flash_attn_func(q, k[:, :9], v[:, :9], causal=True, return_attn_probs=True)
    found = far.flash_attn_func(q, k[:, :9], v[:, :9], causal=True, return_attn_probs=True, sinks=sinks * 0 - torch.inf)
    torch.testing.assert_close(found, with_none, rtol=1e-6, atol=1e-6)


@on_each_device
def test_a_nan_sink_reaches_only_its_head(device):
    q, k, v, sinks = inputs(device)
    spoiled = far.flash_attn_func(q, k, v, sinks=sinks.index_fill(0, torch.tensor(1, device=device), torch.nan))
    assert spoiled[:, :, 1].isnan().all()
    assert torch.equal(spoiled[:, :, ::2], far.flash_attn_func(q, k, v, sinks=sinks)[:, :, ::2])


def test_without_a_sequence_every_token_sees_only_its_sink():
    q, k, v, sinks = inputs()
    out, lse, _ = far.flash_attn_varlen_func(
        q[0], k[0], v[0], int32(0), int32(0), 0, 0, return_attn_probs=True, sinks=sinks
    )
    assert not out.any()
    assert torch.equal(lse, sinks[:, None].expand(4, 19))
    assert torch.autograd.grad(lse.sum(), sinks)[0].tolist() == [19] * 4


@pytest.mark.parametrize(
    ("sinks", "error", "message"),
    [
        (torch.ones(2), ValueError, r"sinks has shape \(2,\); it must be \(4,\)"),
        (torch.ones(2, 4), ValueError, r"sinks has shape \(2, 4\)"),
        (torch.ones(4).half(), TypeError, "sinks has dtype torch.float16; it must be torch.float32"),
        (torch.ones(4, device="meta"), ValueError, "sinks is on meta"),
        ([0.0] * 4, TypeError, "sinks is a list"),
    ],
)
@pytest.mark.parametrize("function", [far.flash_attn_func, far.flash_attn_with_kvcache])
def test_bad_sinks(function, sinks, error, message):
    with pytest.raises(error, match=message):
        function(*inputs()[:3], sinks=sinks)


def test_a_cache_refuses_sinks_that_would_lose_their_gradient():
    q, k, v, sinks = inputs()
    with pytest.raises(NotImplementedError, match="sinks requires a gradient"):
        far.flash_attn_with_kvcache(q, k, v, sinks=sinks)
    with pytest.raises(NotImplementedError, match="sinks requires a gradient"):
        far.flash_attn_varlen_func(
            q[0], k[:, :16], v[:, :16], *[int32(0, 9)] * 2, 9, 9, block_table=int32([1]), sinks=sinks
        )
    with torch.no_grad():
        torch.testing.assert_close(far.flash_attn_with_kvcache(q, k, v, sinks=sinks), as_one_more_key(q, k, v, sinks))

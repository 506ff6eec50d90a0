"""The functions that programs turn to for an additive bias. Here `causal` is aligned to the top left."""

import torch
from torch import Tensor

from flash_attn_rocm._compat.applied import applied
from flash_attn_rocm._functions import attention, checks


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """The inputs are [batch, tokens, heads, head_size], and `bias` broadcasts to [batch, heads, queries, keys]."""

    def attend(rows: slice, columns: slice, causal: bool) -> Tensor:
        mask = None if bias is None else bias.expand(*bias.shape[:-2], queries, keys)[..., rows, columns]
        inputs = q[:, rows], k[:, columns], v[:, columns]
        out: Tensor = attention.flash_attn_func(*inputs, 0.0, softmax_scale, causal, attn_mask=mask)
        return out

    checks.check_qkv(q, k, v)
    if bias is not None:
        checks.check_attn_mask(bias, q, k)
    queries, keys, whole = q.shape[1], k.shape[1], slice(None)
    if not causal or queries <= keys:
        return attend(whole, slice(queries) if causal else whole, causal)
    return torch.cat((attend(slice(keys), whole, True), attend(slice(keys, None), whole, False)), 1)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    checks.check_stacked("kv", kv, checks.DENSE, 2)
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    checks.check_stacked("qkv", qkv, checks.DENSE, 3)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


FlashAttnFunc = applied(flash_attn_func)
FlashAttnKVPackedFunc = applied(flash_attn_kvpacked_func)
FlashAttnQKVPackedFunc = applied(flash_attn_qkvpacked_func)

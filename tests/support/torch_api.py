"""Runs any case through the package's public functions."""

from unittest import mock

import torch

from flash_attn_rocm import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn_rocm._passes import dropout
from support.sequence_cases import CacheCase, PackedCase


def attention(case, tensors, options):
    """Return (out, lse) for what `case.inputs` gave."""
    if isinstance(case, CacheCase):
        return flash_attn_with_kvcache(*tensors, **options, return_softmax_lse=True)
    function = flash_attn_varlen_func if isinstance(case, PackedCase) else flash_attn_func
    options = dict(options)
    with mock.patch.object(dropout, "draw_seed", return_value=options.pop("dropout_seed", None)):
        return function(*tensors, **options, return_attn_probs=True)[:2]


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def gradients(case, tensors, options, out_gradient, lse_gradient):
    """Return dq, dk, dv and any sinks' gradient."""
    tensors = leaves(tensors)
    sinks = leaves([options["sinks"]] if "sinks" in options else [])
    out, lse = attention(case, tensors, options | dict(zip(["sinks"], sinks, strict=False)))
    tensors += sinks
    if lse_gradient is None:
        return torch.autograd.grad(out, tensors, out_gradient)
    return torch.autograd.grad((out, lse), tensors, (out_gradient, lse_gradient))

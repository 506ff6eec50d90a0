"""Activations and their derivatives. GELU is the tanh form throughout, and `g` is the result's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flash_attn_rocm._compat.applied import applied
from flash_attn_rocm._compat.norms import widened


def gelu_fwd(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    gradient: Tensor = torch.ops.aten.gelu_backward(g, x, approximate="tanh")
    return gradient.to(x.dtype)


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y + bias).to(y.dtype)


def bias_gelu_back(g: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of y, [rows, channels], and of bias, [channels]."""
    gradient = gelu_bwd(g, y + bias)
    return gradient.to(y.dtype), gradient.sum(0, dtype=bias.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return g.masked_fill(x < 0, 0).to(x.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return x.relu().square().to(x.dtype)


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return (x.relu() * g * 2).to(x.dtype)


def swiglu_fwd(x: Tensor, y: Tensor) -> Tensor:
    """Return silu(x) * y, rounded once."""
    return (functional.silu(widened(x)) * y).to(torch.promote_types(x.dtype, y.dtype))


def swiglu_bwd(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and y."""
    gate = widened(x)
    logistic = gate.sigmoid()
    silu = gate * logistic
    return ((logistic + silu * (1 - logistic)) * y * g).to(x.dtype), (silu * g).to(y.dtype)


class SwiGLUFunction(torch.autograd.Function):
    """Keeps only its inputs for the backward pass. Autograd would keep two fp32 tensors as well."""

    forward = staticmethod(swiglu_fwd)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        return swiglu_bwd(x, y, g)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    # A compiler chooses what to keep, and torch 2.11's loses the Function's gradient.
    if torch.compiler.is_compiling():
        return swiglu_fwd(x, y)
    return SwiGLUFunction.apply(x, y)  # type: ignore[no-any-return, no-untyped-call]


bias_gelu_impl, fast_gelu_impl = bias_gelu, gelu_fwd
GeLUFunction, FastGeLUFunction = applied(bias_gelu), applied(gelu_fwd)

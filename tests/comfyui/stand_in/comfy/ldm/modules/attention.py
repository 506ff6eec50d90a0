"""The models' attention. Each function notes its name in `ran`."""

import functools
import sys

import bystander  # noqa: F401
import torch
from comfy import model_management
from comfy.cli_args import args

try:
    from flash_attn import flash_attn_func  # noqa: F401
except ImportError:
    if args.use_flash_attention:
        sys.exit("flash_attn is missing")

ran = []


def wrap_attn(function):
    @functools.wraps(function)
    def wrapper(*arguments, preferred_attention=None, **options):
        is_outermost = "_inside_attn_wrapper" not in options
        options["_inside_attn_wrapper"] = True
        override = options.get("transformer_options", {}).get("optimized_attention_override")
        if is_outermost and override:
            return override(function, *arguments, **options)
        return (preferred_attention.function if preferred_attention else function)(*arguments, **options)

    return wrapper


def _back_end(name, attend):
    def function(q, k, v, heads, **_):
        ran.append(name)
        return attend(*(x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)

    function.__name__, function.__qualname__ = f"attention_{name}", "optimized_attention"  # That one must pickle.
    return wrap_attn(function)


def by_formula(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


attention_pytorch = _back_end("pytorch", lambda *x: torch.nn.functional.scaled_dot_product_attention(*x))  # noqa: PLW0108
attention_basic, attention_sub_quad = _back_end("basic", by_formula), _back_end("sub_quad", by_formula)

_chosen = [name for name in ("flash", "sage", "ck", "split_cross") if getattr(args, f"use_{name}_attention")]
optimized_attention = attention_pytorch if model_management.pytorch_attention_enabled() else attention_sub_quad
optimized_attention = optimized_attention_masked = _back_end(_chosen[0], by_formula) if _chosen else optimized_attention


def optimized_attention_for_device(device, small_input=False):
    if small_input:
        return attention_pytorch if model_management.pytorch_attention_enabled() else attention_basic
    return attention_sub_quad if device.type == "cpu" else optimized_attention

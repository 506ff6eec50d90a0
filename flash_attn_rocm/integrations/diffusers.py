"""Switches one diffusers model to our kernels.

diffusers' list of back ends is closed, and its UNets and VAEs bypass it. Nearly all its attention ends in SDPA, though.
So each attention module's SDPA calls are redirected, and the model keeps its processors, such as an IP-Adapter's.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations.overrides import Redirect
from flash_attn_rocm.integrations.patch import Patch, lock
from flash_attn_rocm.integrations.sdpa import scaled_dot_product_attention

_REPLICATE = "_replicate_for_data_parallel"


def patch_diffusers(model: Any) -> Patch:
    """Run the attention of a diffusers model, or of every model in a pipeline, on our kernels.

    Other models are untouched. It lasts until the result's `undo()`, or the end of `with patch_diffusers(model):`.
    With several patches on a module, it lasts until all have ended, in any order.
    """
    parts = [model] if isinstance(model, torch.nn.Module) else getattr(model, "components", {}).values()
    found = [module for part in parts if isinstance(part, torch.nn.Module) for module in _attention_modules(part)]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} without attention modules; "
            "it must be a diffusers pipeline, or a model such as pipeline.unet, .transformer or .vae"
        )
    with lock:
        return Patch(*map(_redirect, found))


def _attention_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if hasattr(module, "processor") or any(word in type(module).__name__ for word in ("Attention", "AttnBlock")):
        yield module
    else:
        for child in module.children():
            yield from _attention_modules(child)


class _RedirectedForward:
    """An object rather than a closure, so that a copy of the model runs its own weights."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.__wrapped__ = module.forward
        self.wraps_instance_attribute = "forward" in vars(module)
        self.patches = 0  # In force. Offloading and caching wrap `forward` too, and may keep ours beyond the last.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.patches:
            return self.__wrapped__(*args, **kwargs)
        return private.call_under(Redirect(scaled_dot_product_attention), self.__wrapped__, args, kwargs)

    __code__ = __call__.__code__  # torch.export reads that of its module's `forward`.


def _redirect(module: torch.nn.Module) -> Callable[[], None]:
    """Return the step that undoes it."""
    redirected = module.forward if isinstance(module.forward, _RedirectedForward) else _RedirectedForward(module)
    module.forward = redirected
    if not redirected.wraps_instance_attribute:  # Another library's `forward` stays the original's without us too.
        vars(module)[_REPLICATE] = functools.partial(_replicate, module)
    redirected.patches += 1
    return functools.partial(_restore, module, redirected)


def _restore(module: torch.nn.Module, redirected: _RedirectedForward) -> None:
    redirected.patches -= 1
    if module.forward is redirected and not redirected.patches:
        if redirected.wraps_instance_attribute:
            module.forward = redirected.__wrapped__
        else:
            del module.forward
            vars(module).pop(_REPLICATE, None)


def _replicate(module: torch.nn.Module) -> torch.nn.Module:
    """nn.DataParallel's replica gets the module's attributes, and with them a `forward` that runs the original."""
    replica: torch.nn.Module = getattr(type(module), _REPLICATE)(module)
    del vars(replica)[_REPLICATE]
    if isinstance(shared := replica.forward, _RedirectedForward) and not shared.wraps_instance_attribute:
        del replica.forward
        if shared.patches:
            _redirect(replica)
    return replica

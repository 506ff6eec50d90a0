"""Makes ours the attention of ComfyUI and of its nodes. Each replaced function keeps the calls that we cannot serve."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from flash_attn_rocm._passes import availability
from flash_attn_rocm.integrations import host, routing, sdpa, torch_varlen
from flash_attn_rocm.integrations.comfyui import attention, settings, status
from flash_attn_rocm.integrations.comfyui.attention import Attention

_WIDEST_MODEL_HEAD = 256  # Above it are VAEs, for which ComfyUI may avoid SDPA where it trusts it with models.
_own_vae_attention: list[Callable[[], Attention]] = []


def take_over(module: Any) -> None:
    """Call it for each of the two modules, as soon as it has run."""
    if settings.start.why_off is not None:
        return
    if not settings.start.has_taken_over:
        _take_over_sdpa(sys.modules["comfy.model_management"])
        settings.start.has_taken_over = True
    if module.__name__ == settings.VAE_MODULE:
        _take_over_vaes(module)
    else:
        _take_over_models(module)


def as_without_us(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return host.call_aside(host.HANDED_OVER, function, *args, **kwargs)


def _take_over_sdpa(management: Any) -> None:
    status.describe_device()
    if management.get_torch_device().type == "cpu" and not availability.is_available("cpu"):
        raise RuntimeError("its CPU kernels do not run")
    host.policy.can_stand_aside = host.policy.races = True
    host.policy.int8 = settings.asks_for_int8()
    host.policy.avoids_sdpa = not management.pytorch_attention_enabled()
    if not management.pytorch_attention_enabled_vae():
        host.policy.widest_sdpa_head = _WIDEST_MODEL_HEAD
    torch_varlen.activate()
    sdpa.patch_sdpa()


def _answer_yes(management: ModuleType) -> None:
    def yes_unless_aside(own: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: own() if host.standing_aside() else True

    for name in settings.QUESTIONS:
        setattr(management, name, yes_unless_aside(getattr(management, name)))


def _take_over_vaes(module: Any) -> None:
    is_fused = as_without_us(sys.modules["comfy.model_management"].pytorch_attention_enabled_vae)
    # It logs its choice, which is news once that runs.
    _own_vae_attention.append(functools.cache(module.vae_attention))
    module.vae_attention = lambda: attention.VaeAttention(_vae_fallback, is_fused)


def _vae_fallback(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """A VAE's blocks hold it, so it must pickle."""
    return _own_vae_attention[0]()(q, k, v)


def _take_over_models(module: Any) -> None:
    """ComfyUI has chosen its own default by now, so from here on its questions may get our answers."""
    options, own, own_for_device = settings.options(), module.optimized_attention, module.optimized_attention_for_device
    flagged = own
    if options.use_flash_attention or options.use_sage_attention:  # Both fall back on SDPA, on any GPU.
        own = module.attention_sub_quad if host.policy.avoids_sdpa else module.attention_pytorch
    functions = (own, module.attention_pytorch, module.attention_basic, module.attention_sub_quad)
    ours = {function: _with_other_nodes(module.wrap_attn(attention.in_place_of(function))) for function in functions}
    default = (
        _with_other_nodes(module.wrap_attn(_unless_aside(flagged, own))) if options.use_sage_attention else ours[own]
    )
    default.__module__, default.__qualname__ = module.__name__, "optimized_attention"  # Where pickle finds it.

    def for_device(*args: Any, **kwargs: Any) -> Attention:
        function = as_without_us(own_for_device, *args, **kwargs)
        return ours.get(function, function)

    module.optimized_attention = module.optimized_attention_masked = default
    module.optimized_attention_for_device = for_device
    _answer_yes(sys.modules["comfy.model_management"])


def _unless_aside(chosen: Attention, own: Attention) -> Attention:
    def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
        return routing.stand_aside(lambda: own(*args, **kwargs)) if host.standing_aside() else chosen(*args, **kwargs)

    attend.__name__ = chosen.__name__
    return attend


def _with_other_nodes(ours: Attention) -> Attention:
    """`ours` is in ComfyUI's wrapper, which lets a node's override or a checkpoint's choice come first."""

    @functools.wraps(ours)
    def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
        override = (kwargs.get("transformer_options") or {}).get("optimized_attention_override")
        preferred = getattr(kwargs.get("preferred_attention"), "function", None)
        if (override is None and preferred is None) or "_inside_attn_wrapper" in kwargs:
            return ours(*args, **kwargs)
        before = None if torch.compiler.is_compiling() else routing.count_calls()
        if attention.is_back_end(override):  # If it chose PyTorch's attention, it means PyTorch's.
            out = host.call_aside(host.BY_REQUEST, ours, *args, **kwargs)
        else:
            out = ours(*args, **kwargs)
        if before is not None and before == routing.count_calls():
            routing.count_fallback("override", "a node or the checkpoint has chosen an attention of its own")
        return out

    vars(attend).update(vars(ours))  # Nodes take `__wrapped__` for the function inside ComfyUI's wrapper.
    return attend

"""The nodes. The shim exports this module's `__all__`; saved workflows hold the node ids and the input names."""

import copy
import functools
import inspect
import logging
from typing import Any

from flash_attn_rocm.integrations import host, routing
from flash_attn_rocm.integrations.comfyui import status
from flash_attn_rocm.integrations.comfyui.attention import OVERRIDE, ModelOverride, VaeAttention
from flash_attn_rocm.integrations.comfyui.sparse_node import SparseNode

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_VAE_ATTRIBUTES = ("optimized_attention", "optimized_vae_attention")
_SEARCH_ALIASES = ("flash attention", "flash_attn_rocm", "amd", "radeon", "rocm")
_SWITCH = {"enabled": ("BOOLEAN", {"default": True, "tooltip": "Off gives ComfyUI's own attention, to compare."})}
_SAMPLING, _WRAPPER_KEY = "outer_sample", "flash_attn_rocm"  # A sampler's run, with its memory budget and ControlNets.
_VAE_METHODS = ("encode", "decode", "encode_tiled", "decode_tiled")
_logger = logging.getLogger("flash_attn_rocm")


class ModelNode:
    DESCRIPTION = "Turns flash_attn_rocm's exact kernels off for this model, or on where another attention was chosen."
    CATEGORY = "model/patch"
    SEARCH_ALIASES = _SEARCH_ALIASES
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("Connect this to the sampler.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        tooltip = "The model, after any other node that patches attention."
        return {"required": {"model": ("MODEL", {"tooltip": tooltip})}, "optional": _SWITCH}

    def patch(self, model: Any, enabled: bool = True) -> tuple[Any]:
        patched = model.clone()
        patched.remove_wrappers_with_key(_SAMPLING, _WRAPPER_KEY)
        patched.add_wrapper_with_key(_SAMPLING, _WRAPPER_KEY, _warning_if_unreached if enabled else _switched_off)
        if enabled:
            options = patched.model_options.setdefault("transformer_options", {})
            if not isinstance(options.get(OVERRIDE), ModelOverride):
                options[OVERRIDE] = ModelOverride(options.get(OVERRIDE))
        return (patched,)


def _switched_off(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI runs one node at a time."""
    before, host.policy.is_switched_off = host.policy.is_switched_off, True
    try:
        return function(*args, **kwargs)
    finally:
        host.policy.is_switched_off = before


def _warning_if_unreached(sample: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = routing.count_calls()
    result = sample(*args, **kwargs)
    if routing.count_calls() == before:
        _logger.warning(
            "flash_attn_rocm's node saw no attention call: this model does not let nodes choose. "
            "It runs on our kernels where they are ComfyUI's default; see the line that they log at the start."
        )
    return result


class VaeNode:
    DESCRIPTION = "Turns flash_attn_rocm's exact kernels off for this VAE, or on where another attention was chosen."
    CATEGORY = "model/patch"
    SEARCH_ALIASES = _SEARCH_ALIASES
    FUNCTION = "patch"
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("Connect this to VAE Decode or VAE Encode.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        tooltip = "Any VAE. One without attention blocks passes through."
        return {"required": {"vae": ("VAE", {"tooltip": tooltip})}, "optional": _SWITCH}

    def patch(self, vae: Any, enabled: bool = True) -> tuple[Any]:
        if isinstance(vae, _SwitchedOff) == enabled:
            vae = copy.copy(vae)
            vae.__class__ = type(vae).__bases__[1] if enabled else _switched_off_class(vae.__class__)
        if not enabled:
            return (vae,)
        functions = _vae_attention_functions(vae.patcher) if hasattr(vae, "patcher") else {}
        if not functions:
            _logger.warning("flash_attn_rocm leaves this VAE as it is: it has none of ComfyUI's VAE attention blocks.")
            return (vae,)
        # The weights are shared. ComfyUI applies a patcher's object patches only while that patcher is the one loaded.
        patched = copy.copy(vae)
        patched.patcher = vae.patcher.clone()
        for path, function in functions.items():
            if not isinstance(function, VaeAttention):
                patched.patcher.add_object_patch(path, VaeAttention(function))
        return (patched,)


class _SwitchedOff:
    pass


@functools.cache
def _switched_off_class(kind: type) -> type:
    """A class rather than bound methods, which a later node's copy of the VAE would call on the wrong object."""
    methods = {x: functools.partialmethod(_call_method, getattr(kind, x)) for x in _VAE_METHODS if hasattr(kind, x)}
    return type(kind.__name__, (_SwitchedOff, kind), methods)


def _call_method(vae: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _switched_off(method, vae, *args, **kwargs)


def _vae_attention_functions(patcher: Any) -> dict[str, Any]:
    """Return each block's `function(q, k, v)` as this patcher has it, by its dotted path."""
    paths = [
        f"{name}.{attribute}".lstrip(".")
        for name, module in patcher.model.named_modules()
        for attribute in _VAE_ATTRIBUTES
        if attribute in vars(module)
    ]
    return {path: function for path in paths if _takes_only_qkv(function := patcher.get_model_object(path))}


def _takes_only_qkv(function: Any) -> bool:
    """A block may also keep a function of the models' contract, which takes `heads`, under the same name."""
    try:
        return len(inspect.signature(function).parameters) == 3
    except (TypeError, ValueError):
        return False


NODE_CLASS_MAPPINGS = {"FlashAttnRocmModel": ModelNode, "FlashAttnRocmSparse": SparseNode, "FlashAttnRocmVAE": VaeNode}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FlashAttnRocmModel": "Flash Attention ROCm (Model)",
    "FlashAttnRocmSparse": "Sparse Attention ROCm",
    "FlashAttnRocmVAE": "Flash Attention ROCm (VAE)",
}

host.policy.can_stand_aside = True
status.log_line()
status.log_after_prompts()

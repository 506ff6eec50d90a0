"""ComfyUI's three attention contracts, each mapped onto `routing.attend`."""

from collections.abc import Callable
from typing import Any

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._functions import attention
from flash_attn_rocm._native.options import HEADS_FIRST, MERGED_HEADS, Options, needs
from flash_attn_rocm._native.passes import UNGROUPED
from flash_attn_rocm._passes import availability
from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations import host, routing, sdpa_leftovers

Attention = Callable[..., torch.Tensor]
OVERRIDE = "optimized_attention_override"

# ComfyUI's own functions that end in SDPA, or in a flash_attn that is as well tuned. The others slice matrix products.
_FUSED = ("attention_pytorch", "attention_flash", "attention_xformers", "pytorch_attention")
# Keywords that ComfyUI's contract lacks today, and that would change the result. It has us ignore other unknown ones.
_MEANINGFUL = frozenset(("is_causal", "causal", "dropout_p", "window_size", "softcap", "sinks", "attn_mask"))


def is_back_end(override: object) -> bool:
    """Whether ModelPatcher made an override from a plain back end. Dynamo cannot trace a function's __qualname__."""
    is_named = getattr(override, "__name__", "") == "optimized_attention_override"
    return is_named and getattr(override, "__module__", "") == "comfy.model_patcher"


def in_place_of(original: Attention) -> Attention:
    """Return ours for the models' contract, under the name of `original`, which gets what we cannot serve."""
    is_fused = _is_fused(original)

    def ours(*args: Any, **kwargs: Any) -> torch.Tensor:
        return _model_attention(lambda: original(*args, **kwargs), is_fused, *args, **kwargs)

    ours.__name__ = original.__name__
    return ours


class ModelOverride:
    """A value for transformer_options["optimized_attention_override"], which has room for one.

    An earlier override may change the result, as regional prompts do, so it stays in charge and is given us as the
    attention to call. One that only chose a back end gives way, and gets the calls that we cannot serve.

    There is no `container_function`, so ComfyUI unwraps its tensor containers. The kernel reads q, k and v until it
    ends, so we could not free them sooner, and that route would not tell us the function to fall back on.
    """

    def __init__(self, earlier: Attention | None) -> None:
        is_backend = is_back_end(earlier)
        self.backend = earlier if is_backend else None
        self.wrapper = None if is_backend else earlier

    def __call__(self, original: Attention, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        reached = False

        def ours(*args: Any, **kwargs: Any) -> torch.Tensor:
            nonlocal reached
            reached = True
            backend = self.backend
            if backend is None:
                return _model_attention(lambda: original(*args, **kwargs), _is_fused(original), *args, **kwargs)
            return _model_attention(lambda: backend(original, *args, **kwargs), False, *args, **kwargs)

        if self.wrapper is None:
            return ours(*args, **kwargs)
        out = self.wrapper(ours, *args, **kwargs)
        if not reached:
            routing.count_fallback(
                "override", "an earlier node computes attention itself; bypass that node to use ours"
            )
        return out


def _is_fused(function: Attention) -> bool:
    return getattr(function, "__name__", None) in _FUSED


def _model_attention(
    fallback: Callable[[], torch.Tensor],
    fallback_is_sdpa: bool,
    /,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None = None,
    attn_precision: torch.dtype | None = None,  # Our scores are always fp32, which is all that it can ask for.
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **others: object,
) -> torch.Tensor:
    if host.standing_aside():
        return routing.stand_aside(fallback)
    if name := unknown_option(others):
        return routing.hand_over(fallback, "arguments", f"{name} is no part of ComfyUI's attention as we know it")
    if not skip_reshape:  # ComfyUI only reshapes k and v, so SD3 leaves their heads apart.
        k, v = k.flatten(2) if k.ndim > 3 else k, v.flatten(2) if v.ndim > 3 else v
    if mask is not None and mask.ndim == 3:  # Its first axis is the batch, where broadcasting would take the heads.
        mask = mask.unsqueeze(1)
    options = Options(
        scale,
        attn_mask=mask,
        axes=HEADS_FIRST if skip_reshape else MERGED_HEADS,
        heads=0 if skip_reshape else heads,
        out_axes=HEADS_FIRST if skip_output_reshape else MERGED_HEADS,
    )
    chooser = routing.choose if fallback_is_sdpa else routing.choose_without_sdpa
    if (out := routing.attend_directly(q, k, v, options, 0 if enable_gqa else UNGROUPED, chooser)) is not None:
        return out

    if not (q.ndim == k.ndim == v.ndim == 4 if skip_reshape else splits_into_heads(q, k, v, heads, enable_gqa)):
        return routing.hand_over(fallback, "arguments", "q, k and v are in neither of ComfyUI's layouts")
    if k.shape[0] == v.shape[0] == 1:  # One prompt for the whole batch.
        k, v = (x.expand(q.shape[0], *x.shape[1:]) for x in (k, v))
    return routing.attend(q, k, v, options, fallback=fallback, fallback_is_sdpa=fallback_is_sdpa)


def unknown_option(keywords: dict[str, object]) -> str | None:
    for name, value in keywords.items():
        if name in _MEANINGFUL and value is not None and not (isinstance(value, (int, float)) and value == 0):
            return name
    return None


def splits_into_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, enable_gqa: bool) -> bool:
    if not (q.ndim == k.ndim == v.ndim == 3 and 0 < heads <= q.shape[2] and q.shape[2] % heads == 0):
        return False
    if not q.shape[0] == k.shape[0] == v.shape[0]:  # ComfyUI would deal the keys out over the batch.
        return False
    if enable_gqa:
        return k.shape[2] == v.shape[2] and k.shape[2] % (q.shape[2] // heads) == 0
    return q.shape[2] == k.shape[2] == v.shape[2]


class VaeAttention:
    """Stands in for a VAE block's `original(q, k, v)`: one head, on [batch, channels, *positions] tensors."""

    def __init__(self, original: Attention, is_fused: bool = False) -> None:
        self._original, self._is_fused = original, is_fused or _is_fused(original)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if host.standing_aside():
            return routing.stand_aside(lambda: self._original(q, k, v))
        query, key, value = (x.flatten(2).transpose(1, 2).unsqueeze(2) for x in (q, k, v))
        try:
            return routing.attend(
                query,
                key,
                value,
                Options(),
                fallback=lambda: self._original(q, k, v),
                fallback_is_sdpa=self._is_fused,
                # A view would be channels-last, and would move the convolutions that follow to other kernels.
                finish=lambda out: out.squeeze(2).transpose(1, 2).contiguous().view(q.shape),
            )
        except RuntimeError as error:
            if type(error) is RuntimeError and availability.is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error  # On this type ComfyUI retries in tiles.
            raise


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
) -> Any:
    """flash_attn.flash_attn_func under --use-flash-attention, for ComfyUI and its nodes. The result is contiguous.

    Where SDPA has the options, it falls back by itself, since ComfyUI would log an exception on every call.
    """
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, attn_mask, dropout_p)
    is_routed = not (deterministic or return_attn_probs)
    is_as_given = not private.is_any_autocast_enabled()  # Autocast applies only where SDPA could stand in.
    if (
        is_routed
        and is_as_given
        and not host.standing_aside()
        and (out := routing.attend_directly(q, k, v, options)) is not None
    ):
        return out
    supported = manifest.PATHS["comfyui_flash"]
    is_dense = q.ndim == k.ndim == v.ndim == 4  # SDPA would accept a varlen batch, and attend along the wrong axis.
    if not (is_routed and is_dense) or needs(options) & ~supported:
        return attention.attend(q, k, v, options, return_attn_probs)

    def sdpa() -> torch.Tensor:
        queries, keys = q.shape[1], k.shape[1]
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
        query, key, value = (x.transpose(1, 2) for x in (q, k, v))
        grouped = q.shape[2] != k.shape[2]
        out = sdpa_leftovers.attend(query, key, value, mask, dropout_p, False, softmax_scale, grouped)
        return out.transpose(1, 2).contiguous()

    if host.standing_aside():
        return routing.stand_aside(sdpa)
    return routing.attend(q, k, v, options, fallback=sdpa, fallback_supports=supported)

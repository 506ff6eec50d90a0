"""The `rocm_fa` attention implementation of transformers."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._functions.attention import flash_attn_varlen_func
from flash_attn_rocm._native.options import DEFAULTS, HEADS_FIRST, Options
from flash_attn_rocm._passes import availability
from flash_attn_rocm._torch import private
from flash_attn_rocm._torch.symbols import run_while_tracing
from flash_attn_rocm.integrations import routing
from flash_attn_rocm.integrations import transformers_packing as packing
from flash_attn_rocm.integrations.transformers_band import Band, recognise, separate_examples

NAME = "rocm_fa"  # transformers takes any name with "flash" in it for one of its own, or for a kernel on the Hub.

_PLAIN_OPTIONS = frozenset(("scaling", "dropout", "is_causal", "position_ids", "cache_position", "use_cache"))

_Result = tuple[torch.Tensor, torch.Tensor | None]  # [batch, tokens, heads, head_size], and perhaps the weights.


def register_transformers() -> str:
    """Let transformers' models take `attn_implementation="rocm_fa"`, and return that name."""
    try:
        transformers = importlib.import_module("transformers")
        masks = importlib.import_module("transformers.masking_utils")
    except ImportError as error:
        raise ImportError(f"{NAME} needs transformers 4.57 or later, and importing it failed: {error}") from error
    transformers.AttentionInterface.register(NAME, _attention)
    masks.AttentionMaskInterface.register(NAME, _mask)  # Without one, padding would be dropped in silence.
    return NAME


def _subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


@functools.cache
def _model_style(config_class: type) -> str:
    """Return "sdpa" or "eager", for the masks that such models were written for, or "own" if they never call us."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    models = [model for model in _subclasses(base) if model.config_class is config_class]
    if models and not any(hasattr(sys.modules.get(model.__module__), "ALL_ATTENTION_FUNCTIONS") for model in models):
        return "own"
    return "sdpa" if all(model._supports_sdpa for model in models) else "eager"


@run_while_tracing
def _style(config_class: type) -> str:
    return _model_style(config_class)


def _mask(**arguments: Any) -> torch.Tensor | None:
    """transformers lets any model take a registered name, even one that would add a boolean mask to its scores."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    style = _style(type(arguments.get("config")))
    queries = arguments["q_length"] if "q_length" in arguments else arguments["cache_position"].shape[0]  # Before 5.4.
    if not torch.compiler.is_compiling():
        separate_examples(arguments, queries, sys._getframe(1), style != "own")
    if style == "own":
        routing.count_fallback("model", "it has attention code of its own, which ignores attn_implementation")
        return eager_mask(**arguments)
    # No mask must mean causal from the bottom right. SDPA's top left would also cover a static cache's unused keys.
    if style != "sdpa" or (queries != 1 and queries != arguments["kv_length"]):
        arguments["allow_is_causal_skip"] = False
    if not torch.compiler.is_compiling() and private.can_make_subclasses:
        may_skip = arguments.get("allow_is_causal_skip", True) or arguments.get("allow_is_bidirectional_skip")
        if not may_skip or queries >= (arguments.get("local_size") or queries + 1):
            band = recognise(arguments, queries, torch.bool if style == "sdpa" else arguments["dtype"])
            if band is not None:
                return band
    return sdpa_mask(**arguments) if style == "sdpa" else eager_mask(**arguments)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> _Result:
    """The inputs are [batch, heads, tokens, head_size]. A mask already holds the causality and any sliding window."""
    if options.get("block_indices") is not None:
        raise ValueError(f'{NAME} got block_indices in place of a mask; use "sdpa" for this model')
    is_plain = attention_mask is None and _PLAIN_OPTIONS.issuperset(options)
    if is_plain and not torch.compiler.is_compiling() and query.shape[2] == 1:  # A step of decoding sees every key.
        plain = Options(options.get("scaling"), dropout_p=options.get("dropout", 0.0), axes=HEADS_FIRST)
        if (out := routing.attend_directly(query, key, value, plain)) is not None:
            return out, None
    if query.shape[0] != key.shape[0]:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    is_sdpa_model = _style(type(getattr(module, "config", None))) == "sdpa"
    mask, window, examples = _what_is_visible(module, query, key, attention_mask, is_sdpa_model, options)
    softcap, bias = options.get("softcap") or 0.0, options.get("position_bias")
    needs_eager = bool(options.get("output_attentions")) or options.get("head_mask") is not None
    sinks = options.get("s_aux", options.get("sinks"))
    sinks = None if sinks is None else sinks.float()
    sdpa_would_do = is_sdpa_model and sinks is None and not (softcap or needs_eager)

    def fallback() -> _Result:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        # SDPA's own causality is from the top left.
        causal = sdpa_would_do and mask is None and window == packing.CAUSAL and query.shape[2] == key.shape[2]
        whole = mask if causal or window == packing.EVERYTHING else _window_mask(window, query, key)
        if sdpa_would_do:
            arguments: dict[str, Any] = options | {"is_causal": causal}
            return sdpa_attention_forward(module, query, key, value, whole, **arguments)
        whole = None if whole is None else packing.additive(whole, query.dtype)
        return _eager_function(module)(module, query, key, value, whole, **options)

    scale, dropout_p = options.get("scaling"), options.get("dropout", 0.0)
    if examples is not None:
        if mask is None and bias is None and not needs_eager and packing.is_readable(examples.of_keys):
            q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            out = _attend_varlen(
                q, k, v, examples, window, softmax_scale=scale, dropout_p=dropout_p, softcap=softcap, sinks=sinks
            )
            if out is not None:
                return out, None
        mask, window = packing.restrict(mask, examples.visible(window)), packing.EVERYTHING

    if needs_eager:
        routing.count_fallback("model", "head_mask and output_attentions need the model's eager attention")
        return fallback()
    # `fallback` needs the mask as it is.
    biased = mask if bias is None else bias if mask is None else bias + packing.additive(mask, query.dtype)
    sides = (window[0], window[1] or -1)
    return routing.attend(  # type: ignore[return-value]
        query,
        key,
        value,
        Options(scale, window[1] == 0, sides, softcap, None, biased, dropout_p, sinks=sinks, axes=HEADS_FIRST),
        fallback=fallback,
        fallback_supports=manifest.PATHS["transformers"],
        fallback_is_sdpa=sdpa_would_do,
        finish=lambda out: (out, None),
    )


def _what_is_visible(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    is_sdpa_model: bool,
    options: dict[str, Any],
) -> tuple[torch.Tensor | None, packing.Window, packing.Examples | None]:
    """Return a mask, a window and examples. A query sees the keys that all three allow."""
    queries, keys = query.shape[2], key.shape[2]
    if isinstance(mask, Band):
        if mask.built is None and mask.shape[2] == queries == keys and mask.shape[0] == query.shape[0]:
            return None, mask.window, packing.find(module, query, key, None, mask.starts, mask.window[1] == 0, options)
        mask = mask.build()
    if mask is not None and mask.ndim == 4 and mask.shape[3] > keys:  # Some models of transformers 4 build a spare key.
        mask = mask[..., :keys]

    causal = options.get("is_causal")
    if causal is None or (mask is not None and not causal):  # Beside a mask, False may only mean that the mask has it.
        causal = getattr(module, "is_causal", causal is None)
    causal = bool(causal and (is_sdpa_model or mask is not None))
    examples = packing.find(module, query, key, mask, None, causal, options)
    # A mask's causality holds within each example only if the example has as many keys as queries.
    needs_causality = mask is None or (examples is not None and queries != keys)
    return mask, packing.CAUSAL if causal and queries > 1 and needs_causality else packing.EVERYTHING, examples


def _attend_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    examples: packing.Examples,
    window: packing.Window,
    **options: Any,
) -> torch.Tensor | None:
    """Return None for a call that routing.attend will hand to PyTorch, and count."""
    if routing.refuse_tensors((q, k, v)):
        return None
    q, k, v = map(routing._autocast, (q, k, v))
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if routing.refuse_sizes(q, k, v) or routing.refuse_gradients(q, v, DEFAULTS, needs_gradients):
        return None
    if q.is_cuda and availability.gpu_problem(q.device.index, q.dtype, q.shape[3], v.shape[3]):
        return None
    arguments = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *examples.lengths
    causal, window_size = window[1] == 0, (window[0], window[1] or -1)
    try:
        out: torch.Tensor = flash_attn_varlen_func(*arguments, causal=causal, window_size=window_size, **options)
    except (TypeError, ValueError):
        return None
    return out.view(*q.shape[:3], -1)


def _eager_function(module: torch.nn.Module) -> Callable[..., _Result]:
    for kind in type(module).__mro__:
        if function := getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None):
            return function  # type: ignore[no-any-return]
    raise ValueError(f'{NAME} cannot serve this call of {type(module).__name__}; use attn_implementation="eager"')


def _window_mask(window: packing.Window, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    one_example = (torch.zeros(1, x.shape[2], dtype=torch.int64, device=x.device) for x in (query, key))
    return packing.Examples(*one_example).visible(window)

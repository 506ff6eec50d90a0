"""PyTorch's scaled_dot_product_attention on our kernels."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from flash_attn_rocm._native.options import DEFAULTS, HEADS_FIRST, NAMES, Options
from flash_attn_rocm._native.passes import UNGROUPED
from flash_attn_rocm._passes import autograd
from flash_attn_rocm._torch import private
from flash_attn_rocm._torch.symbols import differ, is_mistake, surely
from flash_attn_rocm.integrations import host, overrides, patch, routing, sdpa_backends, sdpa_leftovers, sdpa_shapes
from flash_attn_rocm.integrations.sdpa_backends import MATH
from flash_attn_rocm.integrations.torch_backends import torch_sdpa

_Parameters = ParamSpec("_Parameters")
_new_tuple = tuple.__new__  # A third of the time that Options(...) takes.
_OTHER_OPTIONS = Options(top_left=True, axes=HEADS_FIRST, out_axes=HEADS_FIRST)[NAMES.index("dropout_p") + 1 :]


def _overridable(attend: Callable[_Parameters, torch.Tensor]) -> Callable[_Parameters, torch.Tensor]:
    """Modes and subclasses get the arguments just as they were passed, by position or by name.

    `attend` returns NotImplemented to leave a call to the subclasses among its tensors.
    """

    @functools.wraps(attend)
    def ours(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        if host.policy.can_stand_aside and (why := host.standing_aside()):
            other: Any = sdpa_leftovers.attend if why == host.SWITCHED_OFF else torch_sdpa
            return routing.stand_aside(lambda: other(*args, **kwargs))
        if private.count_function_modes() and private.has_function_modes():
            if private.pop_function_mode is None:
                routing.count_fallback("transform", "this torch does not let a function mode see our call")
                return torch_sdpa(*args, **kwargs)
            return overrides.offer_to_mode(ours, args, kwargs)
        out = attend(*args, **kwargs)
        return overrides.offer_to_subclasses(ours, args, kwargs) if out is NotImplemented else out

    return ours


@_overridable
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Compute torch.nn.functional.scaled_dot_product_attention, on [..., heads, tokens, head_size] tensors.

    `is_causal` is aligned to the top left. A call that our kernels cannot serve goes to PyTorch, and is counted in
    fallback_calls().
    """
    if not (torch.compiler.is_compiling() or (attn_mask is not None and (is_causal or _is_learned(attn_mask)))):
        mask = attn_mask
        if (
            type(mask) is torch.Tensor
            and torch.is_grad_enabled()
            and autograd.plain_tensors_require_gradients(query, key, value, DEFAULTS)
        ):
            mask = sdpa_backends.mask_to_save(mask, False) if routing.is_plain(mask) else mask
        options = _new_tuple(Options, (scale, is_causal, (-1, -1), 0.0, None, mask, dropout_p, *_OTHER_OPTIONS))
        out = routing.attend_directly(query, key, value, options, 0 if enable_gqa else UNGROUPED, sdpa_backends.choose)
        if out is not None:
            return out
    return _attend_with_care(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _is_learned(mask: torch.Tensor) -> bool:
    """Even under no_grad, that decides the CPU's back end."""
    return type(mask) in routing.PLAIN_TYPES and mask.requires_grad and mask.is_cpu


def _attend_with_care(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    bottom_right = None
    if attn_mask is not None and not is_causal and _is_causal_bias(attn_mask):
        bias: Any = attn_mask
        attn_mask, is_causal = None, bias.variant.name == "UPPER_LEFT" or surely(bias.seq_len_q == bias.seq_len_kv)
        bottom_right = None if is_causal else bias
        if not is_causal and _has_other_lengths(bias, query, key):  # PyTorch's back ends differ in what that means.
            dispatch = functools.partial(bias._dispatch, query, key, value, bias, dropout_p, False, scale, enable_gqa)
            return routing.hand_over(dispatch, "arguments", "a CausalBias has other lengths than query and key")  # type: ignore[no-any-return]

    def fallback() -> torch.Tensor:
        mask = attn_mask if bottom_right is None else bottom_right._materialize(query.device)
        return sdpa_leftovers.attend(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)

    refusal = routing.refuse_tensors((query, key, value) if attn_mask is None else (query, key, value, attn_mask))
    if refusal is None and is_causal and attn_mask is not None:  # Only some of PyTorch's back ends refuse it.
        refusal = "arguments", "is_causal comes with an attn_mask"
    if refusal is None:
        options = (dropout_p, bool(is_causal), bottom_right is not None, scale, enable_gqa)
        if (out := _attend(query, key, value, attn_mask, *options, fallback)) is not None:
            return out
        refusal = "arguments", "the shapes of query, key, value and attn_mask do not fit together"
    routing.count_fallback(*refusal)
    return NotImplemented if refusal == routing.NOT_PLAIN else fallback()


def _is_causal_bias(mask: object) -> bool:
    """CausalBias would call PyTorch's kernels by their names. Its module is slow to import."""
    return not routing.is_plain(mask) and isinstance(
        mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())
    )


def _has_other_lengths(bias: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    for tensor, length in ((query, bias.seq_len_q), (key, bias.seq_len_kv)):
        has_a_length = routing.is_plain(tensor) and tensor.ndim > 1
        if has_a_length and (is_mistake(tensor.shape[-2] != length) or differ(tensor.shape[-2], length)):
            return True
    return False


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    top_left: bool,
    bottom_right: bool,
    scale: float | None,
    enable_gqa: bool,
    fallback: Callable[[], torch.Tensor],
) -> torch.Tensor | None:
    """Return None if the shapes do not fit."""
    q, k, v, mask = routing.autocast(query, key, value, attn_mask)
    needs_gradients = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    fusable = sdpa_shapes.needs_no_broadcast(q, k, v, enable_gqa)
    backend = sdpa_backends.predict(q, k, v, mask, dropout_p, top_left, needs_gradients) if fusable else MATH
    order, like_math = sdpa_backends.result_order(backend, q), needs_gradients and backend == MATH
    if like_math:  # The caller may overwrite them before the backward pass. Autocast may have made copies already.
        pairs = ((q, query), (k, key), (v, value))
        q, k, v = (x.clone(memory_format=torch.contiguous_format) if x is given else x for x, given in pairs)
    leading = None
    if not fusable:
        if (leading := sdpa_shapes.leading_shape(q, k, v, mask, enable_gqa)) is None:
            return None
        q, k, v, mask = sdpa_shapes.as_four_dimensions(q, k, v, mask, leading)
    if needs_gradients and mask is not None:
        mask = sdpa_backends.mask_to_save(mask, like_math)

    def finish(out: torch.Tensor) -> torch.Tensor:
        if leading is not None:
            out = out.view(*leading, *out.shape[2:])
        return out.clone() if like_math else sdpa_backends.as_no_view(out)  # Our backward pass reads the original.

    return routing.attend(
        q,
        k,
        v,
        Options(
            scale,
            top_left or bottom_right,
            attn_mask=mask,
            dropout_p=dropout_p,
            top_left=top_left,
            axes=HEADS_FIRST,
            out_axes=HEADS_FIRST,
            out_order=order,
        ),
        fallback=fallback,
        fallback_is_sdpa=not like_math,
        fallback_is_fused=fusable,
        finish=finish,
        function=sdpa_backends.TwiceDifferentiable if like_math else None,
        is_prepared=True,
    )


# ---- The patch ----


@dataclasses.dataclass(eq=False)
class _Replacement:
    found: object


_replacements: list[_Replacement] = []  # Those in force, oldest first.


def patch_sdpa() -> patch.Patch:
    """Replace torch.nn.functional.scaled_dot_product_attention with ours, in every thread.

    That lasts until the result's `undo()`, or the end of `with patch_sdpa():`. With several patches, it lasts until
    all have ended, in any order.
    """
    functional: Any = torch.nn.functional
    # TorchScript cannot compile our function, so a scripted model keeps PyTorch's.
    private.register_for_torchscript(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    # torch makes this list once. Made under the patch, it would hide SDPA from function modes in compiled code.
    torch.overrides.get_overridable_functions()
    with patch.lock:
        _replacements.append(replacement := _Replacement(functional.scaled_dot_product_attention))
        functional.scaled_dot_product_attention = scaled_dot_product_attention
    return patch.Patch(functools.partial(_withdraw, replacement))


def _withdraw(replacement: _Replacement) -> None:
    """What another library has put there since is left alone."""
    functional: Any = torch.nn.functional
    index = _replacements.index(replacement)
    del _replacements[index]
    if index < len(_replacements):
        if _replacements[index].found is scaled_dot_product_attention:
            _replacements[index].found = replacement.found
    elif functional.scaled_dot_product_attention is scaled_dot_product_attention:
        functional.scaled_dot_product_attention = replacement.found

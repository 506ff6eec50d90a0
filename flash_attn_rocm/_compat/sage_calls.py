"""Turns SageAttention's two kinds of call into ours."""

import warnings
from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._functions import attention, checks
from flash_attn_rocm._native.layout import HEAD_MAJOR, TOKEN_MAJOR
from flash_attn_rocm._native.options import (
    HEADS_FIRST,
    INT8_IF_FASTER,
    NO_BATCH,
    NO_INT8,
    TOKENS_FIRST,
    Options,
    changed,
)
from flash_attn_rocm._torch import private

_LAYOUTS = {"HND": (HEADS_FIRST, HEAD_MAJOR), "NHD": (TOKENS_FIRST, TOKEN_MAJOR)}
# Keywords that choose how SageAttention rounds. We have one recipe.
_HARMLESS = ("smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend", "enable_gqa")


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options, wants_lse: bool = False) -> Any:
    """The inputs are token-major and unchecked."""
    results = attention.attend(q, k, v, options, wants_lse)
    return results[:2] if wants_lse else results


def _scale(sm_scale: float | None, others: dict[str, Any]) -> float | None:
    """Read the scale and the unnamed keywords.

    SageAttention drops those, and programs rely on it. But they also put it in SDPA's place, so `scale` counts.
    """
    for name, value in others.items():
        is_off = value is None or (isinstance(value, (int, float)) and value == 0)
        if not (is_off or name == "scale" or name in _HARMLESS or torch.compiler.is_compiling()):
            warnings.warn(f"sageattention has no argument {name}, and ignores it", stacklevel=4)
    name, scale = ("scale", others.get("scale")) if sm_scale is None else ("sm_scale", sm_scale)
    return None if scale is None else checks.finite_float(name, scale)


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    mask: Tensor | None,
    others: dict[str, Any],
) -> Any:
    if not isinstance(tensor_layout, str) or tensor_layout.upper() not in _LAYOUTS:
        raise ValueError(f'tensor_layout is {tensor_layout!r}; it must be "HND" or "NHD"')
    axes, order = _LAYOUTS[tensor_layout.upper()]
    scale = _scale(sm_scale, others)
    if axes == HEADS_FIRST:
        q, k, v = _tokens_first("q", q), _tokens_first("k", k), _tokens_first("v", v)
    try:
        if mask is not None:
            mask, is_causal = _mask(mask, q, k, v, is_causal)
        trains = torch.is_grad_enabled() and (  # Under vmap, a tensor hides that it requires a gradient.
            any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v)) or private.is_transformed()
        )
        int8 = NO_INT8 if trains else INT8_IF_FASTER
        options = Options(scale, is_causal, attn_mask=mask, int8=int8, top_left=True, out_axes=axes, out_order=order)
        return _attend(q, k, v, options, return_lse)
    except ValueError as error:
        if axes != HEADS_FIRST:
            raise
        raise ValueError(f'{error} (tensor_layout is "HND", but q, k and v are shown as "NHD")') from None


def _tokens_first(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        return x  # The checks say so.
    if x.ndim != 4:
        raise ValueError(f'{name} has shape {tuple(x.shape)}; as "HND" it must be [batch, heads, tokens, head_size]')
    return x.transpose(1, 2)


def _mask(mask: Tensor, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[Tensor, bool]:
    """Return a mask that the kernels take, and whether they must still be causal."""
    checks.check_qkv(q, k, v)
    if isinstance(mask, Tensor) and mask.is_floating_point() and mask.dtype != q.dtype:
        mask = mask.float()  # Nodes cast q, k and v for SageAttention, but not the mask.
    if not is_causal or q.shape[1] == k.shape[1]:
        return mask, is_causal
    # The passes align to the top left only without a mask.
    checks.check_attn_mask(mask, q, k)
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril()
    return torch.where(visible, mask, False if mask.dtype == torch.bool else -torch.inf), False


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    most: tuple[int, int],
    is_causal: bool,
    sm_scale: float | None,
    others: dict[str, Any],
) -> Tensor:
    """`offsets` and `most` are those of the queries and of the keys."""
    queries, keys = (x.int() if isinstance(x, Tensor) and x.dtype == torch.int64 else x for x in offsets)
    options = Options(
        _scale(sm_scale, others),
        is_causal,
        query_offsets=queries,
        key_offsets=keys,
        most_queries=most[0],
        most_keys=most[1],
        axes=NO_BATCH,
        out_axes=NO_BATCH,
    )
    if not is_causal or offsets[0] is offsets[1]:
        return _attend(q, k, v, options)  # type: ignore[no-any-return]

    # Only the device knows the lengths, so each sequence is cut in two for the top-left alignment: its square is
    # causal, and any queries below that see every key. Each pass gives zeros for the other's rows.
    checks.check_qkv(q, k, v, checks.VARLEN, checks.VARLEN)
    checks.checked_varlen(q, options)
    side = torch.minimum(queries.diff(), keys.diff())
    squares = changed(options, query_offsets=_cut(queries, side), key_offsets=_cut(keys, side))
    below = changed(squares, causal=False, key_offsets=_cut(keys, 0))
    return _attend(q, k, v, squares) + _attend(q, k, v, below)  # type: ignore[no-any-return]


def _cut(offsets: Tensor, first_lengths: Tensor | int) -> Tensor:
    """Return the offsets of twice as many sequences."""
    starts = offsets[:-1]
    return torch.cat((torch.stack((starts, starts + first_lengths), 1).flatten(), offsets[-1:]))

"""Which calls PyTorch's own fused attention kernels take on a GPU."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import gpus
from flash_attn_rocm._native import layout
from flash_attn_rocm._passes import availability
from flash_attn_rocm._selection import self_check
from flash_attn_rocm._torch import private

torch_sdpa: Callable[..., torch.Tensor] = private.torch_sdpa

_TOKENS = 16
_FUSED = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}


class Kind(NamedTuple):
    """What SDPA's choice of a back end depends on."""

    dtype: torch.dtype
    head_size: int
    value_head_size: int
    masked: bool
    causal: bool
    grouped: bool
    needs_gradients: bool


_launches: dict[tuple[int, Kind], bool] = {}


def enabled_backends() -> tuple[bool, ...]:
    return private.is_flash_enabled(), private.is_efficient_enabled(), private.is_cudnn_enabled()


def only_math_is_enabled() -> bool:
    """As under `sdpa_kernel(SDPBackend.MATH)`."""
    return not any(enabled_backends())


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None = None,
    order: int = layout.TOKEN_MAJOR,
) -> torch.Tensor:
    """SDPA in flash_attn_func's layout: the call that `tune` times, and that the integrations make where it won."""
    q, k, v, mask, causal, grouped = _sdpa_arguments(q, k, v, mask, causal)
    out = torch_sdpa(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return layout.in_order(out.transpose(1, 2), order)


def fused_backend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool
) -> str | None:
    """Name the fused back end that `attend` would run now, if any. Nothing is launched."""
    q, k, v, mask, causal, grouped = _sdpa_arguments(q, k, v, mask, causal)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _FUSED.get(private.choose_sdpa_backend(q, k, v, mask, is_causal=causal, enable_gqa=grouped))
        except RuntimeError:  # The math back end is off too.
            return None


def _sdpa_arguments(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, bool, bool]:
    """A causal call must be square or have one query, since SDPA aligns it to the top left."""
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    # The conditional expressions make constants of a tracer's symbols.
    causal, grouped = True if causal and q.shape[1] > 1 else False, True if q.shape[2] != k.shape[2] else False  # noqa: SIM210
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, causal, grouped


def backend_for(index: int, kind: Kind) -> str | None:
    """fused_backend for a kind of call. It depends on `sdpa_kernel`, and on variables that torch reads once."""
    return _backend_for(index, kind, enabled_backends())


@functools.cache
def _backend_for(index: int, kind: Kind, _enabled: tuple[bool, ...]) -> str | None:
    with private.without_dispatch_modes():
        q, k, v, mask = _stand_ins(torch.empty, torch.device("cuda", index), kind)
        q, k, v = (x.requires_grad_(kind.needs_gradients).transpose(1, 2) for x in (q, k, v))
        return fused_backend(q, k, v, mask, kind.causal)


def _stand_ins(
    new: Callable[..., torch.Tensor], device: torch.device, kind: Kind
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    key_heads = 1 if kind.grouped else 2
    q, k, v = (
        new(1, heads, _TOKENS, size, dtype=kind.dtype, device=device)
        for heads, size in ((2, kind.head_size), (key_heads, kind.head_size), (key_heads, kind.value_head_size))
    )
    return q, k, v, new(1, 1, _TOKENS, _TOKENS, dtype=kind.dtype, device=device) if kind.masked else None


@functools.cache
def is_cdna(index: int) -> bool:
    return gpus.describe(index).target in manifest.FAMILIES["cdna"].targets


def is_ahead(index: int, kind: Kind) -> bool:
    """Whether GPU `index` is a CDNA one on which AMD's tuned kernels, inside SDPA, launch such a call."""
    if (index, kind) not in _launches:
        if not is_cdna(index):
            _launches[index, kind] = False
        elif self_check.is_capturing(index):  # A launch would become part of the graph.
            return False
        else:
            with private.without_dispatch_modes(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA explains each refusal at length.
                _launches[index, kind] = fused_kernel_launches(torch.device("cuda", index), kind)
    return _launches[index, kind]


def fused_kernel_launches(device: torch.device, kind: Kind) -> bool:
    """SDPA also accepts calls for which the installed torch has no kernel, so its word is put to the test."""
    q, k, v, mask = _stand_ins(torch.zeros, device, kind)
    # The launch records no graph: that would upset the count of saved tensors under activation checkpointing.
    call = SDPAParams(q.detach().requires_grad_(kind.needs_gradients), k, v, mask, 0.0, kind.causal, kind.grouped)
    if not (can_use_flash_attention(call) or can_use_efficient_attention(call)):
        return False
    try:
        return bool(torch_sdpa(q, k, v, mask, is_causal=kind.causal, enable_gqa=kind.grouped).cpu().isfinite().all())
    except RuntimeError as error:
        if availability.is_out_of_memory(error):
            raise
        return False

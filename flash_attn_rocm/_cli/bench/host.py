"""The calls that programs make, each beside SDPA's, with so little work that the host's is all that counts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from flash_attn_rocm import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)
from flash_attn_rocm.integrations.comfyui.attention import ModelOverride
from flash_attn_rocm.integrations.torch_backends import torch_sdpa

Call = Callable[[], object]
_TOKENS, _HEADS, _SIZE = 16, 2, 64


def _never(*_: object, **__: object) -> torch.Tensor:
    raise RuntimeError("ComfyUI's adapter handed the call back")


def _with_gradients(attend: Callable[..., torch.Tensor], x: torch.Tensor) -> Call:
    leaves, gradient = [x.clone().requires_grad_() for _ in range(3)], x.clone()
    return lambda: torch.autograd.grad(attend(*leaves), leaves, gradient)


def pairs(device: torch.device) -> Iterator[tuple[str, Call, Call]]:
    """Yield a name, our call and SDPA's, each in its own layout."""
    x = torch.zeros(1, _TOKENS, _HEADS, _SIZE, dtype=torch.float16, device=device)
    heads_first, merged, step = x.transpose(1, 2), x.flatten(2), x[:, :1]
    mask = x.new_zeros(1, 1, _TOKENS, _TOKENS)
    offsets, lengths = (torch.tensor(n, dtype=torch.int32, device=device) for n in ([0, 5, _TOKENS], [_TOKENS - 1]))
    sdpa, decode = (
        partial(torch_sdpa, *[heads_first] * 3),
        partial(torch_sdpa, heads_first[:, :, :1], *[heads_first] * 2),
    )
    drop_in: Any = partial(scaled_dot_product_attention, heads_first, heads_first, heads_first)

    yield "flash_attn_func", partial(flash_attn_func, x, x, x), sdpa
    yield "SDPA drop-in", drop_in, sdpa
    yield "SDPA drop-in, with a mask", partial(drop_in, mask), partial(sdpa, mask)
    yield "varlen", partial(flash_attn_varlen_func, x[0], x[0], x[0], offsets, offsets, _TOKENS, _TOKENS), sdpa
    yield "KV cache", partial(flash_attn_with_kvcache, step, x, x, cache_seqlens=lengths), decode
    yield "ComfyUI's adapter", partial(ModelOverride(None), _never, merged, merged, merged, _HEADS), sdpa
    sdpa_training = _with_gradients(torch_sdpa, heads_first)
    yield "forward and backward", _with_gradients(flash_attn_func, x), sdpa_training
    yield (
        "SDPA drop-in, forward and backward",
        _with_gradients(scaled_dot_product_attention, heads_first),
        sdpa_training,
    )

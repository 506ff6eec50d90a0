"""The attention modules of modules.mha that have no parameters. All run our kernels. `causal=None` means their own."""

from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._functions import attention


class _Attention(torch.nn.Module):
    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None, attention_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale, self.drop = causal, softmax_scale, torch.nn.Dropout(attention_dropout)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
        }


class SelfAttention(_Attention):
    def forward(self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Any:
        """`qkv` is [batch, tokens, 3, heads, head_size], and the mask [batch, tokens], True for a real key."""
        mask = None if key_padding_mask is None else key_padding_mask.bool()[:, None, None]
        q, k, v = qkv.unbind(2)
        return attention.flash_attn_func(q, k, v, attn_mask=mask, **self._options(causal))


class CrossAttention(_Attention):
    def forward(self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Any:
        """`kv` is [batch, keys, 2, key_heads, head_size]. A causal mask ends at each sequence's count of real keys."""
        options, mask = self._options(causal), None
        if key_padding_mask is not None:
            mask = key_padding_mask.bool()[:, None, None]
            if options.pop("causal"):
                last_keys = mask.sum(3, keepdim=True) + torch.arange(-q.shape[1], 0, device=q.device)[:, None]
                mask = mask & (torch.arange(kv.shape[1], device=q.device) <= last_keys)
        k, v = kv.unbind(2)
        return attention.flash_attn_func(q, k, v, attn_mask=mask, **options)


class _FlashAttention(_Attention):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        slopes = None if self.alibi_slopes is None else self.alibi_slopes.float()  # The module may have been cast.
        return super()._options(causal) | {"window_size": self.window_size, "alibi_slopes": slopes}


class FlashSelfAttention(_FlashAttention):
    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: Any = None
    ) -> Any:
        """flash_attn_qkvpacked_func, or with `cu_seqlens` its varlen form."""
        if cu_seqlens is None:
            return attention.flash_attn_qkvpacked_func(qkv, **self._options(causal))
        return attention.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **self._options(causal))


class FlashCrossAttention(_FlashAttention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,  # FlashAttention's two classes differ in this order.
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Any:
        """flash_attn_kvpacked_func, or with `cu_seqlens` its varlen form."""
        if cu_seqlens is None and cu_seqlens_k is None:
            return attention.flash_attn_kvpacked_func(q, kv, **self._options(causal))
        sequences: Any = (cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k)
        return attention.flash_attn_varlen_kvpacked_func(q, kv, *sequences, **self._options(causal))

"""Multi-head attention with its projections. Parameters have FlashAttention's names and shapes, for its checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flash_attn_rocm._compat.inner_attention import (
    CrossAttention,
    FlashCrossAttention,
    FlashSelfAttention,
    SelfAttention,
)
from flash_attn_rocm._functions.kvcache import flash_attn_with_kvcache
from flash_attn_rocm.layers.rotary import RotaryEmbedding

from ..utils.generation import InferenceParams


def get_alibi_slopes(nheads: int) -> list[float]:
    """Return the slopes of Press et al. (2022). Heads beyond a power of two take those in between."""
    whole = 1 << (nheads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(step + 0.5 for step in range(nheads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]


def _cache_of(kv: Tensor, inference_params: InferenceParams, layer_idx: int | None) -> Tensor:
    """Return this batch's entries of a layer's cache, which is made on first use."""
    if layer_idx is None:
        raise ValueError("layer_idx is None; with inference_params it must name the layer's cache")
    caches, first = inference_params.key_value_memory_dict, inference_params.batch_size_offset
    if layer_idx not in caches:
        caches[layer_idx] = kv.new_empty(inference_params.max_batch_size, inference_params.max_seqlen, *kv.shape[2:])
    cache: Tensor = caches[layer_idx]
    if first + len(kv) > len(cache):
        raise ValueError(f"the batch ends at entry {first + len(kv)}; the cache has {len(cache)}")
    return cache[first : first + len(kv)]


def _cached_tokens(inference_params: InferenceParams, batch: int) -> int | Tensor:
    lengths, first = inference_params.lengths_per_sample, inference_params.batch_size_offset
    return inference_params.seqlen_offset if lengths is None else lengths[first : first + batch]


def _update_kv_cache(kv: Tensor, inference_params: InferenceParams, layer_idx: int | None) -> Tensor:
    """Append `kv`, [batch, tokens, 2, key_heads, head_size], and return all that is cached."""
    cache, end = _cache_of(kv, inference_params, layer_idx), inference_params.seqlen_offset + kv.shape[1]
    if end > cache.shape[1]:
        raise ValueError(f"the sequence has grown to {end} tokens; the cache has room for {cache.shape[1]}")
    cache[:, inference_params.seqlen_offset : end] = kv
    return cache[:, :end]


def _convolved(convolution: nn.Module, x: Tensor) -> Tensor:
    """Along the tokens. Cutting the end makes it causal."""
    result: Tensor = convolution(x.transpose(1, 2))
    return result[..., : x.shape[1]].transpose(1, 2).contiguous()


class MHA(nn.Module):
    """With `use_flash_attn` it takes a varlen batch, and without it a padding mask. Both run our kernels."""

    inner_attn: Any
    inner_cross_attn: Any

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        fused_bias_fc: bool = False,  # nn.Linear already adds its bias in the same kernel.
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        key_heads = num_heads_kv or num_heads
        if embed_dim % num_heads or num_heads % key_heads:
            raise ValueError(
                f"num_heads is {num_heads}; it must divide embed_dim, {embed_dim}, and be a multiple of num_heads_kv, "
                f"{key_heads}"
            )
        if not use_flash_attn and (use_alibi or tuple(window_size) != (-1, -1)):
            raise ValueError("use_flash_attn is False; use_alibi and window_size need it")
        if cross_attn and rotary_emb_dim:
            raise ValueError(f"rotary_emb_dim is {rotary_emb_dim}; with cross_attn it must be 0")
        self.embed_dim, self.num_heads, self.num_heads_kv = embed_dim, num_heads, key_heads
        self.head_dim, self.rotary_emb_dim, self.layer_idx = embed_dim // num_heads, rotary_emb_dim, layer_idx
        self.cross_attn, self.causal, self.dwconv, self.use_flash_attn = cross_attn, causal, dwconv, use_flash_attn
        self.return_residual, self.checkpointing = return_residual, checkpointing

        if rotary_emb_dim:
            rotary = (rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base)
            self.rotary_emb = RotaryEmbedding(*rotary, device)
        kv_dim = 2 * key_heads * self.head_dim
        fused, apart = {"qkv": embed_dim + kv_dim}, {"q": embed_dim, "kv": kv_dim}
        for name, size in (apart if cross_attn else fused).items():
            self.add_module(f"W{name}", nn.Linear(embed_dim, size, qkv_proj_bias, device, dtype))
        self._is_stacked = not cross_attn and key_heads == num_heads
        if dwconv:
            for name, size in (fused if self._is_stacked else apart).items():
                convolution = nn.Conv1d(size, size, 3, padding=2, groups=size, device=device, dtype=dtype)
                self.add_module(f"dwconv_{name}", convolution)
        options: dict[str, Any] = {"causal": causal, "softmax_scale": softmax_scale, "attention_dropout": dropout}
        if use_flash_attn:
            slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
            options |= {"alibi_slopes": slopes, "window_size": window_size}
        self.inner_attn = (FlashSelfAttention if use_flash_attn else SelfAttention)(**options)
        self.inner_cross_attn = (FlashCrossAttention if use_flash_attn else CrossAttention)(**options)
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.out_proj.weight.new_empty(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: InferenceParams | None = None,
        **kwargs: Any,
    ) -> Any:
        """Attend, and return a tensor like x; with `return_residual`, that and x.

        Args:
            x: [batch, tokens, embed_dim], or [total_tokens, embed_dim] with `cu_seqlens` and `max_seqlen`.
            x_kv: With cross_attn, the source of keys and values, if not x.
            key_padding_mask: [batch, keys], True for a real key.
            mixer_subset: With cross_attn, an index of the tokens of x that are queries.
            inference_params: Append to this layer's cache there, and attend to all of it.
            kwargs: For the inner attention module.
        """
        is_decoding = inference_params is not None
        for name, value, needs, is_met in (
            ("x_kv", x_kv, "cross_attn", self.cross_attn),
            ("mixer_subset", mixer_subset, "cross_attn", self.cross_attn),
            ("key_padding_mask", key_padding_mask, "no use_flash_attn", not self.use_flash_attn),
            ("cu_seqlens", cu_seqlens, "use_flash_attn", self.use_flash_attn),
            ("cu_seqlens", cu_seqlens, "neither dwconv nor rotary_emb_dim", not (self.dwconv or self.rotary_emb_dim)),
            ("inference_params", inference_params, "no dwconv", not self.dwconv),
        ):
            if value is not None and not is_met:
                raise ValueError(f"{name} is given; it is for a module with {needs}")
        if key_padding_mask is not None:
            kwargs["key_padding_mask"] = key_padding_mask
        if cu_seqlens is not None:
            kwargs |= {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
            if not self._is_stacked and x_kv is None:
                kwargs = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen} | kwargs
        if is_decoding and kwargs:
            raise ValueError(f"{', '.join(kwargs)} is given; inference_params excludes it")

        inputs = self._project(x, x_kv, mixer_subset)
        if inference_params is not None:
            q, kv = (inputs[0][:, :, 0], inputs[0][:, :, 1:]) if self._is_stacked else inputs
            context = self._apply_rotary_update_kvcache_attention(q, kv, inference_params)
        else:
            if self.rotary_emb_dim:
                inputs = (self.rotary_emb(*inputs),) if self._is_stacked else self.rotary_emb(*inputs)
            inner = self.inner_attn if self._is_stacked else self.inner_cross_attn
            if self.checkpointing:
                context = checkpoint(inner, *inputs, use_reentrant=False, **kwargs)
            else:
                context = inner(*inputs, **kwargs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out

    def _project(self, x: Tensor, x_kv: Tensor | None, mixer_subset: Any) -> tuple[Tensor, ...]:
        """Return (qkv,) or (q, kv), split into heads."""
        layers: Any = self
        if self._is_stacked:
            qkv = _convolved(layers.dwconv_qkv, layers.Wqkv(x)) if self.dwconv else layers.Wqkv(x)
            return (qkv.unflatten(-1, (3, -1, self.head_dim)),)
        if self.cross_attn:
            q, kv = (
                layers.Wq(x if mixer_subset is None else x[:, mixer_subset]),
                layers.Wkv(x if x_kv is None else x_kv),
            )
        else:
            qkv = layers.Wqkv(x)
            q, kv = qkv[..., : self.embed_dim], qkv[..., self.embed_dim :]
        if self.dwconv:
            q, kv = _convolved(layers.dwconv_q, q), _convolved(layers.dwconv_kv, kv)
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    # FlashAttention's private names, which subclasses call.

    def _update_kv_cache(self, kv: Tensor, inference_params: InferenceParams) -> Tensor:
        return _update_kv_cache(kv, inference_params, self.layer_idx)

    def _apply_rotary_update_kvcache_attention(self, q: Tensor, kv: Tensor, inference_params: InferenceParams) -> Any:
        if self.rotary_emb_dim:
            q, kv = self.rotary_emb(q, kv, _cached_tokens(inference_params, len(q)), inference_params.max_seqlen)
        return self._update_kvcache_attention(q, kv, inference_params)

    def _update_kvcache_attention(self, q: Tensor, kv: Tensor, inference_params: InferenceParams) -> Any:
        lengths = _cached_tokens(inference_params, len(q))
        if inference_params.seqlen_offset == 0 or not isinstance(lengths, Tensor):
            return self.inner_cross_attn(q, self._update_kv_cache(kv, inference_params))
        options = self.inner_cross_attn._options(None)
        if options.pop("dropout_p"):
            raise NotImplementedError("the module is training with dropout; decoding with lengths_per_sample has none")
        k_cache, v_cache = _cache_of(kv, inference_params, self.layer_idx).unbind(2)
        return flash_attn_with_kvcache(q, k_cache, v_cache, kv[:, :, 0], kv[:, :, 1], cache_seqlens=lengths, **options)

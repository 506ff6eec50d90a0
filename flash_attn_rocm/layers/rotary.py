"""FlashAttention's rotary position embeddings, in plain PyTorch.

The tables `cos` and `sin` are [positions, rotary_size / 2]. They turn pairs among the first rotary_size channels:
2i and 2i + 1 if `interleaved`, otherwise i and i + rotary_size / 2. The arithmetic is in fp32 or better.
"""

from typing import cast

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._torch.symbols import is_mistake

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_Tables = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]  # The last two are k's own.


def _split(x: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, ...]:
    return x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _join(first: torch.Tensor, second: torch.Tensor, interleaved: bool) -> torch.Tensor:
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def rotate_half(x: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Turn every pair of channels by a right angle."""
    first, second = _split(x, interleaved)
    return _join(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    """Rotate x, [batch, tokens, heads, head_size], by tables with one row per token, and perhaps a batch axis."""
    size = 2 * cos.shape[-1]
    if cos.shape != sin.shape or size > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; they must be the same, with at most "
            f"{x.shape[-1] // 2} columns, half the head size"
        )
    is_saved = cos.requires_grad or sin.requires_grad  # Their gradients need x, which the caller may overwrite.
    first, second = _split(x[..., :size].to(torch.promote_types(x.dtype, torch.float32), copy=is_saved), interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = _join(first * cos - second * sin, first * sin + second * cos, interleaved).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat((turned, x[..., size:]), -1)


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """Rotate each token by its position in its sequence, plus that sequence's offset.

    Args:
        x: [batch, tokens, heads, head_size], or [total_tokens, heads, head_size] with cu_seqlens.
        inplace: Overwrite x, and return it.
        seqlen_offsets: An int, or one integer per sequence.
        cu_seqlens: [batch + 1], as for flash_attn_varlen_func. A token of no sequence is left as it is.
        max_seqlen: With cu_seqlens, at least the longest sequence's length. It serves only to check the tables.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have 4 dimensions, or 3 with cu_seqlens")
    longest = x.shape[1] if cu_seqlens is None else 0 if max_seqlen is None else max_seqlen
    offset = 0 if isinstance(seqlen_offsets, torch.Tensor) else seqlen_offsets
    if cos.ndim != 2 or is_mistake((offset < 0) | (offset + longest > cos.shape[0])):
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; it must have a row for each position from {offset} to "
            f"{offset + longest - 1}"
        )

    if cu_seqlens is not None:
        cos, sin = _packed_rows(cos, sin, x.shape[0], cu_seqlens, seqlen_offsets)
    elif isinstance(seqlen_offsets, torch.Tensor):
        cos, sin = _rows(cos, sin, seqlen_offsets.reshape(-1, 1) + torch.arange(longest, device=x.device))
    elif torch.compiler.is_compiling():  # A slice would bind the sizes, and let a bad position pass.
        cos, sin = _rows(cos, sin, offset + torch.arange(longest, device=x.device))
    else:
        cos, sin = cos[offset : offset + longest], sin[offset : offset + longest]
    rotated = apply_rotary_emb_torch(x, cos, sin, interleaved)
    return _overwrite(x, (slice(None), rotated)) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def _rows(cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Unlike indexing, this refuses a negative position."""
    return torch.embedding(cos, positions), torch.embedding(sin, positions)


def _packed_rows(
    cos: torch.Tensor, sin: torch.Tensor, total: int, cu_seqlens: torch.Tensor, offsets: int | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.arange(total, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    sequences = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True)  # The first is number 1.
    shifts = torch.nn.functional.pad(offsets - cu_seqlens[:-1], (1, 1))
    stray = (tokens < cu_seqlens[0]) | (tokens >= cu_seqlens[-1])
    cos, sin = _rows(cos, sin, (tokens + shifts[sequences]).masked_fill(stray, 0))
    return cos.masked_fill(stray[:, None], 1), sin.masked_fill(stray[:, None], 0)


def _overwrite(x: torch.Tensor, *parts: tuple[int | slice, torch.Tensor]) -> torch.Tensor:
    """Write each part at its index along the third axis, and return x."""

    def write(target: torch.Tensor) -> torch.Tensor:
        for index, values in parts:
            target[:, :, index] = values
        return target

    if not (x.is_leaf and x.requires_grad):  # A compiler could not catch the error.
        try:
            return write(x)
        except RuntimeError:
            if not x.requires_grad:
                raise
    # Autograd forbids changing a leaf, or a view from `unbind`. FlashAttention does so behind its back, and callers
    # rely on that. The gradient then flows through the result alone.
    result = write(x.clone())
    x.data.copy_(result.detach())
    return result


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:
    """Rotate q and k within `qkv`, in place, and return it. `cos_k` and `sin_k` are k's own tables, if it has any.

    `qkv` is [batch, tokens, 3, heads, head_size], or [batch, tokens, num_heads_q + 2 * key_heads, head_size].
    """
    parts: tuple[int | slice, int | slice]
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        parts = (0, 1)
    elif qkv.ndim == 4 and num_heads_q and num_heads_q < qkv.shape[2] and (qkv.shape[2] - num_heads_q) % 2 == 0:
        parts = (slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2))
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; it must be "
            "[batch, tokens, 3, heads, head_size] or [batch, tokens, num_heads_q + 2 * key_heads, head_size]"
        )
    q_part, k_part = parts
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(qkv[:, :, q_part], cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(qkv[:, :, k_part], cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, (q_part, q), (k_part, k))


def apply_rotary_emb_kv_(
    kv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
) -> torch.Tensor:
    """Rotate k within `kv`, [batch, tokens, 2, heads, head_size], in place, and return it."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it must be [batch, tokens, 2, heads, head_size]")
    return _overwrite(kv, (0, apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)))


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels of q and k: pair i by `position * base ** (-2 * i / dim)`.

    With `scale_base`, q and k are also scaled against each other as in xPos (Sun et al., 2022).
    """

    inv_freq: torch.Tensor
    scale: torch.Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if dim <= 0 or dim % 2:
            raise ValueError(f"dim is {dim}; it must be even and positive")
        for name, number in (("base", base), ("scale_base", scale_base)):
            if isinstance(number, torch.Tensor):
                checks.refuse_gradient(name, number, "the tables are constants")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._compute_scale(device), persistent=False)
        # FlashAttention's private names: its users pass these tables to flash_attn_with_kvcache.
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)
        self._cos_k_cached: torch.Tensor | None = None
        self._sin_k_cached: torch.Tensor | None = None

    def _fractions(self, device: torch.device | str | None) -> torch.Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> torch.Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> torch.Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """Make the tables cover `seqlen` positions. The angles are fp32 even if the module's buffers were cast."""
        have, device, dtype = self._cos_cached, torch.device(device or self.inv_freq.device), dtype or torch.float32
        if seqlen > self._seq_len_cached or have.device != device or have.dtype != dtype:
            with torch.inference_mode(False):  # Autograd may have to save them later.
                tables = self._compute_tables(seqlen, device, dtype)
            self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached = tables
            self._seq_len_cached = seqlen

    def _compute_tables(self, seqlen: int, device: torch.device, dtype: torch.dtype) -> _Tables:
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        frequencies = (
            self.inv_freq.to(device) if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        )
        cos, sin = (positions * frequencies).cos(), (positions * frequencies).sin()
        if self.scale_base is None:
            return cos.to(dtype), sin.to(dtype), None, None
        decay = self._compute_scale(device) ** ((positions - seqlen // 2) / self.scale_base)
        return (cos * decay).to(dtype), (sin * decay).to(dtype), (cos / decay).to(dtype), (sin / decay).to(dtype)

    def forward(
        self,
        qkv: torch.Tensor,
        kv: torch.Tensor | None = None,
        seqlen_offset: int | torch.Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Rotate `qkv` in place, as apply_rotary_emb_qkv_ does; or, with `kv`, take it for q and return (q, kv).

        With a tensor of offsets, `max_seqlen` says how many positions the tables need, unless an earlier call did.
        """
        tables: _Tables | None = None
        if max_seqlen is None and isinstance(seqlen_offset, torch.Tensor):
            if not self._seq_len_cached:
                raise ValueError("max_seqlen is None; the first call with a tensor for seqlen_offset needs it")
            max_seqlen = self._seq_len_cached
        elif max_seqlen is None:
            queries, keys = qkv.shape[1], 0 if kv is None else kv.shape[1]
            # Asking whether the cache is long enough would bind the sizes. xPos must, since its tables depend on that.
            # A subclass may fill the cache in its own way.
            if torch.compiler.is_compiling() and self.scale_base is None and type(self) is RotaryEmbedding:
                max_seqlen = queries + keys + cast(int, seqlen_offset)
                tables = self._compute_tables(max_seqlen, qkv.device, qkv.dtype)
            else:
                max_seqlen = max(queries, keys) + int(seqlen_offset)
        if tables is None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
            tables = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached

        cos, sin, cos_k, sin_k = tables
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

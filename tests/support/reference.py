"""The specification of attention in plain PyTorch, and the accuracy rules that every tier applies."""

import itertools
import math

import torch

SCORES_PER_CHUNK = 2**24
WORD, DOUBLE_WORD = 2**32 - 1, 2**64 - 1


def dropout_keeps(seed, rows, keys, dropout_p):
    """Return [*rows.shape, keys]: whether kernels/dropout.h keeps each key of these rows, which index the LSE."""
    first, skipped = seed.tolist()
    words = []
    for row in rows.flatten().tolist():
        bits = (first + (skipped + row) * 0x9E3779B97F4A7C15) & DOUBLE_WORD
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & DOUBLE_WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & DOUBLE_WORD
        words.append(divmod(bits ^ bits >> 31, 2**32))
    salt, start = torch.tensor(words, dtype=torch.int64, device=rows.device).view(*rows.shape, 2).split(1, -1)
    draws = (start + torch.arange(keys, device=rows.device) * 0x9E3779B9) & WORD
    draws = ((draws ^ draws >> 16) * 0x7FEB352D & WORD) ^ salt
    draws = (draws ^ draws >> 15) * 0x846CA68B & WORD
    return draws >= int(torch.tensor(dropout_p, dtype=torch.float32).item() * 2**32)


def _logsumexp(scores):
    """Where a huge bias absorbs the logarithm of a row's sum, torch's gradient would be 1 for each key."""
    if not scores.requires_grad or scores.dtype != torch.float64:
        return scores.logsumexp(-1)
    shift = scores.detach().logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
    return (scores - shift).logsumexp(-1) + shift[..., 0]


def attention(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    attn_mask=None,
    dropout_p=0.0,
    dropout_seed=None,
    rows=None,
    most_keys=None,
):
    """Return (out, lse), computed in the inputs' dtype with the scale on k, as FlashAttention's tests do.

    For one sequence of many, `rows` holds its indices into the whole LSE, and a window side of `most_keys`
    or more is unlimited.
    """
    batch, queries, heads, head_size = q.shape
    keys = k.shape[1]
    scale = head_size**-0.5 if softmax_scale is None else softmax_scale
    left, right = (side if 0 <= side < (most_keys or keys) else math.inf for side in window_size)
    k, v = (x.repeat_interleave(heads // k.shape[2], dim=2).transpose(1, 2) for x in (k * scale, v))

    if dropout_p and rows is None:
        rows = torch.arange(batch * heads * queries, device=q.device).view(batch, heads, queries)

    outs, lses = [], []
    # Autograd would add the chunks' gradients in 16 bits, which would loosen the bound that plain PyTorch sets.
    chunk = max(1, queries if q.requires_grad else SCORES_PER_CHUNK // max(1, batch * heads * keys))
    for first in range(0, max(queries, 1), chunk):
        scores = q[:, first : first + chunk].transpose(1, 2) @ k.transpose(2, 3)
        positions = torch.arange(scores.shape[2], device=q.device) + first + keys - queries
        offsets = torch.arange(keys, device=q.device) - positions[:, None]
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes.to(torch.promote_types(q.dtype, torch.float32))
            scores = scores - slopes.reshape(-1, heads, 1, 1) * offsets.abs()
        visible = (offsets >= -left) & (offsets <= (0 if causal else right))
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, queries, keys)[:, :, first : first + chunk]
            if mask.dtype == torch.bool:
                visible = visible & mask
            else:
                visible = visible & (mask != -math.inf)
                scores = scores + mask
                if scores.dtype == torch.float64:  # A huge bias absorbs the score, as it does in any fp32 kernel.
                    scores = scores.float().double()
        empty = ~visible.any(-1)
        scores = scores.masked_fill(~visible, -math.inf)
        weights = scores.softmax(-1).masked_fill(empty[..., None], 0).to(v.dtype)
        if dropout_p:
            keeps = dropout_keeps(dropout_seed, rows[:, :, first : first + chunk], keys, dropout_p)
            weights = weights * keeps / (1 - dropout_p)
        outs.append(weights @ v)
        lses.append(_logsumexp(scores).masked_fill(empty, math.inf))
    return torch.cat(outs, 2).transpose(1, 2), torch.cat(lses, 2)


def cache_slots(cache, sequence, positions, block_table=None, cache_batch_idx=None):
    """Return the index of a sequence's `positions`, a range, along the first two axes of a cache."""
    positions = torch.arange(positions.start, positions.stop, device=cache.device)
    if block_table is not None:
        return block_table[sequence, positions // cache.shape[1]].long(), positions % cache.shape[1]
    entry = sequence if cache_batch_idx is None else int(cache_batch_idx[sequence])
    return torch.full_like(positions, entry), positions


def _room(cache, block_table):
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def _slopes_of(sequence, alibi_slopes):
    return alibi_slopes[sequence] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes


def packed_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=None, alibi_slopes=None, **options
):
    """flash_attn_varlen_func, one sequence at a time. The results have a leading axis of 1."""
    total, heads, _ = q.shape
    out = q.new_zeros(1, total, heads, v.shape[-1])
    lse = q.new_full((1, heads, total), math.inf)
    rows = torch.arange(heads * total, device=q.device).view(1, heads, total)
    bounds = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    for sequence, ((first, end), (first_key, end_key)) in enumerate(zip(*bounds, strict=True)):
        keys = slice(first_key, end_key)
        if block_table is not None:
            keys = cache_slots(k, sequence, range(end_key - first_key), block_table)
        own = {"alibi_slopes": _slopes_of(sequence, alibi_slopes), "rows": rows[:, :, first:end]}
        out[:, first:end], lse[:, :, first:end] = attention(
            q[None, first:end], k[keys][None], v[keys][None], most_keys=math.inf, **own, **options
        )
    return out, lse


def cached_attention(
    q, k, v, ends, cache_leftpad=None, cache_batch_idx=None, block_table=None, alibi_slopes=None, **options
):
    """flash_attn_with_kvcache after its append, one sequence at a time."""
    results = []
    for sequence, end in enumerate(ends):
        start = 0 if cache_leftpad is None else int(cache_leftpad[sequence])
        keys = cache_slots(k, sequence, range(start, end), block_table, cache_batch_idx)
        own = {"alibi_slopes": _slopes_of(sequence, alibi_slopes), "most_keys": _room(k, block_table)}
        results.append(attention(q[sequence, None], k[keys][None], v[keys][None], **own, **options))
    return tuple(map(torch.cat, zip(*results, strict=True)))


def rotate(x, cos, sin, interleaved):
    """Turn pairs of channels of x, [..., tokens, heads, channels], by the angles [..., tokens, pairs]; round once."""
    pairs = cos.shape[-1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = torch.complex(cos.double(), sin.double())[..., None, :]
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def append(q, k_cache, v_cache, k, v, lengths, queries_advance, rotary=None, **addressing):
    """Return q and copies of the caches as flash_attn_with_kvcache leaves them. `rotary` is (cos, sin, interleaved)."""
    q, k, k_cache, v_cache = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, k_cache, v_cache))
    for sequence, length in enumerate(lengths):
        if rotary:
            cos, sin, interleaved = rotary
            for x, count in ((k, k.shape[1]), (q, q.shape[1] if queries_advance else 1)):
                x[sequence] = rotate(x[sequence], cos[length:][:count], sin[length:][:count], interleaved)
        slots = cache_slots(k_cache, sequence, range(length, length + k.shape[1]), **addressing)
        k_cache[slots], v_cache[slots] = k[sequence], v[sequence]
    return q, k_cache, v_cache


def _longest_row(x):
    return x.double().nan_to_num().norm(dim=-1).max().item() if x.numel() else 0.0


def _scale_size(q, options):
    scale = options.get("softmax_scale")
    return q.shape[-1] ** -0.5 if scale is None else abs(scale)


class Expected:
    """The fp64 result for one set of inputs, and the errors that plain PyTorch makes on them."""

    def __init__(self, q, k, v, function=attention, **options):
        self.dtype = q.dtype
        self.out, self.lse = function(q.double(), k.double(), v.double(), **options)
        plain, _ = function(q, k, v, **options)
        # Where plain PyTorch overflows it sets no bound, and correct rounding does.
        self.plain = torch.where(plain.isfinite(), plain, self.out.to(self.dtype))
        # fp32 scores are off by a few ulp of the largest sum that goes into one, and so is the LSE.
        self.score_size = _longest_row(q) * _longest_row(k) * _scale_size(q, options)

    def check(self, out, lse=None):
        assert out.shape == self.out.shape
        assert out.dtype == self.dtype
        if lse is not None:
            self._check_lse(lse.to(self.lse.device))
        if out.numel() == 0:
            return
        out = out.to(self.out.device).double()
        assert out.isfinite().all(), f"{(~out.isfinite()).sum()} of {out.numel()} outputs are not finite"
        assert (out[self.lse.isinf().transpose(1, 2)] == 0).all(), "a row with no keys is not zero"
        if self.dtype == torch.float32:
            self._check_fp32(out)
        else:
            self._check_flash_attention_rule(out)
            self._check_rows(out)

    def _check_lse(self, lse):
        assert lse.dtype == torch.float32
        tolerance = 2e-5 + 1e-6 * self.score_size
        torch.testing.assert_close(lse.double(), self.lse, rtol=1e-6, atol=tolerance)

    def _check_fp32(self, out):
        """2e-5 on unit-scale data; larger data may cost what it costs plain PyTorch, by FlashAttention's rule."""
        error = (out - self.out).abs().max()
        unit_scale = self.score_size < 64 and self.out.abs().max() < 8
        limit = 2e-5 if unit_scale else 2 * (self.plain - self.out).abs().max() + 2e-5 * max(1, self.out.abs().max())
        assert error <= limit, f"error {error:.3g} above {limit:.3g}"

    def _check_flash_attention_rule(self, out):
        rounded = self.out.to(self.dtype).double()
        error, plain_error = ((x - rounded).abs().max() for x in (out, self.plain))
        assert error <= 2 * plain_error + 1e-5, f"error {error:.3g}, plain PyTorch's {plain_error:.3g}"

    def _check_rows(self, out):
        size = self.out.norm(dim=-1).clamp_min(torch.finfo(self.dtype).tiny)
        worst, plain_worst = (((x - self.out).norm(dim=-1) / size).max() for x in (out, self.plain))
        assert worst <= 4 * plain_worst + 1e-7, f"worst row {worst:.3g}, plain PyTorch's {plain_worst:.3g}"

    def bias_in_ulp(self, out):
        """The mean signed error, in units in the last place of the output."""
        ulp = torch.finfo(self.dtype).eps * self.out.abs().log2().floor().exp2()
        return ((out.to(self.out.device).double() - self.out) / ulp).mean().item()


class ExpectedGradients:
    """The fp64 gradients of q, k and v, and the errors that plain PyTorch makes on them."""

    def __init__(self, q, k, v, out_gradient, lse_gradient=None, function=attention, **options):
        def differentiate(dtype):
            leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
            out, lse = function(*leaves, **options)
            results, seeds = [out], [out_gradient.to(dtype).reshape(out.shape)]
            if lse_gradient is not None:
                results, seeds = [out, lse], [*seeds, lse_gradient.to(lse.dtype).reshape(lse.shape)]
            return out.detach(), torch.autograd.grad(results, leaves, seeds)

        self.dtype, (out, self.exact) = q.dtype, differentiate(torch.float64)
        # A row of dq is a difference of terms of this size, and any flash algorithm takes one from the rounded output.
        terms = (out.reshape(out_gradient.shape) * out_gradient).norm(dim=-1)
        self.least_row_sizes = (terms * _longest_row(k) * _scale_size(q, options), 0, 0)
        pairs = zip(differentiate(q.dtype)[1], self.exact, strict=True)
        self.plain = [torch.where(plain.isfinite(), plain, exact.to(q.dtype)) for plain, exact in pairs]

    def check(self, gradients):
        parts = zip(("dq", "dk", "dv"), gradients, self.exact, self.plain, self.least_row_sizes, strict=True)
        for name, gradient, exact, plain, least_row_size in parts:
            assert (gradient.shape, gradient.dtype) == (exact.shape, self.dtype), name
            if exact.numel():
                self._check_one(name, gradient.to(exact.device).double(), exact, plain.double(), least_row_size)

    def _check_one(self, name, gradient, exact, plain, least_row_size):
        assert gradient.isfinite().all(), f"{(~gradient.isfinite()).sum()} of {exact.numel()} of {name} are not finite"
        # FlashAttention's rule. fp32 gets the room that it has in the forward pass.
        rounded = exact.to(self.dtype).double()
        error, plain_error = ((x - rounded).abs().max() for x in (gradient, plain))
        room = 2e-5 * max(1, exact.abs().max()) if self.dtype == torch.float32 else 1e-5
        assert error <= 3 * plain_error + room, f"{name}: error {error:.3g}, plain PyTorch's {plain_error:.3g}"
        if self.dtype == torch.float32:
            return
        # That rule would miss a small row. A row in which large terms cancel is held to the size of the others.
        size = exact.norm(dim=-1)
        size = size.clamp_min(size.mean() / 2 + 1e-2).clamp_min(least_row_size)
        worst, plain_worst = (((x - exact).norm(dim=-1) / size).max() for x in (gradient, plain))
        limit = 4 * plain_worst + 4 * torch.finfo(self.dtype).eps
        assert worst <= limit, f"{name}: worst row {worst:.3g}, plain PyTorch's {plain_worst:.3g}"

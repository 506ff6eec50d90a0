"""What flash_attn_func must return. In fp64 it is the answer for the tests, `doctor`, `bench` and `tune`."""

import math

import torch

from flash_attn_rocm._manifest import MASK_BLOCK

Results = tuple[torch.Tensor, torch.Tensor]  # [batch, queries, heads, channels] and the LSE, [batch, heads, queries].

SCORES_PER_CHUNK = 2**24
_WORD, _DOUBLE_WORD = 2**32 - 1, 2**64 - 1


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    dropout_seed: torch.Tensor | None = None,
    dropout_mask: torch.Tensor | None = None,
    queries: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    rows: torch.Tensor | None = None,
    most_keys: float | None = None,
) -> Results:
    """Compute in `dtype`, or else in the inputs', with the scale on k, as FlashAttention's tests do.

    Dropout keeps what `dropout_mask`, [batch, heads, all queries, keys], says, or else what `dropout_seed` draws.
    `queries` numbers a sample of q's tokens: only these are computed and returned, each at its place in the whole.
    For one sequence of many, `rows` holds its indices into the whole LSE, and a window side of `most_keys` or more is
    unlimited.
    """
    batch, length, heads, head_size = q.shape
    keys, dtype = k.shape[1], dtype or q.dtype
    scale = head_size**-0.5 if softmax_scale is None else softmax_scale
    left, right = (side if 0 <= side < (most_keys or keys) else math.inf for side in window_size)
    k, v = k.to(dtype) * scale, v.to(dtype)
    if dtype != torch.float64:  # Plain PyTorch's errors set the tests' bounds, and it repeats the heads.
        k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if queries is None:
        queries = torch.arange(length, device=q.device)

    outs, lses = [], []
    # Autograd would add the chunks' gradients in 16 bits, which would loosen the bound that plain PyTorch sets.
    chunk = max(1, len(queries) if q.requires_grad else SCORES_PER_CHUNK // max(1, batch * heads * keys))
    for tokens in torch.split(queries, chunk):
        scores = _grouped_product(q[:, tokens].to(dtype).transpose(1, 2), k.transpose(2, 3))
        # From each query's own key. The last query's is the last key, so masks align to the bottom right.
        offsets = torch.arange(keys, device=q.device) - (tokens[:, None] + keys - length)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes.to(torch.promote_types(dtype, torch.float32))
            scores = scores - slopes.reshape(-1, heads, 1, 1) * offsets.abs()
        visible = (offsets >= -left) & (offsets <= (0 if causal else right))
        if attn_mask is not None:
            scores, visible = _masked(scores, visible, attn_mask.expand(batch, heads, length, keys)[:, :, tokens])
        if block_mask is not None:
            blocks = block_mask.expand(batch, heads, -(-length // MASK_BLOCK), -(-keys // MASK_BLOCK))
            visible = visible & blocks[:, :, tokens // MASK_BLOCK].repeat_interleave(MASK_BLOCK, 3)[..., :keys]
        empty = ~visible.any(-1)
        scores = scores.masked_fill(~visible, -math.inf)
        if sinks is not None:
            column = sinks.to(torch.promote_types(dtype, torch.float32)).view(heads, 1, 1).expand(*scores.shape[:3], 1)
            absent = column.isneginf()  # Filling them keeps an empty row's NaN from their gradient.
            scores, empty = torch.cat((scores, column.masked_fill(absent, -math.inf)), -1), empty & absent[..., 0]
        weights = scores.softmax(-1)[..., :keys].masked_fill(empty[..., None], 0).to(dtype)
        if dropout_p and dropout_mask is not None:
            weights = weights * dropout_mask[:, :, tokens] / (1 - dropout_p)
        elif dropout_p:
            if dropout_seed is None:
                raise ValueError("dropout needs a dropout_seed or a dropout_mask")
            if rows is None:
                rows = torch.arange(batch * heads * length, device=q.device).view(batch, heads, length)
            weights = weights * dropout_keeps(dropout_seed, rows[:, :, tokens], keys, dropout_p) / (1 - dropout_p)
        outs.append(_grouped_product(weights, v))
        lses.append(_logsumexp(scores).masked_fill(empty, math.inf))
    return torch.cat(outs, 2).transpose(1, 2), torch.cat(lses, 2)


def dropout_keeps(seed: torch.Tensor, rows: torch.Tensor, keys: int, dropout_p: float) -> torch.Tensor:
    """Return [*rows.shape, keys]: whether the kernels' dropout keeps each key of these rows, which index the LSE."""
    first, skipped = seed.tolist()
    words = []
    for row in rows.flatten().tolist():
        bits = (first + (skipped + row) * 0x9E3779B97F4A7C15) & _DOUBLE_WORD
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _DOUBLE_WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _DOUBLE_WORD
        words.append(divmod(bits ^ bits >> 31, 2**32))
    salt, start = torch.tensor(words, dtype=torch.int64, device=rows.device).view(*rows.shape, 2).chunk(2, -1)
    draws = (start + torch.arange(keys, device=rows.device) * 0x9E3779B9) & _WORD
    draws = ((draws ^ draws >> 16) * 0x7FEB352D & _WORD) ^ salt
    draws = (draws ^ draws >> 15) * 0x846CA68B & _WORD
    return draws >= int(torch.tensor(dropout_p, dtype=torch.float32).item() * 2**32)


def _grouped_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """[batch, heads, rows, n] times [batch, key heads, n, m], without a copy of y for each head of a group."""
    batch, heads, rows, inner = x.shape
    product = x.reshape(batch, y.shape[1], heads // y.shape[1] * rows, inner) @ y
    return product.view(batch, heads, rows, y.shape[3])


def _masked(scores: torch.Tensor, visible: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if mask.dtype == torch.bool:
        return scores, visible & mask
    scores = scores + mask
    if scores.dtype == torch.float64:  # A huge bias absorbs the score, as it does in any fp32 kernel.
        scores = scores.float().double()
    return scores, visible & (mask != -math.inf)


def _logsumexp(scores: torch.Tensor) -> torch.Tensor:
    """Where a huge bias absorbs the logarithm of a row's sum, torch's gradient would be 1 for each key."""
    if not scores.requires_grad or scores.dtype != torch.float64:
        return scores.logsumexp(-1)
    shift = scores.detach().logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
    return (scores - shift).logsumexp(-1) + shift[..., 0]

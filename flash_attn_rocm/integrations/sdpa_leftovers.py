"""PyTorch's SDPA for the calls that we cannot serve, where the host may have sent them there only because of us."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_rocm.integrations import host, routing, torch_backends

_SCORES_PER_SLICE = 2**25  # The math back end holds about three copies, in fp32.


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Where the host avoids SDPA, run neither its fused kernels nor all queries at once."""

    def sdpa(queries: torch.Tensor, mask: "torch.Tensor | None", causal: bool) -> torch.Tensor:
        return torch_backends.torch_sdpa(
            queries, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=enable_gqa
        )

    is_plain = all(map(routing.is_plain, (query, key) if attn_mask is None else (query, key, attn_mask)))
    if not is_plain or min(query.ndim, key.ndim) < 2 or (is_causal and attn_mask is not None):
        return sdpa(query, attn_mask, is_causal)
    if not (host.policy.avoids_sdpa or query.shape[-1] > host.policy.widest_sdpa_head):
        return sdpa(query, attn_mask, is_causal)

    length, keys = query.shape[-2], key.shape[-2]
    heads = max(math.prod(query.shape[:-2]), math.prod(key.shape[:-2]))
    rows = max(1, _SCORES_PER_SLICE // max(1, heads * keys))
    with sdpa_kernel(SDPBackend.MATH):
        if rows >= length:
            return sdpa(query, attn_mask, is_causal)
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*attn_mask.shape[:-2], length, keys)
        outs = []
        for first in range(0, length, rows):
            queries = query[..., first : first + rows, :]
            mask = None if attn_mask is None else attn_mask[..., first : first + rows, :]
            if is_causal:
                mask = query.new_ones(queries.shape[-2], keys, dtype=torch.bool).tril(first)
            outs.append(sdpa(queries, mask, False))
    return torch.cat(outs, -2)

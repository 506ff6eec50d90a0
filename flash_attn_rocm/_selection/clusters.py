"""Inputs on which sparse attention must give the exact result, whichever way it breaks ties."""

import torch

CLUSTER = 32  # The keys that share a summary.


def in_clusters(k: torch.Tensor) -> torch.Tensor:
    """Return keys like these, [batch, a multiple of CLUSTER, heads, channels], that summaries stand for exactly.

    Each occurs CLUSTER times, far apart. They lie evenly on a line, so that any split between them is clean.
    """
    count = k.shape[1] // CLUSTER
    places = (torch.arange(k.shape[1], device=k.device) % count * 2 - count + 1) / count
    return (k[:, :1] / 2 + places[:, None, None] * k[:, 1:2] * 2).to(k.dtype)


def in_topics(x: torch.Tensor, size: float) -> torch.Tensor:
    """Give q's or k's tokens four topics in turn. With a large `size`, a query heeds only the keys of its own."""
    corners = torch.tensor([[2, 1], [2, -1], [-2, 1], [-2, -1]], dtype=x.dtype, device=x.device) * size
    topics = corners[torch.arange(x.shape[1], device=x.device) % 4, None].expand(*x.shape[:3], 2)
    return torch.cat((topics, x[..., 2:]), 3)

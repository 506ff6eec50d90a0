"""The arguments with which a case's tensors become a varlen batch or a paged cache."""

import itertools
from collections.abc import Sequence

import torch

from flash_attn_rocm._reference.case import Options


def packing(query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> Options:
    """flash_attn_varlen_func's arguments for sequences that lie end to end."""
    options: Options = {}
    for side, lengths in (("q", query_lengths), ("k", key_lengths)):
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        options |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": max(lengths)}
    return options


def paginate(
    k: torch.Tensor, v: torch.Tensor, page_size: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return caches of shuffled pages, and their block table. NaN fills up each sequence's last page."""
    batch, keys = k.shape[:2]
    spare = -keys % page_size
    order = torch.randperm(batch * (keys + spare) // page_size, generator=generator)
    padded = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, spare), value=torch.nan) for x in (k, v))
    k_pages, v_pages = (x.reshape(-1, page_size, *x.shape[2:])[order.to(x.device)] for x in padded)
    return k_pages, v_pages, order.argsort().view(batch, -1).to(k.device, torch.int32)

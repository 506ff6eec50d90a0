"""Runs one case on a device, and compares it with fp64 on the CPU. It runs in the worker process.

The device gets only copies and our own calls, so that few of torch's kernels have to work there.
"""

import collections
import itertools
import math
from typing import Any

import torch

import flash_attn_rocm
from flash_attn_rocm._cli.doctor.cases import Case

_Tensors = list[torch.Tensor]


def conformance(device: str, dtype_name: str, fields: list[Any]) -> dict[str, Any]:
    """`error` is the worst row's relative one, and None if a result is not finite."""
    case, dtype = Case(*fields), getattr(torch, dtype_name)
    torch.manual_seed(0)
    # In all that follows the two sequences lie end to end: [tokens, heads, head_size].
    queries, keys = map(sum, _lengths(case))
    q, out_gradient = torch.randn(2, queries, case.heads, case.head_size).to(dtype)
    k, v = torch.randn(2, keys, case.key_heads, case.head_size).to(dtype)
    mask = None
    if case.mask == "padding":
        mask = torch.rand(2, 1, 1, case.keys) > 0.3
    elif case.mask == "bias":
        mask = torch.randn(case.heads, case.queries, case.keys).to(dtype)

    before = collections.Counter(flash_attn_rocm.kernel_calls())
    if case.page_size:
        results, signs = [_run_paged(case, device, q, k, v)], None
    else:
        results, signs = _run(case, device, [q, k, v], mask, out_gradient)
    kernels = collections.Counter(flash_attn_rocm.kernel_calls()) - before

    inputs = [x.double().requires_grad_(case.backward) for x in (q, k, v)]
    exact = _in_fp64(case, inputs, mask, signs)
    errors = [(results[0] - exact).norm(dim=-1) / exact.norm(dim=-1)]
    if case.backward:
        for result, answer in zip(results[1:], torch.autograd.grad(exact, inputs, out_gradient.double()), strict=True):
            norms = answer.norm(dim=-1)  # One row's gradient may cancel to nothing.
            errors.append((result - answer).norm(dim=-1) / norms.clamp(min=norms.mean()))
    error = torch.stack([rows.max() for rows in errors]).max().item()
    # Rounding the weights and the output costs half an eps each. Gradients start from that rounded output.
    limit = (3 if case.backward else 2) * max(torch.finfo(dtype).eps, 1e-5)
    return {"error": error if math.isfinite(error) else None, "limit": limit, "kernels": sorted(kernels)}


def _lengths(case: Case) -> tuple[list[int], list[int]]:
    """Return the two sequences' numbers of queries, and of keys."""
    queries = [case.queries, case.queries // 3 if case.packed else case.queries]
    return queries, [case.keys, case.keys // 3 if case.packed or case.page_size else case.keys]


def _run(
    case: Case, device: str, inputs: _Tensors, mask: torch.Tensor | None, out_gradient: torch.Tensor
) -> tuple[_Tensors, torch.Tensor | None]:
    """Return the output and any gradients, and with dropout S_dmask."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor if case.packed else tensor.view(2, -1, *tensor.shape[1:])).to(device)

    q, k, v = (move(x).detach().requires_grad_(case.backward) for x in inputs)
    options: dict[str, Any] = {"causal": case.causal, "window_size": (case.window, -1)}
    options |= {"dropout_p": case.dropout, "return_attn_probs": case.dropout > 0}
    if case.packed:
        query_offsets, key_offsets = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device)
            for lengths in _lengths(case)
        )
        returned = flash_attn_rocm.flash_attn_varlen_func(
            q, k, v, query_offsets, key_offsets, case.queries, case.keys, **options
        )
    else:
        options["attn_mask"] = None if mask is None else mask.to(device)
        returned = flash_attn_rocm.flash_attn_func(q, k, v, **options)
    out, signs = (returned[0], returned[2].cpu()) if case.dropout else (returned, None)
    gradients = torch.autograd.grad(out, (q, k, v), move(out_gradient)) if case.backward else ()
    return [x.detach().cpu().flatten(0, -3) for x in (out, *gradients)], signs


def _run_paged(case: Case, device: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The call appends each sequence's last keys, one for each query. The pages are shuffled, and unused slots NaN."""
    lengths = _lengths(case)[1]
    order = torch.randperm(2 * math.ceil(case.keys / case.page_size))
    caches, appended = [], []
    for tensor in (k, v):
        cache = tensor.new_full((2, len(order) // 2 * case.page_size, *tensor.shape[1:]), math.nan)
        sequences = torch.split(tensor, lengths)
        for entry, sequence in zip(cache, sequences, strict=True):
            entry[: len(sequence) - case.queries] = sequence[: -case.queries]
        caches.append(cache.view(-1, case.page_size, *tensor.shape[1:])[order].to(device))
        appended.append(torch.stack([sequence[-case.queries :] for sequence in sequences]).to(device))
    out: torch.Tensor = flash_attn_rocm.flash_attn_with_kvcache(
        q.view(2, -1, *q.shape[1:]).to(device),
        caches[0],
        caches[1],
        appended[0],
        appended[1],
        cache_seqlens=(torch.tensor(lengths) - case.queries).int().to(device),
        block_table=order.argsort().view(2, -1).int().to(device),
        causal=case.causal,
        window_size=(case.window, -1),
    )
    return out.cpu().flatten(0, 1)


def _in_fp64(case: Case, inputs: _Tensors, mask: torch.Tensor | None, signs: torch.Tensor | None) -> torch.Tensor:
    """S_dmask comes from torch's integer arithmetic, not from our kernels, so it can say what they must drop."""
    query_lengths, key_lengths = _lengths(case)
    repeated = (x.repeat_interleave(case.heads // x.shape[1], 1) for x in inputs)
    parts = map(torch.split, repeated, (query_lengths, key_lengths, key_lengths))
    outputs = []
    for entry, (q, k, v) in enumerate(zip(*parts, strict=True)):
        queries, keys = len(q), len(k)
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(case.head_size)
        age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        scores = scores.masked_fill((age < 0) & case.causal | (age > case.window) & (case.window >= 0), -math.inf)
        if mask is not None:
            scores = scores + (mask[entry].double().log() if mask.dtype == torch.bool else mask)
        weights = scores.softmax(-1)
        if signs is not None:
            weights = weights * (signs[entry, :, :queries, :keys] > 0) / (1 - case.dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)

"""Runs one case on a device, and compares it with fp64 on the CPU. It runs in the worker process.

The device gets only copies and our own calls, so that few of torch's kernels have to work there.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any

import torch

import flash_attn_rocm
from flash_attn_rocm._cli.doctor import cases
from flash_attn_rocm._functions.attention import attend_checked
from flash_attn_rocm._native import options as native_options
from flash_attn_rocm._reference import addressing, sequences
from flash_attn_rocm._reference.attention import attention
from flash_attn_rocm._reference.case import Options, Tensors
from flash_attn_rocm._selection import clusters

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # A result and its answer: the output's, then any gradient's.
_INT8_LIMIT = 0.08  # The usual row errs by 1.4%, and the worst by some 3%.


def conformance_plan() -> list[dict[str, Any]]:
    """The list needs torch, so the command asks for it."""
    return [{"name": x.name, "dtype": dtype, "head_size": x.head_size} for dtype in cases.DTYPES for x in cases.CASES]


def conformance(device: str, dtype_name: str, name: str) -> dict[str, Any]:
    """`error` is the worst row's relative one, and None if a result is not finite."""
    (trial,) = (trial for trial in cases.CASES if trial.name == name)
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)  # For dropout.
    before = collections.Counter(flash_attn_rocm.kernel_calls())
    run = _run_paged if trial.page_size else _run_approximation if trial.keep or trial.int8 else _run
    (out, exact), *gradients = run(trial, device, *trial.inputs(dtype))
    kernels = collections.Counter(flash_attn_rocm.kernel_calls()) - before

    errors = [(out - exact).norm(dim=-1) / exact.norm(dim=-1)]
    for result, answer in gradients:
        norms = answer.norm(dim=-1)  # One row's gradient may cancel to nothing.
        errors.append((result - answer).norm(dim=-1) / norms.clamp(min=norms.mean()))
    error = torch.stack([rows.max() for rows in errors]).max().item()
    # Rounding the weights and the output costs half an eps each. Gradients start from that rounded output.
    limit = (3 if trial.backward else 2) * max(torch.finfo(dtype).eps, 1e-5)
    if any("int8" in kernel for kernel in kernels):
        limit = _INT8_LIMIT
    return {"error": error if math.isfinite(error) else None, "limit": limit, "kernels": sorted(kernels)}


def _uneven(length: int) -> list[int]:
    return [length, length // 3]


def _moved(options: Options, device: str) -> Options:
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}


def _run(trial: cases.Trial, device: str, dense: Tensors, options: Options) -> _Pairs:
    ours: Any = flash_attn_rocm.flash_attn_func
    reference: Any = attention
    tensors: Iterable[torch.Tensor] = dense
    if trial.packed:
        ours, reference = flash_attn_rocm.flash_attn_varlen_func, sequences.packed_attention
        tensors = [x.flatten(0, 1)[: sum(_uneven(x.shape[1]))] for x in dense]
        options |= addressing.packing(_uneven(trial.queries), _uneven(trial.keys), torch.device("cpu"))
    options.pop("dropout_seed", None)  # The call draws its own.

    leaves = [x.to(device).detach().requires_grad_(trial.backward) for x in tensors]
    out = ours(*leaves, **_moved(options, device), return_attn_probs=trial.dropout_p > 0)
    if trial.dropout_p:
        # S_dmask comes from torch's integer arithmetic, not from our kernels, so it can say what they must drop.
        out, _, signs = out
        options["dropout_mask"] = signs.cpu()[:, :, : trial.queries, : trial.keys] > 0
    exact_leaves = [x.double().requires_grad_(trial.backward) for x in tensors]
    exact = reference(*exact_leaves, **options)[0].reshape(out.shape)

    results, answers = [out], [exact]
    if trial.backward:
        out_gradient = torch.randn(out.shape, generator=trial.generator("gradients")).to(out.dtype)
        results += torch.autograd.grad(out, leaves, out_gradient.to(device))
        answers += torch.autograd.grad(exact, exact_leaves, out_gradient.double())
    return [(result.detach().cpu(), answer.detach()) for result, answer in zip(results, answers, strict=True)]


def _run_approximation(trial: cases.Trial, device: str, dense: Tensors, options: Options) -> _Pairs:
    """The public functions would find so small a call not worth it."""
    q, k, v = dense[0], clusters.in_clusters(dense[1]) if trial.keep else dense[1], dense[2]
    int8 = native_options.INT8_ALWAYS if trial.int8 else native_options.NO_INT8
    record = native_options.Options(**_moved(options, device), keep=trial.keep, int8=int8, always_prepares=1)
    out = attend_checked(q.to(device), k.to(device), v.to(device), record, False)[0]
    return [(out.cpu(), attention(q, k, v, dtype=torch.float64, **options)[0])]


def _run_paged(trial: cases.Trial, device: str, dense: Tensors, options: Options) -> _Pairs:
    """The call appends each sequence's last keys, one for each query. Their slots, and all after them, hold NaN."""
    q, k, v = dense
    ends = _uneven(trial.keys)
    lengths = [end - trial.queries for end in ends]
    new_k, new_v = (x[:, -trial.queries :].clone() for x in (k, v))
    for sequence, length in enumerate(lengths):
        k[sequence, length:] = v[sequence, length:] = math.nan
    k, v, options["block_table"] = addressing.paginate(k, v, trial.page_size, trial.generator("pages"))

    appended = sequences.append(q, k, v, new_k, new_v, lengths, trial.causal, block_table=options["block_table"])
    exact, _ = sequences.cached_attention(*appended, ends, dtype=torch.float64, **options)
    options |= {"k": new_k, "v": new_v, "cache_seqlens": torch.tensor(lengths, dtype=torch.int32)}
    out = flash_attn_rocm.flash_attn_with_kvcache(q.to(device), k.to(device), v.to(device), **_moved(options, device))
    return [(out.cpu(), exact)]

"""Whether a contender's results agree with fp64 on a sample."""

import math

import torch

from flash_attn_rocm._cli.bench.workloads import Inputs, Workload

_CHECKED_QUERIES = 16
_SCORES_AT_ONCE = 2**24
_POOLED_TOKENS = 64


def _tolerance(dtype: torch.dtype, roundings: int) -> float:
    return roundings * max(torch.finfo(dtype).eps, 1e-5)


def _attend(sample: Inputs, queries: torch.Tensor, causal: bool, bias: torch.Tensor | None = None) -> torch.Tensor:
    """fp64 attention, where q holds only the tokens numbered `queries`."""
    q, k, v = (x.double() for x in sample)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)) / math.sqrt(q.shape[3]), k)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.arange(k.shape[1], device=q.device) > queries[:, None], -math.inf)
    return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v).flatten(2, 3)


class OutputCheck:
    """Compares a sample of queries, in every head."""

    def __init__(self, inputs: Inputs, causal: bool, mask: torch.Tensor | None = None) -> None:
        q, k, v = inputs
        self._queries = torch.linspace(0, q.shape[1] - 1, _CHECKED_QUERIES, device=q.device).long().unique()
        bias = None if mask is None else mask[0, 0].expand(q.shape[1], -1)[self._queries]
        self._expected = _attend((q[:, self._queries], k, v), self._queries, causal, bias)

    def __call__(self, out: torch.Tensor) -> bool:
        errors = (out[:, self._queries].double() - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        return bool(errors.max() <= _tolerance(out.dtype, 2) and out.isfinite().all())


class PackedCheck:
    """OutputCheck for each sequence of a packed batch, whose tensors are [tokens, heads, head_size]."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._lengths = list(workload.lengths)
        sequences = zip(*map(self._split, inputs), strict=True)
        self._checks = [OutputCheck((q, k, v), workload.causal) for q, k, v in sequences]

    def _split(self, packed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(packed[None], self._lengths, dim=1)

    def __call__(self, out: torch.Tensor) -> bool:
        return all(check(part) for check, part in zip(self._checks, self._split(out), strict=True))


class GradientCheck:
    """Compares all of dq, dk and dv in the first key head of the first batch entry, and in the last of the last."""

    def __init__(self, workload: Workload, inputs: Inputs, out_gradient: torch.Tensor) -> None:
        self._key_heads = workload.key_heads
        q, k, v = (self._sample(x).requires_grad_() for x in inputs)
        out_gradient = self._sample(out_gradient)
        step = max(1, _SCORES_AT_ONCE // (q.shape[0] * q.shape[2] * workload.keys))
        for queries in torch.split(torch.arange(workload.queries, device=q.device), step):
            torch.autograd.backward(_attend((q[:, queries], k, v), queries, workload.causal), out_gradient[:, queries])
        self._expected = [x.grad for x in (q, k, v) if x.grad is not None]

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        group = tensor.shape[2] // self._key_heads
        return torch.stack((tensor[0, :, :group], tensor[-1, :, -group:])).double()

    def __call__(self, *gradients: torch.Tensor) -> bool:
        def pooled_norms(sample: torch.Tensor) -> torch.Tensor:
            """Over each run of tokens, since one token's gradient may cancel to nothing."""
            squares = sample.square().sum(-1).transpose(1, 2)
            return squares.unfold(-1, min(_POOLED_TOKENS, sample.shape[1]), 1).sum(-1).sqrt()

        return all(
            (pooled_norms(self._sample(found) - expected) <= _tolerance(found.dtype, 3) * pooled_norms(expected)).all()
            and found.isfinite().all()
            for found, expected in zip(gradients, self._expected, strict=True)
        )

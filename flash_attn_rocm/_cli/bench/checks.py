"""Whether a contender's results agree with fp64 on a sample."""

from collections.abc import Sequence

import torch

from flash_attn_rocm._reference.attention import SCORES_PER_CHUNK, attention
from flash_attn_rocm._reference.case import Options, Tensors

_CHECKED_QUERIES = 16
_POOLED_TOKENS = 64
# 8-bit kernels err by 1% to 5% on normal data. Ignoring the workloads' key padding costs 10%.
_MOST_ROUGH_ERROR, _MOST_ROUGH_ROW_ERROR = 0.08, 0.25
_MOST_INT8_ERROR, _MOST_INT8_ROW_ERROR = 0.025, 0.1  # Ours errs by 1.5%.
SPARSE_QUERIES = 256  # Sparse attention's error varies much from row to row.
_MOST_SPARSE_ERROR = 0.2  # On synthetic video, blocks of random tokens err by more.


def _tolerance(dtype: torch.dtype, roundings: int) -> float:
    return roundings * max(torch.finfo(dtype).eps, 1e-5)


class OutputCheck:
    """Compares a sample of queries, in every head."""

    def __init__(self, inputs: Tensors, options: Options, queries: int = _CHECKED_QUERIES) -> None:
        q = inputs[0]
        self._queries = torch.linspace(0, q.shape[1] - 1, queries, device=q.device).long().unique()
        self._expected, _ = attention(*inputs, **options, queries=self._queries, dtype=torch.float64)

    def __call__(self, out: torch.Tensor) -> bool:
        return self._has_rows_within(out, _tolerance(out.dtype, 2))

    def is_near(self, out: torch.Tensor) -> bool:
        """The check for a contender that quantises, or rounds its scores."""
        return self.error(out) <= _MOST_ROUGH_ERROR and self._has_rows_within(out, _MOST_ROUGH_ROW_ERROR)

    def is_in_8_bits(self, out: torch.Tensor) -> bool:
        return self.error(out) <= _MOST_INT8_ERROR and self._has_rows_within(out, _MOST_INT8_ROW_ERROR)

    def is_approximation(self, out: torch.Tensor) -> bool:
        """The check for sparse attention, which promises nothing of one row."""
        return self.error(out) <= _MOST_SPARSE_ERROR and bool(out.isfinite().all())

    def error(self, out: torch.Tensor) -> float:
        """The relative L2 error."""
        return float(self._difference(out).norm() / self._expected.norm())

    def _has_rows_within(self, out: torch.Tensor, tolerance: float) -> bool:
        errors = self._difference(out).norm(dim=-1) / self._expected.norm(dim=-1)
        return bool(errors.max() <= tolerance and out.isfinite().all())

    def _difference(self, out: torch.Tensor) -> torch.Tensor:
        return out[:, self._queries].double() - self._expected


class PackedCheck:
    """OutputCheck for each sequence of a varlen batch, whose tensors are [tokens, heads, head_size]."""

    def __init__(self, inputs: Tensors, options: Options, lengths: Sequence[int]) -> None:
        self._lengths = list(lengths)
        sequences = zip(*map(self._split, inputs), strict=True)
        self._checks = [OutputCheck((q, k, v), options) for q, k, v in sequences]

    def _split(self, packed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(packed[None], self._lengths, dim=1)

    def __call__(self, out: torch.Tensor) -> bool:
        return all(check(part) for check, part in zip(self._checks, self._split(out), strict=True))


class GradientCheck:
    """Compares all of dq, dk and dv in the first key head of the first batch entry, and in the last of the last.

    So the options must be the same for every head and batch entry.
    """

    def __init__(self, inputs: Tensors, options: Options, out_gradient: torch.Tensor) -> None:
        self._key_heads = inputs[1].shape[2]
        q, k, v = (self._sample(x).requires_grad_() for x in inputs)
        out_gradient = self._sample(out_gradient)
        step = max(1, SCORES_PER_CHUNK // (q.shape[0] * q.shape[2] * k.shape[1]))
        for queries in torch.split(torch.arange(q.shape[1], device=q.device), step):
            torch.autograd.backward(attention(q, k, v, **options, queries=queries)[0], out_gradient[:, queries])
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

"""The classes of calls that are tuned: a kind, a dtype and a head size, named like `long fp16 d128`.

Which tile is fastest depends on the lengths, and on the *fill*: the rows (batch x heads x queries) per multiprocessor.
So each kind is bounded in both, and is timed near its corners. A candidate may lose at none of them.

Any other call that is long enough to matter has a class that is only raced. Its name has batch x heads, queries and
keys, rounded up to powers of two: `other 32768x16x16 fp16 d64`.
"""

import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_LEAST_QUERIES = 900  # With fewer, the padding of the last tile decides more than the tile's speed does.
_LEAST_FILL = 128  # With less, part of the GPU is idle, and how much differs from shape to shape.
_LONG_TOKENS, _LONG_FILL = 3000, 1024
_FEW_KEYS = 512
_VAE_HEAD_SIZE = 512
_LEAST_SCORES = 2**19  # Per multiprocessor, with at least 256 keys for a row: some 100 microseconds.


class Sample(NamedTuple):
    """A shape that is timed. Its heads follow from `fill`, so it takes about as long on a small GPU as on a large."""

    queries: int
    keys: int
    fill: int = 0
    group: int = 1  # Query heads per key head.
    heads: int = 0  # In place of `fill`.


class Kind(NamedTuple):
    name: str
    samples: tuple[Sample, ...]
    head_sizes: tuple[int, ...]  # In fp16 and bf16.
    fp32_head_sizes: tuple[int, ...] = ()
    least_queries: int = _LEAST_QUERIES
    mask: Literal["padding", "bias"] | None = None
    causal: bool = False
    training: bool = False


_LONG = (Sample(3100, 3100, 1600), Sample(4096, 4096, 2400), Sample(12288, 12288, 1600))
_SMALL = (Sample(1100, 600, 200), Sample(1024, 1024, 850), Sample(1024, 1024, 2400), Sample(4096, 4096, 600))
_CROSS = (Sample(1100, 77, 200), Sample(4096, 77, 2400), Sample(4096, 512, 2400))
_MASKED = (Sample(1100, 1100, 200), Sample(4096, 4096, 1600))
_CAUSAL = (Sample(1100, 1100, 200, group=4), Sample(4096, 4096, 2400))
_DECODE = (Sample(1, 600, heads=16, group=4), Sample(1, 4096, heads=16), Sample(1, 2048, heads=256, group=8))
_TRAINING = (Sample(1100, 1100, 200), Sample(2048, 2048, 1600))
_VAE = (Sample(1024, 1024, heads=1), Sample(9216, 9216, 200))
KINDS = (
    Kind("long", _LONG, (40, 64, 80, 128), fp32_head_sizes=(40, 64), least_queries=_LONG_TOKENS),
    Kind("small", _SMALL, (40, 64, 80, 128, 160), fp32_head_sizes=(40, 64)),
    Kind("cross", _CROSS, (40, 64, 80, 128, 160), fp32_head_sizes=(40, 64)),
    Kind("padding", _MASKED, (64, 128), mask="padding"),
    Kind("bias", _MASKED, (64, 128), mask="bias"),
    Kind("causal", _CAUSAL, (64, 128, 256), causal=True),
    Kind("decode", _DECODE, (64, 128, 256)),
    Kind("training", _TRAINING, (64, 128), training=True),
    Kind("causal-training", _TRAINING, (64, 128), causal=True, training=True),
    Kind("vae", _VAE, (_VAE_HEAD_SIZE,), fp32_head_sizes=(_VAE_HEAD_SIZE,)),
)


class Class(NamedTuple):
    kind: Kind
    dtype: torch.dtype
    head_size: int

    @property
    def name(self) -> str:
        return _name(self.kind.name, self.dtype, self.head_size)


# In the order of measuring: the commonest first, and last the VAE's, on which SDPA has been known to crash.
CLASSES = tuple(
    Class(kind, dtype, size)
    for kind in KINDS
    for dtype in _DTYPE_NAMES
    for size in (kind.fp32_head_sizes if dtype == torch.float32 else kind.head_sizes)
)


def _name(kind: str, dtype: torch.dtype, head_size: int) -> str:
    return f"{kind} {_DTYPE_NAMES[dtype]} d{head_size}"


def class_of_tensors(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    causal: bool,
    training: bool,
    multiprocessors: int,
) -> str | None:
    """class_of for tensors that are [batch, tokens, heads, head_size]. A compiler can trace it."""
    (batch, queries, heads, head_size), (_, keys, key_heads, _) = q.shape, k.shape
    strides = None
    if attn_mask is not None:
        strides = [attn_mask.stride(i) if attn_mask.ndim >= -i and attn_mask.shape[i] > 1 else 0 for i in (-3, -2, -1)]
    sizes = (batch, heads, key_heads, queries, keys)
    return class_of(q.dtype, head_size, v.shape[3], sizes, strides, causal, training, multiprocessors)


def class_of(
    dtype: torch.dtype,
    head_size: int,
    value_head_size: int,
    sizes: Sequence[int],
    mask_strides: Sequence[int] | None,
    causal: bool,
    training: bool,
    multiprocessors: int,
) -> str | None:
    """Name the class of a call that has no other options. Not every name is one of CLASSES.

    The sizes are the batch, heads, key heads, queries and keys. The strides are along the last three axes.
    """
    batch, heads, key_heads, queries, keys = sizes[:5]
    rows = batch * heads * queries
    if head_size != value_head_size:
        return None
    if queries == 1:
        is_usual = keys >= _FEW_KEYS and 8 <= rows <= 512 and heads <= 8 * key_heads
        kind = "decode" if is_usual and mask_strides is None and not training else None
    elif queries < _LEAST_QUERIES:
        kind = None
    elif head_size == _VAE_HEAD_SIZE:
        kind = "vae" if keys >= _LEAST_QUERIES and mask_strides is None and not causal else None
    elif rows < _LEAST_FILL * multiprocessors:
        kind = None
    elif mask_strides is not None:
        kind = _masked_kind(*mask_strides) if keys > _FEW_KEYS and not (causal or training) else None
    elif causal:
        kind = None if queries != keys else "causal-training" if training else "causal"
    elif training:
        kind = "training" if keys >= _LEAST_QUERIES else None
    elif keys <= _FEW_KEYS:
        kind = "cross" if keys >= 64 else None
    else:
        is_long = queries >= _LONG_TOKENS and keys >= _LONG_TOKENS and rows >= _LONG_FILL * multiprocessors
        kind = "long" if is_long else "small"
    if kind is None and not torch.compiler.is_compiling():  # Rounding a symbol would bind the graph to one size.
        kind = _other_kind(batch * heads, queries, keys, mask_strides, causal, training, multiprocessors)
    return None if kind is None else _name(kind, dtype, operator.index(head_size))


def _other_kind(
    heads: int,
    queries: int,
    keys: int,
    mask_strides: Sequence[int] | None,
    causal: bool,
    training: bool,
    multiprocessors: int,
) -> str | None:
    if heads * queries * max(keys, 256) < _LEAST_SCORES * multiprocessors:
        return None
    if (causal and (queries != keys or mask_strides is not None)) or (mask_strides and mask_strides[2] != 1):
        return None
    mask = "" if mask_strides is None else _masked_kind(*mask_strides) or "head-bias"
    sizes = "x".join(str(1 << (size - 1).bit_length()) for size in (heads, queries, keys))
    return " ".join(filter(None, ("other", mask, "causal" * causal, "training" * training, sizes)))


def _masked_kind(head_stride: int, query_stride: int, key_stride: int) -> str | None:
    """A mask for each head is bound by memory, as the timed ones are not."""
    if head_stride != 0 or key_stride != 1:
        return None
    return "bias" if query_stride != 0 else "padding"

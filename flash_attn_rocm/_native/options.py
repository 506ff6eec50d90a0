"""The one record of all that describes a pass beside q, k and v. csrc/python/arguments.c reads it by its fields' names.

It may hold a user's arguments as they came, since C refuses whatever Python must check or convert. The fields mean what
they do in csrc/include/flash_attn_rocm.h, and each belongs to a feature of the manifest.
"""

from typing import Any, NamedTuple

import torch

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._torch.symbols import surely

# The axes that q, k, v or the output may have, as in csrc/python/views.h.
TOKENS_FIRST = 0  # [batch, tokens, heads, head_size]
HEADS_FIRST = 1  # [batch, heads, tokens, head_size]
MERGED_HEADS = 2  # [batch, tokens, heads * head_size]
NO_BATCH = 3  # [tokens, heads, head_size], of a varlen batch. Its LSE has no batch axis either.

NO_INT8, INT8_IF_FASTER, INT8_ALWAYS = range(3)


class Options(NamedTuple):
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: torch.Tensor | None = None
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # The only option that gets a gradient.

    query_offsets: torch.Tensor | None = None
    key_offsets: torch.Tensor | None = None
    most_queries: int = 0  # Of one sequence in a varlen batch. Both are only hints.
    most_keys: int = 0

    key_starts: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    key_batches: torch.Tensor | None = None
    block_table: torch.Tensor | None = None  # k and v then have the axes TOKENS_FIRST.
    appended_keys: int = 0
    splits: int = 0

    block_mask: torch.Tensor | None = None
    keep: float = 0.0
    protected_queries: torch.Tensor | None = None  # Booleans, one for each token.
    protected_keys: torch.Tensor | None = None
    int8: int = NO_INT8
    always_prepares: int = 0  # It needs no feature, since any path may ignore it.

    # How the caller's tensors are to be read. These need no feature: the marshaller or passes.py resolves them.
    top_left: bool = False  # The alignment of `causal`, for a dense batch. See top_left.py.
    axes: int = TOKENS_FIRST
    heads: int = 0  # Of q, with MERGED_HEADS.
    out_axes: int = TOKENS_FIRST
    out_order: int = 0  # An index into layout.ORDERS.


class NewTokens(NamedTuple):
    """What is appended to a KV cache."""

    new_k: torch.Tensor
    new_v: torch.Tensor
    rotary_cos: torch.Tensor | None
    rotary_sin: torch.Tensor | None
    rotary_interleaved: bool


NAMES = Options._fields
DEFAULTS = Options()
_RESOLVED = ("always_prepares", "top_left", "axes", "heads", "out_axes", "out_order")
_UNDECLARED = 1 << len(manifest.FEATURES)  # No path supports it.


def _features_of(name: str) -> int:
    declared = manifest.features(" ".join(feature for feature, fields in manifest.FEATURES.items() if name in fields))
    return declared or (0 if name in _RESOLVED else _UNDECLARED)


_FEATURES = tuple(map(_features_of, NAMES))


def needs(options: Options) -> int:
    """Return every feature that the options may ask for. A compiler can trace it."""
    needed = 0
    for position, features in enumerate(_FEATURES):
        if features and not _is_default(options[position], DEFAULTS[position]):
            needed |= features
    return needed


def _is_default(value: Any, default: Any) -> bool:
    if value is None or default is None or isinstance(value, torch.Tensor):
        return value is None and default is None
    if isinstance(default, tuple):
        return isinstance(value, (tuple, list)) and all(isinstance(x, int) and surely(x < 0) for x in value)
    if isinstance(default, float):  # A compiler guards on a float, and makes a symbol even of a default.
        return isinstance(value, (int, float)) and value == 0
    return isinstance(value, int) and surely(value == default)


def changed(options: Options, **changes: Any) -> Options:
    """`_replace`, which torch 2.7 cannot compile."""
    values: list[Any] = [changes.get(name, options[position]) for position, name in enumerate(NAMES)]
    return Options(*values)


def cache_room(k: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """Return how many keys one sequence can have."""
    return k.shape[1] if block_table is None else block_table.shape[1] * k.shape[1]

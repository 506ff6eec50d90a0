"""Finds the examples of a padding-free batch, which transformers gives by cu_seq_lens_q and _k or by position_ids."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from flash_attn_rocm._torch import private

Window = tuple[int, int]  # As flash_attn_func's window_size.
EVERYTHING, CAUSAL = (-1, -1), (-1, 0)

_HIDDEN = -1e4  # What the oldest models add to a masked score. The others add less still.


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on its values. A trace or a captured graph must serve other values too."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or private.is_transformed()
        or type(tensor) is not torch.Tensor
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min)


def restrict(mask: torch.Tensor | None, visible: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, torch.finfo(mask.dtype).min)


class Examples:
    """The example of each query and of each key, [batch, tokens]. The numbers ascend through the whole batch."""

    def __init__(self, of_queries: torch.Tensor, of_keys: torch.Tensor) -> None:
        self.of_queries, self.of_keys = of_queries, of_keys

    @staticmethod
    def from_starts(starts: torch.Tensor, keys: int | None = None) -> "Examples":
        """Each row begins an example too. So do the keys past the queries, which a static cache has not yet used."""
        batch, queries = starts.shape
        keys = queries if keys is None else keys
        index = torch.arange(keys, device=starts.device)
        begins = torch.nn.functional.pad(starts, (0, keys - queries)) | (index == 0) | (index == queries)
        numbers = begins.flatten().cumsum(0).view(batch, keys) - 1
        return Examples(numbers[:, :queries], numbers)

    @functools.cached_property
    def lengths(self) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        """The four arguments by which flash_attn_varlen_func takes them."""
        sides = self.of_queries.flatten(), self.of_keys.flatten()
        numbers = torch.arange(max(int(side[-1]) for side in sides) + 2, device=sides[0].device)
        of_queries, of_keys = (torch.searchsorted(side, numbers, out_int32=True) for side in sides)
        return of_queries, of_keys, int(of_queries.diff().max()), int(of_keys.diff().max())

    def visible(self, window: Window) -> torch.Tensor:
        """Return the boolean mask, with the window aligned to the bottom right of each example."""
        mask = self.of_queries[:, None, :, None] == self.of_keys[:, None, None, :]
        if window == EVERYTHING:
            return mask
        queries, keys = _to_the_end(self.of_queries)[:, None, :, None], _to_the_end(self.of_keys)[:, None, None, :]
        if window[0] >= 0:
            mask = mask & (keys <= queries + window[0])
        return mask & (keys >= queries - window[1]) if window[1] >= 0 else mask


def _to_the_end(numbers: torch.Tensor) -> torch.Tensor:
    """Return each token's distance from the end of its example."""
    numbers = numbers.contiguous()
    return torch.searchsorted(numbers, numbers, right=True) - torch.arange(numbers.shape[1], device=numbers.device)


def are_positions(value: object, batch: int, tokens: int) -> TypeGuard[torch.Tensor]:
    """Whether this has one position for each of several tokens. Some models' have more axes."""
    if not isinstance(value, torch.Tensor) or value.ndim != 2:
        return False
    return value.shape[1] == tokens and tokens > 1 and (value.shape[0] == 1 or value.shape[0] == batch)


def restarts(positions: torch.Tensor, batch: int) -> torch.Tensor:
    """An example begins where its row returns to the lowest position, as under transformers' flash_attention_2."""
    return (positions == positions.amin(1, keepdim=True)).expand(batch, -1)


def is_tower(config: object) -> bool:
    """Whether this encodes images or sound. Models such as LLaVA hand it the keywords that describe their text."""
    return hasattr(config, "patch_size") or hasattr(config, "num_mel_bins")


def _may_be_cross_attention(module: torch.nn.Module, config: object) -> bool:
    """Of a module that is not causal. Decoders pass it their positions, which say nothing about its keys."""
    flags = ("is_decoder", "is_encoder_decoder", "is_cross_attention")
    return "Cross" in type(module).__name__ or any(getattr(x, flag, False) for x in (module, config) for flag in flags)


# Finding the examples waits for the GPU, so the later layers of a pass take them from the first. A layer that is not
# later begins another pass, whose tensors may have been refilled.
_latest = WeakTensorKeyDictionary()


def find(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    starts: torch.Tensor | None,
    causal: bool,
    options: dict[str, Any],
) -> Examples | None:
    """Return None if each row is one example, or `mask` keeps the examples apart. `starts` are those known already."""
    offsets, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if not causal and (offsets is not None or positions is not None):
        config = getattr(module, "config", None)
        if is_tower(config):
            offsets = positions = None
        elif _may_be_cross_attention(module, config):
            positions = None
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    search: Callable[[], Examples | None]
    if offsets is not None and len(offsets) > 2:
        source = offsets
        search = functools.partial(_by_offsets, offsets, options.get("cu_seq_lens_k"), query, keys, mask, causal)
    elif are_positions(positions, batch, queries) and (
        keys == queries or (keys > queries and causal and mask is not None)
    ):
        source = positions
        search = functools.partial(_by_positions, positions, starts, query, keys, mask, causal)
    elif starts is not None:
        source = starts
        search = functools.partial(_by_starts, starts, keys)
    else:
        return None

    layer = getattr(module, "layer_idx", None)
    if not (is_readable(source) and isinstance(layer, int)):
        return search()
    holder = mask if mask is not None else starts if starts is not None else source
    call = (id(source), batch, queries, keys, causal, query.device)
    earlier_layer, earlier_call, earlier_source, examples = _latest.get(holder, (layer, None, None, None))
    if layer <= earlier_layer or call != earlier_call or earlier_source() is not source:
        examples = search()
    _latest[holder] = layer, call, weakref.ref(source), examples
    return examples  # type: ignore[no-any-return]


def _by_starts(starts: torch.Tensor, keys: int) -> Examples | None:
    return None if is_readable(starts) and not starts[:, 1:].any() else Examples.from_starts(starts, keys)


def _by_positions(
    positions: torch.Tensor,
    known: torch.Tensor | None,
    query: torch.Tensor,
    keys: int,
    mask: torch.Tensor | None,
    causal: bool,
) -> Examples | None:
    batch, _, queries, _ = query.shape
    starts = restarts(positions, batch).to(query.device)
    if mask is not None:
        if mask.ndim != 4:
            return None
        # Positions also repeat in padding, and under a mask that is meant for them. Both show around the diagonal.
        square = mask.expand(batch, -1, queries, keys)[..., :queries]
        ordinary = _seen(square.diagonal(0, 2, 3)[..., 1:]) & _seen(square.diagonal(-1, 2, 3))
        if causal:
            ordinary = ordinary & ~_seen(square.diagonal(1, 2, 3))
        starts = starts & torch.nn.functional.pad(ordinary, (1, 0))
    return _by_starts(starts if known is None else starts | known.to(starts.device), keys)


def _seen(entries: torch.Tensor) -> torch.Tensor:
    """Of [batch, heads, tokens] entries of a mask, return whether any head sees each."""
    return (entries if entries.dtype == torch.bool else entries > _HIDDEN).any(1)


def _by_offsets(
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor | None,
    query: torch.Tensor,
    keys: int,
    mask: torch.Tensor | None,
    causal: bool,
) -> Examples:
    batch, _, queries, _ = query.shape
    key_offsets = query_offsets if key_offsets is None else key_offsets
    if query_offsets.ndim != 1 or key_offsets.shape != query_offsets.shape:
        shapes = f"{tuple(query_offsets.shape)} and {tuple(key_offsets.shape)}"
        raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k have the shapes {shapes}; both must be [examples + 1]")
    if is_readable(query_offsets):
        # What follows the last example must be harmless: a row's padding, or the unused end of a static cache.
        is_padded = causal and batch == 1 and queries == keys
        is_unused = batch == 1 and mask is not None and mask.ndim == 4
        is_unused = is_unused and not _seen(mask[:, :, -1, int(key_offsets[-1]) :]).any()  # type: ignore[index]
        _check("cu_seq_lens_q", query_offsets.tolist(), batch * queries, "queries", is_padded)
        _check(
            "cu_seq_lens_k", key_offsets.tolist(), batch * keys, "keys, cached ones included", is_padded or is_unused
        )

    def numbers(offsets: torch.Tensor, tokens: int) -> torch.Tensor:
        index = torch.arange(batch * tokens, device=query.device)
        return torch.searchsorted(offsets[1:].to(index), index, right=True).view(batch, tokens)

    return Examples(numbers(query_offsets, queries), numbers(key_offsets, keys))


def _check(name: str, offsets: list[int], total: int, what: str, may_end_early: bool) -> None:
    ascends = offsets[0] == 0 and all(a <= b for a, b in itertools.pairwise(offsets))
    if not ascends or offsets[-1] > total or (offsets[-1] < total and not may_end_early):
        raise ValueError(f"{name} is {offsets}; it must ascend from 0 to {total}, the number of {what}")

"""Values for flash_attn_func's `block_mask`, whose blocks are 64 queries by 64 keys.

Make a mask once and use it for many calls: these functions may wait for the GPU.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._machine import variables
from flash_attn_rocm._manifest import MASK_BLOCK

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

__all__ = ["SlidingWindow", "from_blocks", "from_flex", "sliding_window_3d"]


# ---- Other block sizes ----


def from_blocks(
    mask: torch.Tensor, block_size: int | tuple[int, int], queries: int, keys: int, *, partial: str = "error"
) -> torch.Tensor:
    """Return the block_mask for a mask whose blocks have another size.

    Args:
        mask: Booleans, [..., ceil(queries / block_size[0]), ceil(keys / block_size[1])]. True keeps a block.
        block_size: The queries and the keys of one of its blocks, or one number for both.
        queries: The query length.
        keys: The key length.
        partial: For a 64 x 64 block that `mask` keeps only in part: "error", "keep" it all, or "drop" it all.
    """
    rows, columns = _sizes("block_size", block_size, 2)
    queries, keys = checks.count("queries", queries), checks.count("keys", keys)
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask is a {getattr(mask, 'dtype', type(mask).__name__)}; it must be a torch.bool tensor")
    shape = (_count_blocks(queries, rows), _count_blocks(keys, columns))
    if mask.shape[-2:] != shape:
        raise ValueError(f"mask has shape {tuple(mask.shape)}; for these lengths and blocks it must end in {shape}")
    rule = variables.word(str(partial))
    if rule not in ("error", "keep", "drop"):
        raise ValueError(f"partial is {partial!r}; it must be 'error', 'keep' or 'drop'")

    def regroup(combine: Callable[..., torch.Tensor]) -> torch.Tensor:
        return _regroup(_regroup(mask, -2, rows, queries, combine), -1, columns, keys, combine)

    blocks = regroup(torch.logical_and if rule == "drop" else torch.logical_or)
    if rule == "error" and not torch.equal(blocks, regroup(torch.logical_and)):
        raise ValueError(
            f"mask, with blocks of {rows} x {columns}, keeps only part of some blocks of {MASK_BLOCK} x {MASK_BLOCK}; "
            "pass partial='keep' or partial='drop' to round them"
        )
    return blocks


def _regroup(
    mask: torch.Tensor, axis: int, size: int, length: int, combine: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """Along one axis, combine the blocks of `size` tokens that each of ours overlaps."""
    starts = torch.arange(0, length, MASK_BLOCK, device=mask.device)
    first, last = starts // size, (starts + MASK_BLOCK - 1).clamp(max=length - 1) // size
    steps = range(_count_blocks(MASK_BLOCK, size) + 1)
    return functools.reduce(combine, (mask.index_select(axis, torch.minimum(first + step, last)) for step in steps))


# ---- FlexAttention ----


def from_flex(block_mask: "BlockMask", batch: int, heads: int) -> dict[str, Any]:
    """Return the keyword arguments with which flash_attn_func masks exactly as compiled flex_attention does.

    They are `block_mask`, and the least that the blocks leave to be said: nothing; `causal` or `window_size`; an
    `attn_mask` of keys; or, as the last resort, an `attn_mask` with a byte for each query and key.

    Args:
        block_mask: FlexAttention's BlockMask, with any BLOCK_SIZE.
        batch: The batch size of the calls. A mask_mod may read it even where the BlockMask broadcasts.
        heads: Their query heads, for the same reason.
    """
    flex = _FlexMask(block_mask, batch, heads)
    blocks, seen_keys, (left, right) = _bounds(flex)
    # Each candidate keeps all that the mask does. The first that keeps no more is the answer.
    candidates = list(itertools.product((False, True), repeat=2))
    for rows, columns, visible in flex.stripes():
        excess = blocks[:, :, rows[:1] // MASK_BLOCK][..., columns // MASK_BLOCK] & ~visible
        offsets = flex.offsets(rows, columns)
        in_band, is_seen = (offsets >= -left) & (offsets <= right), seen_keys[..., columns]
        candidates = [
            (by_keys, by_band)
            for by_keys, by_band in candidates
            if not (excess & (is_seen if by_keys else True) & (in_band if by_band else True)).any()
        ]
        if not candidates:
            return {"block_mask": blocks, "attn_mask": _elements(flex)}

    (by_keys, by_band), arguments = candidates[0], dict[str, Any](block_mask=blocks)
    if by_keys:
        arguments["attn_mask"] = seen_keys
    if by_band:
        window = (-1 if left >= flex.keys - 1 else left, -1 if right >= flex.queries - 1 else right)
        arguments |= {"causal": True} if window == (-1, 0) else {"window_size": window}
    return arguments


class _FlexMask:
    """A BlockMask's elements, 64 queries at a time."""

    def __init__(self, mask: "BlockMask", batch: int, heads: int) -> None:
        from torch.nn.attention import flex_attention  # Slow to import.

        if not isinstance(mask, flex_attention.BlockMask):
            raise TypeError(f"block_mask is a {type(mask).__name__}; it must be FlexAttention's BlockMask")
        self._create_mask, self._mask_mod, self._size = flex_attention.create_mask, mask.mask_mod, mask.BLOCK_SIZE
        self._batch_and_heads = (*_sizes("batch", batch, 1), *_sizes("heads", heads, 1))
        (self.queries, self.keys), self.device = mask.seq_lengths, mask.kv_indices.device
        self._partial = self._as_booleans(mask.kv_num_blocks, mask.kv_indices)
        self._full = torch.zeros_like(self._partial)
        if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
            self._full = self._as_booleans(mask.full_kv_num_blocks, mask.full_kv_indices)
        if not checks.may_broadcast(self._partial.shape[:-2], self._batch_and_heads):
            raise ValueError(f"block_mask has shape {mask.shape}; it must broadcast to {batch=} and {heads=}")
        if self._partial.shape[2] < _count_blocks(self.queries, self._size[0]):
            raise ValueError(f"block_mask is a slice; set its seq_lengths, now {mask.seq_lengths}, to the slice's")

    def _as_booleans(self, counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        columns = _count_blocks(self.keys, self._size[1])
        is_listed = torch.arange(indices.shape[-1], device=self.device) < counts[..., None]
        places = torch.where(is_listed, indices, columns).clamp(max=columns).long()
        blocks = is_listed.new_zeros(*places.shape[:-1], columns + 1).scatter_(-1, places, True)[..., :columns]
        return blocks[(None,) * (4 - blocks.ndim)]

    def offsets(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """As flash_attn_func's window counts them, from the bottom right."""
        return columns - rows[:, None] - (self.keys - self.queries)

    def stripes(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yield queries, the keys of our blocks that they may see, and which see which, as [batch, heads, ...]."""
        keys = torch.arange(self.keys, device=self.device)
        for rows in torch.arange(self.queries, device=self.device).split(MASK_BLOCK):
            theirs, of_row = (rows // self._size[0]).unique(return_inverse=True)
            partial, full = self._partial[:, :, theirs], self._full[:, :, theirs]
            listed = _regroup((partial | full).flatten(0, 2).any(0), 0, self._size[1], self.keys, torch.logical_or)
            columns = keys[listed[keys // MASK_BLOCK]]
            if columns.numel():
                partial, full = (x[..., columns // self._size[1]][:, :, of_row] for x in (partial, full))
                yield rows, columns, full | (partial & self._evaluate(rows, columns)) if partial.any() else full

    def _evaluate(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        def mask_mod(batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
            return self._mask_mod(batch, head, rows[row], columns[column])

        device: Any = self.device
        batch, heads = self._batch_and_heads
        visible = self._create_mask(mask_mod, batch, heads, len(rows), len(columns), device)
        # vmap expands the axes that mask_mod does not read.
        return visible[tuple(slice(None if stride else 1) for stride in visible.stride()[:2])].bool()

    def new_mask(self, rows: int, columns: int) -> torch.Tensor:
        return self._partial.new_zeros(*self._leading_shape, rows, columns)

    @functools.cached_property
    def _leading_shape(self) -> tuple[int, ...]:
        if not self._partial.any():
            return self._partial.shape[:2]
        first = torch.zeros(1, dtype=torch.long, device=self.device)
        return (self._partial[..., :1, :1] & self._evaluate(first, first)).shape[:2]


def _bounds(flex: _FlexMask) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int]]:
    """Return the blocks, the keys and the window outside which nothing is visible."""
    blocks = flex.new_mask(_count_blocks(flex.queries), _count_blocks(flex.keys))
    seen_keys, left, right = flex.new_mask(1, flex.keys), 0, 0
    for rows, columns, visible in flex.stripes():
        is_seen = visible.any(2, keepdim=True)
        seen_keys[..., columns] |= is_seen
        kept = _regroup(is_seen[:, :, 0], 2, 1, len(columns), torch.logical_or)
        blocks[:, :, int(rows[0]) // MASK_BLOCK, columns[::MASK_BLOCK] // MASK_BLOCK] = kept
        least, most = (flex.offsets(rows, columns) * visible.flatten(0, 1).any(0)).aminmax()
        left, right = max(left, -int(least)), max(right, int(most))
    return blocks, seen_keys, (left, right)


def _elements(flex: _FlexMask) -> torch.Tensor:
    mask = flex.new_mask(flex.queries, flex.keys)
    for rows, columns, visible in flex.stripes():
        mask[:, :, rows[:, None], columns] = visible
    return mask


# ---- Video ----


class SlidingWindow(NamedTuple):
    """For `flash_attn_func(q[:, order], k[:, order], v[:, order], block_mask=block_mask)[:, inverse]`."""

    block_mask: torch.Tensor
    order: torch.Tensor
    inverse: torch.Tensor


def sliding_window_3d(
    grid: tuple[int, int, int],
    window: int | tuple[int, int, int],
    *,
    tile: tuple[int, int, int] | None = (4, 4, 4),
    leading_text: int = 0,
    trailing_text: int = 0,
    device: torch.device | str | None = None,
) -> SlidingWindow:
    """Return the mask of a window that slides over a video tile by tile, and the token order that it is for.

    A tile sees the window around it, which moves inwards at the video's borders. A block is kept if any of its queries
    sees any of its keys. So where a block holds several tiles, as at ragged borders, they share their windows.

    Args:
        grid: The frames, height and width, in tokens, which come in that (raster) order.
        window: Its extent along those axes, in tokens. It is rounded up to whole tiles.
        tile: The tokens that `order` puts together: best 64, or a multiple. None keeps the order, and gives each token
            its own window, at the price of many more blocks.
        leading_text: Tokens before the video that see all and are seen by all.
        trailing_text: The same after it.
        device: That of the results.
    """
    extents, windows = _sizes("grid", grid, 3), _sizes("window", window, 3)
    sides = (1, 1, 1) if tile is None else tuple(map(min, _sizes("tile", tile, 3), extents))
    leading, trailing = checks.count("leading_text", leading_text), checks.count("trailing_text", trailing_text)

    with torch.device("cpu"):
        counts = torch.tensor([_count_blocks(*pair) for pair in zip(extents, sides, strict=True)])
        spans = torch.tensor([_count_blocks(*pair) for pair in zip(windows, sides, strict=True)]).minimum(counts)
        places = torch.cartesian_prod(*map(torch.arange, extents)) // torch.tensor(sides)  # Each video token's tile.
        video = slice(leading, leading + len(places))
        tiles = int(counts.prod())
        rank = torch.full((video.stop + trailing,), 2 * tiles)
        # Whole tiles come first, so that they start where blocks do. Then come the ragged ones, and the text.
        is_ragged = ((places + 1) * torch.tensor(sides) > torch.tensor(extents)).any(1)
        rank[video] = (places[:, 0] * counts[1] + places[:, 1]) * counts[2] + places[:, 2] + tiles * is_ragged
        order = torch.arange(len(rank)) if tile is None else rank.argsort(stable=True)
        inverse = order.argsort()

        block_of = inverse // MASK_BLOCK
        mask = _window_blocks(block_of[video], places, counts, spans, _count_blocks(len(rank)))
        text = block_of[rank == 2 * tiles]
        mask[text.unique()] = mask[:, text.unique()] = True
    target = torch.get_default_device() if device is None else device
    return SlidingWindow(mask.to(target), order.to(target), inverse.to(target))


def _window_blocks(
    block_of: torch.Tensor, places: torch.Tensor, counts: torch.Tensor, spans: torch.Tensor, blocks: int
) -> torch.Tensor:
    """`block_of` and `places` give each token's block and tile; `counts` and `spans` are in tiles."""
    members = torch.cat([block_of[:, None], places], 1).unique(dim=0)  # Each block's tiles, sorted by block.
    owners, places = members[:, 0], members[:, 1:]
    corners = (places - spans // 2).clamp(min=0).minimum(counts - spans)
    mask, coordinates = torch.zeros(blocks, blocks, dtype=torch.bool), places.unbind(1)
    for block, own in enumerate(corners.split(owners.bincount().tolist())):
        seen = torch.zeros(counts.tolist(), dtype=torch.bool)
        for starts, stops in zip(own.tolist(), (own + spans).tolist(), strict=True):
            seen[tuple(map(slice, starts, stops))] = True
        mask[block, owners[seen[coordinates]]] = True
    return mask


# ---- Sizes ----


def _count_blocks(length: int, size: int = MASK_BLOCK) -> int:
    return -(-length // size)


def _sizes(name: str, value: Any, axes: int) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else (value,) * axes
    sizes = tuple(checks.count(name, size) for size in values)
    if len(sizes) != axes or 0 in sizes:
        raise ValueError(f"{name} is {value!r}; it must be {f'{axes} integers' if axes > 1 else 'an integer'} above 0")
    return sizes

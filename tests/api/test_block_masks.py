"""flash_attn_rocm.block_masks, against masks of single elements and against flex_attention."""

import itertools
import math

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention

from flash_attn_rocm import block_masks, flash_attn_func

BATCH, HEADS = 2, 3
LENGTHS, DOCUMENTS = torch.tensor([300, 150]), torch.arange(300) // 70


def expand(blocks, size, queries, keys):
    return blocks.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[..., :queries, :keys]


def pool(elements, reduce):
    rows = [torch.stack([reduce(x.flatten(-2), -1) for x in row.split(64, -1)], -1) for row in elements.split(64, -2)]
    return torch.stack(rows, -2)


# ---- from_blocks ----


@pytest.mark.parametrize("size", [(128, 64), (64, 192), (32, 32), (48, 100), (63, 65), (1, 7), (1000, 64)])
@pytest.mark.parametrize(("partial", "reduce"), [("keep", torch.any), (" Drop ", torch.all)])
def test_other_block_sizes_are_rounded_as_asked(size, partial, reduce):
    torch.manual_seed(0)
    queries, keys = 333, 517
    rare = torch.rand(2, 3, math.ceil(queries / size[0]), math.ceil(keys / size[1])) < min(0.3, math.prod(size) / 8192)
    mask = rare if partial == "keep" else ~rare
    expected = pool(expand(mask, size, queries, keys), reduce)
    assert 0 < expected.sum() < expected.numel()
    assert torch.equal(block_masks.from_blocks(mask, size, queries, keys, partial=partial), expected)


def test_by_default_a_mask_is_never_changed():
    coarse = torch.eye(3, dtype=torch.bool)
    fine = expand(coarse, (4, 4), 10, 10)
    assert torch.equal(block_masks.from_blocks(coarse, 128, 300, 300), expand(coarse, (2, 2), 5, 5))
    assert torch.equal(block_masks.from_blocks(fine, 32, 300, 300), expand(coarse, (2, 2), 5, 5))
    fine[0, 0] = False
    with pytest.raises(ValueError, match="pass partial='keep' or"):
        block_masks.from_blocks(fine, 32, 300, 300)


# ---- from_flex ----

MODS = {  # With the other arguments that each needs, and the shape of its attn_mask.
    "blocks": (lambda b, h, q, k: (q // 64 + k // 64) % 2 == 0, {}, None),
    "causal": (lambda b, h, q, k: q >= k, {"causal": True}, None),
    "window": (lambda b, h, q, k: (q - k <= 90) & (k - q <= 5), {"window_size": (90, 5)}, None),
    "padding": (lambda b, h, q, k: k < LENGTHS[b], {}, (BATCH, 1, 1, 300)),
    "causal padding": (lambda b, h, q, k: (k < LENGTHS[b]) & (q >= k), {"causal": True}, (BATCH, 1, 1, 300)),
    "documents": (lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k], {}, (1, 1, 300, 300)),
    "by head": (lambda b, h, q, k: (q - k).abs() < 40 * h, {}, (1, HEADS, 300, 300)),
    "nothing": (lambda b, h, q, k: q < 0, {}, None),
}


def visible(queries, keys, block_mask, attn_mask=True, causal=False, window_size=(-1, -1)):
    offsets = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    left, right = (math.inf if side < 0 else side for side in window_size)
    in_band = (offsets >= -left) & (offsets <= (0 if causal else right))
    return (expand(block_mask, (64, 64), queries, keys) & attn_mask & in_band).expand(BATCH, HEADS, -1, -1)


@pytest.mark.parametrize("size", [128, 32, (48, 100)])
@pytest.mark.parametrize("name", MODS)
def test_flex_masks_keep_every_element_in_the_fewest_arguments(name, size):
    mod, others, shape = MODS[name]
    flex = create_block_mask(
        mod, BATCH if "padding" in name else 1, HEADS if "head" in name else 1, 300, 300, "cpu", size
    )
    arguments, expected = block_masks.from_flex(flex, BATCH, HEADS), create_mask(mod, BATCH, HEADS, 300, 300, "cpu")
    assert torch.equal(visible(300, 300, **arguments), expected)
    assert torch.equal(arguments.pop("block_mask").expand(BATCH, HEADS, 5, 5), pool(expected, torch.any))
    assert getattr(arguments.pop("attn_mask", None), "shape", None) == shape
    assert arguments == others


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("name", "queries"), [("blocks", 300), ("causal padding", 300), ("by head", 300), ("causal", 170), ("window", 260)]
)
def test_the_result_is_flex_attentions(name, queries):
    torch.manual_seed(0)
    q, k, v = (torch.randn(BATCH, HEADS, tokens, 16) for tokens in (queries, 300, 300))
    flex = create_block_mask(MODS[name][0], BATCH, HEADS, queries, 300, "cpu")
    out = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **block_masks.from_flex(flex, BATCH, HEADS))
    torch.testing.assert_close(out.transpose(1, 2), flex_attention(q, k, v, block_mask=flex))


def test_a_mask_mod_gets_the_real_head_where_the_blocks_broadcast():
    def mod(b, h, q, k):
        return (q + k + h) % 3 == 0

    arguments = block_masks.from_flex(create_block_mask(mod, None, None, 200, 200, "cpu"), BATCH, HEADS)
    assert torch.equal(visible(200, 200, **arguments), create_mask(mod, BATCH, HEADS, 200, 200, "cpu"))


def test_listed_blocks_rule_and_mask_mod_applies_only_to_partial_ones():
    def listing(*rows):
        return torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[rows]], dtype=torch.int32)

    lists = (*listing([0, 1, 2], [2, 0, 1]), *listing([1, 0, 2], [0, 1, 2]))
    flex = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=80, mask_mod=lambda b, h, q, k: k % 2 == 0)
    partial, full = (expand(torch.eye(3, dtype=torch.bool)[rows], (80, 80), 160, 240) for rows in ([0, 2], [1, 0]))
    expected = full | (partial & (torch.arange(240) % 2 == 0))
    assert torch.equal(visible(160, 240, **block_masks.from_flex(flex, BATCH, HEADS))[1, 2], expected)


# ---- sliding_window_3d ----


def window_elements(grid, window, tile, leading, trailing):
    def along(extent, width, side):
        count, span = math.ceil(extent / side), math.ceil(width / side)
        sees = torch.zeros(extent, extent, dtype=torch.bool)
        for token in range(extent):
            start = max(min(token // side - span // 2, count - span), 0)
            sees[token, start * side : (start + span) * side] = True
        return sees

    frames, rows, columns = itertools.starmap(along, zip(grid, window, tile or (1, 1, 1), strict=True))
    video = torch.kron(torch.kron(frames, rows), columns)
    return torch.nn.functional.pad(video, (leading, trailing) * 2, value=True)


@pytest.mark.parametrize(("leading", "trailing"), [(0, 0), (70, 0), (5, 130)])
@pytest.mark.parametrize(
    ("grid", "window", "tile"),
    [
        ((8, 12, 16), (4, 8, 12), (4, 4, 4)),
        ((9, 13, 18), (3, 5, 12), (4, 4, 4)),
        ((1, 40, 37), (9, 9, 9), (2, 8, 8)),
        ((7, 11, 13), (3, 3, 99), (2, 3, 5)),
        ((6, 20, 15), (3, 5, 5), None),
    ],
)
def test_a_block_is_kept_where_some_token_sees_another(grid, window, tile, leading, trailing):
    mask, order, inverse = block_masks.sliding_window_3d(
        grid, window, tile=tile, leading_text=leading, trailing_text=trailing
    )
    elements = window_elements(grid, window, tile, leading, trailing)
    assert torch.equal(order[inverse], torch.arange(len(elements)))
    assert torch.equal(order, torch.arange(len(elements))) == (tile is None)
    assert torch.equal(mask, pool(elements[order][:, order], torch.any))
    assert not mask.all()


def test_whole_tiles_give_exactly_the_windows_attention():
    torch.manual_seed(0)
    mask, order, inverse = block_masks.sliding_window_3d((8, 12, 12), (4, 4, 12), leading_text=77)
    q, k, v = torch.randn(3, 1, len(order), 2, 16)
    out = flash_attn_func(q[:, order], k[:, order], v[:, order], block_mask=mask)[:, inverse]
    expected = flash_attn_func(q, k, v, attn_mask=window_elements((8, 12, 12), (4, 4, 12), (4, 4, 4), 77, 0))
    torch.testing.assert_close(out, expected)


def test_tiles_need_fewer_blocks_than_raster_order():
    tiled, raster = (block_masks.sliding_window_3d((21, 30, 52), 12, tile=x).block_mask for x in ((4, 4, 4), None))
    assert tiled.float().mean() < 0.07
    assert raster.float().mean() > 0.2


# ---- Bad input ----

EYE = torch.eye(2, dtype=torch.bool)


def causal(batch=None):
    return create_block_mask(MODS["causal"][0], batch, None, 256, 256, "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: block_masks.from_blocks(EYE.int(), 64, 128, 128), "torch.int32; it must be a torch.bool"),
        (lambda: block_masks.from_blocks(EYE, 64, 129, 128), r"must end in \(3, 2\)"),
        (lambda: block_masks.from_blocks(EYE, (64, 0), 128, 128), "block_size is .* 2 integers above 0"),
        (lambda: block_masks.from_blocks(EYE, 64.0, 128, 128), "block_size is 64.0; it must be an integer"),
        (lambda: block_masks.from_blocks(EYE, 64, 128, 128, partial="up"), "partial is 'up'"),
        (lambda: block_masks.from_flex(EYE, 1, 1), "must be FlexAttention's BlockMask"),
        (lambda: block_masks.from_flex(causal(3), 2, 1), "must broadcast to batch=2"),
        (lambda: block_masks.from_flex(causal(), 1, 0), "heads is 0"),
        (lambda: block_masks.sliding_window_3d((4, 4), 3), "grid is .* 3 integers"),
        (lambda: block_masks.sliding_window_3d((4, 4, 4), 3, leading_text=-1), "leading_text is -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

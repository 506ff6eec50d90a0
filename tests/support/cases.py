"""The one list of cases that every tier runs. Those of varlen batches and KV caches are in sequence_cases.py."""

import dataclasses
import functools
import math

import torch

from flash_attn_rocm._manifest import SPARSE_HEAD_SIZES
from flash_attn_rocm._reference import case as reference_case
from support.rules import Expected, ExpectedGradients

PADDED_HEAD_SIZES = (32, 48, 64, 80, 96, 128, 160, 192, 256)
WIDE_HEAD_SIZES = (384, 512, 640, 1024)
SINKS = (4.0, 0.5, -math.inf, 7.0)  # Beside the logarithm of a row's sum, and on both sides of it.
HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (*HALF_DTYPES, torch.float32)
MOST_BIAS_ULP = 0.05
MOST_OFFSET_ERROR = 0.03  # Of a whole gradient, relative to it.
MOST_CANCELLING_FP32_ERROR = 1e-3  # The same, where terms far larger than the gradient cancel.
MOST_PEAKED_ERROR = 3  # Relative to rounding the exact gradient, which is the least that PyTorch's math back end does.


@dataclasses.dataclass(frozen=True)
class Case(reference_case.Case):
    """Adds hard data, hard masks and strange strides, and checks results by the rules."""

    data: str = "normal"  # See _reshape_distribution.
    layout: str = "bnhd"  # See lay_out.
    lse_gradient: bool = False  # Whether the loss depends on the LSE too.
    prepares: bool = False  # The mask is surveyed, although the case is too small to gain by that.

    def inputs(self, dtype, device="cpu"):
        tensors, options = super().inputs(dtype, device)
        return tuple(lay_out(self.layout, *named) for named in zip("qkv", tensors, strict=True)), options

    def draw_values(self, dtype, generator):
        return _reshape_distribution(self, *super().draw_values(dtype, generator), dtype, generator)

    def draw_options(self, batch, dtype, device, generator):
        return super().draw_options(batch, dtype, device, generator) | ({"always_prepares": 1} if self.prepares else {})

    def draw_mask(self, contents, axes, dtype, device, generator):
        return _hard_mask(self, contents, axes, dtype, device, generator)

    def result_gradients(self, dtype, device="cpu"):
        """Return the gradients of the output, laid out like q, and of the LSE, which may be None."""
        generator = self.generator("gradients")
        shape = (self.batch, self.queries, self.heads, self.value_head_size or self.head_size)
        is_summed = self.data == "offset_summed"  # As under out.sum(), where all of V's offsets add up in delta.
        values = torch.ones(shape) if is_summed else torch.randn(shape, generator=generator)
        of_out = lay_out(self.layout, "q", values.to(device, dtype))
        if not self.lse_gradient:
            return of_out, None
        return of_out, torch.randn(self.batch, self.heads, self.queries, generator=generator).to(device)

    def expect(self, kind, dtype, device, *gradients):
        """Return an Expected or an ExpectedGradients."""
        tensors, options = self.inputs(dtype, device)
        options.pop("always_prepares", None)
        return kind(*tensors, *gradients, **options)

    def check_gradients(self, gradients, dtype, device="cpu"):
        """Apply the rules to (dq, dk, dv) for `inputs(dtype)` and `result_gradients(dtype)`."""
        expected = _expected_gradients(self, dtype, device)
        offset, is_fp32 = self.data.startswith("offset"), dtype == torch.float32
        cancels_in_fp32 = is_fp32 and (offset or self.data == "sink")
        if not cancels_in_fp32:
            expected.check(gradients)
        for name, ours, exact, own in zip(
            ("dq", "dk", "dv"), gradients[:3], expected.exact, expected.plain, strict=True
        ):
            results = ours, exact.to(dtype), own
            error, rounding, plain = ((x.to(exact.device) - exact).norm() / exact.norm() for x in results)
            if offset:
                assert error <= MOST_OFFSET_ERROR, f"{name}: {error:.2%}"
            if cancels_in_fp32 and not self.softcap:  # Under a softcap the vector loop subtracts no residue.
                floor = 3 * plain if self.data == "offset_summed" else 0  # There fp32 itself is not that close.
                assert error <= max(MOST_CANCELLING_FP32_ERROR, floor), f"{name}: {error:.2%}"
            if self.data == "peaked" and not is_fp32:
                assert error <= MOST_PEAKED_ERROR * rounding, f"{name} has {error / rounding:.1f} times its rounding"

    def check(self, out, lse, dtype, device="cpu"):
        """Apply every accuracy rule to a result for `inputs(dtype)`; the reference runs on `device`."""
        expected = _expected(self, dtype, device)
        expected.check(out, lse)
        if self.data == "mean_three" and dtype != torch.float32 and type(expected) is Expected:
            bias = expected.bias_in_ulp(out)
            assert abs(bias) < MOST_BIAS_ULP, f"mean signed error of {bias:.3f} ulp"
        if self.data.endswith("value_channel") and dtype != torch.float32:  # A row's size hides its small channels.
            ours, plain = (
                ((x.to(device) - expected.out).norm(dim=1) / expected.out.norm(dim=1)).max()
                for x in (out, expected.plain)
            )
            assert ours <= 4 * plain, f"worst channel {ours:.3g}, plain PyTorch's {plain:.3g}"


@functools.lru_cache(maxsize=4)
def _expected(case, dtype, device):
    return case.expect(Expected, dtype, device)


@functools.lru_cache(maxsize=4)
def _expected_gradients(case, dtype, device):
    return case.expect(ExpectedGradients, dtype, device, *case.result_gradients(dtype, device))


def _reshape_distribution(case, q, k, v, dtype, generator):
    match case.data:
        case "mean_three":  # Truncated probabilities bias such outputs low; zero-mean values would hide it.
            v += 3
        case "offset" | "offset_summed":  # dP - delta and dQ's sum over keys are small differences of large terms.
            k, v = k + 8, v + 8
        case "offset_by_channel":
            k, v = (x + 8 * torch.randn(1, 1, *x.shape[2:], generator=generator).sign() for x in (k, v))
        case "offset_in_parts":  # No one centre suits all keys.
            parts = torch.tensor([0.0, 8.0, -8.0])[torch.arange(case.keys) * 3 // case.keys, None, None]
            k, v = k + parts, v + parts
        case "peaked":
            q, k, v = (18 * torch.rand(x.shape, generator=generator) - 9 for x in (q, k, v))
        case "sink" | "sink_about_zero":  # The first key outweighs each other by more than fp16's normal range below 1.
            q[..., 0], k[..., 0], v = 8, 0, v + (3 if case.data == "sink" else 0)
            k[:, 0, :, 0] = 11 * case.head_size**0.5 / 8
        case "outliers":
            q, k, v = (x * (1 + 19 * (torch.rand(x.shape, generator=generator) < 0.002)) for x in (q, k, v))
        case "rising":  # Every step raises each row's maximum a little.
            q[..., 0], k[..., 0] = 4, torch.linspace(-30, 30, case.keys)[:, None]
        case "huge_scores":  # Near 1e9 in fp16 and 1e30 in bf16; each row has one clear winner.
            q, k = (x * (1e4 if dtype == torch.float16 else 1e15) for x in (q, k))
        case "very_negative":  # Far below any sentinel that a kernel might start its maximum from.
            q[..., 1:], q[..., 0] = 0, 6e4
            k[..., 0] = -1e4 - 128 * torch.randperm(case.keys, generator=generator)[:, None]
        case "normal":
            pass
        case _ if dtype != torch.float16:
            _leave_fp16_range(case, q, k, v)
    return q, k, v


def _leave_fp16_range(case, q, k, v):
    """What only bf16 and fp32 can hold, and a kernel that computes in fp16 would lose."""
    match case.data:
        case "tiny_values":
            v *= 1e-30
        case "small_values":
            v *= 1e-4
        case "huge_values":
            v *= 1e30
        case "huge_last_value":
            v[:, -1] *= 1e5
        case "huge_key":  # Its score is hugely negative in every row.
            q[..., 0], k[:, case.keys // 2, :, 0] = 1, -1e5
        case "huge_query":
            q[:, case.queries // 2] *= 1e5
        case "tiny_queries":
            q *= 1e-9
        case "tiny_value_channel":
            v[..., 3] *= 1e-30
        case "huge_value_channel":
            v[..., 3] *= 1e30
        case "huge_key_channel" | "large_key_channel" | "tiny_key_channel":
            factor = {"huge": 1e20, "large": 100, "tiny": 1e-20}[case.data.partition("_")[0]]
            k[..., 5] *= factor
            q[..., 5] /= factor
        case "empty_sink" | "faint_huge_value":  # All of the output comes from weights near e^-40.
            sign = 1 if case.data == "empty_sink" else -1
            q[..., 0], k[..., 0] = 8, 0
            k[:, 0, :, 0] = sign * 5 * case.head_size**0.5
            v[:, 0] *= 0 if sign > 0 else 1e30
        case "huge_padding" | "tiny_values_in_padding":  # For a "_padding" mask.
            first, end = case.keys // 3, case.keys * 4 // 5
            if case.data == "huge_padding":
                k[:, :first], v[:, end:] = 1e30, -1e30
            else:
                v[:, first:end] *= 1e-30
        case other:
            raise ValueError(other)


def _documents(case, axes):
    """Each row sees one of three stretches of keys, whose ends differ between the heads and the batch entries."""

    def along(axis):
        lengths = [length if own == axis else 1 for own, length in zip(axes, case.mask_shape(axes), strict=True)]
        return torch.arange(math.prod(lengths)).view(lengths)

    keys = (along("k") + 50 * along("h") + 70 * along("b")) % case.keys
    return (3 * along("q") // case.queries + 1) % 3 == 3 * keys // case.keys


def _hard_mask(case, contents, axes, dtype, device, generator):
    """After the axes, "/T" stores it transposed, and "/odd" at an odd offset."""
    axes, _, layout = axes.partition("/")
    shape = case.mask_shape(axes)
    keep = torch.rand(shape, generator=generator) < 0.7
    if contents.endswith("_padding"):  # Whole steps are hidden, at both ends.
        keys = torch.arange(case.keys)
        keep &= (keys >= case.keys // 3) & (keys < case.keys * 4 // 5)
    if contents.endswith("_tiles"):
        keep = _documents(case, axes).expand(shape).clone()
    if keep.ndim > 1 and keep[..., 0].numel() > 1:
        keep.view(-1, shape[-1])[1] = False  # A row, or a whole head, with nothing kept.

    bias = 2 * torch.randn(shape, generator=generator)
    match contents.removesuffix("_padding").removesuffix("_tiles"):
        case "normal":
            mask = bias.to(dtype)
        case "bool":
            mask = keep
        case "bias":
            mask = bias.masked_fill(~keep, -torch.inf).to(dtype)
        case "bias_fp32":
            mask = bias.masked_fill(~keep, -torch.inf)
        case "lowest":
            mask = ~keep * torch.tensor(torch.finfo(dtype).min, dtype=dtype)
        case "faint":
            mask = (~keep * -1e4).to(dtype)
        case "lowest_fp32":
            mask = ~keep * torch.finfo(torch.float32).min
    mask = mask.to(device)
    if layout == "odd":
        return mask.new_full((*shape[:-1], shape[-1] + 3), torch.nan)[..., 1:-2].copy_(mask)
    return mask.mT.contiguous().mT if layout == "T" else mask


def lay_out(layout, name, x):
    """Give x other strides. Memory around a view holds NaN, which no kernel may let in."""
    batch, tokens, heads, channels = x.shape

    def inside(shape, index):
        view = x.new_full(shape, torch.nan)[index]
        return view.copy_(x)

    match layout, name:
        case ("bhnd", _) | ("mixed", "q"):
            return x.transpose(1, 2).contiguous().transpose(1, 2)
        case ("sliced", _) | ("mixed", "v"):
            shape = (batch + 1, tokens + 3, heads + 1, channels + 16)
            return inside(shape, (slice(1, None), slice(1, -2), slice(0, -1), slice(8, -8)))
        case "odd_offset", _:
            return inside((batch, tokens, heads, channels + 3), (..., slice(1, -2)))
        case "channels_apart", _:
            return x.transpose(1, 3).contiguous().transpose(1, 3)
        case "broadcast", "k" | "v":
            return x[:1, :, :1].expand(x.shape)
        case "one_token", "k":
            return x[:, :1].expand(x.shape)
        case "odd_unit_strides", _:
            return x.as_strided(
                x.shape, [7 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
            )
    return x


def every_kernel(size):
    """Cases that reach each kernel of the code object for a padded head size, with ragged edges."""
    wide = size > PADDED_HEAD_SIZES[-1]
    rows = 41 if wide else 131  # More than any decode tile holds.
    yield Case(f"plain-d{size}", rows, 139, size)
    yield Case(f"general-d{size}", rows, rows + 8, size, softcap=3.0, alibi="shared", causal=True)
    if wide:
        yield Case(f"decode-d{size}", 1, 1030, 16, value_head_size=size)
    else:
        yield Case(f"key-mask-d{size}", rows, 75, size, mask=("bias", "k"))
        yield Case(f"decode-d{size}", 1, 171, size, heads=3, key_heads=1)
    if size <= 128:
        yield Case(f"row-mask-d{size}", rows, 299, size, mask=("bias_tiles", "qk"), prepares=True)
    if size in SPARSE_HEAD_SIZES:
        yield Case(f"blocks-d{size}", 70, 203, size, heads=2, key_heads=1, blocks="hqk")


def _masks():
    for contents in ("bool", "bias", "bias_fp32", "lowest", "lowest_fp32"):
        yield Case(f"mask-{contents}", 40, 138, 32, heads=2, mask=(contents, "qk"))
        yield Case(f"mask-{contents}-odd-keys", 40, 139, 32, mask=(contents, "qk"))
        yield Case(f"mask-{contents}-padding", 40, 280, 32, batch=3, mask=(f"{contents}_padding", "b11k"))
    for axes in ("bhqk", "b1qk", "hqk", "h1k", "q1", "bh11", "", "bhqk/T", "qk/odd", "k/odd"):
        name = f"mask-axes-{axes.replace('/', '-')}"
        yield Case(name, 19, 70, 32, batch=2, heads=4, key_heads=2, mask=("bias", axes))
    yield Case("mask-keys-per-head", 40, 70, 32, batch=2, heads=3, mask=("bool", "bh1k"))
    yield Case("mask-keys-causal", 150, 170, 32, mask=("bool_padding", "k"), causal=True, softmax_scale=-0.2)
    yield Case("mask-window", 150, 300, 32, mask=("bias", "qk"), window_size=(101, 0))
    yield Case("mask-every-option", 50, 90, heads=2, mask=("bias", "hqk"), causal=True, softcap=4.0, alibi="shared")
    yield Case("mask-decode", 2, 400, batch=3, heads=4, key_heads=2, mask=("lowest_padding", "b11k"))
    yield Case("mask-split", 40, 1100, 32, mask=("bool_padding", "k"))
    yield Case("mask-no-keys", 40, 0, mask=("bool", "k"))
    yield Case("mask-wide", 20, 150, 264, heads=2, key_heads=1, mask=("bias", "hqk"))


def _surveyed():
    def case(name, queries, keys, mask, size=32, **more):
        return Case(f"survey-{name}", queries, keys, size, mask=mask, prepares=True, **more)

    for contents in ("bool", "bias", "lowest", "lowest_fp32", "faint"):
        yield case(contents, 170, 400, (f"{contents}_tiles", "qk"))
    yield case("odd-rows", 150, 403, ("faint_tiles", "qk/odd"))
    yield case("transposed", 150, 300, ("bool_tiles", "qk/T"))
    yield case("dense-bias", 40, 2500, ("normal", "qk"))
    yield case("each-head", 50, 333, ("lowest_tiles", "bhqk"), batch=2, heads=6, key_heads=2)
    yield case("each-entry", 70, 333, ("bool_tiles", "b1qk"), batch=2, heads=2, key_heads=1, dropout_p=0.17)
    yield case("keys", 70, 450, ("faint_tiles", "b11k"), batch=2, heads=2)
    yield case("keys-causal", 300, 330, ("lowest_tiles", "k"), causal=True)
    yield case("window", 200, 450, ("lowest_tiles", "qk"), window_size=(150, 7))
    yield case("every-option", 140, 333, ("faint_tiles", "qk"), softcap=4.0, alibi="shared", causal=True)
    yield case("huge-scores", 140, 333, ("faint_tiles", "qk"), data="huge_scores")
    yield case("keys-huge-scores", 140, 333, ("faint_tiles", "k"), data="huge_scores")
    yield case("split", 40, 2300, ("bool_tiles", "k"))
    yield case("pairs", 70, 333, ("bool_tiles", "qk"), 256)
    yield case("wide", 70, 450, ("lowest_tiles", "qk"), 264)


BLOCK_MASKS = (
    Case("blocks", 200, 333, batch=2, heads=2, blocks="bhqk"),
    Case("blocks-shared-by-a-group", 150, 333, heads=6, key_heads=2, causal=True, blocks="qk", sinks=SINKS),
    Case("blocks-window", 300, 300, heads=2, key_heads=1, window_size=(90, 31), blocks="hqk"),
    Case("blocks-each-of-a-group", 133, 280, 32, heads=3, key_heads=1, causal=True, alibi="shared", blocks="hqk"),
    Case("blocks-dropout", 140, 129, 24, heads=2, key_heads=1, dropout_p=0.2, blocks="hqk"),
    Case("blocks-and-a-mask", 140, 270, 32, batch=2, heads=2, mask=("lowest_tiles", "hqk"), blocks="b1qk"),
    Case("blocks-and-a-key-mask", 140, 270, batch=2, heads=2, mask=("bias_padding", "b11k"), blocks="h1k"),
    Case("blocks-broadcast-along-keys", 140, 130, 32, heads=2, softcap=5.0, blocks="hq1"),
    Case("blocks-split-keys", 9, 2300, heads=2, key_heads=1, blocks="hqk"),
    Case("blocks-few-rows", 3, 700, 32, batch=2, heads=6, key_heads=2, causal=True, blocks="bhqk"),
    Case("blocks-wide", 70, 270, 264, heads=2, key_heads=1, blocks="hqk"),
)


def _magnitude(data, name="", **more):
    return Case(f"magnitude-{name or data.replace('_', '-')}", 40, 161, data=data, **more)


# For the forward pass. The last step of keys ends in a slab with only one.
MAGNITUDES = (
    *map(_magnitude, ("tiny_values", "small_values", "huge_values", "huge_last_value", "huge_key", "huge_query")),
    *map(_magnitude, ("tiny_value_channel", "huge_value_channel", "empty_sink", "faint_huge_value")),
    *map(_magnitude, ("huge_key_channel", "large_key_channel", "tiny_key_channel")),
    *(_magnitude(data, mask=("bool_padding", "k")) for data in ("huge_padding", "tiny_values_in_padding")),
    _magnitude("tiny_queries", softmax_scale=1e8),
    _magnitude("small_values", "small-values-diagonal", window_size=(0, 0)),
)

# Small enough for the lane simulator and an emulator.
SMALL = (
    *(case for size in PADDED_HEAD_SIZES + WIDE_HEAD_SIZES for case in every_kernel(size)),
    *_masks(),
    *_surveyed(),
    *BLOCK_MASKS,
    *(Case(f"padded-wide-d{size}", 20, 40, size) for size in (257, 400, 648, 1001)),
    *(
        Case(f"d{size}-values-d{value_size}", 37, 70, size, heads=2, key_heads=1, value_head_size=value_size)
        for size, value_size in ((192, 128), (24, 136), (59, 3), (576, 512), (320, 8), (8, 700))
    ),
    Case("values-differ-decode", 1, 300, 96, heads=2, value_head_size=40),
    Case("wide-causal", 140, 140, 264, causal=True),
    Case("wide-window-empty-rows", 200, 150, 264, window_size=(30, 5)),
    Case("wide-no-keys", 9, 0, 512),
    Case("wide-rising", 20, 400, 264, data="rising"),
    Case("wide-mean-three", 32, 200, 264, data="mean_three"),
    Case("wide-layout-sliced", 20, 40, 264, batch=2, layout="sliced"),
    *(Case(f"padded-d{size}", 70, 67, size) for size in (1, 8, 24, 40, 59, 72, 111, 136, 224, 255)),
    *(Case(f"padded-decode-d{size}", 2, 150, size, heads=2) for size in (8, 40, 104, 200)),
    Case("one-by-one", 1, 1),
    Case("one-key", 70, 1),
    Case("no-keys", 70, 0, heads=2),
    Case("no-keys-decode", 1, 0, heads=2),
    Case("no-queries", 0, 9),
    Case("whole-tiles", 128, 128),
    Case("one-past-tiles", 129, 65, 32, batch=2, heads=2),
    Case("gqa", 50, 70, batch=2, heads=6, key_heads=2),
    Case("mqa", 29, 70, 32, heads=7, key_heads=1, causal=True),
    Case("group-above-tile", 2, 40, 32, heads=140, key_heads=1, causal=True),
    Case("causal-square", 200, 200, causal=True),
    Case("causal-sections", 150, 150, 32, batch=3, heads=2, causal=True),
    Case("causal-more-keys", 113, 203, causal=True),
    Case("causal-empty-rows", 290, 70, causal=True),
    Case("causal-decode", 5, 300, heads=4, key_heads=2, causal=True),
    Case("window", 270, 300, 32, window_size=(70, 9)),
    Case("window-left", 140, 260, 32, window_size=(33, -1)),
    Case("window-right-empty-rows", 200, 90, 32, window_size=(-1, 20)),
    Case("window-diagonal", 70, 70, window_size=(0, 0)),
    Case("window-causal", 140, 140, window_size=(17, 50), causal=True),
    Case("window-of-key-length", 150, 40, window_size=(40, 40)),
    Case("window-decode", 3, 700, heads=2, window_size=(200, 0)),
    Case("split-prefill", 80, 1100, 32),
    Case("split-prefill-window", 150, 1200, 32, window_size=(1100, 0), alibi="shared"),
    Case("split-decode-many", 1, 2500, 32, heads=2, key_heads=1),
    Case("split-decode-batch", 4, 333, batch=2, heads=8, key_heads=2, alibi="per_batch", softcap=20.0),
    Case("scale-large", 70, 90, softmax_scale=1.0),
    Case("scale-zero", 70, 90, softmax_scale=0.0, causal=True),
    Case("scale-negative", 70, 90, softmax_scale=-0.2, causal=True),
    Case("scale-denormal", 70, 90, softmax_scale=1e-42, causal=True),
    Case("softcap-tight", 70, 90, softmax_scale=1.0, softcap=0.5),
    Case("softcap-loose", 70, 90, softcap=1e4),
    Case("softcap-negative-scale", 70, 90, softmax_scale=-0.5, softcap=5.0),
    Case("alibi", 70, 130, batch=2, heads=4, key_heads=2, alibi="per_batch"),
    Case("alibi-more-queries", 130, 50, heads=2, alibi="shared"),
    Case("mean-three", 128, 200, data="mean_three"),
    Case("mean-three-general", 128, 200, data="mean_three", softcap=50.0),
    Case("mean-three-decode", 2, 200, heads=32, key_heads=4, data="mean_three"),
    Case("sink", 40, 1000, 32, data="sink"),
    Case("sinks", 70, 90, batch=2, heads=4, key_heads=2, sinks=SINKS),
    Case("sinks-empty-rows", 140, 70, 32, heads=4, causal=True, sinks=SINKS, lse_gradient=True),
    Case("sinks-no-keys", 9, 0, heads=4, sinks=SINKS, lse_gradient=True),
    Case("sinks-key-mask", 70, 90, 32, batch=2, heads=2, mask=("bool", "b11k"), sinks=SINKS),
    Case("sinks-every-option", 50, 90, 32, heads=4, softcap=4.0, alibi="shared", dropout_p=0.17, sinks=SINKS),
    Case("sinks-split-decode", 2, 1100, 32, heads=4, key_heads=1, sinks=(8.0, 5.0)),
    Case("sinks-extreme", 40, 50, 32, heads=4, softmax_scale=2.0, sinks=(1e4, -1e4, 60.0, -1e30)),
    Case("sinks-wide", 20, 70, 264, heads=2, sinks=SINKS),
    Case("outliers", 100, 300, 128, data="outliers"),
    Case("rising", 70, 500, data="rising"),
    Case("huge-scores", 70, 150, data="huge_scores", causal=True),
    Case("huge-scores-decode", 3, 400, data="huge_scores"),
    Case("very-negative", 70, 100, data="very_negative", softmax_scale=1.0),
    *(
        Case(f"layout-{layout}", 37, 70, 40, batch=2, heads=4, key_heads=2, layout=layout)
        for layout in ("bhnd", "sliced", "mixed", "odd_offset", "channels_apart", "broadcast", "one_token")
    ),
    Case("layout-sliced-decode", 1, 150, 72, batch=2, heads=2, layout="sliced"),
    Case("layout-odd-unit-strides", 1, 50, layout="odd_unit_strides"),
    *MAGNITUDES,
)
# For tiers that run every_kernel() per code object.
OTHER_SMALL = tuple(case for case in SMALL if case not in every_kernel(case.value_head_size or case.head_size))

# For anything that runs natively.
MEDIUM = (
    *(Case(f"long-d{size}", 1023, 1024, size, heads=2, causal=size % 64 == 0) for size in (40, 64, 96, 128, 256)),
    Case("long-more-queries", 512, 256, 160, batch=2, heads=6, key_heads=3, causal=True),
    Case("long-window", 1500, 1500, window_size=(300, 100), alibi="shared"),
    Case("long-decode", 1, 20011, 128, batch=2, heads=8, key_heads=2),
    Case("long-mean-three", 256, 4096, 128, data="mean_three"),
    Case("long-sink", 200, 32768, data="sink"),
    Case("long-outliers", 600, 2000, 128, heads=2, data="outliers"),
    Case("long-wide", 700, 1500, 512),
    Case("long-bias", 1000, 1024, 128, heads=3, mask=("bias", "11qk")),
    Case("long-padding", 1000, 1111, 128, batch=3, mask=("lowest_padding", "b11k")),
    Case("long-rising", 200, 5000, data="rising"),
)

# For real GPUs: the sizes that models send.
FULL = (
    Case("flux", 4608, 4608, 128, heads=24, layout="mixed"),
    Case("flux-padding", 4608, 4608, 128, heads=24, mask=("bool_padding", "111k")),
    Case("flux-bias", 4608, 4608, 128, heads=24, mask=("bias", "11qk")),
    Case("documents", 6000, 6000, 128, heads=16, mask=("lowest_tiles", "qk")),
    Case("video-blocks", 16380, 16380, 128, heads=4, key_heads=2, blocks="hqk"),
    Case("vae", 16384, 16384, 512, layout="channels_apart"),
    Case("vae-large", 65536, 65536, 384),
    Case("vae-widest", 6240, 6240, 1024),
    Case("sd15", 4096, 4096, 40, batch=2, heads=8),
    Case("sdxl-cross", 1024, 77, batch=2, heads=20),
    Case("video", 32760, 32760, 128),
    Case("llm-causal", 4096, 4096, 128, batch=2, heads=32, key_heads=8, causal=True),
    Case("llm-prefill", 512, 4096, 128, heads=32, causal=True),
    Case("llm-decode", 1, 4096, 128, batch=4, heads=32, key_heads=8),
    Case("gemma", 4096, 4096, 256, heads=8, key_heads=4, softcap=50.0, window_size=(1023, 0)),
    Case("gpt-oss", 4096, 4096, heads=64, key_heads=8, window_size=(127, 0), sinks=SINKS),
    Case("million-keys", 1, 1_000_000, heads=4, key_heads=1),
    Case("many-heads", 3, 20, 32, batch=300, heads=300),
)


# ---- Dropout: forward passes, with `dropout_seed` among the options ----

SMALL_DROPOUT = (
    Case("dropout", 131, 139, batch=2, heads=2, dropout_p=0.17),
    Case("dropout-gqa-causal", 50, 203, 32, batch=2, heads=6, key_heads=2, causal=True, dropout_p=0.3),
    Case("dropout-window-empty-rows", 200, 150, 32, window_size=(70, 20), dropout_p=0.1),
    Case("dropout-every-option", 50, 90, heads=2, mask=("bias", "hqk"), softcap=4.0, alibi="shared", dropout_p=0.17),
    Case("dropout-key-mask", 70, 90, 32, batch=2, mask=("bool", "b11k"), dropout_p=0.17),
    Case("dropout-most", 70, 200, 32, dropout_p=0.9),
    Case("dropout-hardly-any", 70, 90, 32, dropout_p=1e-12),
    Case("dropout-decode", 2, 400, batch=2, heads=4, key_heads=2, dropout_p=0.17),
    Case("dropout-split", 40, 1100, 32, dropout_p=0.17),
    Case("dropout-padded", 70, 67, 59, value_head_size=24, dropout_p=0.17),
    Case("dropout-one-key", 70, 1, heads=2, dropout_p=0.17),
    Case("dropout-one-key-decode", 5, 1, heads=2, dropout_p=0.17),
    Case("dropout-diagonal", 70, 70, window_size=(0, 0), dropout_p=0.17),
    Case("dropout-no-keys", 9, 0, dropout_p=0.17),
    Case("dropout-wide", 41, 150, 264, heads=2, key_heads=1, dropout_p=0.17),
)
MEDIUM_DROPOUT = (Case("long-dropout", 1023, 1024, heads=2, causal=True, dropout_p=0.17),)
FULL_DROPOUT = (Case("bert-dropout", 512, 512, batch=16, heads=12, mask=("bool_padding", "b11k"), dropout_p=0.1),)


# ---- Gradients: Case.result_gradients and Case.check_gradients ----


def every_backward_kernel(size):
    """Cases that reach each backward kernel for a padded head size, with ragged edges on both axes."""
    yield Case(f"backward-plain-d{size}", 131, 139, size)
    yield Case(f"backward-general-d{size}", 75, 131, size, softcap=3.0, alibi="shared", causal=True, dropout_p=0.17)


def _with_gradients(cases):
    return tuple(case for case in cases if max(case.head_size, case.value_head_size or 0) <= PADDED_HEAD_SIZES[-1])


SUMMED = (
    Case("summed", 40, 300, 128, data="offset_summed"),
    Case("summed-few-keys", 70, 3, 64, heads=4, key_heads=1, data="offset_summed"),
    Case("summed-window", 150, 170, 64, data="offset_summed", window_size=(40, 0)),
    Case("summed-softcap", 40, 300, 64, data="offset_summed", softcap=50.0),
)
# Where a delta from the rounded output would spoil dQ and dK.
ILL_CONDITIONED = (
    Case("offset", 40, 600, 32, data="offset"),
    Case("offset-causal-gqa", 70, 139, batch=2, heads=4, key_heads=2, data="offset_by_channel", causal=True),
    Case("offset-pairs", 40, 300, 128, data="offset"),
    Case("offset-pairs-softcap", 40, 300, 128, data="offset", softcap=20.0),
    Case("offset-softcap", 40, 300, 32, data="offset", softcap=10.0, alibi="shared", mask=("bool", "qk")),
    Case("offset-dropout", 40, 300, 24, data="offset_by_channel", dropout_p=0.17),
    Case("offset-lse-gradient", 140, 70, 32, data="offset", causal=True, lse_gradient=True),
    Case("offset-padding", 40, 400, 32, batch=2, data="offset", mask=("lowest_padding", "b11k")),
    Case("offset-window", 150, 170, 32, data="offset", window_size=(9, 9)),
    Case("offset-in-parts-window", 300, 600, 32, data="offset_in_parts", window_size=(60, 0)),
    Case("offset-in-parts-padding", 40, 600, 32, data="offset_in_parts", mask=("bool_padding", "k")),
    Case("offset-centred", 8, 2100, 32, data="offset", mask=("lowest_padding", "k")),
    Case("offset-row-mask", 8, 2100, 32, data="offset", mask=("bool", "qk")),
    Case("offset-sinks", 8, 2100, 32, heads=2, data="offset", sinks=(30.0, -math.inf)),
    Case("offset-decode", 2, 1100, 32, heads=4, key_heads=1, data="offset"),
    *SUMMED,
    Case("peaked", 100, 200, 32, heads=2, data="peaked"),
    Case("peaked-tiny", 3, 6, 8, batch=64, data="peaked"),
    Case("peaked-general", 100, 200, heads=2, data="peaked", causal=True, alibi="shared"),
)

# For tiers that run every_backward_kernel() per code object.
OTHER_SMALL_GRADIENTS = (
    *_with_gradients(case for case in OTHER_SMALL + SMALL_DROPOUT if case not in MAGNITUDES),
    Case("lse-gradient", 70, 90, batch=2, heads=4, key_heads=2, lse_gradient=True),
    Case("lse-gradient-empty-rows", 140, 70, 32, causal=True, lse_gradient=True),
    Case("lse-gradient-every-option", 70, 90, 32, softcap=4.0, alibi="shared", dropout_p=0.17, lse_gradient=True),
    *ILL_CONDITIONED,
    # The planner splits dK's loop in these three.
    Case("many-queries-few-keys", 700, 9, 32, heads=2, key_heads=1),
    Case("one-key-head-causal", 131, 131, 32, heads=16, key_heads=1, causal=True),
    Case("few-keys-every-option", 1030, 21, 24, 2, value_head_size=32, softcap=4.0, alibi="shared", dropout_p=0.17),
)
SMALL_GRADIENTS = (
    *(case for size in PADDED_HEAD_SIZES for case in every_backward_kernel(size)),
    *OTHER_SMALL_GRADIENTS,
)
MEDIUM_GRADIENTS = (
    *(case for case in _with_gradients(MEDIUM + MEDIUM_DROPOUT) if case.batch * case.heads * case.head_size <= 128),
    Case("long-offset", 1024, 4096, data="offset"),
    Case("long-peaked", 1024, 1024, 128, data="peaked"),
    Case("long-gqa", 512, 256, 160, heads=6, key_heads=3, causal=True),
)
# The reference holds all scores at once, several times.
FULL_GRADIENTS = (
    Case("train-llm", 4096, 4096, 128, heads=8, key_heads=2, causal=True),
    Case("train-flux", 4608, 4608, 128, heads=4, layout="mixed"),
    Case("train-sd15", 4096, 4096, 40, batch=2, heads=4),
    Case("train-sdxl-cross", 4096, 77, batch=2, heads=10),
    Case("train-gemma", 4096, 4096, 256, heads=4, key_heads=2, softcap=50.0, window_size=(1023, 0)),
    Case("train-gpt-oss", 4096, 4096, heads=8, key_heads=1, causal=True, sinks=SINKS),
    Case("train-bias", 2048, 2048, heads=8, mask=("bias", "11qk")),
    Case("train-documents", 4099, 4099, 128, heads=5, mask=("bool_tiles", "qk")),
    Case("train-blocks", 4099, 4099, heads=4, key_heads=2, blocks="hqk", causal=True),
    Case("train-offset", 4096, 4096, 128, heads=2, data="offset", causal=True),
    Case("train-offset-video", 1024, 32760, 128, data="offset_by_channel"),
    Case("train-offset-masked", 1024, 32760, 128, data="offset", mask=("bool", "qk")),
    Case("train-offset-softcap", 2048, 8192, 256, data="offset", softcap=50.0),
    Case("train-many-heads", 3, 20, 32, batch=300, heads=300),
    *FULL_DROPOUT,
)

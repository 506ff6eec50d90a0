"""The cases of cases.py whose sequences have lengths of their own: varlen batches and KV caches.

Whatever no sequence owns holds NaN, and the entries of a block table that none needs hold garbage.
"""

import dataclasses
import itertools

import torch

from flash_attn_rocm._reference import sequences as reference
from support.cases import PADDED_HEAD_SIZES, SINKS, Case, lay_out

GARBAGE = (-1, 2**31 - 1, 10**6, -(2**31))


def _int32(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def _paginate(sequences, needed, page_size, columns, filler, generator):
    """Return caches, and their block table. `sequences` has (k, v) of each; `needed` says how far its pages reach."""
    counts = [-(-length // page_size) for length in needed]
    free = torch.randperm(sum(counts) + 2, generator=generator).tolist()
    caches = [torch.full((len(free), page_size, *x.shape[1:]), filler) for x in sequences[0]]
    table = torch.tensor(GARBAGE, dtype=torch.int32).repeat(len(needed), columns)[:, :columns].contiguous()
    for row, tensors, count in zip(table, sequences, counts, strict=True):
        for column in range(count):
            row[column] = page = free.pop()
            for cache, x in zip(caches, tensors, strict=True):
                tokens = x[column * page_size :][:page_size]
                cache[page, : len(tokens)] = tokens
    return *caches, table


@dataclasses.dataclass(frozen=True)
class SequenceCase(Case):
    """`keys` has a length for each sequence; `batch` is not used."""

    page_size: int | None = None
    # An option, the index of one of its elements and a bad value for it. The CPU must refuse the call. A GPU must stay
    # inside the tensors and pass check_fault. All that lies inside is finite, so no NaN is there by accident.
    fault: tuple[str, int | tuple[int, int], int] | None = None

    @property
    def filler(self):
        return 1.0 if self.fault else torch.nan

    def dense(self, batch, queries, keys):
        """Return a Case with these sizes, and the other fields of this one."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Case)}
        return Case(**fields | {"batch": batch, "queries": queries, "keys": keys})

    def with_fault(self, options):
        if self.fault:
            name, index, value = self.fault
            options[name][index] = value
        return options

    def check_fault(self, results, sound_results, backward=False):
        """Sequences that have the bad value must be NaN. The others must have the bits that they have without it."""
        name, index, _ = self.fault
        touched = (index - 1, index) if name.startswith("cu_") else (index[0] if name == "block_table" else index,)
        for sequence in range(len(self.keys)):
            for ours, sound in zip(*(self.parts(x, sequence, backward) for x in (results, sound_results)), strict=True):
                if sequence not in touched:
                    assert torch.equal(ours, sound), f"sequence {sequence} changed"
                elif not self.looks_sound(sequence):
                    assert ours.isnan().all(), f"sequence {sequence} has plausible numbers"

    def looks_sound(self, sequence):
        """Keys that start too early are still keys, and sequences may share them."""
        name, index, value = self.fault
        return (name, index) == ("cu_seqlens_k", sequence) and 0 <= value <= sum(self.keys[: sequence + 1])


@dataclasses.dataclass(frozen=True)
class PackedCase(SequenceCase):
    """`queries` has a length for each sequence too."""

    spare: tuple[int, int] = (0, 0)  # Tokens before the first sequence and after the last.
    slack: int = 0  # By how much max_seqlen_q and max_seqlen_k are too large, or if negative too small.

    def _whole(self):
        return self.dense(1, sum(self.queries) + sum(self.spare), sum(self.keys) + sum(self.spare))

    def inputs(self, dtype, device="cpu"):
        """Return (q, k, v) and flash_attn_varlen_func's keyword arguments."""
        generator = self.generator()
        q, k, v = self._whole().draw_values(dtype, generator)
        offsets = [list(itertools.accumulate(x, initial=self.spare[0])) for x in (self.queries, self.keys)]
        for x, (first, *_, end) in zip((q, k, v), (*offsets, offsets[1]), strict=True):
            x[:, :first] = x[:, end:] = self.filler
        options = self.draw_options(len(self.keys), dtype, device, generator)
        for side, lengths, bounds in zip("qk", (self.queries, self.keys), offsets, strict=True):
            hint = max(max(lengths) + self.slack, 0)
            options |= {f"cu_seqlens_{side}": _int32(bounds, device), f"max_seqlen_{side}": hint}
        if self.page_size:
            sequences = [(k[0, first:end], v[0, first:end]) for first, end in itertools.pairwise(offsets[1])]
            columns = max(self.keys) // self.page_size + 2
            k, v, table = _paginate(sequences, self.keys, self.page_size, columns, self.filler, generator)
            options["block_table"] = table.to(device)
        q, k, v = (lay_out(self.layout, name, x.to(device, dtype)) for name, x in zip("qkv", (q, k, v), strict=True))
        return (q[0], k, v) if self.page_size else (q[0], k[0], v[0]), self.with_fault(options)

    def result_gradients(self, dtype, device="cpu"):
        return tuple(x if x is None else x[0] for x in self._whole().result_gradients(dtype, device))

    def expect(self, kind, dtype, device, *gradients):
        tensors, options = self.inputs(dtype, device)
        return kind(*tensors, *gradients, function=reference.packed_attention, **options)

    def check(self, out, lse, dtype, device="cpu"):
        """`out` is [total, heads, channels] and `lse` is [heads, total]."""
        super().check(out[None], None if lse is None else lse[None], dtype, device)

    def parts(self, results, sequence, backward):
        """Return one sequence's share of (out, lse), or of (dq, dk, dv)."""
        queries, keys = (slice(sum(x[:sequence]), sum(x[: sequence + 1])) for x in (self.queries, self.keys))
        if backward:
            return results[0][queries], results[1][keys], results[2][keys]
        return results[0][queries], results[1][:, queries]


def in_slots(case, dtype, device="cpu", unused=5):
    """Return a PackedCase's inputs with seqused_k, and where each key has moved. NaN follows each sequence's keys."""
    (q, k, v), options = case.inputs(dtype, device)
    offsets = options["cu_seqlens_k"]
    if case.page_size:
        return (q, k, v), options | {"cu_seqlens_k": None, "seqused_k": offsets.diff()}, None
    tokens = torch.arange(len(k), device=device)
    places = tokens + unused * torch.searchsorted(offsets[1:].long(), tokens, right=True)
    k, v = (
        x.new_full((len(x) + unused * len(case.keys), *x.shape[1:]), torch.nan).index_copy(0, places, x) for x in (k, v)
    )
    slots = offsets + unused * _int32(range(len(offsets)), device)
    return (q, k, v), options | {"cu_seqlens_k": slots, "seqused_k": offsets.diff()}, places


@dataclasses.dataclass(frozen=True)
class CacheCase(SequenceCase):
    """`keys` is cache_seqlens: where each sequence ends before the append."""

    appended: int = 0
    spare: int = 7  # The room beyond the longest sequence, before it is rounded up to whole pages.
    lengths_as: str = "tensor"  # How cache_seqlens is given: "tensor", "int" or, for a full cache, "none".
    leftpad: tuple[int, ...] | None = None
    entries: tuple[int, ...] | None = None  # cache_batch_idx.
    rotary_size: int = 0
    interleaved: bool = True
    splits: int = 0

    @property
    def room(self):
        room = max(self.keys) + self.appended + self.spare
        return room + -room % (self.page_size or 1)

    def inputs(self, dtype, device="cpu"):
        """Return (q, k_cache, v_cache) and flash_attn_with_kvcache's keyword arguments. A call changes the caches."""
        generator, batch = self.generator(), len(self.keys)
        q, k, v = self.dense(batch, self.queries, self.room).draw_values(dtype, generator)
        for sequence, end in enumerate(self.keys):
            for x in (k, v):
                x[sequence, : self.leftpad[sequence] if self.leftpad else 0] = x[sequence, end:] = self.filler

        options = self.draw_options(batch, dtype, device, generator) | {"num_splits": self.splits}
        lengths = {"tensor": _int32(self.keys, device), "int": self.keys[0], "none": None}
        options["cache_seqlens"] = lengths[self.lengths_as]
        if self.leftpad:
            options["cache_leftpad"] = _int32(self.leftpad, device)
        if self.entries:
            options["cache_batch_idx"], index = _int32(self.entries, device), torch.tensor(self.entries)
            k, v = (
                x.new_full((max(self.entries) + 2, *x.shape[1:]), self.filler).index_copy(0, index, x) for x in (k, v)
            )
        if self.page_size:
            sizes = (self.ends, self.page_size, self.room // self.page_size)
            k, v, table = _paginate(list(zip(k, v, strict=True)), *sizes, self.filler, generator)
            options["block_table"] = table.to(device)
        if self.appended:
            _, *new = self.dense(batch, 0, self.appended).draw_values(dtype, generator)
            options |= {
                name: lay_out(self.layout, name, x.to(device, dtype)) for name, x in zip("kv", new, strict=True)
            }
        if self.rotary_size:
            angles = 7 * torch.rand(self.room + self.queries, self.rotary_size // 2, generator=generator)
            options |= {"rotary_cos": angles.cos().to(device, dtype), "rotary_sin": angles.sin().to(device, dtype)}
            options["rotary_interleaved"] = self.interleaved
        tensors = tuple(
            lay_out(self.layout, name, x.to(device, dtype)) for name, x in zip("qkv", (q, k, v), strict=True)
        )
        return tensors, self.with_fault(options)

    @property
    def ends(self):
        return [length + self.appended for length in self.keys]

    def _after_the_append(self, dtype, device):
        """Return the rotated q and the caches, and the options that still matter."""
        tensors, options = self.inputs(dtype, device)
        del options["cache_seqlens"], options["num_splits"]
        if self.appended:
            rotary = [options.pop(f"rotary_{name}") for name in ("cos", "sin", "interleaved") if self.rotary_size]
            advance = self.causal or any(0 <= side < self.room for side in self.window_size)
            addressing = {name: options.get(name) for name in ("block_table", "cache_batch_idx")}
            new = options.pop("k"), options.pop("v")
            tensors = reference.append(*tensors, *new, self.keys, advance, rotary, **addressing)
        return tensors, options

    def expect(self, kind, dtype, device):
        tensors, options = self._after_the_append(dtype, device)
        return kind(*tensors, function=reference.cached_attention, ends=self.ends, **options)

    def parts(self, results, sequence, _):
        return results[0][sequence], results[1][sequence]

    def check_caches(self, k_cache, v_cache, dtype, device="cpu"):
        """The caches after the call: every other slot as it was, and rotated keys within rounding."""
        (_, expected_k, expected_v), _ = self._after_the_append(dtype, device)
        error = {"rtol": torch.finfo(dtype).eps, "atol": 1e-6} if self.rotary_size else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(k_cache.to(device), expected_k, **error, equal_nan=True)
        torch.testing.assert_close(v_cache.to(device), expected_v, rtol=0, atol=0, equal_nan=True)


# ---- Varlen batches ----

_RAGGED = {"queries": (70, 0, 1, 131, 33), "keys": (90, 5, 140, 131, 0), "head_size": 32}

SMALL_PACKED = (
    PackedCase("packed", **_RAGGED, heads=2),
    PackedCase("packed-causal-gqa", **_RAGGED, heads=6, key_heads=2, causal=True),
    PackedCase("packed-window", (150, 90, 40), (40, 200, 9), 32, window_size=(33, 12)),
    PackedCase("packed-every-option", **_RAGGED, heads=2, softcap=4.0, alibi="per_batch", lse_gradient=True),
    PackedCase("packed-dropout", **_RAGGED, heads=4, key_heads=2, causal=True, dropout_p=0.17, spare=(3, 2)),
    PackedCase("packed-sinks", **_RAGGED, heads=4, key_heads=2, sinks=SINKS, spare=(3, 2), lse_gradient=True),
    PackedCase("packed-one", (129,), (65,)),
    PackedCase("packed-whole-tiles", (128, 64, 128), (64, 128, 128), causal=True),
    PackedCase("packed-many-short", (1, 2, 3, 0) * 20, (3, 2, 5, 1) * 20, 32, heads=2, key_heads=1, causal=True),
    PackedCase("packed-spare-tokens", (40, 70), (70, 40), 32, heads=2, spare=(150, 140)),
    PackedCase("packed-slack", (40, 70), (70, 40), 32, slack=1000),
    PackedCase("packed-huge-hints", (40, 70), (70, 40), 32, slack=2**28),
    PackedCase("packed-short-hints", (200, 9), (200, 70), 32, causal=True, window_size=(64, 0), slack=-168),
    PackedCase("packed-zero-hints", (150, 9), (200, 70), 32, heads=2, key_heads=1, window_size=(50, 20), slack=-200),
    PackedCase("packed-paged-short-hints", (1, 40), (64, 150), 32, page_size=16, window_size=(90, -1), slack=-118),
    PackedCase("packed-window-above-keys", (150, 9), (20, 30), 32, window_size=(30, 30)),
    PackedCase("packed-window-beyond-the-keys", (150, 3), (20, 4), 32, window_size=(30, 30)),
    PackedCase("packed-offset", (40, 0, 70), (300, 5, 200), 32, heads=2, data="offset_by_channel", spare=(3, 2)),
    PackedCase("packed-all-empty", (0, 0), (0, 0), spare=(0, 5)),
    PackedCase("packed-no-queries", (0, 0), (5, 9)),
    PackedCase("packed-no-keys", (5, 70), (0, 0)),
    PackedCase("packed-decode", (1, 1, 0, 2), (700, 3, 50, 333), heads=4, key_heads=2, causal=True, spare=(0, 3)),
    PackedCase("packed-split", (40, 3), (1100, 70), 32, spare=(2, 3)),
    PackedCase("packed-padded", (37, 50), (70, 9), 59, heads=2, value_head_size=24),
    PackedCase("packed-d128", (70, 50), (75, 131), 128, causal=True),
    PackedCase("packed-d256", (70, 50), (75, 40), 256),
    *(PackedCase(f"packed-{layout}", (37, 9), (20, 70), 40, heads=2, layout=layout) for layout in ("sliced", "bhnd")),
    PackedCase("packed-wide", (20, 0, 41), (70, 9, 30), 264, causal=True, spare=(1, 2)),
    PackedCase("packed-paged", **_RAGGED, heads=4, key_heads=2, causal=True, page_size=16, spare=(0, 2)),
    PackedCase("packed-paged-decode", (1, 2, 1), (300, 47, 0), heads=2, page_size=48, alibi="per_batch"),
    PackedCase("packed-paged-window", (150, 40), (300, 40), 32, page_size=256, window_size=(70, 0), slack=9),
)
MEDIUM_PACKED = (
    PackedCase("packed-long", (700, 1, 1023, 64), (700, 300, 1024, 64), 128, heads=2, key_heads=1, causal=True),
    PackedCase("packed-long-paged", (500, 1), (2000, 3000), 128, heads=2, key_heads=1, causal=True, page_size=32),
)
_DOCUMENTS = (2048, 17, 1300, 0, 511, 4096, 220)
FULL_PACKED = (
    PackedCase("packed-llm", _DOCUMENTS, _DOCUMENTS, 128, heads=8, key_heads=2, causal=True),
    PackedCase("packed-bert", *[tuple(range(13, 512, 7))] * 2, heads=12, dropout_p=0.1),
    PackedCase(
        "packed-serving",
        (2048, *[1] * 12),
        (6000, *range(100, 3700, 300)),
        128,
        heads=32,
        key_heads=8,
        causal=True,
        page_size=16,
    ),
)


def differentiable(cases):
    return tuple(case for case in cases if not case.page_size and case.head_size <= PADDED_HEAD_SIZES[-1])


# ---- KV caches ----


def every_paged_kernel(size):
    """Cases that reach each paged kernel for a padded head size, and the merge."""
    yield CacheCase(f"paged-decode-d{size}", 1, (171, 30), size, heads=3, key_heads=1, page_size=16)
    yield CacheCase(f"paged-rows-d{size}", 131, (139,), size, page_size=48, causal=True)


_STEP = {"queries": 1, "keys": (200, 0, 63), "heads": 4, "key_heads": 2, "appended": 1}
_CHUNK = {"queries": 70, "keys": (90, 0), "head_size": 32, "heads": 2, "appended": 70}

# For tiers that run every_paged_kernel() per code object.
OTHER_SMALL_CACHES = (
    CacheCase("cache-read", 1, (200, 0, 64), heads=4, key_heads=2),
    CacheCase("cache-full", 2, (150, 150), spare=0, lengths_as="none"),
    CacheCase("cache-int-length", 1, (99, 99), appended=1, lengths_as="int"),
    CacheCase("cache-step", **_STEP),
    CacheCase("cache-sinks", **_STEP, sinks=SINKS),
    CacheCase("paged-sinks", 2, (700, 0), heads=4, key_heads=1, page_size=16, sinks=SINKS),
    CacheCase("cache-fills-up", 3, (125, 9), appended=3, spare=0, causal=True),
    CacheCase("cache-chunk", **_CHUNK, causal=True),
    CacheCase("cache-chunk-general", **_CHUNK, window_size=(40, 3), softcap=5.0, alibi="per_batch"),
    CacheCase("cache-more-queries-than-keys", 40, (3, 20), 32, appended=2, causal=True),
    CacheCase("cache-entries", **_STEP, entries=(3, 0, 2)),
    CacheCase("cache-entries-full", 1, (70, 70), spare=0, lengths_as="none", entries=(2, 0)),
    CacheCase("cache-leftpad", **_STEP, leftpad=(131, 0, 63), alibi="shared"),
    CacheCase("cache-leftpad-chunk", **_CHUNK, leftpad=(37, 0), entries=(1, 0), causal=True, rotary_size=16),
    CacheCase("cache-leftpad-hides-all", 1, (40, 90), leftpad=(40, 3)),
    CacheCase("cache-window", 2, (700, 30), heads=2, appended=2, window_size=(100, 0)),
    *(CacheCase(f"cache-splits-{splits}", 1, (900, 70, 0), 32, splits=splits) for splits in (1, 3, 500)),
    CacheCase("cache-rotary", **_STEP, rotary_size=64),
    CacheCase("cache-rotary-halves", **_STEP, rotary_size=22, interleaved=False),
    CacheCase("cache-rotary-same-position", 5, (60, 9), heads=2, appended=3, rotary_size=32),
    CacheCase("cache-rotary-causal", 5, (60, 9), heads=2, appended=3, rotary_size=32, causal=True, interleaved=False),
    CacheCase("cache-rotary-window", 5, (60, 9), appended=5, rotary_size=2, window_size=(20, -1)),
    CacheCase("cache-padded", **_STEP, head_size=59, value_head_size=21, rotary_size=58),
    CacheCase("cache-wide", 1, (150, 9), 576, heads=2, key_heads=1, value_head_size=512, appended=1, leftpad=(5, 0)),
    *(
        CacheCase(f"cache-{layout}", **_STEP, layout=layout, rotary_size=32)
        for layout in ("bhnd", "sliced", "odd_offset")
    ),
    *(CacheCase(f"paged-step-{size}", **_STEP, page_size=size, rotary_size=32) for size in (16, 48, 256)),
    CacheCase("paged-across-pages", 20, (15, 32), 32, appended=20, page_size=16, causal=True),
    CacheCase("paged-chunk-general", **_CHUNK, page_size=32, window_size=(40, 3), softcap=5.0, alibi="per_batch"),
    CacheCase("paged-full", 1, (96, 96), spare=0, lengths_as="none", page_size=32),
    CacheCase("paged-split", 40, (1100,), 32, page_size=80),
    CacheCase("paged-padded", **_STEP, head_size=59, value_head_size=21, page_size=16),
    *(CacheCase(f"paged-{layout}", **_STEP, layout=layout, page_size=16) for layout in ("bhnd", "sliced")),
)
SMALL_CACHES = (*(case for size in PADDED_HEAD_SIZES for case in every_paged_kernel(size)), *OTHER_SMALL_CACHES)
MEDIUM_CACHES = tuple(
    CacheCase(f"cache-long-{size}", 1, (9001, 17), 128, heads=8, key_heads=2, appended=1, page_size=size)
    for size in (None, 16)
)
_SERVED = {"keys": tuple(range(5, 4300, 600)), "head_size": 128, "heads": 32, "key_heads": 8, "rotary_size": 128}
FULL_CACHES = (
    *(CacheCase(f"llm-step-{size}", 1, **_SERVED, appended=1, page_size=size) for size in (None, 16, 256)),
    CacheCase("llm-chunk-paged", 512, (3584, 100), 128, heads=32, key_heads=8, appended=512, causal=True, page_size=64),
    CacheCase("llm-mostly-empty", 1, (10, 300), 128, heads=4, key_heads=1, appended=1, spare=131072),
)


# ---- Bad values on the device ----


def _faults(case, *faults):
    for option, index, values in faults:
        for value in values:
            name = f"{case}-{option}-{index}-is-{value}".replace(" ", "")
            yield dataclasses.replace(case, name=name, layout="sliced", fault=(option, index, value))


_FAR = (-1, -(2**31), 2**31 - 1)
FAULTS = (
    *_faults(
        PackedCase("bad-packed", (40, 70, 9), (70, 40, 9), 32, heads=2, causal=True),
        *((f"cu_seqlens_{side}", index, _FAR) for side in "qk" for index in (0, 1, 3)),
        *((f"cu_seqlens_{side}", index, [value]) for side in "qk" for index, value in ((2, 5), (3, 120))),
    ),
    *_faults(
        PackedCase("bad-packed-paged", (40, 70), (70, 40), 32, page_size=16),
        ("cu_seqlens_k", 1, _FAR),
        ("cu_seqlens_k", 2, [500]),
        ("block_table", (0, 4), (*_FAR, 10)),
    ),
    *_faults(
        CacheCase("bad-cache", 2, (90, 40), 32, appended=2, leftpad=(3, 0), entries=(1, 0), rotary_size=16),
        ("cache_seqlens", 1, (*_FAR, 98)),
        ("cache_leftpad", 1, (*_FAR, 43)),
        ("cache_batch_idx", 1, (*_FAR, 3)),
    ),
    *_faults(
        CacheCase("bad-paged", 2, (90, 47), 32, appended=2, page_size=16, spare=0),
        ("cache_seqlens", 1, (*_FAR, 70, 95)),  # 70 reaches the table's garbage.
        *(("block_table", (1, column), (*_FAR, 12)) for column in (0, 3)),
    ),
    # Several tiles of rows, of which the first does not reach the bad page; then several splits.
    *_faults(
        CacheCase("bad-paged-chunk", 150, (160, 170), 32, page_size=16, causal=True), ("block_table", (1, 10), [-1])
    ),
    *_faults(
        CacheCase("bad-paged-split", 1, (700, 600), 32, page_size=16, splits=3),
        *(("block_table", (1, column), [-1]) for column in (0, 20, 37)),
    ),
    *_faults(CacheCase("full-cache", 1, (20, 31), 32, appended=1, spare=0), ("cache_seqlens", 1, [32])),
    *_faults(CacheCase("full-cache-chunk", 150, (20, 31), 32, appended=150, spare=0), ("cache_seqlens", 0, [32])),
    *_faults(CacheCase("full-cache-wide", 1, (20, 31), 264, appended=1, spare=0), ("cache_seqlens", 1, [32])),
    *_faults(
        PackedCase("bad-packed-many", (3, 5, 2) * 4, (4, 1, 6) * 4, 32),
        *(("cu_seqlens_q", index, _FAR) for index in (2, 6, 9)),
        *((f"cu_seqlens_{side}", index, [38]) for side in "qk" for index in (0, 1, 2, 6)),  # Past later sequences.
    ),
)

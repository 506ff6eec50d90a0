"""The conformance run: every kernel source and entry point, at the head sizes that models use."""

from dataclasses import dataclass

from flash_attn_rocm._reference.case import Case

DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True, kw_only=True)
class Trial(Case):
    """A case of two sequences, and the way to call it."""

    queries: int = 150
    keys: int = 333
    batch: int = 2
    heads: int = 2
    key_heads: int | None = 2
    backward: bool = False
    packed: bool = False  # The second sequence then has a third of the queries and keys.
    keep: float = 0.0  # Of sparse attention, on keys for which that is exact.
    int8: bool = False
    page_size: int = 0  # The second sequence then has a third of the keys.


CASES = (
    Trial("SD 1.5", 40),
    Trial("SDXL cross-attention", 64, queries=300, keys=77),
    Trial("bias", 64, mask=("normal", "hqk")),
    Trial("sliding window", 80, causal=True, window_size=(100, -1)),
    Trial("Flux", 128, queries=530, keys=530),
    Trial("key padding", 128, mask=("most_keys", "b11k")),
    Trial("block mask", 128, blocks="bhqk"),
    Trial("sparse attention", 128, keys=2080, keep=0.15),
    Trial("8 bits", 128, heads=4, causal=True, int8=True),
    Trial("8 bits, bias", 64, keys=336, mask=("normal", "hqk"), int8=True),
    Trial("8 bits, sparse attention", 128, keys=2080, keep=0.15, int8=True),
    Trial("causal, grouped heads", 128, heads=4, causal=True),
    Trial("decoding", 128, queries=1, keys=2100, heads=8),
    Trial("SD 1.5, deepest level", 160),
    Trial("Gemma", 256, causal=True),
    Trial("VAE", 512, heads=1, key_heads=1),
    Trial("backward", 64, backward=True),
    Trial("backward, causal, grouped heads", 128, heads=4, causal=True, backward=True),
    Trial("backward, bias", 256, mask=("normal", "hqk"), backward=True),
    Trial("backward, block mask", 64, blocks="hqk", backward=True),
    Trial("backward, dropout", 64, backward=True, dropout_p=0.2),
    Trial("backward, varlen batch", 128, causal=True, backward=True, packed=True),
    Trial("paged cache, prompt", 64, queries=100, heads=4, causal=True, page_size=256),
    Trial("paged cache, decoding", 128, queries=1, keys=2100, heads=8, page_size=16),
)

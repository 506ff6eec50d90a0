"""The conformance run: every kernel source and entry point, at the head sizes that models use."""

from typing import NamedTuple

DTYPES = ("float16", "bfloat16", "float32")


class Case(NamedTuple):
    name: str
    head_size: int
    queries: int = 150
    keys: int = 333
    heads: int = 2
    key_heads: int = 2
    causal: bool = False
    window: int = -1  # How many earlier keys a query sees.
    mask: str = ""  # "padding" or "bias".
    backward: bool = False
    dropout: float = 0.0
    packed: bool = False  # The second of the two sequences then has a third of the queries and keys.
    page_size: int = 0  # The second sequence then has a third of the keys.


CASES = (
    Case("SD 1.5", 40),
    Case("SDXL cross-attention", 64, queries=300, keys=77),
    Case("bias", 64, mask="bias"),
    Case("sliding window", 80, causal=True, window=100),
    Case("Flux", 128, queries=530, keys=530),
    Case("key padding", 128, mask="padding"),
    Case("causal, grouped heads", 128, heads=4, causal=True),
    Case("decoding", 128, queries=1, keys=2100, heads=8),
    Case("SD 1.5, deepest level", 160),
    Case("Gemma", 256, causal=True),
    Case("VAE", 512, heads=1, key_heads=1),
    Case("backward", 64, backward=True),
    Case("backward, causal, grouped heads", 128, heads=4, causal=True, backward=True),
    Case("backward, bias", 256, mask="bias", backward=True),
    Case("backward, dropout", 64, backward=True, dropout=0.2),
    Case("backward, packed batch", 128, causal=True, backward=True, packed=True),
    Case("paged cache, prompt", 64, queries=100, heads=4, causal=True, page_size=256),
    Case("paged cache, decoding", 128, queries=1, keys=2100, heads=8, page_size=16),
)

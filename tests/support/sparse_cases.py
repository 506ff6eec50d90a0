"""Sparse attention on inputs for which it must meet the rules of exact attention. Every tier runs these."""

import dataclasses

import torch

from flash_attn_rocm._selection.clusters import in_clusters, in_topics
from support.cases import Case


@dataclasses.dataclass(frozen=True)
class SparseCase(Case):
    """`structure` is that of the keys that are neither hidden nor protected. Hidden ones hold NaN."""

    keep: float = 0.15
    structure: str = "clusters"  # Or "topics", or "none".
    hidden: tuple[int, ...] = ()  # How many keys of each batch entry.
    protected_keys: int = 0
    protected_queries: int = 0
    prepares: bool = True

    def _scattered(self, count, length, purpose):
        return torch.randperm(length, generator=self.generator(purpose)) < count

    def _visible(self):
        return torch.stack([~self._scattered(count, self.keys, "hidden") for count in self.hidden or [0] * self.batch])

    def _protected(self):
        """They are the last to be hidden."""
        return ~self._scattered(self.keys - self.protected_keys, self.keys, "hidden")

    def draw_values(self, dtype, generator):
        q, k, v = super().draw_values(dtype, generator)
        visible = self._visible()
        for entry, free in enumerate(visible & ~self._protected()):
            if self.structure != "none" and free.any():
                keys = k[entry, None, free]
                k[entry, free] = (in_clusters(keys) if self.structure == "clusters" else in_topics(keys, 14))[0]
        k[~visible] = v[~visible] = torch.nan
        return in_topics(q, 14) if self.structure == "topics" else q, k, v

    def draw_options(self, batch, dtype, device, generator):
        options = super().draw_options(batch, dtype, device, generator) | {"keep": self.keep}
        if self.hidden:
            options["attn_mask"] = self._visible()[:, None, None].to(device)
        if self.protected_keys:
            options["protected_keys"] = self._protected().to(device)
        if self.protected_queries:
            options["protected_queries"] = self._scattered(self.protected_queries, self.queries, "queries").to(device)
        return options

    def expect(self, kind, dtype, device):
        tensors, options = self.inputs(dtype, device)
        exact = {name: options.get(name) for name in ("softmax_scale", "attn_mask")}
        return kind(*(x.nan_to_num() for x in tensors), **exact)


def every_kernel(size):
    """Just enough keys for the largest kernel that splits."""
    return (SparseCase(f"sparse-clusters-d{size}", 35, 65 * 32, size, keep=0.02),)


OTHER_SMALL = (
    SparseCase("sparse-topics", 512, 512, keep=0.25, structure="topics"),
    SparseCase("sparse-topics-gqa", 256, 512, 128, heads=2, key_heads=1, keep=0.25, structure="topics"),
    SparseCase("sparse-odd-group", 45, 7 * 32, batch=2, heads=6, key_heads=2, layout="sliced", softmax_scale=0.05),
    SparseCase("sparse-keeps-all", 131, 301, 128, heads=2, keep=1.0, structure="none", layout="bhnd"),
    SparseCase("sparse-one-by-one", 1, 1, structure="none"),
    SparseCase("sparse-two-blocks", 5, 127, keep=0.01, structure="none"),
    SparseCase("sparse-padding", 40, 397, batch=3, hidden=(13, 397, 173)),
    SparseCase("sparse-protected-keys", 40, 421, batch=2, protected_keys=96, hidden=(5, 325)),
    SparseCase("sparse-all-keys-protected", 40, 333, protected_keys=333),
    SparseCase("sparse-all-queries-protected", 70, 333, heads=3, key_heads=1, protected_queries=70, structure="none"),
    SparseCase("sparse-some-queries-protected", 150, 320, heads=4, key_heads=2, protected_queries=20),
)
SMALL = (*every_kernel(64), *every_kernel(128), *OTHER_SMALL)
MEDIUM = (SparseCase("sparse-long-topics", 2048, 4096, 128, heads=2, keep=0.27, structure="topics"),)
FULL = (
    SparseCase("sparse-video", 32768, 32768, 128, heads=2, keep=0.27, structure="topics", prepares=False),
    SparseCase("sparse-three-windows", 512, 147456, keep=0.27, structure="topics"),
)

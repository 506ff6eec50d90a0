"""The state that modules.mha.MHA keeps between steps of decoding."""

import dataclasses
from typing import Any

from torch import Tensor


@dataclasses.dataclass
class InferenceParams:
    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0  # How many tokens are cached. The caller advances it.
    batch_size_offset: int = 0  # The batch's first entry in the caches.
    key_value_memory_dict: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Each layer's cache.
    lengths_per_sample: Tensor | None = None  # int32: seqlen_offset for each sequence, where they differ.

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.fill_(0)

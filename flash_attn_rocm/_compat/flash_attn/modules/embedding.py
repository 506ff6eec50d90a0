"""Sums of a token's embeddings. A table whose size is 0 or less is left out."""

import torch
from torch import Tensor, nn


class GPT2Embeddings(nn.Module):
    """With `word_embed_proj_dim`, the words' table has that width, and is projected to `embed_dim`."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        padding_idx: int | None = None,
        word_embed_proj_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width, self.max_position_embeddings = word_embed_proj_dim or embed_dim, max_position_embeddings
        self.word_embeddings = nn.Embedding(vocab_size, width, padding_idx, device=device, dtype=dtype)
        self.project_in = nn.Linear(width, embed_dim, False, device, dtype) if word_embed_proj_dim else None
        if max_position_embeddings > 0:
            self.position_embeddings = nn.Embedding(max_position_embeddings, embed_dim, device=device, dtype=dtype)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x: Tensor = self.word_embeddings(input_ids)
        x = x if self.project_in is None else self.project_in(x)
        if self.max_position_embeddings > 0:
            in_order = torch.arange(input_ids.shape[1], device=input_ids.device)
            x = x + self.position_embeddings(in_order if position_ids is None else position_ids)
        return x


class BertEmbeddings(GPT2Embeddings):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, vocab_size, max_position_embeddings, padding_idx, None, device, dtype)
        self.type_vocab_size = type_vocab_size
        if type_vocab_size > 0:
            self.token_type_embeddings = nn.Embedding(type_vocab_size, embed_dim, device=device, dtype=dtype)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        x = super().forward(input_ids, position_ids)
        if self.type_vocab_size > 0:
            x = x + self.token_type_embeddings(input_ids.new_zeros(1) if token_type_ids is None else token_type_ids)
        return x

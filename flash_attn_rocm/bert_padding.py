"""FlashAttention's helpers for going between a padded batch and a packed one, in plain PyTorch."""

from typing import cast

import torch

from flash_attn_rocm._functions import checks
from flash_attn_rocm._torch.symbols import differ

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `input[indices]` and `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Return `first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undo unpad_input: turn [total, ...] into [batch, seqlen, ...], with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """Drop the padding of a batch. The result's size depends on the mask, so this waits for the device.

    Args:
        hidden_states: [batch, seqlen, ...].
        attention_mask: [batch, seqlen], non-zero for a real token.
        unused_mask: Likewise, for slots that are kept though not in use.

    Returns:
        The kept tokens, [total, ...]; their indices into the flattened batch; cu_seqlens; max_seqlen; and each
        sequence's number of real tokens, as int32.
    """
    kept = used = _checked("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_checked("unused_mask", unused_mask, hidden_states) != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """Return the first four results of unpad_input, for a batch whose rows each hold several sequences.

    Each row of `attention_mask_in_length`, [batch, seqlen], lists the lengths of that row's sequences, and then zeros.
    """
    lengths = _checked("attention_mask_in_length", attention_mask_in_length, hidden_states).long()
    totals, room = lengths.sum(1, keepdim=True), lengths.shape[1]
    misfits = cast(int, ((lengths < 0) | (totals > room)).sum().item())
    if differ(misfits, 0):
        raise ValueError(f"attention_mask_in_length must hold lengths that add up to at most {room} in each row")
    return _pack(hidden_states, torch.arange(room, device=lengths.device) < totals, lengths[lengths != 0])


def _checked(name: str, mask: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    checks.refuse_gradient(name, mask, "it only selects tokens")
    if mask.ndim != 2 or hidden_states.ndim < 2 or any(differ(mask.shape[i], hidden_states.shape[i]) for i in (0, 1)):
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}; it must be hidden_states' [batch, seqlen], "
            f"{tuple(hidden_states.shape[:2])}"
        )
    return mask


def _pack(
    hidden_states: torch.Tensor, kept: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    lengths = torch.cat((lengths.new_zeros(1), lengths))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), cast(int, lengths.max().item())

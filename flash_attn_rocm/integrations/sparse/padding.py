"""Recognises the masks that only hide keys."""

import torch

from flash_attn_rocm._functions import checks

_HIDDEN = -9000.0  # Models add -inf, the dtype's lowest value, or -10000, which bf16 rounds to -9984.


class Padding:
    """Reading an additive mask waits for the GPU, so the last verdict is kept. Use one for one pass of a model.

    Inference mode hides a refill. So each GPU notes in `was_right` whether the verdicts held, for the run to read.
    """

    def __init__(self, was_right: dict[torch.device, torch.Tensor]) -> None:
        self._was_right = was_right
        self._mask: torch.Tensor | None = None  # Held, so that no other mask gets its address.
        self._identity: tuple[object, ...] = ()
        self._is_padding = False

    def kept_keys(self, mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor | None:
        """Return sparse_attn_func's attn_mask, or None if `mask` is more than key padding."""
        batch, queries, heads, _ = q.shape
        if mask.device != q.device or not checks.may_broadcast(mask.shape, (batch, heads, queries, k.shape[1])):
            return None
        mask = mask[(None,) * (4 - mask.ndim)]
        if any(mask.shape[axis] > 1 and mask.stride(axis) for axis in (1, 2)):
            return None
        mask = mask[:, :1, :1]
        if not mask.is_floating_point():
            return mask if mask.dtype == torch.bool else None
        kept = mask == 0
        if (identity := _identity(mask)) != self._identity or not _reading_waits(mask):
            self._mask, self._identity, self._is_padding = mask, identity, bool(_only_hides(mask, kept))
        elif self._is_padding:
            self._was_right[mask.device] = _only_hides(mask, kept) & self._was_right.get(mask.device, True)
        return kept if self._is_padding else None


def _reading_waits(mask: torch.Tensor) -> bool:
    return not mask.is_cpu


def _only_hides(mask: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    return (kept | (mask <= _HIDDEN)).all() & kept.any(3).all()  # A finite mask that hides all keys hides none.


def _identity(mask: torch.Tensor) -> tuple[object, ...]:
    changes = None if mask.is_inference() else mask._version  # Inference mode does not count them.
    return mask.data_ptr(), mask.dtype, mask.shape, mask.stride(), changes

"""A transformer layer around a mixer and an MLP of the caller's choice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .mha import MHA
from .mlp import Mlp


class _DropPath(nn.Module):
    """Dropout of whole batch entries."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        return x * nn.functional.dropout(x.new_ones(len(x), *[1] * (x.ndim - 1)), self.p)


class Block(nn.Module):
    """With `prenorm`, each half adds its input to the residual first, so the last output is left for the next layer.

    Without it, each half's output is added to its input and then normalised, and `return_residual` says that the mixer
    and the MLP return that input too. `fused_dropout_add_ln` changes no result.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any] | None = None,
        mlp_cls: Callable[[int], Any] | None = None,
        norm_cls: Callable[[int], Any] = nn.LayerNorm,
        dropout_cls: Callable[[float], Any] = nn.Dropout,
        prenorm: bool = True,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        drop_path1: float = 0.0,
        drop_path2: float = 0.0,
        fused_dropout_add_ln: bool = False,
        return_residual: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__()
        if residual_in_fp32 and not prenorm:
            raise ValueError("prenorm is False; residual_in_fp32 needs it")
        self.prenorm, self.return_residual, self.residual_in_fp32 = prenorm, return_residual, residual_in_fp32
        self.fused_dropout_add_ln = fused_dropout_add_ln
        self.mixer = MHA(dim, dim // 64) if mixer_cls is None else mixer_cls(dim)
        self.dropout1, self.drop_path1, self.norm1 = dropout_cls(resid_dropout1), _DropPath(drop_path1), norm_cls(dim)
        self.mlp = Mlp(dim) if mlp_cls is None else mlp_cls(dim)
        norms = [self.norm1]
        if not isinstance(self.mlp, nn.Identity):
            self.dropout2, self.drop_path2 = dropout_cls(resid_dropout2), _DropPath(drop_path2)
            self.norm2 = norm_cls(dim)
            norms.append(self.norm2)
        for parameter in nn.ModuleList(norms).parameters():  # For utils.distributed.
            vars(parameter).update(_sequence_parallel=sequence_parallel, _shared_params=mark_shared_params)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def _add(self, norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the sum normalised, and as it is."""
        total = x if residual is None else x + residual
        return norm(total.to(norm.weight.dtype)), total.float() if self.residual_in_fp32 else total

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        mixer_subset: Any = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Return (hidden_states, residual) with `prenorm`, and otherwise hidden_states. `mixer_subset` is MHA's."""
        x, options, has_mlp = hidden_states, dict(mixer_kwargs or {}), not isinstance(self.mlp, nn.Identity)
        if not self.prenorm:
            if residual is not None or mixer_subset is not None:
                raise ValueError("prenorm is False; residual and mixer_subset need it")
            y, x = self.mixer(x, **options) if self.return_residual else (self.mixer(x, **options), x)
            x, _ = self._add(self.norm1, self.drop_path1(self.dropout1(y)), x)
            if has_mlp:
                y, x = self.mlp(x) if self.return_residual else (self.mlp(x), x)
                x, _ = self._add(self.norm2, self.drop_path2(self.dropout2(y)), x)
            return x

        x, residual = self._add(self.norm1, self.drop_path1(self.dropout1(x)), residual)
        if mixer_subset is not None:
            options["mixer_subset"], residual = mixer_subset, residual[:, mixer_subset]
        x = self.mixer(x, **options)
        if has_mlp:
            x, residual = self._add(self.norm2, self.drop_path2(self.dropout2(x)), residual)
            x = self.mlp(x)
        return x, residual

"""A vision transformer's first layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class PatchEmbed(nn.Module):
    """Projects each patch of [batch, channels, height, width] by a linear layer, to [batch, patches, embed_dim].

    Without `flatten`, the patches keep their two axes. `fused_bias_fc` changes no result.
    """

    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        bias: bool = True,
        fused_bias_fc: bool = False,
    ) -> None:
        super().__init__()
        self.img_size, self.patch_size = ((x, x) if isinstance(x, int) else tuple(x) for x in (img_size, patch_size))
        (height, width), (rows, columns) = self.img_size, self.patch_size
        self.grid_size, self.flatten = (height // rows, width // columns), flatten
        self.num_patches = (height // rows) * (width // columns)
        self.proj = nn.Linear(in_chans * rows * columns, embed_dim, bias)
        self.norm = nn.Identity() if norm_layer is None else norm_layer(embed_dim)

    def forward(self, x: Tensor) -> Any:
        if x.shape[2:] != self.img_size:
            raise ValueError(f"x has shape {tuple(x.shape)}; it must be [batch, channels] and then {self.img_size}")
        patches = self.proj(nn.functional.unfold(x, self.patch_size, stride=self.patch_size).transpose(1, 2))
        return self.norm(patches if self.flatten else patches.unflatten(1, self.grid_size))

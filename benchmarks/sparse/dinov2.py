"""The q, k and v of each layer of DINOv2 on a photograph."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from benchmarks.layers import record
from benchmarks.sparse.errors import Layer

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, with which it was trained.


def patches(model: Any, side: int) -> int:
    return int(side // model.config.patch_size) ** 2


def pixels(photograph: Path, side: int) -> torch.Tensor:
    """Return [1, 3, side, side]: the largest centred square, resized and normalised."""
    with Image.open(photograph) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (side, side))
    colours = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8).view(1, side, side, 3) / 255
    return ((colours - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)).permute(0, 3, 1, 2)


def layers(model: Any, picture: torch.Tensor) -> list[Layer]:
    """Only the patches' tokens are returned."""
    return record(model, picture.to(model.dtype), patches(model, picture.shape[-1]))

"""The q, k and v of each layer of DINOv2 on a photograph."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

import flash_attn_rocm
from benchmarks.sparse.errors import Layer

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, with which it was trained.
_RECORDER = "rocm_fa_recorder"


def load(name: str, device: torch.device) -> Any:
    """`name` is a model on the hub, or a folder."""
    auto: Any = transformers.AutoModel
    return auto.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()


def patches(model: Any, side: int) -> int:
    return int(side // model.config.patch_size) ** 2


def pixels(photograph: Path, side: int) -> torch.Tensor:
    """Return [1, 3, side, side]: the largest centred square, resized and normalised."""
    with Image.open(photograph) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (side, side))
    colours = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8).view(1, side, side, 3) / 255
    return ((colours - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)).permute(0, 3, 1, 2)


@torch.no_grad()
def layers(model: Any, picture: torch.Tensor) -> list[Layer]:
    """The model attends exactly, so no layer inherits another's error. Only the patches' tokens are returned."""
    found: list[Layer] = []
    count = patches(model, picture.shape[-1])

    def attend(_: Any, *tensors: torch.Tensor, **__: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        found.append([x[:, -count:].contiguous() for x in (q, k, v)])
        return flash_attn_rocm.flash_attn_func(q, k, v), None

    transformers.AttentionInterface.register(_RECORDER, attend)
    model.set_attn_implementation(_RECORDER)
    model(picture.to(model.device, model.dtype))
    return found

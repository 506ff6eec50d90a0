"""The q, k and v of each attention layer of a transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

import flash_attn_rocm

_RECORDER = "rocm_fa_recorder"


def load(name: str, device: torch.device) -> Any:
    """`name` is a model on the hub, or a folder."""
    auto: Any = transformers.AutoModel
    return auto.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()


@torch.no_grad()
def record(model: Any, inputs: torch.Tensor, tokens: int, causal: bool = False) -> list[Sequence[torch.Tensor]]:
    """Return the last `tokens` of each. The model attends exactly, so no layer inherits another's error."""
    found: list[Sequence[torch.Tensor]] = []

    def attend(_: Any, *tensors: torch.Tensor, **__: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        found.append([x[:, -tokens:].contiguous() for x in (q, k, v)])
        return flash_attn_rocm.flash_attn_func(q, k, v, causal=causal), None

    transformers.AttentionInterface.register(_RECORDER, attend)
    model.set_attn_implementation(_RECORDER)
    model(inputs.to(model.device))
    return found

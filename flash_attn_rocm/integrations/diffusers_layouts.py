"""Where diffusers' transformers put the tokens that they generate, among text, audio and references."""

from typing import Any

import torch

from flash_attn_rocm.integrations.sparse.tokens import Generated, count_patches, patch_of

# A latent's frames, height and width, where its channels are not axis 1.
_AXES = {
    "CogVideoXTransformer3DModel": (1, 3, 4),
    "ConsisIDTransformer3DModel": (1, 3, 4),
    "Kandinsky5Transformer3DModel": (1, 2, 3),
}
_VIDEO_FIRST = {"HunyuanVideoTransformer3DModel", "HunyuanVideo15Transformer3DModel", "MochiTransformer3DModel"}
_VIDEO_LAST = {"CogVideoXTransformer3DModel", "ConsisIDTransformer3DModel"}


def generated(transformer: Any, arguments: dict[str, Any]) -> Generated | None:
    """`arguments` are those of its `forward`, by name."""
    names = {kind.__name__ for kind in type(transformer).__mro__}
    latent, indices = arguments.get("hidden_states"), arguments.get("video_indices")
    if isinstance(indices, torch.Tensor):  # MiniMax H3: references, and after the audio the generated video.
        count = int((indices[-1] - indices == torch.arange(len(indices) - 1, -1, -1, device=indices.device)).sum())
        return Generated(count, before=int(indices[-count]))
    if not isinstance(latent, torch.Tensor):
        return None
    config = getattr(transformer, "config", {})
    if latent.ndim == 3:  # The pipeline has made the tokens.
        count = latent.shape[1]
    elif patch := patch_of(config.get("patch_size"), config.get("patch_size_t")):
        axes = next((_AXES[name] for name in names & _AXES.keys()), range(2, latent.ndim))
        count = count_patches([latent.shape[axis] for axis in axes], patch)
    else:
        return None
    return Generated(count, 0 if names & _VIDEO_FIRST else None, 0 if names & _VIDEO_LAST else None)

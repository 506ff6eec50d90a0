"""Where ComfyUI's models put the tokens that they generate, among text, audio and references."""

from typing import Any

import torch

from flash_attn_rocm.integrations.sparse.tokens import Generated, count_patches, patch_of


def generated(network: Any, latent: torch.Tensor, text: Any, conditions: dict[str, Any]) -> Generated | None:
    """The arguments are a model's `diffusion_model`, and those of its `apply_model`."""
    network = getattr(network, "_orig_mod", network)  # Under torch.compile.
    names = {kind.__name__ for kind in type(network).__mro__}
    extents = (conditions.get("latent_shapes") or [latent.shape])[0][2:]  # Video comes first where audio is packed in.
    patch = (1, 1, 1) if "LTXVModel" in names else _patch(network)
    if patch is None or len(extents) not in (2, 3):
        return None
    count = count_patches(extents, patch)

    if "LTXVModel" in names:  # Guides are the latent's last frames.
        guides = conditions.get("keyframe_idxs")
        return Generated(count - (0 if guides is None else guides.shape[2]), before=0)
    if "WanModel" in names:  # Other references, motion and poses follow the video.
        reference = conditions.get("reference_latent")
        is_first = "SCAILWanModel" in names or getattr(network, "ref_conv", None) is not None
        return Generated(count, count_patches(reference.shape[2:], patch) if is_first and reference is not None else 0)
    if names & {"Flux", "QwenImageTransformer2DModel"} and text is not None:  # Text, the image, references.
        return Generated(count, before=text.shape[1])
    if names & {"HunyuanVideo", "MiniMaxH3Model", "CogVideoXTransformer3DModel"}:
        return Generated(count, after=0)
    return Generated(count, before=0 if "AsymmDiTJoint" in names else None)  # That is Mochi.


def _patch(network: Any) -> tuple[int, ...] | None:
    if hasattr(network, "patch_spatial"):  # Cosmos.
        return patch_of(network.patch_spatial, getattr(network, "patch_temporal", None))
    return patch_of(getattr(network, "patch_size", None), getattr(network, "patch_size_t", None))

"""The node that turns sparse attention on for one model."""

import functools
from typing import Any

import torch

from flash_attn_rocm.integrations import host
from flash_attn_rocm.integrations.comfyui import attention, token_layouts
from flash_attn_rocm.integrations.comfyui.attention import OVERRIDE, Attention, ModelOverride
from flash_attn_rocm.integrations.sparse import run, settings

_KEY = "flash_attn_rocm_sparse"
_ROUNDING = 1e-5  # A step that lies on the boundary is sparse.


class SparseNode:
    DESCRIPTION = (
        "Speeds up video and large images with approximate attention. The result changes a little; "
        "the log gives the time saved and the error after each run."
    )
    CATEGORY = "model/patch"
    SEARCH_ALIASES = ("sparse attention", "flash_attn_rocm", "amd", "radeon", "rocm")
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("Connect this to the sampler.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        shares = "; ".join(f"{name} {preset}" for name, preset in settings.PRESETS.items())
        quality = {"default": settings.DEFAULT_QUALITY, "tooltip": f"From slow to fast: {shares}."}
        dense_start = {"default": settings.DEFAULT_DENSE_START, "min": 0.0, "max": 1.0, "step": 0.01}
        tooltip = "The first share of sampling, which settles the composition, and runs exact attention."
        return {
            "required": {"model": ("MODEL", {"tooltip": "A video or image transformer."})},
            "optional": {
                "quality": (list(settings.PRESETS), quality),
                "dense_start": ("FLOAT", {**dense_start, "tooltip": tooltip}),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, quality: object = None) -> bool | str:  # noqa: N802
        """ComfyUI's own check would mind case and spaces. A linked input is None here."""
        try:
            return quality is None or bool(settings.checked_quality(quality))
        except ValueError as error:
            return str(error)

    def patch(
        self, model: Any, quality: str = settings.DEFAULT_QUALITY, dense_start: float = settings.DEFAULT_DENSE_START
    ) -> tuple[Any]:
        wrappers, patched = _Wrappers(settings.Settings(quality, dense_start)), model.clone()
        for kind, wrapper in (("outer_sample", wrappers.sample), ("apply_model", wrappers.apply_model)):
            patched.remove_wrappers_with_key(kind, _KEY)
            patched.add_wrapper_with_key(kind, _KEY, wrapper)
        return (patched,)


class _Wrappers:
    """The override is set for each call of the model. So no later node displaces it, and no other network gets it."""

    def __init__(self, chosen: settings.Settings) -> None:
        self._settings = chosen
        self._run: run.Run | None = None

    def sample(self, sample: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._run
        try:
            with run.sampling(self._settings) as self._run:
                return sample(*args, **kwargs)
        finally:
            self._run = outer

    def apply_model(
        self,
        apply: Any,
        latent: torch.Tensor,
        sigma: torch.Tensor,
        concatenated: Any,
        text: Any,
        control: Any,
        options: dict[str, Any],
        /,
        *args: Any,
        **conditions: Any,
    ) -> Any:
        if self._run is not None:
            model, share = apply.class_obj, self._settings.dense_start
            is_dense = share > 0 and float(sigma.max()) > model.model_sampling.percent_to_sigma(share) * (1 + _ROUNDING)
            generated = token_layouts.generated(model.diffusion_model, latent, text, conditions)
            options = {**options, OVERRIDE: _Override(run.Pass(self._run, is_dense, generated), options.get(OVERRIDE))}
        return apply(latent, sigma, concatenated, text, control, options, *args, **conditions)


class _Override:
    """Another node's override stays in charge, as with ModelOverride. Exact calls run as they would without this."""

    def __init__(self, model_pass: run.Pass, other: Attention | None) -> None:
        self.model_pass, self._attend = model_pass, run.outside_graphs(_attend)
        self.wrapper: Attention | None = other
        self.exact: Attention | None = None
        if isinstance(other, ModelOverride):
            self.wrapper, self.exact = other.wrapper, ModelOverride(other.backend)
        elif other is not None and attention.is_back_end(other):
            self.wrapper, self.exact = None, functools.partial(host.call_aside, host.BY_REQUEST, other)

    def __call__(self, original: Attention, /, *args: Any, **kwargs: Any) -> Any:
        return self._attend(self, original, *args, **kwargs)


def _attend(override: _Override, original: Attention, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    reached = False

    def ours(*args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal reached
        reached = True
        if (out := _attend_sparsely(override.model_pass, *args, **kwargs)) is not None:
            return out
        return original(*args, **kwargs) if override.exact is None else override.exact(original, *args, **kwargs)

    out = ours(*args, **kwargs) if override.wrapper is None else override.wrapper(ours, *args, **kwargs)
    if not reached:
        override.model_pass.note_exact("another node computes attention")
    return out


def _attend_sparsely(
    model_pass: run.Pass,
    /,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **others: object,
) -> torch.Tensor | None:
    if not skip_reshape:
        k, v = (x.flatten(2) if x.ndim > 3 else x for x in (k, v))
    fits = q.ndim == k.ndim == v.ndim == 4 if skip_reshape else attention.splits_into_heads(q, k, v, heads, enable_gqa)
    if not fits or attention.unknown_option(others):
        model_pass.note_exact("arguments")
        return None
    q, k, v = (x.transpose(1, 2) if skip_reshape else x.unflatten(2, (-1, q.shape[2] // heads)) for x in (q, k, v))
    out = model_pass.attend(q, k, v, scale, mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask)
    return None if out is None else out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

"""Sparse attention for one diffusers pipeline.

Pipelines share their models, and replace them. So it is the pipeline that changes: while it is being called, hooks on
its transformers put their SDPA calls under a torch function mode.
"""

import contextlib
import functools
import inspect
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flash_attn_rocm.integrations import diffusers_layouts, routing, sdpa_shapes
from flash_attn_rocm.integrations.patch import Patch, lock
from flash_attn_rocm.integrations.sdpa import scaled_dot_product_attention
from flash_attn_rocm.integrations.sparse import run
from flash_attn_rocm.integrations.sparse.settings import DEFAULT_DENSE_START, DEFAULT_QUALITY, Settings
from flash_attn_rocm.integrations.torch_backends import torch_sdpa

_IN_FORCE = "_flash_attn_rocm_sparse"  # A pipeline's list of settings, oldest first.
_SQUARES_ITS_PADDING = "HunyuanVideo15AttnProcessor2_0"  # Its mask is [batch, 1, tokens, tokens].


def sparsify_diffusers(
    pipeline: Any, quality: str = DEFAULT_QUALITY, *, dense_start: float = DEFAULT_DENSE_START
) -> Patch:
    """Approximate the self-attention of a video pipeline's transformers, and run their other attention on our kernels.

    Each call of the pipeline logs the time saved and the error. That lasts until the result's `undo()`, or the end of
    `with sparsify_diffusers(pipeline):`. Of several patches, the latest counts.

    Args:
        pipeline: A diffusers pipeline with a `transformer` and a `scheduler`.
        quality: "8-bit", which skips nothing, "accurate", "balanced" or "fast".
        dense_start: The first share of the scheduler's steps, from 0 to 1, in which attention stays exact.
    """
    settings = Settings(quality, dense_start)
    if not (callable(pipeline) and _transformers(pipeline) and hasattr(pipeline, "scheduler")):
        raise ValueError(
            f"pipeline is a {type(pipeline).__name__}; it must be a whole diffusers pipeline, "
            "with a transformer and a scheduler"
        )
    with lock:
        if _IN_FORCE not in vars(pipeline):
            pipeline.__class__ = _sparse_class(pipeline.__class__)
        vars(pipeline).setdefault(_IN_FORCE, []).append(settings)
        return Patch(functools.partial(_withdraw, pipeline, settings))


def _withdraw(pipeline: Any, settings: Settings) -> None:
    vars(pipeline)[_IN_FORCE].remove(settings)
    base = type(pipeline).__bases__[0]
    if not vars(pipeline)[_IN_FORCE] and type(pipeline) is _sparse_class(base):  # Another library may have subclassed.
        del vars(pipeline)[_IN_FORCE]
        pipeline.__class__ = base


def _transformers(pipeline: Any) -> set[torch.nn.Module]:
    parts = getattr(pipeline, "components", {}).items()
    return {part for name, part in parts if "transformer" in name and isinstance(part, torch.nn.Module)}


@functools.cache
def _sparse_class(kind: type) -> type:
    """Python looks `__call__` up in the class. The name stays, since save_pretrained records it."""

    @functools.wraps(kind.__call__)
    def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if in_force := vars(pipeline).get(_IN_FORCE):
                hooks = _Hooks(pipeline, stack.enter_context(run.sampling(in_force[-1])))
                stack.enter_context(hooks.mode_in_force)  # No hook runs after Ctrl+C.
                enter, leave = (functools.partial(run.outside_graphs(x), hooks) for x in (_Hooks.enter, _Hooks.leave))
                for transformer in _transformers(pipeline):
                    stack.enter_context(transformer.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(transformer.register_forward_hook(leave, always_call=True))
            return kind.__call__(pipeline, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


class _Hooks:
    def __init__(self, pipeline: Any, sampling: run.Run) -> None:
        self._pipeline, self._run, self._thread = pipeline, sampling, threading.get_ident()
        self.mode_in_force = contextlib.ExitStack()

    def enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self._thread:
            return
        transformer = getattr(module, "_orig_mod", module)  # Under torch.compile.
        names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        is_dense = _progress(self._pipeline.scheduler, arguments.get("timestep")) < self._run.settings.dense_start
        model_pass = run.Pass(self._run, is_dense, diffusers_layouts.generated(transformer, arguments))
        processors = {type(x).__name__ for x in getattr(transformer, "attn_processors", {}).values()}
        self.mode_in_force.enter_context(_Mode(model_pass, _SQUARES_ITS_PADDING in processors))

    def leave(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self.mode_in_force.close()


def _progress(scheduler: Any, timestep: Any) -> float:
    """Return the share of the scheduler's steps that lie behind."""
    steps = len(scheduler.timesteps)
    if hasattr(scheduler, "step_index"):
        done = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    elif timestep is not None:  # DDIM and its kin do not count.
        done = (torch.as_tensor(scheduler.timesteps) > float(torch.as_tensor(timestep).max())).sum()
    else:
        done = 0
    return min(int(done), steps - 1) / steps


class _Mode(TorchFunctionMode):
    """Under patch_sdpa() and patch_diffusers(), our SDPA shows its calls to this mode too."""

    def __init__(self, model_pass: run.Pass, has_square_padding: bool) -> None:
        self.model_pass, self.has_square_padding = model_pass, has_square_padding
        self._attend = run.outside_graphs(_attend)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_sdpa or func is scaled_dot_product_attention:
            return self._attend(self, *args, **(kwargs or {}))
        if func is torch.Tensor.unflatten:  # torch.compile cannot trace that method under a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def _attend(mode: _Mode, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    out = _attend_sparsely(mode, *args, **kwargs)
    return scaled_dot_product_attention(*args, **kwargs) if out is None else out


def _attend_sparsely(
    mode: _Mode,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    is_plain = all(routing.is_plain(x) for x in (query, key, value, attn_mask) if x is not None)
    if dropout_p or is_causal or not (is_plain and sdpa_shapes.needs_no_broadcast(query, key, value, enable_gqa)):
        mode.model_pass.note_exact("arguments")
        return None
    is_real, square = None, (query.shape[0], 1, key.shape[2], key.shape[2])
    if mode.has_square_padding and attn_mask is not None and (attn_mask.dtype, attn_mask.shape) == (torch.bool, square):
        is_real = attn_mask.diagonal(dim1=2, dim2=3)[:, 0].contiguous()
        attn_mask = is_real[:, None, None]
    out = mode.model_pass.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale, attn_mask)
    if out is not None and is_real is not None:
        out.masked_fill_(~is_real[:, :, None, None], 0)  # Those queries see no key.
    return None if out is None else out.transpose(1, 2)

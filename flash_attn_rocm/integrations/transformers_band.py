"""The masks of transformers that our kernels need not read: causal, sliding and packed ones without padding."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from flash_attn_rocm._torch import private
from flash_attn_rocm.integrations import transformers_packing as packing

_MASKING = "transformers.masking_utils"
_PACKED = "packed_sequence_mask_function"


class Band(torch.Tensor):
    """A [batch, 1, tokens, tokens] mask that takes no memory until something other than our attention reads it.

    Returning None in its place would lose the window and the examples in any model that does not pass them on.
    """

    starts: torch.Tensor  # [batch, tokens]: True where an example begins.
    window: packing.Window
    built: torch.Tensor | None  # Once it exists, it is the mask: a model may have written to it.

    __torch_function__ = private.no_torch_function

    def __new__(cls, starts: torch.Tensor, window: packing.Window, dtype: torch.dtype) -> "Band":
        batch, tokens = starts.shape
        band: Band = private.make_wrapper(cls, (batch, 1, tokens, tokens), dtype=dtype, device=starts.device)
        band.starts, band.window, band.built = starts, window, None
        return band

    def build(self) -> torch.Tensor:
        if self.built is None:
            visible = packing.Examples.from_starts(self.starts).visible(self.window)
            self.built = visible if self.dtype == torch.bool else packing.additive(visible, self.dtype)
        return self.built

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and args[0].built is None:  # As activation checkpointing does.
            return Band(args[0].starts, args[0].window, args[0].dtype)
        args, kwargs = private.map_only(Band, Band.build, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These two let a layer that is compiled on its own take the mask.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[packing.Window, torch.dtype]]:
        return ["starts"] if self.built is None else ["starts", "built"], (self.window, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], rest: Any, size: Any, stride: Any) -> "Band":
        band = Band(inner["starts"], *rest)
        band.built = inner.get("built")
        return band


def _terms(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the captured values of each function that transformers has joined with `and_masks`."""
    if not inspect.isfunction(function) or function.__module__ != _MASKING:
        yield "", {}
        return
    name, captured = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if name == "and_masks":
        for term in captured["mask_functions"]:
            yield from _terms(term)
    elif name == "remap_positions_for_packed_sequence":  # Within an example, that moves no band.
        yield from _terms(captured["mask_function"])
    else:
        yield name, captured


def _device(arguments: dict[str, Any]) -> Any:
    return arguments.get("device", "cpu") if "q_length" in arguments else arguments["cache_position"].device


def _is_prompt(arguments: dict[str, Any], tokens: int) -> bool:
    """Whether the queries are all the keys so far. Before 5.4, cache_position has the offset."""
    if tokens < 2 or not packing.is_readable(torch.empty(0, device=_device(arguments))):
        return False
    offset = arguments.get("q_offset", 0) if "q_length" in arguments else arguments["cache_position"][0]
    if offset != 0 or arguments.get("kv_offset", 0) != 0:
        return False
    padding = arguments.get("attention_mask")
    return padding is None or bool(padding.shape == (arguments["batch_size"], tokens))


def _positions(frame: FrameType, may_ask_model: bool) -> object:
    """Return the position_ids of the function that asks for the mask, or else those that its model was given."""
    if frame.f_globals["__name__"] != _MASKING:
        return None
    positions = frame.f_locals.get("position_ids")
    if positions is not None or not may_ask_model or frame.f_locals.get("encoder_hidden_states") is not None:
        return positions
    while frame.f_back and frame.f_globals.get("__name__") in (_MASKING, "transformers.utils.deprecation"):
        frame = frame.f_back
    model = inspect.getargvalues(frame)
    if "position_ids" not in model.args or model.locals.get("encoder_hidden_states") is not None:
        return None
    positions = model.locals.get("position_ids")
    is_repeated = isinstance(positions, torch.Tensor) and positions.ndim == 3 and positions.stride(0) == 0
    return positions[0] if is_repeated else positions  # type: ignore[index]  # Qwen2-VL repeats them for three axes.


def separate_examples(arguments: dict[str, Any], tokens: int, caller: FrameType, is_served: bool) -> None:
    """Add to the mask's arguments the examples that position_ids mark. `is_served` says that the model calls us.

    transformers does so only without a cache, which models make by default. It does not give us the positions, and not
    every model passes them to its attention or even to its mask, so they are read from the callers.
    """
    positions = _positions(caller, is_served and tokens > 1 and not packing.is_tower(arguments.get("config")))
    batch = arguments["batch_size"]
    if not packing.are_positions(positions, batch, tokens) or arguments["kv_length"] < tokens:
        return
    terms = dict(_terms(arguments["mask_function"]))
    if _PACKED in terms or not _is_prompt(arguments, tokens):
        return
    starts = packing.restarts(positions, batch).to(_device(arguments))
    if (real := arguments.get("attention_mask")) is not None:  # Positions also repeat in padding, and right after it.
        starts = starts & (real != 0) & (real.roll(1, 1) != 0)
    if not starts[:, 1:].any():
        return
    if "chunked_overlay" in terms and tokens > terms["chunked_overlay"]["chunk_size"]:
        raise ValueError("position_ids mark several examples, whose attention is in chunks; pass use_cache=False")
    masking = sys.modules[_MASKING]
    examples = packing.Examples.from_starts(starts, arguments["kv_length"]).of_keys
    arguments["mask_function"] = masking.and_masks(arguments["mask_function"], getattr(masking, _PACKED)(examples))
    arguments["allow_is_causal_skip"] = arguments["allow_is_bidirectional_skip"] = False


def recognise(arguments: dict[str, Any], tokens: int, dtype: torch.dtype) -> Band | None:
    """Return the mask that transformers asks for with these arguments, if it is a band."""
    if tokens != arguments["kv_length"] or not _is_prompt(arguments, tokens):
        return None
    if (real := arguments.get("attention_mask")) is not None and not real.all():
        return None
    starts = torch.zeros(arguments["batch_size"], tokens, dtype=torch.bool, device=_device(arguments))
    lefts, rights = [], []
    for name, captured in _terms(arguments["mask_function"]):
        if name == "causal_mask_function":
            rights.append(0)
        elif name == "sliding_window_overlay" and captured["sliding_window"] > 0:
            lefts.append(captured["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay" and captured["sliding_window"] >= 0:
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif name == _PACKED and captured["packed_sequence_mask"].shape == starts.shape:
            starts[:, 1:] |= (captured["packed_sequence_mask"].diff() != 0).to(starts.device)
        elif name != "bidirectional_mask_function":
            return None
    left, right = (min((side for side in sides if side < tokens - 1), default=-1) for sides in (lefts, rights))
    return Band(starts, (left, right), dtype)

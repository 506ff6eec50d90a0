"""Makes sure that a backward pass which runs its forward pass again drops the same weights.

Reentrant checkpointing restores the generator and trusts the rest, but from one state PyTorch's attention and ours draw
different masks. Which of them runs can change in between: a patch ends, or a mask comes to require a gradient.

Such a pass runs inside an autograd.Function and records no graph, so only the call stack tells of it. Checkpointing
without reentry compares what both runs saved, and raises by itself.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from flash_attn_rocm._torch import private

_ADVICE = (
    "so the gradients would be those of another dropout mask. Keep patch_sdpa() or patch_diffusers() in force from "
    "the forward pass until backward() has returned. If an attention mask requires a gradient, checkpoint with "
    "use_reentrant=False"
)
_SEEDED_BY_THE_CALLER = "flash_attn_rocm._compat.passes"  # Its backward pass is handed the seed.
_SEEDED_BY_ITS_FORWARD_PASS = "flash_attn_rocm._passes.autograd", "_differentiate"
_switches = 0


def note_switch() -> None:
    """Say that a call with dropout may not go where the same call went before."""
    global _switches  # noqa: PLW0603
    _switches += 1


class _Tally:
    """The calls with dropout inside one autograd.Function, and the hook that follows its backward pass."""

    def __init__(self) -> None:
        self.calls = self.replays = 0
        self.switches = _switches

    def __call__(self, *_: object) -> None:
        replays, self.replays = self.replays, 0
        if replays < self.calls and self.switches != _switches:  # Not every Function runs its forward pass again.
            raise RuntimeError(
                f"a checkpointed forward pass ran attention with dropout on flash_attn_rocm, and its recomputation "
                f"ran it on PyTorch, {_ADVICE}"
            )


def note_dropout() -> None:
    """Count a forward pass of ours that has dropout."""
    if private.is_forward_ad_enabled() and private.current_backward_pass() == -1:
        return  # This is inside neither half of a Function.
    for half, node in _enclosing_functions():
        tally = node.metadata.get(__name__)
        if half == "forward":
            if tally is None:
                tally = node.metadata[__name__] = _Tally()
                node.register_hook(tally)
            tally.calls += 1
            continue
        if tally is not None:
            tally.replays += 1
        elif _switches and _is_checkpoint(getattr(node, "_forward_cls", torch.autograd.Function)):
            raise RuntimeError(
                f"a checkpointed forward pass ran attention with dropout on PyTorch, and its recomputation runs it on "
                f"flash_attn_rocm, {_ADVICE}"
            )
        return


def _is_checkpoint(function: Any) -> bool:
    """With a setup_context, the forward pass has no node to count in."""
    return "checkpoint" in function.__name__.lower() and function.setup_context is torch.autograd.Function.setup_context


def _enclosing_functions() -> Iterator[tuple[str, Any]]:
    """Yield "forward" or "backward", and the node, from the inside out. torch's compiler and we replay nothing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "recompute_fn":  # Checkpointing without reentry, for whichever node needed a tensor first.
            return
        module = frame.f_globals.get("__name__", "")
        if module == _SEEDED_BY_THE_CALLER or (module, code.co_name) == _SEEDED_BY_ITS_FORWARD_PASS:
            return
        if (
            code.co_name in ("forward", "backward")
            and code.co_argcount
            and code.co_varnames[0] != "self"
            and not module.startswith(("torch._", "flash_attn_rocm."))
            and isinstance(node := frame.f_locals.get(code.co_varnames[0]), BackwardCFunction)
        ):
            yield code.co_name, node
        frame = frame.f_back

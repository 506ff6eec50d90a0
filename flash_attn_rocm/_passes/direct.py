"""The way of nearly every eager call: a user's arguments go straight to the marshaller, unchecked.

C applies the rules that it has for memory safety, and refuses before it writes anything. The caller then takes the
checked way, which explains, converts or copies. Each frame and each attribute of a tensor costs 0.1 microseconds.
"""

from typing import Any

import torch
from torch import is_grad_enabled
from torch.overrides import has_torch_function_unary

from flash_attn_rocm._native.extension import RefusedError, native
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._native.passes import FOR_GRADIENTS, RECORDING, SPARE_ENTRIES, UNCHECKED, Chooser, Results
from flash_attn_rocm._passes import autograd, ops
from flash_attn_rocm._passes.autograd import STACKED
from flash_attn_rocm._selection import choices
from flash_attn_rocm._torch import private

_record = private.bare_apply(autograd.Attention)


def attend(
    q: Any, k: Any, v: Any, options: Options, flags: int = 0, choose: Chooser = choices.choose, new: object = None
) -> Results | None:
    """Return at least the output and the LSE, which may be None unless it is wanted. Return None on a refusal.

    SPARE_ENTRIES marks a call on a KV cache, which has no gradients. Its `new` tokens are appended first.
    """
    if private.is_watched():
        return None
    if has_torch_function_unary(None):  # Whether a function mode is active.
        if private.has_function_modes() or not private.can_hide_from_function_modes:
            return None
        with private.without_function_modes():
            return attend(q, k, v, options, flags, choose, new)
    try:
        if is_grad_enabled():
            flags |= RECORDING
            if not flags & SPARE_ENTRIES and autograd.plain_tensors_require_gradients(q, k, v, options):
                for mask in (options.attn_mask, options.block_mask):
                    if mask is not None and (type(mask) is not torch.Tensor or mask.is_inference()):
                        return None  # It cannot be saved.
                return _record(q, k, v, options.sinks, options, choose, flags | UNCHECKED | FOR_GRADIENTS)  # type: ignore[no-any-return]
        if flags & STACKED:
            q, k, v = ops.unstack(q, k, v)
        results = native.forward(q, k, v, options, choose, flags | UNCHECKED, new)
    except RefusedError:
        return None
    except RuntimeError:
        if flags & RECORDING and torch.is_inference_mode_enabled():  # Nothing can be saved there.
            return None
        raise
    if new is not None:
        torch.autograd.graph.increment_version((k, v))
    return results

"""The commonest call, eager inference without a bias, which goes around torch's dispatcher.

C applies the rules that it has for memory safety, and declines without a word. The checks then explain
or copy. This is one function, since each frame and each attribute of a tensor costs 0.1 microseconds.
"""

import torch
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function_unary

from flash_attn_rocm._native import devices
from flash_attn_rocm._native.extension import native
from flash_attn_rocm._native.layout import ABSENT, new_lse
from flash_attn_rocm._passes import forward
from flash_attn_rocm._passes.ops import is_traced
from flash_attn_rocm._selection import choices, loop, self_check


def try_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None,
    softcap: float,
    causal: bool,
    window_size: tuple[int, int],
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """forward.forward on unchecked arguments. Return None if one is wrong or needs a copy, or if the op has a job."""
    if (
        is_traced(q, k, v)
        or has_torch_function_unary(q)  # Of a plain tensor, whether a mode is active.
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
        or (q.is_neg() or k.is_neg() or v.is_neg())  # The dispatcher would apply the sign.
        # C would read a tensor as a number, and drop its gradient.
        or (softmax_scale is not None and type(softmax_scale) is not float and isinstance(softmax_scale, torch.Tensor))
        or (type(softcap) is not float and isinstance(softcap, torch.Tensor))
        or not ((on_gpu := q.is_cuda) or q.is_cpu)
    ):
        return None
    try:
        # These raise for a sparse or nested tensor, of which libtorch's shim would also write to stderr.
        q.data_ptr(), k.data_ptr(), v.data_ptr()
        (batch, tokens, heads, head_size), _, (_, _, _, value_head_size) = q.shape, k.shape, v.shape
        scale = head_size**-0.5 if softmax_scale is None else softmax_scale
        problem = native.direct_problem(q._cdata, k._cdata, v._cdata, scale, softcap, causal, window_size)
    except Exception:  # Also another number of axes, or an option of the wrong type.
        return None
    if problem is None:
        return None

    if on_gpu:
        index = q.get_device()
        devices.open_gpu(index)
        tiling, stream, threads = loop.default_tiling(), devices.current_stream(index), 0
        use = self_check.key_of(index, q.dtype, head_size, value_head_size, "forward", tiling)
        if use not in self_check.settled or choices.on_gpu(index).tilings:
            scoring = (None, None, scale, softcap, causal, *window_size)
            tiling = choices.tiling_for(forward.forward, "forward", index, q, k, v, scoring, None)
    else:
        index, tiling, stream, threads = -1, 0, 0, torch.get_num_threads()

    out, lse = q.new_empty(batch, tokens, heads, value_head_size), new_lse(q) if return_lse else ABSENT
    arguments = (problem, index, tiling, stream, threads, out.data_ptr(), lse.data_ptr() if return_lse else 0)
    if workspace_bytes := native.direct_forward(*arguments):
        workspace = q.new_empty(workspace_bytes // 4, dtype=torch.float32)
        native.direct_forward(*arguments, workspace.data_ptr(), workspace_bytes)
    return out, lse

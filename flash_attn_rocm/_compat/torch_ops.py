"""Defines torch.ops.flash_attn, which programs call, and name in their checkpointing policies."""

import torch

from flash_attn_rocm import flash_attn_interface as passes

_LIBRARY = torch.library.Library("flash_attn", "FRAGMENT")

for _function, _mutated in (
    (passes._flash_attn_forward, ()),
    (passes._flash_attn_varlen_forward, ()),
    (passes._flash_attn_backward, ("dq", "dk", "dv")),
    (passes._flash_attn_varlen_backward, ("dq", "dk", "dv")),
):
    _LIBRARY.define(torch.library.infer_schema(_function, mutates_args=_mutated, op_name=_function.__name__))
    _LIBRARY.impl(_function.__name__, _function, "CompositeImplicitAutograd")  # Tracers see through to our own ops.

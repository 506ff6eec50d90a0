"""SageAttention 2.2's functions. Theirs differ in how they quantise; ours all give the same result.

The dense ones all name `attn_mask`, since ComfyUI reads the signature to learn whether masks are served.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn_rocm._compat import sage_calls

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

# Whether SageAttention's compiled modules, such as _qattn_sm80, can be imported.
SM80_ENABLED = SM89_ENABLED = SM90_ENABLED = False


def get_cuda_arch_versions() -> list[str]:
    """Return torch's compute capability of each GPU, as in "sm89"."""
    return ["sm{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Compute softmax(q @ k.T * sm_scale) @ v as int8_attn_func does, or exactly if gradients are needed.

    The inputs are never changed.

    Args:
        tensor_layout: "HND" is [batch, heads, tokens, head_size], and "NHD" is [batch, tokens, heads, head_size].
            The number of k's and v's heads must divide q's.
        is_causal: Query i sees the keys up to i, which aligns the mask to the top left.
        sm_scale: head_size ** -0.5 by default. SDPA's keyword `scale` means the same.
        attn_mask: Broadcasts to [batch, heads, queries, keys]. Booleans keep a key where True; floats are added.

    Returns:
        The output, contiguous in `tensor_layout`. With return_lse, also the fp32 natural log-sum-exp of each row's
        scores, [batch, heads, queries].
    """
    return sage_calls.dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Exact `sageattn` on sequences end to end, [total_tokens, heads, head_size]. The offsets are int32 or int64."""
    offsets, most = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return sage_calls.varlen(q, k, v, offsets, most, is_causal, sm_scale, kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return sage_calls.dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, kwargs)


def _cuda_function(name: str, accumulator: str) -> Any:
    """These two have one signature, but for a default."""

    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = accumulator,
        smooth_k: bool = True,
        smooth_v: bool = False,
        return_lse: bool = False,
        *,
        attn_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        return sage_calls.dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, kwargs)

    function.__name__ = function.__qualname__ = name
    return function


sageattn_qk_int8_pv_fp16_cuda = _cuda_function("sageattn_qk_int8_pv_fp16_cuda", "fp32")
sageattn_qk_int8_pv_fp8_cuda = _cuda_function("sageattn_qk_int8_pv_fp8_cuda", "fp32+fp16")


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    return sage_calls.dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, kwargs)

"""What public trainers, nodes and libraries do once they find flash_attn. Run with the name served in either way."""

import importlib
import importlib.metadata
import importlib.util

import torch

NAMES = {
    "flash_attn": "flash_attn_func flash_attn_varlen_func flash_attn_with_kvcache flash_attn_interface",
    "flash_attn_2_cuda": "fwd bwd varlen_fwd varlen_bwd fwd_kvcache",
    "flash_attn.flash_attn_interface": "flash_attn_gpu _flash_attn_forward _flash_attn_backward "
    "_flash_attn_varlen_forward _flash_attn_varlen_backward _wrapped_flash_attn_forward _wrapped_flash_attn_backward "
    "_wrapped_flash_attn_varlen_forward _wrapped_flash_attn_varlen_backward flash_attn_varlen_qkvpacked_func",
    "flash_attn.flash_attn_triton": "flash_attn_func flash_attn_qkvpacked_func",
    "flash_attn.bert_padding": "index_first_axis pad_input unpad_input IndexFirstAxis",
    "flash_attn.layers.rotary": "RotaryEmbedding apply_rotary_emb apply_rotary_emb_func apply_rotary ApplyRotaryEmb",
    "flash_attn.losses.cross_entropy": "CrossEntropyLoss",
    "flash_attn.modules.block": "Block",
    "flash_attn.modules.mha": "MHA FlashSelfAttention FlashCrossAttention get_alibi_slopes",
    "flash_attn.modules.mlp": "Mlp GatedMlp FusedMLP",
    "flash_attn.ops.activations": "swiglu SwiGLUFunction",
    "flash_attn.ops.fused_dense": "FusedDense fused_mlp_func",
    "flash_attn.ops.layer_norm": "dropout_add_layer_norm layer_norm DropoutAddLayerNormFn",
    "flash_attn.ops.rms_norm": "DropoutAddRMSNorm RMSNorm rms_norm",
    "flash_attn.ops.triton.cross_entropy": "cross_entropy_loss",
    "flash_attn.ops.triton.layer_norm": "RMSNorm layer_norm_fn rms_norm_fn",
    "flash_attn.ops.triton.rotary": "apply_rotary",
    "flash_attn.utils.distributed": "all_gather all_reduce",
}

assert importlib.util.find_spec("flash_attn")
assert importlib.metadata.version("flash-attn") == importlib.metadata.version("flash_attn") == "2.8.3"
assert set(importlib.metadata.packages_distributions()["flash_attn"]) == {"flash_attn"}
assert not list(importlib.metadata.distributions(name="flash_attn", path=[torch.__path__[0]]))
for module, names in NAMES.items():
    for name in names.split():
        getattr(importlib.import_module(module), name)
assert importlib.util.find_spec("flash_attn.cute") is None  # torch.compile and transformers ask for FlashAttention-4,
assert importlib.util.find_spec("flash_attn_interface") is None  # and many for FlashAttention-3.

flash_attn, backend = map(importlib.import_module, ("flash_attn", "flash_attn_2_cuda"))
assert [int(part) for part in flash_attn.__version__.split(".")] == [2, 8, 3]

# With equal scores, each query gets the mean of the values that it sees.
q, v = torch.zeros(1, 3, 1, 8), torch.tensor([0.0, 2, 7]).view(1, 3, 1, 1).repeat(1, 1, 1, 8)
for out, answer in (
    (flash_attn.flash_attn_func(q, q, v, dropout_p=0.0, causal=True), [0, 1, 3]),
    (flash_attn.flash_attn_func(q, q, v, 0.0, None, False, (1, 0), deterministic=True), [0, 1, 4.5]),
    (flash_attn.flash_attn_func(q, q, v, return_attn_probs=True)[0], [3, 3, 3]),
    (backend.fwd(q, q, v, None, None, 0.0, 1.0, False, 0, 1, 0.0, False, None)[0], [1, 4.5, 7]),
):
    torch.testing.assert_close(out[0, :, 0, 0], torch.tensor(answer, dtype=torch.float32))

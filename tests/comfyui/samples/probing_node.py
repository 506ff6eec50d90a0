"""A custom node for the stand-in. Its prompt makes each kind of call, and reports who computed it."""

import collections
import functools
import pickle
import threading
import types

import stand_in_comfyui
import torch
from comfy import model_management
from comfy.ldm.modules import attention
from comfy.ldm.modules.attention import optimized_attention, optimized_attention_for_device
from comfy.ldm.modules.diffusionmodules.model import vae_attention
from torch.nn.functional import scaled_dot_product_attention

import flash_attn_rocm
from flash_attn_rocm.integrations.comfyui.node_pack import ModelNode, VaeNode

X = torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(0))
EXACT = attention.by_formula(*[X.double()] * 3)


def who_computes(call):
    """Return our kernels as "ours", ComfyUI's functions by name, and the reasons that we counted, with a "for"."""
    kernels, reasons = (
        sum(flash_attn_rocm.kernel_calls().values()),
        collections.Counter(flash_attn_rocm.fallback_calls()),
    )
    attention.ran.clear()
    torch.testing.assert_close(call().double(), EXACT, rtol=0, atol=1e-5)
    reasons = (collections.Counter(flash_attn_rocm.fallback_calls()) - reasons).elements()
    ours = ["ours"] * (sum(flash_attn_rocm.kernel_calls().values()) - kernels)
    return " ".join([*attention.ran, *ours, *(f"for {reason}" for reason in reasons)])


def model(x=X, **options):
    return optimized_attention(x, x, x, 1, **options)


def text_encoder(x=X):
    return optimized_attention_for_device(x.device, small_input=True)(x, x, x, 1)


def sdpa(x=X):
    return scaled_dot_product_attention(x, x, x)


class Vae:
    def __init__(self):
        self.block = vae_attention()

    def decode(self, x=X):
        return self.block(*[x.mT] * 3).mT


def pass_on(function, *arguments, **options):
    return function(*arguments, **options)


def in_a_thread(call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()))
    thread.start()
    thread.join()
    return results[0]


def prompt():
    plain = stand_in_comfyui.Patcher()
    (off,), (on,) = ModelNode().patch(plain, enabled=False), ModelNode().patch(plain)
    chosen = plain.clone()
    chosen.set_model_optimized_attention(attention.attention_pytorch)
    (vae_off,) = VaeNode().patch(Vae(), enabled=False)

    def through(patcher):
        return lambda: patcher.sample(lambda: model(**patcher.model_options))

    calls = {
        "model": model,
        "text encoder": text_encoder,
        "model on the CPU": lambda: optimized_attention_for_device(X.device)(X, X, X, 1),
        "vae": Vae().decode,
        "sdpa": sdpa,
        "model, fp64": functools.partial(model, X.double()),
        "text encoder, fp64": functools.partial(text_encoder, X.double()),
        "vae, fp64": functools.partial(Vae().decode, X.double()),
        "model, new option": functools.partial(model, window_size=(99, 99)),
        "compiled model": torch.compile(model, backend="eager", fullgraph=True),
        "back end node": through(chosen),
        "compiled, with another node": torch.compile(
            lambda: model(transformer_options={stand_in_comfyui.OVERRIDE: pass_on}), backend="eager", fullgraph=True
        ),
        "pickled": lambda: pickle.loads(pickle.dumps((optimized_attention, vae_attention())))[1](*[X.mT] * 3).mT,
        "checkpoint's choice": lambda: model(
            preferred_attention=types.SimpleNamespace(function=attention.attention_basic)
        ),
        "our node": through(on),
        "our node, after a back end node": through(ModelNode().patch(chosen)[0]),
        "off": through(off),
        "off, sdpa": lambda: off.sample(sdpa),
        "off, compiled": lambda: off.sample(torch.compile(lambda: sdpa(), backend="eager", fullgraph=True)),  # noqa: PLW0108
        "off, another thread": lambda: off.sample(lambda: in_a_thread(model)),
        "off, then on": through(ModelNode().patch(off)[0]),
        "vae off": vae_off.decode,
        "vae off, then on": VaeNode().patch(vae_off)[0].decode,
    }
    found = {name: who_computes(call) for name, call in calls.items()}
    budget = model_management.pytorch_attention_flash_attention
    return found | {"fused budget": budget(), "fused budget when off": off.sample(budget)}


NODE_CLASS_MAPPINGS = {}

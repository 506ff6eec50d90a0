"""Small random models of transformers."""

import importlib

from support.routes import library

transformers = library("transformers")

TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TINY, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}


def tiny(kind, loader=transformers.AutoModelForCausalLM, attn_implementation="eager", **config):
    config = transformers.AutoConfig.for_model(kind, **config)
    return loader.from_config(config, attn_implementation=attn_implementation).eval()


def uses(kind, name):
    """Models have moved to the shared attention and mask functions one by one."""
    return hasattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)

"""Our own statement of what ComfyUI does with a custom node. As a script, it starts up and prints what it found.

The modules that it then imports are in stand_in/.
"""

import contextlib
import copy
import functools
import importlib.util
import json
import logging
import sys
import types
from pathlib import Path

OVERRIDE = "optimized_attention_override"
_MODULES = (
    "comfy.model_management",
    "comfy.ldm.modules.diffusionmodules.model",
    "comfy.ldm.modules.attention",
    "execution",
)

# Nodes repeat this import of ComfyUI's, which is fatal under the flag.
ATTENTION_MODULE = """
import sys
try:
    from flash_attn import flash_attn_func
except ImportError:
    if sys.modules["comfy.cli_args"].args.use_flash_attention:
        sys.exit("flash_attn is missing")
"""


class Container:
    """Holds a tensor that may be taken once."""

    def __init__(self, tensor):
        self._held = [tensor]

    def take(self):
        return self._held.pop()


def call_attention(model, default, *args, **kwargs):
    """What happens when a layer of `model` asks for attention."""
    options = model.model_options["transformer_options"]
    override = options.get(OVERRIDE, lambda function, *args, **kwargs: function(*args, **kwargs))
    kwargs |= {"transformer_options": options, "_inside_attn_wrapper": True, "preferred_attention": None}
    if isinstance(args[0], Container):
        if hasattr(override, "container_function"):
            return override.container_function(*args, **kwargs)
        args = [x.take() if isinstance(x, Container) else x for x in args]
    return override(default, *args, **kwargs)


class Patcher:
    """Clones share the module. Object patches are in force from one load() to the next."""

    def __init__(self, model=None):
        self.model, self.model_options = model, {"transformer_options": {}}
        self._patches, self._displaced, self._wrappers = {}, {}, {}

    def clone(self):
        twin = copy.copy(self)
        twin.model_options = {key: dict(value) for key, value in self.model_options.items()}
        twin._patches, twin._wrappers = dict(self._patches), dict(self._wrappers)
        return twin

    def add_wrapper_with_key(self, kind, key, wrapper):
        self._wrappers[kind, key] = (*self._wrappers.get((kind, key), ()), wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self._wrappers.pop((kind, key), None)

    def sample(self, work):
        return self._wrapped("outer_sample", work)()

    def apply_model(self, network, latent, sigma, text=None, **conditions):
        """One pass of `network(transformer_options)`, within sample()."""
        apply = self._wrapped("apply_model", lambda *args, **_: network(args[5]))
        return apply(latent, sigma, None, text, None, self.model_options["transformer_options"], **conditions)

    def _wrapped(self, kind, work):
        work = functools.partial(work)
        for wrapper in (x for (its_kind, _), wrappers in self._wrappers.items() if its_kind == kind for x in wrappers):
            work.class_obj = self.model
            work = functools.partial(wrapper, work)
        return work

    def set_model_optimized_attention(self, backend):
        def optimized_attention_override(_default, *args, **kwargs):
            return backend(*args, **kwargs)

        optimized_attention_override.__module__ = "comfy.model_patcher"
        self.model_options["transformer_options"][OVERRIDE] = optimized_attention_override

    def add_object_patch(self, path, value):
        self._patches[path] = value

    def get_model_object(self, path):
        return (self._displaced | self._patches).get(path) or functools.reduce(getattr, path.split("."), self.model)

    def load(self):
        for path, value in (self._displaced | self._patches).items():
            owner, _, name = path.rpartition(".")
            self._displaced.setdefault(path, getattr(self.model.get_submodule(owner), name))
            setattr(self.model.get_submodule(owner), name, value)
        return self.model


def host_modules(flag, device):
    """The two modules of ComfyUI's that we read. `device` is a function, since torch is imported late."""
    return {
        "comfy.cli_args": types.SimpleNamespace(args=types.SimpleNamespace(use_flash_attention=flag)),
        "comfy.model_management": types.SimpleNamespace(get_torch_device=device),
    }


def _load(path):
    """ComfyUI loads a custom node's files by path, and logs their exceptions."""
    spec = importlib.util.spec_from_file_location(str(path.parent).replace(".", "_"), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception:
        logging.exception("%s failed", path.name)
    return module


def _start(root):
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    sys.path.append(str(Path(__file__).with_name("stand_in")))
    importlib.import_module("comfy.cli_args")
    folders = sorted(Path(root, "custom_nodes").iterdir())
    for folder in folders:
        if (folder / "prestartup_script.py").exists():
            _load(folder / "prestartup_script.py")
    found = {"visible before": bool(importlib.util.find_spec("flash_attn")), "torch came early": "torch" in sys.modules}

    management, _, attention, execution = map(importlib.import_module, _MODULES)
    packs = [_load(folder / "__init__.py") for folder in folders]
    nodes = [getattr(pack, "NODE_CLASS_MAPPINGS", {}) for pack in packs]
    for prompt in (pack.prompt for pack in packs if hasattr(pack, "prompt")):
        found["prompt"] = execution.PromptExecutor().execute(prompt)
        with contextlib.suppress(ZeroDivisionError):
            execution.PromptExecutor().execute(lambda: 1 / 0)
    function = getattr(attention, "flash_attn_func", None)
    found |= {
        "nodes": sorted(set().union(*nodes)),
        "flag": sys.modules["comfy.cli_args"].args.use_flash_attention,
        "provider": function and function.__module__.partition(".")[0],
        "visible to a bystander": sys.modules["bystander"].sees_flash_attn,
        "fused budget": management.pytorch_attention_flash_attention(),
        "visible after": bool(importlib.util.find_spec("flash_attn")),
    }
    if found["provider"] == "flash_attn_rocm":
        x, calls = sys.modules["torch"].ones(1, 3, 2, 8), sys.modules["flash_attn_rocm"].kernel_calls
        before = sum(calls().values())
        function(x, x, x, dropout_p=0.0, causal=False, softmax_scale=None)
        found["kernel calls"] = sum(calls().values()) - before
    print(json.dumps(found))


if __name__ == "__main__":
    _start(sys.argv[1])

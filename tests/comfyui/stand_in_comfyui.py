"""Our own statement of what ComfyUI does with a custom node. As a script, it starts up and prints what it found."""

import copy
import functools
import importlib.util
import json
import logging
import sys
import types
from pathlib import Path

OVERRIDE = "optimized_attention_override"

# The part of ComfyUI's attention module that concerns us: one import, which is fatal under the flag.
ATTENTION_MODULE = """
import sys
import bystander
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
        self._patches, self._displaced = {}, {}

    def clone(self):
        twin = copy.copy(self)
        twin.model_options = {key: dict(value) for key, value in self.model_options.items()}
        twin._patches = dict(self._patches)
        return twin

    def set_model_optimized_attention(self, backend):
        def optimized_attention_override(_default, *args, **kwargs):
            return backend(*args, **kwargs)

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


def _start(root, *flags):
    device = "mps" if "--mps" in flags else "cpu"
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    host = host_modules("--use-flash-attention" in flags, lambda: importlib.import_module("torch").device(device))
    sys.modules["comfy.cli_args"] = host["comfy.cli_args"]
    folders = sorted(Path(root, "custom_nodes").iterdir())
    for folder in folders:
        if (folder / "prestartup_script.py").exists():
            _load(folder / "prestartup_script.py")
    found = {"visible before": bool(importlib.util.find_spec("flash_attn")), "torch came early": "torch" in sys.modules}

    sys.modules.update(host)
    attention = sys.modules["comfy.ldm.modules.attention"] = types.ModuleType("comfy.ldm.modules.attention")
    exec(ATTENTION_MODULE, vars(attention))
    nodes = [getattr(_load(folder / "__init__.py"), "NODE_CLASS_MAPPINGS", {}) for folder in folders]
    function = getattr(attention, "flash_attn_func", None)
    found |= {
        "nodes": sorted(set().union(*nodes)),
        "flag": sys.modules["comfy.cli_args"].args.use_flash_attention,
        "provider": function and function.__module__.partition(".")[0],
        "visible to a bystander": sys.modules["bystander"].sees_flash_attn,
        "visible after": bool(importlib.util.find_spec("flash_attn")),
    }
    if found["provider"] == "flash_attn_rocm":
        x, calls = sys.modules["torch"].ones(1, 3, 2, 8), sys.modules["flash_attn_rocm"].kernel_calls
        before = sum(calls().values())
        function(x, x, x, dropout_p=0.0, causal=False, softmax_scale=None)
        found["kernel calls"] = sum(calls().values()) - before
    print(json.dumps(found))


if __name__ == "__main__":
    _start(*sys.argv[1:])

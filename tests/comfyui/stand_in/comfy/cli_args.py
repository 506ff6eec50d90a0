import sys
import types

_NAMES = ("flash", "sage", "ck", "split_cross", "quad_cross", "pytorch_cross")
_FLAGS = ("cpu", *(f"use_{name}_attention" for name in _NAMES))
args = types.SimpleNamespace(**{name: f"--{name.replace('_', '-')}" in sys.argv for name in _FLAGS})

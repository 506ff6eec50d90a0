"""Lets torch function modes and tensor subclasses see a call of our SDPA as they would see PyTorch's.

They recognise SDPA by identity, and under patch_sdpa() it has two: a handler that looks the name up, or took it after
the patch, expects our function, and one that took it before expects PyTorch's. Its code tells which.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from flash_attn_rocm._torch import private
from flash_attn_rocm._torch.symbols import run_while_tracing
from flash_attn_rocm.integrations import routing
from flash_attn_rocm.integrations.torch_backends import torch_sdpa

_Function = Callable[..., Any]


class Redirect(TorchFunctionMode):
    """Sends the calls of PyTorch's SDPA to `ours`."""

    def __init__(self, ours: _Function) -> None:
        self._ours = ours

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_sdpa:
            func = self._ours
        elif func is torch.Tensor.unflatten:  # torch.compile cannot trace that method under a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def offer_to_mode(ours: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give the call to the innermost mode. What that passes on comes back to `ours`, with one mode fewer."""
    types = tuple({type(x): None for x in _subclasses_among(args, kwargs)})
    mode = private.pop_function_mode()  # torch 2.7 cannot trace _pop_mode_temporarily.
    try:
        result = NotImplemented
        if not isinstance(mode, Redirect):
            expects_ours = _expects(type(mode), ours) or (_is_patched(ours) and _holds(mode, ours))
            with Redirect(ours):
                result = mode.__torch_function__(ours if expects_ours else torch_sdpa, types, args, kwargs)
        return ours(*args, **kwargs) if result is NotImplemented else result
    finally:
        private.push_function_mode(mode)


def offer_to_subclasses(ours: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand over a call whose tensors are not plain."""
    tensors = _subclasses_among(args, kwargs)
    if any(_expects(type(x), ours) for x in tensors) and has_torch_function(tensors):
        return handle_torch_function(ours, tensors, *args, **kwargs)
    return torch_sdpa(*args, **kwargs)


def _subclasses_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    arguments = [x for x in (*args, *kwargs.values()) if x is not None]  # torch 2.11 cannot trace hasattr of its type.
    return tuple(x for x in arguments if type(x) not in routing.PLAIN_TYPES and hasattr(type(x), "__torch_function__"))


def _is_patched(ours: _Function) -> bool:
    return torch.nn.functional.scaled_dot_product_attention is ours


def _holds(mode: TorchFunctionMode, ours: _Function) -> bool:
    values = [mode.__dict__[name] for name in _attributes_used_by(type(mode)) if name in mode.__dict__]
    return any(member is ours for value in values for member in _members(value))


@run_while_tracing
def _attributes_used_by(handler: type) -> tuple[str, ...]:
    """torch 2.7 can trace a look-up in an object's __dict__, but no loop over it."""
    methods = [x for parent in handler.__mro__ for x in vars(parent).values() if isinstance(x, FunctionType)]
    return tuple({name: None for method in methods for name in method.__code__.co_names})


def _members(value: object) -> Iterable[object]:
    return value if isinstance(value, (dict, set, frozenset, tuple, list)) else (value,)


def _expects(handler: type, ours: _Function) -> bool:
    return _is_patched(ours) and _mentions_the_patched_name(handler)


@run_while_tracing
def _mentions_the_patched_name(handler: type) -> bool:
    return _first_mention(handler, torch.nn.functional.scaled_dot_product_attention)


@functools.lru_cache
def _first_mention(handler: Any, ours: _Function) -> bool:
    """Whether the handler's code comes to `ours` before it comes to PyTorch's function: it compares before it calls."""
    seen: set[FunctionType] = set()
    for parent in handler.__mro__:  # A handler may call super().
        for value in _mentions(vars(parent).get("__torch_function__"), handler, seen):
            for member in _members(value):
                if member is ours or member is torch_sdpa:
                    return member is ours
    return False


def _mentions(function: Any, handler: type, seen: set[FunctionType]) -> Iterator[object]:
    """Yield what a method reads from its globals, closure and class, in order, and what the functions among that do."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    value: object = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        name = name[-1] if operation.startswith("LOAD_FAST") and isinstance(name, tuple) else name  # Two loads in one.
        if operation == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
        elif operation == "LOAD_DEREF" and name in cells:
            value = _contents(cells[name])
        elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in ("self", "cls"):
            value = handler
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, (ModuleType, type)):
            value = inspect.getattr_static(value, name, None)
            value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and name == torch_sdpa.__name__:
            value = torch.nn.functional.scaled_dot_product_attention  # Of a module that the function itself imports.
        elif operation != "EXTENDED_ARG":
            value = None
        yield value
        if isinstance(value, FunctionType) and _package_of(value) in (_package_of(function), _package_of(handler)):
            yield from _mentions(value, handler, seen)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


def _package_of(thing: object) -> str:
    return str(thing.__module__).partition(".")[0]

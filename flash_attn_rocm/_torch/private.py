"""Every private name of torch that a call may touch. Each is looked up once, and has a stand-in for a torch without it.

A stand-in may cost time, never accuracy: where torch cannot say whether a call is watched, it is taken to be.
"""

import contextlib
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, has_torch_function_unary

missing: list[str] = []  # The names that were not found.


def _find(name: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return stand_in


def _holder_of(name: str, stand_in: object) -> Any:
    """Return what holds a variable, which must be read anew each time."""
    module, _, variable = name.partition(":")
    return SimpleNamespace(**{variable: stand_in}) if _find(name, None) is None else pkgutil.resolve_name(module)


def _always(answer: object) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Absent:
    """A class of which there are no instances."""


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# ---- Who is watching ----

_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _always(1))
_early_dispatch_modes = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch", _always(1))
_python_dispatch = _holder_of("torch.utils._python_dispatch:_is_in_torch_dispatch_mode", True)
_is_jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_transforms = _find("torch._C:_are_functorch_transforms_active", None)
_may_be_transformed = _transforms or _always(True)
is_transformed = _transforms or _always(False)  # Whether torch.func surely is at work.
profiler = _holder_of("torch.autograd.profiler:_is_profiler_enabled", False)
forward_ad = _holder_of("torch.autograd.forward_ad:_current_level", 0)
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _always(True))

_mode_at = _find("torch._C:_get_function_stack_at", _always(None))
_DeviceContext = _find("torch.utils._device:DeviceContext", _Absent)
pop_function_mode = _find("torch._C:_pop_torch_function_stack", None)
push_function_mode = _find("torch._C:_push_on_torch_function_stack", None)
count_function_modes = _find("torch._C:_len_torch_function_stack", lambda: int(has_torch_function_unary(None)))
without_function_modes = _find("torch._C:DisableTorchFunction", contextlib.nullcontext)
can_hide_from_function_modes = without_function_modes is not contextlib.nullcontext
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)


def is_tracing() -> bool:
    """Whether something other than plain eager execution must see each call as one op."""
    return bool(
        is_compiling()
        or _dispatch_modes()
        or (_python_dispatch._is_in_torch_dispatch_mode and _early_dispatch_modes())
        or _may_be_transformed()
        or _is_jit_tracing()
    )


def is_watched() -> bool:
    """Whether a call needs more than its launch."""
    return is_tracing() or profiler._is_profiler_enabled or forward_ad._current_level >= 0


def has_function_modes() -> bool:
    """A default device does not count: it has nothing to say about attention."""
    count = count_function_modes()
    if count == 0 or (count == 1 and type(_mode_at(0)) is _DeviceContext):
        return False
    return torch.compiler.is_dynamo_compiling() or has_torch_function_unary(None)  # Unless they are disabled.


def call_under(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`with mode:`, which the compiler would refuse inside a checkpoint as a side effect, though it leaves none."""
    unchecked = None
    if torch.compiler.is_dynamo_compiling() and pop_function_mode is not None:  # It is slow to import before.
        unchecked = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    if unchecked is None:
        with mode:
            return function(*args, **kwargs)
    unchecked(push_function_mode, mode)
    try:
        return function(*args, **kwargs)
    finally:
        unchecked(pop_function_mode)


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


# ---- Tensors ----

TRACERS_TENSORS = (
    _find("torch._subclasses.fake_tensor:FakeTensor", _Absent),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", _Absent),
)
_WITHOUT_MEMORY = (
    _find("torch:Tensor._is_zerotensor", _always(True)),
    _find("torch._C._functorch:is_legacy_batchedtensor", _always(True)),
    _find("torch:_is_functional_tensor", _always(True)),
)
is_view = _find("torch:Tensor._is_view", _always(True))
assert_when_run = _find("torch:_check", _always(None))


def has_no_memory(tensor: torch.Tensor) -> bool:
    """Such are some zeros, and the batches of a vectorised Jacobian. The dispatcher makes plain tensors of them."""
    is_zero, is_batched, is_functional = _WITHOUT_MEMORY
    return bool(is_zero(tensor) or is_batched(tensor) or is_functional(tensor))


# ---- Autograd. Without these, every call looks for a Function around it. ----

is_forward_ad_enabled = _find("torch._C:_is_fwd_grad_enabled", _always(False))
current_backward_pass = _find("torch._C:_current_graph_task_id", _always(0))
_FunctionBase = _find("torch._C:_FunctionBase", None)


def bare_apply(function: "type[torch.autograd.Function]") -> Callable[..., Any]:
    """Return its `apply` without the 10 microseconds that go to torch.func, for calls that are not watched."""
    apply: Callable[..., Any] = (
        function.apply if _FunctionBase is None else vars(_FunctionBase)["apply"].__get__(None, function)
    )
    return apply


_make_autograd_kernel = _find("torch._library.autograd:make_autograd_impl", None)
_library = torch.library.Library("flash_attn_rocm", "IMPL")


def check_before_autograd(op: Any, check: Callable[..., None]) -> None:
    """Show `check` each call of a custom op. The op's own code sees neither the grad mode nor torch.func's tangents."""
    if _make_autograd_kernel is None:
        return
    record = _make_autograd_kernel(op._opoverload, op)

    def kernel(keys: object, *arguments: Any) -> Any:
        check(*arguments)
        return record(keys, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):  # They take the place of torch's kernel, so no dispatch is added.
        _library.impl(op._opoverload, kernel, key, with_keyset=True)


# ---- GPUs ----

current_stream = _find("torch._C:_cuda_getCurrentRawStream", _public_stream)  # A Stream object costs microseconds.
end_allocating_to_pool = _find("torch._C:_cuda_endAllocateToPool", _always(None))

# ---- SDPA ----

# The first is out of reach of any library's patch.
torch_sdpa = _find("torch._C:_nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention)
choose_sdpa_backend = _find("torch:_fused_sdp_choice", _always(None))  # Taken as the math back end.
is_flash_enabled = _find("torch._C:_get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
is_efficient_enabled = _find("torch._C:_get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled)
is_cudnn_enabled = _find("torch._C:_get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled)
register_for_torchscript = _find("torch.jit._builtins:_register_builtin", _always(None))

# ---- Tensor subclasses of our own. Without all three, none is made. ----

no_torch_function = _find("torch._C:_disabled_torch_function_impl", None)
make_wrapper = _find("torch:Tensor._make_wrapper_subclass", None)
map_only = _find("torch.utils._pytree:tree_map_only", None)
can_make_subclasses = None not in (no_torch_function, make_wrapper, map_only)

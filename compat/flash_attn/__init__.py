"""Hands the name flash_attn to the package of that name inside flash_attn_rocm, which is updated with it."""

import importlib.util
import sys
from importlib.machinery import PathFinder

try:
    from flash_attn_rocm import _compat
except Exception as error:
    if not isinstance(error, ModuleNotFoundError) or error.name != "flash_attn_rocm":
        # Programs that can do without flash_attn catch nothing else.
        raise ImportError(f"flash_attn_rocm, which serves this flash_attn, cannot be imported: {error}") from error
    raise ModuleNotFoundError(
        "this flash_attn is only another name for flash_attn_rocm, which is not installed; install that too, or run "
        '"python -m pip uninstall flash_attn"',
        name=error.name,
    ) from None

spec = PathFinder.find_spec(__name__, _compat.__path__)
if spec is None or spec.loader is None:
    raise ImportError(f"flash_attn is missing from {_compat.__path__[0]}; install flash_attn_rocm again")
module = sys.modules[__name__] = importlib.util.module_from_spec(spec)  # An import returns what it finds here.
module.__path__.extend(__path__)  # FlashAttention-4 installs flash_attn.cute beside this file.
spec.loader.exec_module(module)

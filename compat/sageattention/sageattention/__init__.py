"""Hands the name sageattention to the package of that name inside flash_attn_rocm, which is updated with it."""

import sys

try:
    from flash_attn_rocm._compat import sageattention
except Exception as error:
    # ComfyUI tries this import at every start, and catches nothing else.
    raise ImportError(
        f"this sageattention is only another name for flash_attn_rocm, which cannot be imported ({error}); install "
        'or update that, or run "python -m pip uninstall sageattention"'
    ) from error

sys.modules[__name__] = sageattention  # An import returns what it finds here.
sys.modules[f"{__name__}.core"] = sageattention.core

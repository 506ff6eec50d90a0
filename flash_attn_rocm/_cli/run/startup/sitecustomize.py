"""Installs the hook, then gives way to the sitecustomize that Python would have found."""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036  # A program may start any Python that the machine has.
    __import__("_flash_attn_rocm_hook")

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
ours = sys.modules.pop("sitecustomize")  # Python 2 would clear a module that nothing holds.
__import__("sitecustomize")  # If there is none, the site module expects this very error.

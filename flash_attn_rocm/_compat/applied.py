"""FlashAttention's autograd.Function classes. Programs call their `apply`, and our functions already have gradients."""

from collections.abc import Callable
from typing import Any


def _refuse_subclass(cls: type) -> None:
    raise TypeError(
        f"{cls.__name__} derives from one of flash_attn's Function classes, which here have only `apply`; derive from "
        "torch.autograd.Function instead"
    )


def applied(function: Callable[..., Any]) -> Any:
    return type("Applied", (), {"apply": staticmethod(function), "__init_subclass__": _refuse_subclass})

"""What a program that has put us everywhere, as ComfyUI's node pack does, asks of the integrations."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from flash_attn_rocm import _manifest as manifest

_Result = TypeVar("_Result")

# Why calls stand aside: we are switched off, a user has named another attention, or they are part of a call that was
# handed over and counted already.
SWITCHED_OFF, BY_REQUEST, HANDED_OVER = 1, 2, 3


@dataclasses.dataclass
class Policy:
    can_stand_aside: bool = False  # If not, no call reads `_thread`, and so no compiled graph depends on it.
    is_switched_off: bool = False  # For all threads: autograd recomputes a checkpoint in one of its own.
    races: bool = False  # See race.py.
    int8: bool = False  # The user has asked for 8 bits wherever they are faster.
    avoids_sdpa: bool = False  # The host would not have sent long sequences to SDPA on this device.
    widest_sdpa_head: int = manifest.MAX_EXTENT


class _Thread(threading.local):
    def __init__(self) -> None:
        self.aside = 0


policy, _thread = Policy(), _Thread()


def standing_aside() -> int:
    """Return why this thread's calls are to run as they would without us, or 0."""
    return (_thread.aside or (SWITCHED_OFF if policy.is_switched_off else 0)) if policy.can_stand_aside else 0


def call_aside(why: int, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    if not policy.can_stand_aside:
        return function(*args, **kwargs)
    before, _thread.aside = _thread.aside, why
    try:
        return function(*args, **kwargs)
    finally:
        _thread.aside = before

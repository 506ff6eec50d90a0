"""What the patch_* functions return."""

import threading
from collections.abc import Callable

from flash_attn_rocm._passes import replay

lock = threading.RLock()  # Held while anything is patched or restored.


class Patch:
    """A change that is already in force. `undo()` takes it back, and so does leaving a `with` block."""

    def __init__(self, *undo_steps: Callable[[], object]) -> None:
        self._undo_steps = list(undo_steps)
        replay.note_switch()

    def undo(self) -> None:
        with lock:
            while self._undo_steps:
                self._undo_steps.pop()()
                replay.note_switch()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

"""The launch of a user's call: its check on first use, and the stored winners, which a process reads once a GPU."""

import functools
import logging
import re
from collections.abc import Mapping

import torch

import flash_attn_rocm
from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._machine import build_info, gpus, spelling
from flash_attn_rocm._native import devices
from flash_attn_rocm._native.options import INT8_ALWAYS, INT8_IF_FASTER, NO_INT8
from flash_attn_rocm._native.passes import APPEND, BACKWARD, Choice, MaskFacts, Sizes, Use
from flash_attn_rocm._selection import classes, loop, self_check, store
from flash_attn_rocm._selection.probes import APPEND_HEAD_SIZES, suite_for
from flash_attn_rocm._torch import private

_logger = logging.getLogger("flash_attn_rocm")
_CAUSAL, _CACHE, _MASKS = map(manifest.features, ("causal", "cache", "key_mask row_mask"))
INT8, _SPARSE, _ROW_MASK = map(manifest.features, ("int8", "sparse", "row_mask"))
_ALIGNED_MASK_ROW = 16  # In elements. The 8-bit loop reads other rows slowly, and `tune` times none.


class Tuning:
    def __init__(self, multiprocessors: int, chosen: Mapping[str, store.Choice]) -> None:
        self.multiprocessors = multiprocessors
        self.tilings: dict[str, int] = {}
        self.winners: dict[str, str] = {}
        self.int8: dict[str, bool] = {}
        self.int8_behind_sdpa: set[str] = set()
        self.settled: set[str] = set()  # The classes that have a result for this torch.
        self.routine: set[tuple[Use, int]] = set()  # With their tiling: calls that are checked and ours at any size.
        for name, choice in chosen.items():
            self.adopt(name, choice)

    def adopt(self, name: str, choice: store.Choice) -> None:
        self.routine.clear()
        if choice.tiling:
            self.tilings[name] = choice.tiling
        if choice.int8 is not None:
            self.int8[name] = choice.int8
        if is_current(choice):
            self.settled.add(name)
            if choice.sdpa_ratio and choice.int8_speedup and choice.sdpa_ratio * choice.int8_speedup < 1:
                self.int8_behind_sdpa.add(name)
            if choice.winner:
                self.winners[name] = choice.winner


def is_current(choice: store.Choice) -> bool:
    """Whether what it says of SDPA still holds. Another torch has another SDPA."""
    return choice.torch == str(torch.__version__)


def key_of(index: int) -> store.Key | None:
    """Return None if the build has recorded no kernels for the GPU."""
    gpu = gpus.describe(index)
    digest = build_info.digest(gpu.target)
    return None if digest is None else store.Key(*gpu, f"{flash_attn_rocm.__version__}+{digest}")


@functools.cache
def on_gpu(index: int) -> Tuning:
    key = key_of(index)
    return Tuning(0, {}) if key is None else Tuning(key.multiprocessors, _stored(key))


@functools.cache  # Two cards of one model share a file, and its notice.
def _stored(key: store.Key) -> Mapping[str, store.Choice]:
    path = store.path_for(key)
    try:
        record = None if path is None else store.read(path, key)
    except store.UnusableFileError as error:
        _logger.warning("flash_attn_rocm ignores %s: %s. To tune again, run: %s", path, error, spelling.command("tune"))
        return {}
    return {} if record is None else record.classes


def choose(use: Use, sizes: Sizes, mask: MaskFacts, order: int = -1) -> Choice:
    """The chooser of a user's call; see _C.pyi."""
    kind, index, dtype, head_size, value_head_size, needs, _ = use
    if index < 0:
        return 0, 0, torch.get_num_threads(), False, order
    devices.open_gpu(index)
    tiling, int8 = loop.default_tiling(), INT8_IF_FASTER
    if kind == APPEND:
        (head_size, value_head_size), tiling = APPEND_HEAD_SIZES, 0
    if needs & INT8 and (int8 := _tuned_int8(use, sizes, mask)) == NO_INT8:
        use = (*use[:5], needs := needs & ~INT8, use[6])
    key = (index, dtype, head_size, value_head_size, suite_for(kind, needs), tiling)
    if key not in self_check.settled:
        self_check.guard(*key)
    if kind != APPEND and on_gpu(index).tilings:
        tiling = _winner(use, class_of(use, sizes, mask, kind == BACKWARD)) or tiling
    return tiling, private.current_stream(index), 1, False, order, int8


def _tuned_int8(use: Use, sizes: Sizes, mask: MaskFacts) -> int:
    """A sparse call follows the dense one of its shape, unless that was timed in a loop that it cannot run."""
    index, needs = use[1], use[5]
    timed = on_gpu(index).int8
    if not timed or (needs & _SPARSE and loop.has_own_loops(torch.device("cuda", index))):
        return INT8_IF_FASTER
    wins = timed.get(class_of((*use[:5], needs & ~_SPARSE, use[6]), sizes, mask, False) or "")
    if wins is None or (wins and needs & _ROW_MASK and mask[2] % _ALIGNED_MASK_ROW):
        return INT8_IF_FASTER
    return INT8_ALWAYS if wins else NO_INT8


def class_of(use: Use, sizes: Sizes, mask: MaskFacts, training: bool) -> str | None:
    """Return None unless the call's features leave it the kernel and the grid that `tune` timed."""
    _, index, dtype, head_size, value_head_size, needs, _ = use
    if needs & ~manifest.PATHS["tuned"] or (needs & _CACHE and sizes[3] > 1):
        return None
    strides, multiprocessors = mask[1:] if needs & _MASKS else None, on_gpu(index).multiprocessors
    causal = bool(needs & _CAUSAL)
    return classes.class_of(dtype, head_size, value_head_size, sizes, strides, causal, training, multiprocessors)


def _winner(use: Use, name: str | None) -> int:
    """Return the alternative tiling that won this class, if it passes the check too; otherwise 0."""
    kind, index, dtype, head_size, value_head_size, needs, _ = use
    tuning = on_gpu(index)
    if name is None or not (tiling := tuning.tilings.get(name, 0)):
        return 0
    try:
        self_check.guard(index, dtype, head_size, value_head_size, suite_for(kind, needs), tiling)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # The default has passed its own check, so the call need not fail.
        if tuning.tilings.pop(name, None):
            _logger.warning("flash_attn_rocm ignores the tuned kernel for %s calls: %s", name, in_brief(error))
        return 0
    return tiling


def in_brief(error: Exception) -> str:
    """Return one line of an error. Of a self-check's report, that is the first failure."""
    failure = re.search(r"^ *failed: (.*)", str(error), re.MULTILINE)
    return f"wrong answers in {failure[1]}" if failure else str(error).partition("\n")[0] or type(error).__name__

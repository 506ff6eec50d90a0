"""The stored winners, as calls use them. A process reads them once for each GPU."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch

import flash_attn_rocm
from flash_attn_rocm._machine import build_info, gpus
from flash_attn_rocm._native.options import Extras, Scoring
from flash_attn_rocm._selection import classes, loop, self_check, store

_logger = logging.getLogger("flash_attn_rocm")


class Tuning:
    def __init__(self, multiprocessors: int, chosen: Mapping[str, store.Choice]) -> None:
        self.multiprocessors = multiprocessors
        self.tilings = {name: choice.tiling for name, choice in chosen.items() if choice.tiling}
        self.winners = {name: x.winner for name, x in chosen.items() if x.winner and is_current(x)}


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
        _logger.warning(
            "flash_attn_rocm ignores %s: %s. To tune again, run: python -m flash_attn_rocm tune", path, error
        )
        return {}
    return {} if record is None else record.classes


def tiling_for(
    run: self_check.Pass,
    suite: str,
    index: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: tuple[Any, ...],
    extras: Extras | None,
) -> int:
    """Return the tiling of a user's call, once it has passed `suite` of the check on first use.

    `scoring` has the fields of a Scoring, which takes too long to make for a call that is not tuned.
    """
    default = loop.default_tiling()
    self_check.guard(run, index, q.dtype, q.shape[3], v.shape[3], suite=suite, tiling=default)
    if not on_gpu(index).tilings:
        return default
    return _winner(run, suite, index, q, k, v, Scoring._make(scoring), extras) or default


def _winner(
    run: self_check.Pass,
    suite: str,
    index: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    extras: Extras | None,
) -> int:
    """Return the alternative tiling that won this call's class, if it passes the check too; otherwise 0."""
    if not _was_timed(scoring, extras, q.shape[1]):
        return 0
    tuning = on_gpu(index)
    name = classes.class_of(q, k, v, scoring.attn_mask, scoring.causal, suite == "backward", tuning.multiprocessors)
    if name is None or not (tiling := tuning.tilings.get(name, 0)):
        return 0
    try:
        self_check.guard(run, index, q.dtype, q.shape[3], v.shape[3], suite=suite, tiling=tiling)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # The default has passed its own check, so the call need not fail.
        if tuning.tilings.pop(name, None):
            _logger.warning("flash_attn_rocm ignores the tuned kernel for %s calls: %s", name, in_brief(error))
        return 0
    return tiling


def _was_timed(scoring: Scoring, extras: Extras | None, queries: int) -> bool:
    """Whether the options leave the call the kernel and the grid that it would have without them."""
    if scoring.alibi_slopes is not None or scoring.softcap or scoring.window_left >= 0 or scoring.window_right >= 0:
        return False
    if extras is None:
        return True
    if extras.dropout_p or extras.splits or extras.query_offsets is not None or extras.block_table is not None:
        return False
    return queries == 1 or (extras.key_lengths is None and extras.key_starts is None)


def in_brief(error: Exception) -> str:
    """Return one line of an error. Of a self-check's report, that is the first failure."""
    failure = re.search(r"^ *failed: (.*)", str(error), re.MULTILINE)
    return f"wrong answers in {failure[1]}" if failure else str(error).partition("\n")[0] or type(error).__name__

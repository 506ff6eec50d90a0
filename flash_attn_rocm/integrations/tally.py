"""One line that says what ran on our kernels and what went to PyTorch. It needs no torch."""

import re
from collections import Counter
from collections.abc import Mapping

FALLBACK = "fallback/"  # Before a reason, where fallbacks and kernels are counted in one table.
_MOST_KERNELS_NAMED = 4
# A pass may launch these beside its main kernel. Without them, each forward and each backward pass counts once.
_HELPERS = re.compile(
    r"/(append|survey)_|_(merge|reset|deltas|keys|begin|landmarks|project|split|route|gather|summarise|centres|quantise)_"
)


def describe(kernels: Mapping[str, int], fallbacks: Mapping[str, int]) -> str:
    """The arguments are as kernel_calls() and fallback_calls() return them, or differences or sums of such."""
    by_target: dict[str, Counter[str]] = {}
    for name, calls in _largest_first(kernels):
        target, _, kernel = name.partition("/")
        if not _HELPERS.search(name):
            by_target.setdefault(target, Counter())[kernel] = calls
    ran = [
        f"{_calls(counts.total())} ran on {'the CPU' if target == 'cpu' else target} "
        f"({_listed(counts, _MOST_KERNELS_NAMED)})"
        for target, counts in by_target.items()
    ]
    total = sum(calls for _, calls in _largest_first(fallbacks))
    elsewhere = f"{total} went to PyTorch ({_listed(fallbacks, len(fallbacks))})" if total else "none went to PyTorch"
    return "; ".join([*(ran or ["no attention call ran on our kernels"]), elsewhere])


def _largest_first(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(((name, calls) for name, calls in counts.items() if calls > 0), key=lambda item: (-item[1], item[0]))


def _listed(counts: Mapping[str, int], most: int) -> str:
    items = _largest_first(counts)
    if len(items) > most + 1:
        items[most:] = [(f"{len(items) - most} others", sum(calls for _, calls in items[most:]))]
    return ", ".join(f"{name}: {calls}" for name, calls in items)


def _calls(count: int) -> str:
    return f"{count} attention call{'' if count == 1 else 's'}"

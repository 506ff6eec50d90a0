"""From the candidates' times to a class's result."""

import statistics

import torch

from flash_attn_rocm._selection import store

SDPA, INT8 = -1, -2  # The other candidates are the tilings.
_INT8_MARGIN = 1.05  # An approximation must be worth its error.
_TILING_MARGIN = 1.03  # How far ahead of the default another tiling must be on average.


def decide(
    seconds: dict[int, list[float]], backend: str | None, sdpa_is_faulty: bool, sdpa_margin: float
) -> store.Choice | None:
    """`seconds` has each sound candidate's time on each sample. One that is not positive says nothing."""
    timed = {candidate: times for candidate, times in seconds.items() if all(time > 0 for time in times)}
    if 0 in seconds and 0 not in timed:
        return store.Choice(torch=str(torch.__version__))
    seconds = timed

    def lead(first: int, second: int) -> float:
        return statistics.geometric_mean(b / a for a, b in zip(seconds[first], seconds[second], strict=True))

    def beats(first: int, second: int, margin: float) -> bool:
        never_behind = all(a <= b for a, b in zip(seconds[first], seconds[second], strict=True))
        return never_behind and lead(first, second) >= margin

    tilings = [x for x in seconds if x >= 0 and (x == 0 or 0 not in seconds or beats(x, 0, _TILING_MARGIN))]
    if not tilings:
        return None
    best = min(tilings, key=lambda tiling: statistics.geometric_mean(seconds[tiling]))
    choice = store.Choice(best, round(lead(best, 0), 3) if 0 in seconds else None, torch=str(torch.__version__))
    if INT8 in seconds:
        choice = choice._replace(int8=beats(INT8, best, _INT8_MARGIN), int8_speedup=round(lead(INT8, best), 3))
    if SDPA not in seconds:
        return choice._replace(winner=store.OURS if sdpa_is_faulty else None)
    winner = backend if beats(SDPA, best, sdpa_margin) else store.OURS if beats(best, SDPA, sdpa_margin) else None
    return choice._replace(winner=winner, sdpa_ratio=round(lead(best, SDPA), 3))

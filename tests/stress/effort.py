"""How hard the stress tests try.

They repeat the same examples on every run, and more of them with CI=true. FLASH_ATTN_ROCM_TEST_EFFORT=N draws fresh
ones, N times as many as CI has.
"""

import random

from hypothesis import HealthCheck, Phase, settings
from support.ci import EFFORT, IN_CI, LONG

FIRST_ROUND = random.SystemRandom().randrange(2**40) if LONG else 0


def scaled(count_in_ci):
    return max(1, round(count_in_ci * (EFFORT or (1 if IN_CI else 0.5))))


def examples(count_in_ci):
    """A decorator with hypothesis's settings. Shrinking a failure takes minutes, so only a long run does it."""
    return settings(
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * LONG],
        max_examples=scaled(count_in_ci),
        derandomize=not LONG,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )

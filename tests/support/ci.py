"""How much a run covers.

In CI a test that lacks a tool fails instead of skipping, and the long tiers run. FLASH_ATTN_ROCM_TEST_EFFORT asks for a
long run, with the repeats that CI has no time for.
"""

import os

IN_CI = os.environ.get("CI") == "true"
EFFORT = float(os.environ.get("FLASH_ATTN_ROCM_TEST_EFFORT") or 0)
LONG = EFFORT > 0

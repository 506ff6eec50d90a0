"""In CI a test that lacks a tool fails instead of skipping, and the long tiers run."""

import os

IN_CI = os.environ.get("CI") == "true"

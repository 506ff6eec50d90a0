"""A pytest plugin. It deselects the tests that cannot run here or were not asked for, with one line for each reason."""

import collections
import re

import pytest

from support.ci import IN_CI

# Outside CI these run only when -m matches the pattern. Each marker has its pattern, and the reason to leave it out.
ON_REQUEST = {
    "install": ("install|wine", "real installations take minutes; run pytest -m install"),
    "slow": ("slow", "slow; run pytest -m slow, or set CI=true"),
}
_COUNTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--show-left-out", action="store_true", help="report each test that is left out as a skip")


def _reason(item):
    for mark in item.iter_markers("skipif"):
        if mark.args and not isinstance(mark.args[0], str) and mark.args[0]:
            return mark.kwargs["reason"]
    for marker, (pattern, reason) in ON_REQUEST.items():
        if not IN_CI and item.get_closest_marker(marker) and not re.search(pattern, item.config.option.markexpr):
            return reason
    return None


@pytest.hookimpl(trylast=True)  # After -k and -m, so that only what they selected is counted.
def pytest_collection_modifyitems(config, items):
    reasons = {item: reason for item in items if (reason := _reason(item))}
    if config.option.show_left_out:
        for item, reason in reasons.items():
            item.add_marker(pytest.mark.skip(reason))
        return
    items[:] = [item for item in items if item not in reasons]
    config.hook.pytest_deselected(items=list(reasons))
    config.stash[_COUNTS] = dict(collections.Counter(reasons.values()).most_common())
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = config.stash[_COUNTS]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """With xdist only the workers collect, each of them everything."""
    if counts := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[_COUNTS] = counts


def pytest_terminal_summary(terminalreporter, config):
    if counts := config.stash.get(_COUNTS, None):
        terminalreporter.section("left out")
        for reason, count in counts.items():
            terminalreporter.line(f"{count:6}  {reason}")

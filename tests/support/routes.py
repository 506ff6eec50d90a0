"""What the integrations' tests share."""

import collections
import contextlib
import importlib

import pytest

from flash_attn_rocm import fallback_calls
from support.ci import IN_CI
from support.common import kernels_run


def library(name):
    return importlib.import_module(name) if IN_CI else pytest.importorskip(name)


def ran_backward(ran):
    return any("backward" in name for name in ran)


def parameter_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@contextlib.contextmanager
def routed():
    """Yield two dicts that, after the block, hold its kernel calls and the calls that it handed to PyTorch."""
    before, handed_over = collections.Counter(fallback_calls()), {}
    with kernels_run() as ran:
        yield ran, handed_over
    handed_over.update(collections.Counter(fallback_calls()) - before)

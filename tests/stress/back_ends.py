"""Where the properties are tried: the CPU under each instruction set, and each simulated family."""

import dataclasses
import os
import sys
from unittest import mock

import effort
import pytest
import torch
from hypothesis import strategies as st
from problems import Room
from support import c_api, torch_api
from support.hip_runtime import Mirror

if sys.platform == "linux":
    from simulator import sites
    from simulator.stand_in import SimulatedHip


@dataclasses.dataclass(frozen=True)
class Cpu:
    """Through the public functions."""

    dtype: torch.dtype
    isa: str  # A cap: a machine runs the best that it has, up to this.
    threads: int  # How many the work is cut for.

    room = Room(head_sizes=(1, 1024), length=300, count=4, scores=60_000, any_strides=True)

    def run(self, problem, tensors, options, gradients):
        """Return (out, lse), or for a backward pass (dq, dk, dv)."""
        with (
            mock.patch.dict(os.environ, FLASH_ATTN_ROCM_CPU_ISA=self.isa),
            mock.patch.object(torch, "get_num_threads", return_value=self.threads),
        ):
            if problem.backward:
                return torch_api.gradients(problem.case, tensors, options, *gradients)
            return torch_api.attention(problem.case, tensors, options)


@dataclasses.dataclass(frozen=True)
class Simulated:
    """Through the C API."""

    site: "sites.Site"
    multiprocessors: int = 48
    tiling: int = 0
    order: int = 0  # Seeds that of waves and workgroups.
    gradient_splits: int = 0

    @property
    def dtype(self):
        return c_api.DTYPE_NAMED[self.site.dtype]

    @property
    def room(self):
        least = 1 if self.site in sites.SMALLEST else self.site.size - 15
        return Room(head_sizes=(least, self.site.size), length=150, count=2, scores=6000, any_strides=False)

    def run(self, problem, tensors, options, gradients):
        hip, options = SimulatedHip(), options | {"tiling": self.tiling}
        hip.seed(self.order)
        with hip.open_target(self.site.target, self.multiprocessors) as device:
            if problem.backward:
                return device.gradients(
                    Mirror(hip), tensors, options | {"gradient_splits": self.gradient_splits}, *gradients
                )
            return device.attention(Mirror(hip), tensors, options)


cpus = st.builds(
    Cpu, *map(st.sampled_from, (list(c_api.DTYPE_NAMED.values()), ["avx512", "avx2", "portable"], [1, 2, 7]))
)


def sites_of(target):
    """Only a long run may need code objects that test_simulator.py does not build."""
    return [site for site in (sites.MATRIX + sites.VECTOR if effort.LONG else sites.SMALLEST) if site.target == target]


def simulated(target):
    tilings = [0, 1, 2] if effort.LONG else [0]
    return st.builds(Simulated, *map(st.sampled_from, (sites_of(target), [48, 1, 304], tilings, range(9), [0, 2, 5])))


_TARGETS = dict.fromkeys(site.target for site in sites.SMALLEST) if sys.platform == "linux" else []
on_each_family = pytest.mark.parametrize("target", _TARGETS)

# The CPU, the matrix loops and the vector loops.
_KINDS = {"cpu": Cpu(torch.float16, "avx512", 1)}
_KINDS |= {target: Simulated(sites_of(target)[0]) for target in ("gfx1100", "gfx1030") if target in _TARGETS}
on_each_kind = pytest.mark.parametrize("back_end", _KINDS.values(), ids=_KINDS)

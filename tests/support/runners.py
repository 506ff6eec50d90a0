"""The CPU, a GPU and each simulated kind of loop, for tests of a property that all must have."""

import dataclasses
import sys

import pytest
import torch

from support import torch_api
from support.common import linux_only, needs_gpu
from support.hip_runtime import Mirror

if sys.platform == "linux":
    from simulator.stand_in import SimulatedHip


@dataclasses.dataclass(frozen=True)
class Runner:
    """Takes and returns tensors on the CPU. At head size 64 the simulator has built these code objects anyway."""

    where: str  # A torch device, or a simulated target.
    dtype: torch.dtype

    def __call__(self, case, tensors, options, *result_gradients):
        """Return the output, or with result_gradients (dq, dk, dv)."""
        if self.where.startswith("gfx"):
            hip = SimulatedHip()
            with hip.open_target(self.where) as device:
                if result_gradients:
                    return device.gradients(Mirror(hip), tensors, options, *result_gradients)
                return device.attention(Mirror(hip), tensors, options)[0]

        def moved(x):
            return x.to(self.where) if isinstance(x, torch.Tensor) else x

        arguments = case, [*map(moved, tensors)], {name: moved(x) for name, x in options.items()}
        if result_gradients:
            return [x.cpu() for x in torch_api.gradients(*arguments, *map(moved, result_gradients))]
        return torch_api.attention(*arguments)[0].cpu()


def _param(where, dtype, *marks):
    return pytest.param(Runner(where, dtype), id=f"{where}-{dtype}", marks=marks)


_GPUS = (
    *(_param("cuda", dtype, needs_gpu) for dtype in (torch.bfloat16, torch.float32)),
    _param("gfx1201", torch.bfloat16, linux_only),
    _param("gfx942", torch.bfloat16, linux_only, pytest.mark.slow),
    _param("gfx1030", torch.bfloat16, linux_only, pytest.mark.slow),
)
on_each_gpu = pytest.mark.parametrize("run", _GPUS)
on_each_runner = pytest.mark.parametrize("run", [_param("cpu", torch.bfloat16), *_GPUS])

"""For `run`: `attend` makes a call that we serve and one that we do not. Its arguments are ways to start workers."""

import multiprocessing
import sys

is_torch_early = "torch" in sys.modules

import torch  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402


def attend(_=None):
    for dtype in (torch.float32, torch.float64):
        q = torch.ones(1, 2, 3, 8, dtype=dtype)
        assert torch.allclose(scaled_dot_product_attention(q, q, q), q)


if __name__ == "__main__":
    assert not is_torch_early
    torch.set_num_threads(1)  # After a fork, PyTorch's own attention would wait for OpenMP's threads.
    attend()
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(2) as pool:  # Leaving the block kills the workers.
            pool.map(attend, range(5))

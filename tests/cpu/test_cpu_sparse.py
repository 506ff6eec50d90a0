"""What is particular to sparse attention on the CPU. api/test_sparse.py has the rest."""

import pytest
import torch
from support import torch_api
from support.common import kernels_run
from support.sparse_cases import SparseCase

from flash_attn_rocm import sparse_attn_func

pytestmark = pytest.mark.usefixtures("each_isa")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_results_do_not_depend_on_the_thread_count(dtype, assert_same_for_any_threads):
    case = SparseCase(
        "threads", 555, 1301, heads=6, key_heads=2, structure="none", protected_queries=9, protected_keys=99
    )
    assert_same_for_any_threads(lambda: torch_api.attention(case, *case.inputs(dtype))[0])


@pytest.mark.parametrize(("queries", "kernel"), [(1024, "cpu/sparse"), (64, "cpu/forward")])
def test_only_a_call_that_gains_is_sparse(queries, kernel):
    with kernels_run() as ran:
        sparse_attn_func(*SparseCase("gain", queries, 4096).inputs(torch.float32)[0])
    assert [name.split("_")[0] for name in ran] == [kernel]

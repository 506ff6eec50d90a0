"""Sparse attention on the CPU, on inputs for which the approximation has a known result."""

import pytest
import torch
from support.common import kernels_run
from support.rules import Expected

from flash_attn_rocm import sparse_attn_func
from flash_attn_rocm._functions.attention import attend_checked
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._reference.attention import attention

pytestmark = pytest.mark.usefixtures("each_isa")
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def inputs(queries, keys, heads=1, key_heads=1, size=64, batch=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(batch, *shape, size, generator=generator).to(dtype) for shape in shapes]


def shuffled(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(1))


def sparse(q, k, v, keep, **options):
    """Return the output and the LSE, at any length."""
    with kernels_run() as ran:
        out, lse = attend_checked(q, k, v, Options(keep=keep, always_prepares=1, **options), True)[:2]
    assert [name.split("_")[0] for name in ran] == ["cpu/sparse"]
    return out, lse


def relative_error(out, q, k, v, **options):
    exact = attention(q, k, v, dtype=torch.float64, **options)[0]
    return (out - exact).norm() / exact.norm()


@each_dtype
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 64), (5, 63, 2, 1, 128), (129, 65, 2, 2, 64), (131, 701, 6, 2, 128)], ids=str
)
def test_keeping_everything_is_dense_attention(sizes, dtype):
    q, k, v = inputs(*sizes, batch=2, dtype=dtype)
    k, v = k.transpose(1, 2).contiguous().transpose(1, 2), torch.cat((v, v), -1)[..., : v.shape[-1]]
    Expected(q, k, v, softmax_scale=0.1).check(*sparse(q, k, v, 1.0, softmax_scale=0.1))


@each_dtype
@pytest.mark.parametrize(("clusters", "size"), [(7, 128), (37, 64), (150, 64)])
def test_summaries_of_exact_clusters_give_the_dense_result(clusters, size, dtype):
    q, k, v = inputs(150, clusters, 4, 2, size, dtype=dtype)
    members = shuffled(32 * clusters) // 32
    k, v = k[:, members], v[:, members]
    Expected(q, k, v).check(*sparse(q, k, v, 0.05))


def test_a_summary_has_the_mean_of_its_values():
    q, k, v = inputs(130, 1280)
    k = k[:, shuffled(1280) // 32]
    Expected(q, k, v).check(*sparse(q, k, v, 0.05))


@pytest.mark.parametrize("keys", [2048, 2001])
def test_rows_find_the_keys_that_matter_to_them(keys):
    """There are 4 topics, whose tokens lie scattered. Summaries alone would lose the noise within a topic."""
    q, k, v = inputs(1024, keys)
    topics = torch.zeros(4, 64)
    topics[:, :2] = torch.tensor([[12, 7], [12, -7], [-12, 7], [-12, -7]])
    q[..., :2] = k[..., :2] = 0
    q, k = q + topics[shuffled(1024) % 4, None], k + topics[shuffled(keys) % 4, None]
    assert relative_error(sparse(q, k, v, 0.35)[0], q, k, v) < 0.05
    assert relative_error(sparse(q, k, v, 0.01)[0], q, k, v) > 0.2


@pytest.mark.parametrize("protected", [1, 70, 200])
def test_protected_rows_are_exact(protected):
    q, k, v = inputs(200, 1000, 3, 1)
    marks = shuffled(200) < protected
    out, lse = sparse(q, k, v, 0.1, protected_queries=marks)
    Expected(q[:, marks], k, v).check(out[:, marks], lse[..., marks])
    assert (relative_error(out, q, k, v) > 0.1) == (protected < 200)


@pytest.mark.parametrize("protected", [1, 333, 1000])
def test_protected_keys_are_exact_and_come_on_top_of_the_kept_ones(protected):
    """The other keys are all the same, so their summaries are exact."""
    q, k, v = inputs(140, 1000)
    marks = shuffled(1000) < protected
    k[:, ~marks] = 1
    Expected(q, k, v).check(*sparse(q, k, v, 0.01, protected_keys=marks))


@pytest.mark.parametrize("keep", [0.2, 1.0])
def test_hidden_keys_are_as_if_absent(keep):
    q, k, v = inputs(150, 900, 4, 2, batch=3)
    visible = torch.stack([shuffled(900) < count for count in (777, 0, 1)])
    marks = torch.arange(900) < 40
    k[~visible] = v[~visible] = torch.nan
    mask = visible.T.contiguous().T[:, None, None]
    out, lse = sparse(q, k, v, keep, attn_mask=mask, protected_keys=marks)
    for i in (0, 2):
        alone = sparse(
            q[i, None], k[i, None, visible[i]], v[i, None, visible[i]], keep, protected_keys=marks[visible[i]]
        )
        torch.testing.assert_close((out[i, None], lse[i, None]), alone, rtol=0, atol=0)
    assert (out[1] == 0).all()
    assert lse[1].isposinf().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("spoilt", range(3), ids="qkv".__getitem__)
def test_a_spoilt_head_leaves_the_others_alone(spoilt, value):
    tensors = inputs(300, 700, 2, 2)
    clean = sparse(*tensors, 0.2)[0]
    tensors[spoilt][:, ::7, 0, 3] = value
    assert torch.equal(sparse(*tensors, 0.2)[0][:, :, 1], clean[:, :, 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_results_do_not_depend_on_the_thread_count(dtype, assert_same_for_any_threads):
    tensors = inputs(555, 1301, 6, 2, dtype=dtype)
    options = {"protected_queries": torch.arange(555) < 9, "protected_keys": torch.arange(1301) > 1200}
    assert_same_for_any_threads(lambda: sparse(*tensors, 0.2, **options))


@pytest.mark.parametrize(("queries", "kernel"), [(1024, "cpu/sparse"), (64, "cpu/forward")])
def test_only_a_call_that_gains_is_sparse(queries, kernel):
    with kernels_run() as ran:
        sparse_attn_func(*inputs(queries, 4096))
    assert [name.split("_")[0] for name in ran] == [kernel]

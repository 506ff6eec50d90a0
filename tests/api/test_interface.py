"""flash_attn_func as a PyTorch citizen: signature, memory, tracing and streams."""

import concurrent.futures
import inspect
import math

import numpy as np
import pytest
import torch
from support.cases import Case
from support.common import IS_HOPPER, kernels_run, needs_gpu, on_each_device
from support.rules import Expected
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn_rocm
from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._selection.loop import shared_loop

ALL_OPTIONS = Case(
    "options",
    40,
    90,
    40,
    batch=2,
    heads=4,
    key_heads=2,
    alibi="shared",
    softcap=9.0,
    causal=True,
    mask=("bias", "b1qk"),
    value_head_size=24,
)
PREFILL = Case("prefill", 150, 150, heads=2)
DECODE = Case("decode", 1, 3000, heads=4, key_heads=2)

COMMON = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {COMMON}, *, attn_mask=None, sinks=None, block_mask=None",
    "flash_attn_qkvpacked_func": f"qkv, {COMMON}, *, sinks=None",
    "flash_attn_kvpacked_func": f"q, kv, {COMMON}, *, sinks=None",
    "flash_attn_varlen_func": (
        f"q, k, v, {LENGTHS}, {COMMON}, block_table=None, *, sinks=None, seqused_k=None, out=None"
    ),
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {COMMON}, *, sinks=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {COMMON}, *, sinks=None",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False, *, sinks=None"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_flash_attention_2s(name):
    parameters = inspect.signature(getattr(flash_attn_rocm, name)).parameters.values()
    untyped = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(untyped) == f"({SIGNATURES[name]})"


@on_each_device
def test_a_result_worked_out_by_hand(device):
    """Equal scores average the visible values; with three queries and two keys, the first query sees none."""
    q = torch.zeros(1, 3, 1, 8, dtype=torch.float16, device=device)
    v = torch.tensor([2.0, 6.0], dtype=torch.float16, device=device).view(1, 2, 1, 1).expand(1, 2, 1, 8)
    out, lse, dropout_mask = flash_attn_func(q, q[:, :2], v, causal=True, return_attn_probs=True)
    assert out[0, :, 0, 0].tolist() == [0, 2, 4]
    assert lse[0, 0].tolist() == pytest.approx([math.inf, 0, math.log(2)], abs=1e-6)
    assert dropout_mask.numel() == 0


@on_each_device
def test_an_empty_batch(device):
    q = torch.ones(0, 5, 2, 8, device=device, requires_grad=True)
    out, lse, _ = flash_attn_func(q, q, q, return_attn_probs=True)
    assert (out.shape, lse.shape, torch.autograd.grad(out.sum(), q)[0].shape) == (q.shape, (0, 2, 5), q.shape)

    padding = torch.ones(3, 2, 8, device=device, requires_grad=True)
    offsets = torch.zeros(1, dtype=torch.int32, device=device)
    out, lse, _ = flash_attn_rocm.flash_attn_varlen_func(*[padding] * 3, offsets, offsets, 0, 0, return_attn_probs=True)
    assert lse.eq(math.inf).all()
    torch.testing.assert_close((out, *torch.autograd.grad(out.sum(), padding)), [torch.zeros_like(padding)] * 2)


@on_each_device
def test_every_head_size(device):
    for size in range(1, 257):
        case = Case(f"d{size}", 35, 21, size)
        tensors, _ = case.inputs(torch.bfloat16, device)
        case.check(flash_attn_func(*tensors), None, torch.bfloat16, device)


def test_ordinary_variants_of_the_options():
    tensors, _ = PREFILL.inputs(torch.float16)
    expected = flash_attn_func(*tensors, 0.0, 0.5, True, (9, 0), 4.0)
    for options in (
        (0, np.float32(0.5), 1, [9, 0], 4),
        (np.float64(0), torch.tensor(0.5), np.True_, np.array([9, 2**40]), torch.tensor([4.0])),
        (0.0, 0.5, False, torch.tensor([9, 0]), 4.0),
    ):
        assert torch.equal(flash_attn_func(*tensors, *options), expected)


@on_each_device
def test_slopes_may_have_any_strides(device):
    tensors, options = ALL_OPTIONS.inputs(torch.float16, device)
    slopes = options.pop("alibi_slopes")
    expected = flash_attn_func(*tensors, **options, alibi_slopes=slopes)
    for same in (slopes.repeat_interleave(3)[::3], slopes.expand(2, 4), slopes.repeat(2, 1).T.contiguous().T):
        assert torch.equal(flash_attn_func(*tensors, **options, alibi_slopes=same), expected)


@on_each_device
def test_the_default_device_and_dtype_do_not_matter(device):
    tensors, _ = DECODE.inputs(torch.float16, device)
    expected = flash_attn_func(*tensors)
    with torch.device("meta"), torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert torch.equal(flash_attn_func(*tensors), expected)


@on_each_device
def test_a_nan_stays_in_its_head(device):
    for case in (PREFILL, DECODE):
        (q, k, v), _ = case.inputs(torch.bfloat16, device)
        clean = flash_attn_func(q, k, v)
        k[:, 7, 0, 3] = torch.nan
        out, group = flash_attn_func(q, k, v), q.shape[2] // k.shape[2]
        assert out[:, :, :group].isnan().all()
        assert torch.equal(out[:, :, group:], clean[:, :, group:])


@on_each_device
@pytest.mark.parametrize("layout", ["bhnd", "sliced", "mixed", "broadcast", "odd_unit_strides"])
def test_aligned_views_are_not_copied(device, layout):
    tensors, _ = Case("views", 300, 300, heads=4, layout=layout).inputs(torch.float16, device)
    flash_attn_func(*tensors)  # The self-check copies tensors of its own.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        flash_attn_func(*tensors)
    ops = {event.key for event in profile.key_averages()}
    assert "flash_attn_rocm::forward" in ops
    assert not ops & {"aten::copy_", "aten::clone"}


@on_each_device
@pytest.mark.parametrize(("axis", "stride"), [(0, 2**31 + 8), (1, 2**25 + 2**23), (1, 2**23), (2, 2**31 + 8)])
def test_offsets_beyond_32_bits(device, axis, stride):
    """Only the pages that the views touch are ever committed on the CPU."""
    length = 300 if stride == 2**23 else 70
    tensors, _ = Case("far", length, length, batch=2, heads=2).inputs(torch.float16, device)
    strides = [*tensors[0].stride()]
    strides[axis] = stride
    storage = torch.empty(stride * (tensors[0].shape[axis] - 1) + 2**20, dtype=torch.float16, device=device)
    assert storage.numel() > 2**31
    views = [storage.as_strided(x.shape, strides, i * 2**18).copy_(x) for i, x in enumerate(tensors)]
    Expected(*tensors).check(flash_attn_func(*views))


@on_each_device
def test_threads_share_the_function(device):
    tensors, _ = DECODE.inputs(torch.bfloat16, device)
    with kernels_run() as ran, concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: flash_attn_func(*tensors), range(32)))
    assert set(ran.values()) == {32}
    assert all(torch.equal(result, results[0]) for result in results)
    DECODE.check(results[0], None, torch.bfloat16, device)


@on_each_device
@pytest.mark.parametrize("case", [ALL_OPTIONS, DECODE, Case("odd", 9, 0, 59, layout="bhnd")], ids=str)
def test_opcheck(device, case):
    tensors, options = case.inputs(torch.float16, device)
    biases = {name: options.get(name) for name in ("alibi_slopes", "attn_mask")}
    arguments = (*tensors, False, *Options(0.1, case.causal, softcap=case.softcap, **biases))
    assert set(torch.library.opcheck(torch.ops.flash_attn_rocm.forward, arguments).values()) == {"SUCCESS"}


@on_each_device
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile_without_graph_breaks(device, backend, dynamic):
    def attend(q, k, v, **options):
        return flash_attn_func(q, k, v, **options), flash_attn_func(q, k, v, return_attn_probs=True)[1]

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=backend, dynamic=dynamic)
    for case in (ALL_OPTIONS, Case("window", 33, 70, 59, layout="bhnd", window_size=(5, 2), softmax_scale=0.3)):
        tensors, options = case.inputs(torch.float16, device)
        with kernels_run() as ran:
            results = compiled(*tensors, **options)
        assert sum(ran.values()) == 2
        torch.testing.assert_close(results, attend(*tensors, **options), rtol=0, atol=0)


def test_export():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return flash_attn_func(q, k, v, causal=True)

    tensors, _ = PREFILL.inputs(torch.float16)
    program = torch.export.export(Attention(), tensors)
    assert torch.equal(program.module()(*tensors), Attention()(*tensors))


def test_tensors_without_data_give_shapes():
    with FakeTensorMode():
        fake = torch.empty(2, 4, 9, 40, dtype=torch.float16).transpose(1, 2)
    for q in (fake, torch.empty(2, 9, 4, 40, dtype=torch.float16, device="meta")):
        with kernels_run() as ran:
            out, lse, _ = flash_attn_func(q, q, q, return_attn_probs=True)
        assert (out.shape, out.is_contiguous(), lse.shape, ran) == (q.shape, True, (2, 4, 9), {})


def test_a_dispatch_mode_sees_one_op():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, (tensors, _) = [], PREFILL.inputs(torch.float16)
    with Recorder():
        flash_attn_func(*tensors)
    assert seen == [torch.ops.flash_attn_rocm.forward.default]


@needs_gpu
@pytest.mark.parametrize("case", [ALL_OPTIONS, DECODE, Case("padded", 50, 60, 179)], ids=str)
def test_graph_capture_from_the_first_call(case):
    tensors, options = case.inputs(torch.bfloat16, "cuda")
    static = [torch.zeros_like(x) for x in tensors]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse, _ = flash_attn_func(*static, **options, return_attn_probs=True)
    for target, source in zip(static, tensors, strict=True):
        target.copy_(source)
    graph.replay()
    case.check(out, lse, torch.bfloat16, "cuda")


@needs_gpu
def test_work_is_queued_on_the_current_stream_without_waiting():
    (q, k, v), _ = DECODE.inputs(torch.float16, "cuda")
    expected, late_v, stream = flash_attn_func(q, k, v), torch.zeros_like(v), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        flash_attn_func(q, k, v)  # Fills this stream's memory pool, which may wait.
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        late_v.copy_(v)
        out = flash_attn_func(q, k, late_v)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(out, expected)


@needs_gpu
def test_gpu_memory_beyond_the_output_is_the_lse():
    q = torch.randn(1, 32768, 8, 128, dtype=torch.float16, device="cuda")

    def extra_bytes():
        flash_attn_func(q[:, :1], q[:, :1], q[:, :1])  # The self-check has tensors of its own.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out, lse, _ = flash_attn_func(q, q, q, return_attn_probs=True)
        return torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes

    with shared_loop():
        assert extra_bytes() == 0
    # Hopper's loop shares out its last round: at most two tiles of fp32 for each multiprocessor, whatever the length.
    assert extra_bytes() <= IS_HOPPER * torch.cuda.get_device_properties(0).multi_processor_count * 2 * 128 * 130 * 4

"""Each public function, traced once, serves every size: independent ones, empty ones and ones that come from data."""

import pytest
import torch
from support.common import kernels_run, on_each_device
from torch.export import Dim, export
from torch.nn import functional

import flash_attn_rocm as far
from flash_attn_rocm import bert_padding
from flash_attn_rocm.layers import rotary

# Of (batch, queries, keys). The first is the example, and each relation between two sizes is turned round in another.
ORDINARY = [(3, 5, 7), (2, 9, 4), (6, 6, 6), (5, 2, 3)]
SMALL = [(1, 1, 1), (2, 1, 5), (2, 5, 1), (0, 5, 7), (3, 0, 7), (3, 5, 0), (0, 0, 0)]
AXES = ("batch", "queries", "keys")
Q, KV = ("batch", "queries", 4, 16), ("batch", "keys", 2, 16)
HEAD_MAJOR_Q, HEAD_MAJOR_KV = ("batch", 4, "queries", 16), ("batch", 4, "keys", 16)
ROTARY = rotary.RotaryEmbedding(8)


def offsets(batch, tokens):
    """Divide the tokens among the sequences."""
    steps = torch.arange(batch.shape[0] + 1, dtype=torch.int32, device=batch.device)
    return steps * tokens.shape[0] // steps.max().clamp(min=1)


def longest(offsets):
    return torch.cat((offsets[:1], offsets.diff())).max()


def varlen(function):
    def attend(batch, q, *keys):
        of_q, of_k = offsets(batch, q), offsets(batch, keys[0])
        return function(q, *keys, of_q, of_k, longest(of_q).item(), longest(of_k), causal=True)

    return attend


def varlen_with_dropout(batch, qkv):
    starts = offsets(batch, qkv)
    out, _, signs = far.flash_attn_varlen_qkvpacked_func(
        qkv, starts, longest(starts).item(), 1e-9, return_attn_probs=True
    )
    return out, signs


def pages_of(batch):
    return torch.arange(batch.shape[0] * 2, dtype=torch.int32, device=batch.device).view(batch.shape[0], 2)


def varlen_paged(batch, q, keys, pages):
    of_q, of_k = offsets(batch, q), offsets(batch, keys)
    return far.flash_attn_varlen_func(
        q, pages, pages, of_q, of_k, q.shape[0], keys.shape[0], block_table=pages_of(batch)
    )


def used_keys(batch, q, k):
    of_q, of_k = offsets(batch, q), offsets(batch, k)
    extras = {"seqused_k": of_k.diff() // 2, "out": torch.empty_like(q)}
    return far.flash_attn_varlen_func(q, k, k, of_q, of_k, q.shape[0], k.shape[0], **extras)


def sparse(q, k, mask):
    ranges = [(0, 3), (-2, None), (q.shape[1] - 4, k.shape[1])]
    return far.sparse_attn_func(q, k, k, attn_mask=mask > 0, protected_queries=ranges, protected_keys=ranges)


def rotated(q, cached, table):
    q = rotary.apply_rotary_emb(q, table, -table, seqlen_offsets=cached.shape[0])
    return far.flash_attn_func(q, q, q)


def rotated_varlen(batch, q, table):
    starts = offsets(batch, q)
    most = longest(starts).item()
    q = rotary.apply_rotary_emb(q, table, -table, cu_seqlens=starts, max_seqlen=most)
    return far.flash_attn_varlen_func(q, q, q, starts, starts, most, most)


def rotated_by_a_module(qkv, cached):
    return far.flash_attn_qkvpacked_func(ROTARY(qkv * 1, seqlen_offset=cached.shape[0]))


def append(q, new, cached, cache, table):
    k_cache, v_cache = cache.clone(), -cache
    out = far.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, table, table, cached.shape[0], causal=True)
    return out, k_cache, v_cache


def append_to_pages(q, new, pages):
    k_cache, v_cache, lengths = pages.clone(), -pages, q.new_full(q.shape[:1], 11, dtype=torch.int32)
    out = far.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, cache_seqlens=lengths, block_table=pages_of(q))
    return out, k_cache


def unpad_and_pad(x, scores):
    tokens, indices, starts, most, _ = bert_padding.unpad_input(x, scores.detach() > 0)
    out = far.flash_attn_varlen_func(tokens, tokens, tokens, starts, starts, most, most)
    return bert_padding.pad_input(out, indices, x.shape[0], x.shape[1])


def unpad_concatenated(x, scores):
    return bert_padding.unpad_input_for_concatenated_sequences(x, (scores.detach() > 0).int())[:3]


def sdpa(*arguments, **options):
    return functional.scaled_dot_product_attention(*arguments, **options)


# Each is a function, the axes of its inputs, and whether it has gradients.
PROGRAMS = {
    "func": (lambda q, k, v: far.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)[0], (Q, KV, KV), True),
    "func-options": (
        lambda q, k, mask, slopes: far.flash_attn_func(
            q, k, k, 0.0, None, False, (k.shape[1] - 5, 2), 9.0, slopes.detach(), attn_mask=mask.detach()
        ),
        (Q, KV, ("batch", 1, "queries", "keys"), ("batch", 4)),
        True,
    ),
    "qkvpacked": (far.flash_attn_qkvpacked_func, (("batch", "queries", 3, 2, 16),), True),
    "kvpacked": (far.flash_attn_kvpacked_func, (Q, ("batch", "keys", 2, 2, 16)), True),
    "varlen": (varlen(far.flash_attn_varlen_func), (("batch",), Q[1:], KV[1:], KV[1:]), True),
    "varlen-kvpacked": (varlen(far.flash_attn_varlen_kvpacked_func), (("batch",), Q[1:], ("keys", 2, 2, 16)), True),
    "varlen-qkvpacked": (varlen_with_dropout, (("batch",), ("queries", 3, 2, 16)), True),
    "varlen-paged": (varlen_paged, (("batch",), Q[1:], ("keys",), (12, 16, 2, 16)), False),
    "varlen-used-keys": (used_keys, (("batch",), Q[1:], KV[1:]), True),
    "int8": (lambda q, k: far.int8_attn_func(q, k, k, causal=True), (Q, KV), False),
    "sparse": (sparse, (Q, KV, ("batch", 1, 1, "keys")), False),
    "rotary": (rotated, (Q, ("keys",), (20, 4)), True),
    "rotary-varlen": (rotated_varlen, (("batch",), Q[1:], (20, 4)), True),
    "rotary-module": (rotated_by_a_module, (("batch", "queries", 3, 2, 16), ("keys",)), True),
    "cache": (lambda q, cache: far.flash_attn_with_kvcache(q, cache, cache), (Q, (6, "keys", 2, 16)), False),
    "append": (append, (Q, ("batch", "queries", 2, 16), ("keys",), (6, 20, 2, 16), (20, 4)), False),
    "append-paged": (append_to_pages, (Q, KV, (12, 16, 2, 16)), False),
    "unpad": (unpad_and_pad, (Q, Q[:2]), True),
    "unpad-concatenated": (unpad_concatenated, (Q, Q[:2]), True),
    "sdpa": (sdpa, (HEAD_MAJOR_Q, HEAD_MAJOR_KV, HEAD_MAJOR_KV), True),
    "sdpa-causal": (
        lambda q, k: sdpa(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), is_causal=True, enable_gqa=True),
        (Q, KV),
        True,
    ),
    "sdpa-masked": (
        lambda q, k, mask: sdpa(q, k, k, mask > 0),
        (HEAD_MAJOR_Q, (1, 1, "keys", 16), ("batch", 1, "queries", "keys")),
        True,
    ),
    "sdpa-3d": (lambda q, k: sdpa(q, k, k, is_causal=True), (("batch", "queries", 16), ("batch", "keys", 16)), True),
    "sdpa-5d": (lambda q, k: sdpa(q, k, k), ((2, *HEAD_MAJOR_Q), HEAD_MAJOR_KV), True),
    "sdpa-5d-shared-keys": (lambda q, k: sdpa(q, k, k), ((2, *HEAD_MAJOR_Q), ("keys", 16)), True),
}
each_program = pytest.mark.parametrize("name", PROGRAMS)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


@pytest.fixture(autouse=True)
def _compiler():
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True),
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        yield


def inputs_of(name, sizes, device, with_gradients=False):
    torch.manual_seed(0)
    size_of = dict(zip(AXES, sizes, strict=True))
    shapes = [[size_of.get(axis, axis) for axis in axes] for axes in PROGRAMS[name][1]]
    return [torch.randn(shape).to(device).requires_grad_(with_gradients and PROGRAMS[name][2]) for shape in shapes]


def results_of(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    if not results[0].requires_grad:
        return results
    wanted = [x for x in inputs if x.requires_grad]
    return *results, *torch.autograd.grad(results[0].sin().sum(), wanted, materialize_grads=True)


def check(traced, eager, inputs, sizes):
    """The eager SDPA is PyTorch's own."""
    with far.patch_sdpa(), kernels_run() as ran:
        results = results_of(traced, inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results_of(eager, inputs)
    torch.testing.assert_close(results, expected, rtol=0, atol=5e-5, msg=lambda text: f"{sizes}: {text}")
    return ran


@on_each_device
@each_program
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_exported_program_serves_all_sizes(device, name, strict):
    function, axes_of_inputs, _ = PROGRAMS[name]
    is_bounded = torch.__version__ < "2.8" and name.startswith("rotary")  # Its `[:]` rules out a size of 2**63 - 1.
    dims = {axis: Dim(axis, min=0, max=2**62 if is_bounded else None) for axis in AXES}
    dynamic = [{i: dims[axis] for i, axis in enumerate(axes) if axis in dims} for axes in axes_of_inputs]
    with far.patch_sdpa():
        example = inputs_of(name, ORDINARY[0], device)
        module = export(Module(function), (example,), dynamic_shapes=(dynamic,), strict=strict).module()
    for sizes in ORDINARY + SMALL:
        ran = check(lambda *inputs: module(list(inputs)), function, inputs_of(name, sizes, device), sizes)
        assert ran or 0 in sizes or name.startswith("unpad")


@on_each_device
@each_program
@pytest.mark.slow
def test_one_compilation_serves_all_sizes_above_one(device, name):
    """The compiler itself sets 0 and 1 apart."""
    function = PROGRAMS[name][0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([*ORDINARY, (0, 5, 7), (3, 0, 7), (3, 5, 0)]):
        with torch._dynamo.config.patch(error_on_recompile=0 < index < len(ORDINARY)):
            check(compiled, function, inputs_of(name, sizes, device, with_gradients=True), sizes)


@on_each_device
@each_program
@pytest.mark.parametrize("tracer", [pytest.param("compile", marks=pytest.mark.slow), "export"])
def test_sizes_may_come_from_data(device, name, tracer):
    function, axes_of_inputs, _ = PROGRAMS[name]

    def select_and_run(flags, *inputs):
        kept = {axis: flags[i].nonzero()[:, 0] for i, axis in enumerate(AXES)}
        selected = []
        for x, axes in zip(inputs, axes_of_inputs, strict=True):
            for i, axis in enumerate(axes):
                x = x.index_select(i, kept[axis]) if axis in AXES else x  # noqa: PLW2901
            selected.append(x)
        return function(*selected)

    def flags_for(sizes):
        return (torch.arange(9) < torch.tensor(sizes)[:, None]).to(device)

    inputs = inputs_of(name, (9, 9, 9), device, with_gradients=tracer == "compile")
    if tracer == "compile":
        traced = torch.compile(select_and_run, fullgraph=True, backend="aot_eager")
    else:
        with far.patch_sdpa():
            module = export(Module(select_and_run), ([flags_for(ORDINARY[0]), *inputs],), strict=False).module()
        traced = lambda *inputs: module(list(inputs))  # noqa: E731
    for sizes in ORDINARY + SMALL:
        check(traced, select_and_run, [flags_for(sizes), *inputs], sizes)


@pytest.mark.parametrize("function", [far.flash_attn_func, far.flash_attn_with_kvcache])
def test_the_head_sizes_and_the_numbers_of_heads_may_be_dynamic_too(function):
    def inputs(heads, key_heads, size, value_size):
        shapes = (2, 5, heads, size), (2, 7, key_heads, size), (2, 7, key_heads, value_size)
        return [torch.randn(shape) for shape in shapes]

    heads, key_heads, size, value_size = map(Dim, ("heads", "key_heads", "size", "value_size"))
    dynamic = [{2: heads, 3: size}, {2: key_heads, 3: size}, {2: key_heads, 3: value_size}]
    module = export(Module(function), (inputs(6, 3, 16, 24),), dynamic_shapes=(dynamic,), strict=False).module()
    other = inputs(4, 4, 41, 8)
    assert torch.equal(module(other), function(*other))


def test_so_may_those_of_sdpa_on_the_cpu():
    dynamic = [{1: Dim("heads"), 3: Dim("size")}]
    with far.patch_sdpa():
        attend = Module(lambda x: sdpa(x, x, x))
        module = export(attend, ([torch.randn(2, 3, 5, 16)],), dynamic_shapes=(dynamic,), strict=False).module()
    assert check(lambda x: module([x]), attend.function, [torch.randn(2, 4, 5, 41)], "other heads")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize("name", ["func", "kvpacked", "cache"])
def test_torch_jit_trace_whose_sizes_are_tensors(name):
    function = PROGRAMS[name][0]
    traced = torch.jit.trace(function, inputs_of(name, ORDINARY[0], "cpu"))
    assert check(traced, function, inputs_of(name, ORDINARY[1], "cpu"), ORDINARY[1])


@on_each_device
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"table": (19, 4)}, "rotary_cos .* 19 rows.*20 positions"),
        ({"lengths": (0,)}, "key_lengths .* is 0, and must be 2"),
        ({"lengths": (3,)}, "key_lengths .* is 3, and must be 2"),
    ],
)
def test_what_tracing_left_open_is_checked_when_the_program_runs(device, change, pattern):
    def step(q, cache, table, lengths):
        return far.flash_attn_with_kvcache(q, cache.clone(), cache.clone(), q, q, table, table, lengths.int())

    shapes = {"q": (2, 1, 2, 16), "cache": (2, 20, 2, 16), "table": (30, 4), "lengths": (2,)}
    good, bad = ([torch.ones(shape, device=device) for shape in x.values()] for x in (shapes, shapes | change))
    dynamic = [None, None, {0: Dim("positions")}, {0: Dim("lengths", min=0)}]
    module = export(Module(step), (good,), dynamic_shapes=(dynamic,), strict=False).module()
    assert torch.equal(module(good), step(*good))
    with pytest.raises(RuntimeError, match=pattern):
        module(bad)


def test_heads_that_do_not_broadcast_are_not_taken_for_groups():
    compiled = torch.compile(far.scaled_dot_product_attention, dynamic=True, backend="eager")
    q, k = torch.ones(3, 4, 5, 8), torch.ones(3, 2, 7, 8)
    with pytest.raises(RuntimeError):
        compiled(q, k, k)


def test_an_exported_program_refuses_a_mask_that_has_come_to_require_a_gradient():
    q, mask = torch.ones(1, 5, 2, 8), torch.zeros(5, 5)
    module = export(Module(lambda q, mask: far.flash_attn_func(q, q, q, attn_mask=mask)), ([q, mask],)).module()
    with pytest.raises(NotImplementedError, match="attn_mask requires a gradient"):
        module([q, mask.requires_grad_()])

"""Bad input raises an ordinary exception that says what was wrong. Nothing runs, and the next call works."""

import functools
import math

import pytest
import torch
from support.common import kernels_run, needs_gpu, on_each_device

import flash_attn_rocm
from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._native import passes
from flash_attn_rocm._native.extension import RefusedError, native
from flash_attn_rocm._native.options import NewTokens, Options
from flash_attn_rocm.bert_padding import unpad_input


def ones(*shape, dtype=torch.float16, **options):
    return torch.ones(shape, dtype=dtype, **options)


def valid_arguments():
    return {"q": ones(2, 5, 4, 8), "k": ones(2, 7, 2, 8), "v": ones(2, 7, 2, 8)}


# The arguments to replace, the exception, and a pattern for "name ... what it was ... what is allowed".
BAD = [
    (lambda: {"q": [[1.0]]}, TypeError, r"q is a list.*torch.Tensor"),
    (lambda: {"v": None}, TypeError, r"v is a NoneType.*torch.Tensor"),
    (lambda: {"q": ones(5, 4, 8)}, ValueError, r"q has shape \(5, 4, 8\).*4 dimensions"),
    (lambda: {"k": ones(2, 7, 2, 8).to_sparse()}, TypeError, r"k is a torch.sparse_coo.*dense"),
    (lambda: {"q": ones(2, 5, 4, 8, dtype=torch.float64)}, TypeError, r"q has dtype torch.float64.*float16 or"),
    (lambda: {"v": ones(2, 7, 2, 8, dtype=torch.bfloat16)}, TypeError, r"v has dtype torch.bfloat16.*torch.float16"),
    (lambda: {"k": ones(2, 7, 2, 8, device="meta")}, ValueError, r"k is on meta.*q's device"),
    (lambda: {"q": ones(0, 5, 4, 8)}, ValueError, r"k has shape \(2, 7, 2, 8\).*batch size, 0"),
    (lambda: {"q": ones(2, 5, 0, 8)}, ValueError, r"q has shape \(2, 5, 0, 8\).*heads must be at least 1"),
    (lambda: {"q": ones(2, 5, 4, 1025)}, ValueError, r"q has head size 1025.*1 to 1024"),
    (lambda: {"q": ones(2, 5, 4, 0)}, ValueError, r"q has head size 0.*1 to 1024"),
    (lambda: {"v": ones(2, 7, 2, 1025)}, ValueError, r"v has head size 1025.*1 to 1024"),
    (lambda: {"k": ones(1, 7, 2, 8)}, ValueError, r"k has shape \(1, 7, 2, 8\).*batch size, 2"),
    (lambda: {"k": ones(2, 7, 2, 16)}, ValueError, r"k has shape \(2, 7, 2, 16\).*head size, 8"),
    (lambda: {"v": ones(2, 6, 2, 8)}, ValueError, r"v has shape \(2, 6, 2, 8\).*\(2, 7, 2\)"),
    (lambda: dict.fromkeys("kv", ones(2, 7, 3, 8)), ValueError, r"k and v have 3 heads.*divide q's 4"),
    (lambda: dict.fromkeys("kv", ones(2, 7, 0, 8)), ValueError, r"k and v have 0 heads.*divide q's 4"),
    (lambda: {"dropout_p": 1.0}, ValueError, r"dropout_p is 1.0.*from 0 to 0.9999"),
    (lambda: {"dropout_p": -0.1}, ValueError, r"dropout_p is -0.1.*from 0"),
    (lambda: {"dropout_p": None}, TypeError, r"dropout_p is None.*number"),
    (lambda: {"v": ones(2, 7, 2, 264, requires_grad=True)}, NotImplementedError, r"v has head size 264.*up to 256"),
    (lambda: {"softmax_scale": math.nan}, ValueError, r"softmax_scale is nan.*finite"),
    (lambda: {"softmax_scale": 1e39}, ValueError, r"softmax_scale is 1e\+39.*finite"),
    (lambda: {"softmax_scale": "0.5"}, TypeError, r"softmax_scale is '0.5'.*number"),
    (lambda: {"softcap": -1.0}, ValueError, r"softcap is -1.0.*from 0"),
    (lambda: {"window_size": 5}, TypeError, r"window_size is 5.*two integers"),
    (lambda: {"window_size": (1.5, 2)}, TypeError, r"window_size is \(1.5, 2\).*two integers"),
    (lambda: {"window_size": (2**63, 0)}, ValueError, r"window_size is \(9223\d+, 0\).*up to 2\*\*63 - 1"),
    (lambda: {"alibi_slopes": ones(4)}, TypeError, r"alibi_slopes has dtype torch.float16.*float32"),
    (lambda: {"alibi_slopes": ones(2, dtype=torch.float32)}, ValueError, r"alibi_slopes has shape \(2,\).*\(2, 4\)"),
    (lambda: {"alibi_slopes": torch.ones(4, device="meta")}, ValueError, r"alibi_slopes is on meta.*q's device"),
    (lambda: {"attn_mask": ones(5, 7, dtype=torch.int64)}, TypeError, r"attn_mask has dtype torch.int64.*torch.bool"),
    (lambda: {"attn_mask": ones(2, 5, 7)}, ValueError, r"attn_mask has shape \(2, 5, 7\).*\(2, 4, 5, 7\)"),
    (lambda: {"attn_mask": ones(1, 2, 4, 5, 7)}, ValueError, r"attn_mask has shape \(1, 2, 4, 5, 7\).*broadcast"),
    (lambda: {"attn_mask": ones(7, device="meta")}, ValueError, r"attn_mask is on meta.*q's device"),
    (lambda: {"attn_mask": ones(7, requires_grad=True)}, NotImplementedError, r"attn_mask requires a gradient"),
    (lambda: {"alibi_slopes": torch.ones(4, requires_grad=True)}, NotImplementedError, r"alibi_slopes requires a grad"),
]


def assert_refused(error, pattern, **replacements):
    with kernels_run() as ran, pytest.raises(error, match=pattern):
        flash_attn_func(**(valid_arguments() | replacements))
    assert not ran
    assert torch.equal(flash_attn_func(**valid_arguments()), ones(2, 5, 4, 8))


@on_each_device
@pytest.mark.parametrize(("replacements", "error", "pattern"), BAD, ids=[pattern[:32] for *_, pattern in BAD])
def test_bad_argument(device, replacements, error, pattern):
    with torch.device(device):
        assert_refused(error, pattern, **replacements())


@needs_gpu
def test_tensors_on_two_devices():
    with torch.device("cuda"):
        assert_refused(ValueError, r"v is on cpu.*cuda:0", v=ones(2, 7, 2, 8, device="cpu"))


def test_parameters_are_accepted_where_no_gradient_is_recorded():
    arguments = {name: torch.nn.Parameter(tensor) for name, tensor in valid_arguments().items()}
    with torch.no_grad():
        assert torch.equal(flash_attn_func(**arguments), ones(2, 5, 4, 8))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_forward_mode_gradients_are_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level():
        scale = torch.autograd.forward_ad.make_dual(torch.tensor(0.3), torch.tensor(1.0))
        assert_refused(NotImplementedError, r"softmax_scale has a forward-mode gradient", softmax_scale=scale)
        dual = torch.autograd.forward_ad.make_dual(ones(2, 5, 4, 8), ones(2, 5, 4, 8))
        assert_refused(NotImplementedError, r"q has a forward-mode gradient", q=dual)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def valid_arguments_of(function):
    lengths = {"cu_seqlens_q": int32(0, 2, 5), "cu_seqlens_k": int32(0, 4, 7), "max_seqlen_q": 3, "max_seqlen_k": 4}
    caches = {"k_cache": ones(2, 16, 2, 8), "v_cache": ones(2, 16, 2, 8), "cache_seqlens": int32(3, 9)}
    return {
        "qkvpacked_func": {"qkv": ones(2, 5, 3, 4, 8)},
        "kvpacked_func": {"q": ones(2, 5, 4, 8), "kv": ones(2, 7, 2, 2, 8)},
        "varlen_func": {"q": ones(5, 4, 8), "k": ones(7, 2, 8), "v": ones(7, 2, 8), **lengths},
        "varlen_qkvpacked_func": {"qkv": ones(5, 3, 4, 8), "cu_seqlens": int32(0, 2, 5), "max_seqlen": 3},
        "varlen_kvpacked_func": {"q": ones(5, 4, 8), "kv": ones(7, 2, 2, 8), **lengths},
        "with_kvcache": {"q": ones(2, 1, 4, 8), **caches, "k": 0 * ones(2, 1, 2, 8), "v": 0 * ones(2, 1, 2, 8)},
    }[function]


def pages(names, page_size=16, channels=8, **options):
    caches = {name: ones(2, page_size, 2, channels, **options) for name in names}
    return caches | {"block_table": int32([0], [1])}


def rotary(*shape, **options):
    return dict.fromkeys(("rotary_cos", "rotary_sin"), ones(*shape, **options))


CACHES = ("k_cache", "v_cache")
BAD_ELSEWHERE = {
    "qkvpacked_func": [
        (lambda: {"qkv": ones(2, 5, 2, 4, 8)}, ValueError, r"qkv has shape \(2, 5, 2, 4, 8\).*tokens, 3, heads"),
        (lambda: {"qkv": ones(2, 5, 3, 4, 264, requires_grad=True)}, NotImplementedError, r"head size 264.*up to 256"),
    ],
    "kvpacked_func": [
        (lambda: {"kv": None}, TypeError, r"kv is a NoneType.*torch.Tensor"),
        (lambda: {"kv": ones(2, 7, 2, 3, 8)}, ValueError, r"k and v have 3 heads.*divide q's 4"),
    ],
    "varlen_qkvpacked_func": [
        (lambda: {"qkv": ones(1, 5, 3, 4, 8)}, ValueError, r"qkv has shape.*total_tokens, 3, heads"),
        (lambda: {"cu_seqlens": [0, 2, 5]}, TypeError, r"cu_seqlens is a list.*torch.Tensor"),
        (lambda: {"max_seqlen": None}, TypeError, r"max_seqlen is None.*integer"),
    ],
    "varlen_kvpacked_func": [(lambda: {"kv": ones(7, 3, 2, 8)}, ValueError, r"kv has shape.*total_tokens, 2, heads")],
    "varlen_func": [
        (lambda: {"q": ones(1, 5, 4, 8)}, ValueError, r"q has shape \(1, 5, 4, 8\).*3 dimensions"),
        (lambda: {"v": ones(6, 2, 8)}, ValueError, r"v has shape \(6, 2, 8\).*\(7, 2\)"),
        (lambda: {"cu_seqlens_q": torch.tensor([0, 2, 5])}, TypeError, r"cu_seqlens_q has dtype torch.int64.*int32"),
        (lambda: {"cu_seqlens_q": int32()}, ValueError, r"cu_seqlens_q has shape \(0,\).*batch \+ 1"),
        (lambda: {"cu_seqlens_k": int32(0, 7)}, ValueError, r"cu_seqlens_k has shape \(2,\).*\(3,\)"),
        (lambda: {"cu_seqlens_k": int32(0, 4, 7).to("meta")}, ValueError, r"cu_seqlens_k is on meta.*q's device"),
        (lambda: {"max_seqlen_q": -1}, ValueError, r"max_seqlen_q is -1.*from 0"),
        (lambda: {"max_seqlen_k": 4.0}, TypeError, r"max_seqlen_k is 4.0.*integer"),
        (lambda: {"alibi_slopes": torch.ones(1, 4)}, ValueError, r"alibi_slopes has shape \(1, 4\).*\(2, 4\)"),
        (lambda: {"block_table": int32([0], [1])}, ValueError, r"k has shape \(7, 2, 8\).*pages, page_size"),
        (lambda: pages("kv") | {"dropout_p": 0.1}, NotImplementedError, r"dropout_p is 0.1.*block_table"),
        (lambda: pages("kv", requires_grad=True), NotImplementedError, r"k requires a gradient.*paged cache"),
    ],
    "with_kvcache": [
        (lambda: {"q": ones(2, 1, 4, 8, requires_grad=True)}, NotImplementedError, r"q requires a gradient.*no_grad"),
        (lambda: {"v": ones(2, 1, 2, 8, requires_grad=True)}, NotImplementedError, r"v requires a gradient.*no backw"),
        (lambda: {"v_cache": ones(2, 15, 2, 8)}, ValueError, r"v_cache has shape \(2, 15, 2, 8\).*\(2, 16, 2\)"),
        (lambda: dict.fromkeys(CACHES, ones(1, 16, 2, 8)), ValueError, r"have 1 entries.*at least 2"),
        (lambda: {"k_cache": ones(2, 16, 8, 2).mT}, ValueError, r"k_cache has strides.*last must be 1"),
        (lambda: {"v_cache": ones(16, 2, 8).expand(2, -1, -1, -1)}, ValueError, r"v_cache has strides.*expanded"),
        (lambda: {"v": None}, ValueError, r"v is None.*together"),
        (lambda: dict.fromkeys("kv", ones(2, 1, 4, 8)), ValueError, r"k has shape \(2, 1, 4, 8\).*\(2, 8\)"),
        (lambda: dict.fromkeys("kv", ones(2, 17, 2, 8)), ValueError, r"k has shape \(2, 17, 2, 8\).*at most 16"),
        (lambda: {"cache_seqlens": None}, ValueError, r"cache_seqlens is None.*where they go"),
        (lambda: {"cache_seqlens": 16}, ValueError, r"cache_seqlens is 16.*from 0 to 15"),
        (lambda: {"cache_seqlens": int32(3)}, ValueError, r"cache_seqlens has shape \(1,\).*\(2,\)"),
        (lambda: {"cache_batch_idx": torch.arange(2)}, TypeError, r"cache_batch_idx has dtype torch.int64.*int32"),
        (lambda: {"num_splits": -1}, ValueError, r"num_splits is -1.*from 0"),
        (lambda: {"softmax_scale": math.inf}, ValueError, r"softmax_scale is inf.*finite"),
        (lambda: {"softcap": 1e-40}, ValueError, r"softcap is 1e-40.*softmax_scale / softcap"),
        (lambda: pages(CACHES, 24), ValueError, r"2 pages of 24 tokens.*multiple of 16"),
        (lambda: pages(CACHES) | pages(["v_cache"], 16, 264), ValueError, r"head size 264.*most is 256"),
        (lambda: {"block_table": int32([0])}, ValueError, r"block_table has shape \(1, 1\).*\(2, at least"),
        (lambda: pages(CACHES) | {"cache_leftpad": int32(0, 0)}, ValueError, r"cache_leftpad is given.*block_table"),
        (lambda: {"rotary_cos": ones(16, 4)}, ValueError, r"rotary_sin is None.*together"),
        (lambda: rotary(16, 4) | {"k": None, "v": None}, ValueError, r"k and v are None.*rotary_cos"),
        (lambda: rotary(15, 4), ValueError, r"rotary_cos has shape \(15, 4\).*16 positions"),
        (lambda: rotary(16, 5), ValueError, r"rotary_cos has shape \(16, 5\).*1 to 4 columns"),
        (lambda: rotary(16, 4, dtype=torch.float32), TypeError, r"rotary_cos has dtype torch.float32.*float16"),
        (lambda: rotary(16, 4) | {"rotary_sin": ones(16, 2)}, ValueError, r"rotary_sin has shape \(16, 2\)"),
    ],
}


@on_each_device
@pytest.mark.parametrize(
    ("name", "replacements", "error", "pattern"),
    [pytest.param(name, *row, id=f"{name}-{row[2][:32]}") for name, rows in BAD_ELSEWHERE.items() for row in rows],
)
def test_bad_argument_of_the_other_functions(device, name, replacements, error, pattern):
    function = getattr(flash_attn_rocm, f"flash_attn_{name}")
    with torch.device(device):
        arguments = valid_arguments_of(name) | replacements()
        with kernels_run() as ran, pytest.raises(error, match=pattern):
            function(**arguments)
        assert not ran
        assert all(arguments[cache].eq(1).all() for cache in CACHES if cache in arguments)
        assert function(**valid_arguments_of(name)).isfinite().all()


each_function = pytest.mark.parametrize("name", ["func", *BAD_ELSEWHERE])


def call(name, **options):
    torch.manual_seed(0)
    arguments = valid_arguments() if name == "func" else valid_arguments_of(name)
    for value in arguments.values():
        if torch.is_tensor(value) and value.is_floating_point():
            value.normal_()
    return getattr(flash_attn_rocm, f"flash_attn_{name}")(**arguments, **options)


@each_function
@pytest.mark.parametrize("value", [0.0, 0.25])
def test_a_number_that_requires_a_gradient_is_refused_while_gradients_are_recorded(name, value):
    for option in ("softmax_scale", "softcap", *["dropout_p"] * (name != "with_kvcache")):
        learned = {option: torch.nn.Parameter(torch.tensor(value))}
        with pytest.raises(NotImplementedError, match=f"{option} requires a gradient"):
            call(name, **learned)
        with torch.no_grad():
            assert torch.equal(call(name, **learned), call(name, **{option: value}))


def test_so_are_slopes_tables_caches_and_the_masks_of_unpadding():
    learned = functools.partial(ones, requires_grad=True)
    for name in BAD_ELSEWHERE:
        with pytest.raises(NotImplementedError, match="alibi_slopes requires a gradient"):
            call(name, alibi_slopes=learned(4, dtype=torch.float32))
    arguments = valid_arguments_of("with_kvcache") | rotary(16, 4)
    for name in ("k_cache", "v_cache", "k", "rotary_cos", "rotary_sin"):
        with pytest.raises(NotImplementedError, match=f"{name} requires a gradient"):
            flash_attn_rocm.flash_attn_with_kvcache(**arguments | {name: learned(*arguments[name].shape)})
    with pytest.raises(NotImplementedError, match="attention_mask requires a gradient"):
        unpad_input(ones(2, 5, 8), learned(2, 5))


@each_function
@pytest.mark.parametrize("side", [-2, -(2**31) - 5, -(2**70)])
def test_a_negative_side_of_a_window_is_no_mistake_but_unlimited(name, side):
    assert not torch.equal(call(name, window_size=(0, -1)), call(name))
    assert torch.equal(call(name, window_size=(side, side)), call(name))
    assert torch.equal(call(name, window_size=(0, side)), call(name, window_size=(0, -1)))
    assert torch.equal(call(name, window_size=(side, 0)), call(name, causal=True))


VARLEN = {"q": ones(1, 5, 4, 8), "k": ones(1, 7, 2, 8), "v": ones(1, 7, 2, 8), "query_offsets": int32(0, 2, 5)}


def call_the_marshaller(which, **changes):
    """With checks of its own only. Every argument is sound but for the changes."""
    given = valid_arguments() | dict.fromkeys(("out", "out_gradient", "q_gradient"), ones(2, 5, 4, 8))
    given |= dict.fromkeys(("k_gradient", "v_gradient"), ones(2, 7, 2, 8)) | {"lse": torch.ones(2, 4, 5)}
    given |= dict.fromkeys(("new_k", "new_v"), ones(2, 1, 2, 8)) | {"rotary_interleaved": False}
    given |= ({"key_lengths": int32(1, 2)} if which == "append" else {}) | changes

    def some(names):
        return tuple(map(given.get, names.split() if isinstance(names, str) else names))

    rest = {
        "forward": [0],
        "backward": [
            *(0, some("out lse out_remainder lse_remainder"), *some("out_gradient lse_gradient")),
            some("q_gradient k_gradient v_gradient"),
        ],
        "append": [some(NewTokens._fields)],
    }
    options = Options(**{name: given[name] for name in Options._fields if name in given})
    return getattr(native, which)(*some("q k v"), options, passes.uncounted(), *rest[which])


@pytest.mark.parametrize(
    ("which", "name", "tensor", "others"),
    [
        ("forward", "v", ones(2, 6, 2, 8), {}),
        ("forward", "k", ones(1, 7, 2, 8), {"v": ones(1, 7, 2, 8)}),
        ("forward", "k", ones(3, 7, 2, 8), {"v": ones(3, 7, 2, 8)}),
        ("forward", "q", ones(2, 5, 4, 16)[..., ::2], {}),
        ("forward", "alibi_slopes", torch.ones(1, 4), {}),
        ("forward", "attn_mask", torch.ones(2, 4, 5, 6), {}),
        ("forward", "attn_mask", torch.ones(1, 2, 4, 5, 7), {}),
        ("forward", "attn_mask", torch.ones(7, device="meta")[:0], {}),
        ("forward", "dropout_seed", int32(1, 2), {}),
        ("forward", "query_offsets", int32(0, 2, 5), {}),
        ("forward", "key_offsets", int32(0, 7), VARLEN),
        ("forward", "alibi_slopes", torch.ones(1, 4), VARLEN),
        ("forward", "key_lengths", int32(1), {}),
        ("forward", "key_lengths", int32(1)[:0], {}),
        ("forward", "block_table", int32([0]), {}),
        ("forward", "block_table", int32([0], [0])[:, :0], {}),
        ("backward", "out", ones(2, 4, 4, 8), {}),
        ("backward", "out", ones(2, 5, 4, 16)[..., ::2], {}),
        ("backward", "lse", torch.ones(2, 5, 4).mT, {}),
        ("backward", "lse_remainder", torch.ones(2, 4, 4), {}),
        ("backward", "out_remainder", ones(2, 4, 4, 8), {}),
        ("backward", "out_gradient", ones(2, 5, 4, 7), {}),
        ("backward", "k_gradient", ones(2, 5, 2, 8), {}),
        ("backward", "lse_gradient", ones(2, 4, 5), {}),
        ("append", "new_v", ones(2, 2, 2, 8), {}),
        ("append", "rotary_sin", ones(6, 4), {"rotary_cos": ones(7, 4)}),
        ("append", "rotary_cos", ones(6, 4), {"rotary_sin": ones(6, 4)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_marshaller_is_memory_safe(which, name, tensor, others):
    call_the_marshaller(which)
    with pytest.raises(RefusedError, match=f"{name} has the wrong shape"):
        call_the_marshaller(which, **others | {name: tensor})


@pytest.mark.parametrize(
    ("which", "name"), [("forward", "k"), ("backward", "out"), ("backward", "lse"), ("append", "new_v")]
)
def test_the_marshaller_lets_nothing_be_left_out(which, name):
    with pytest.raises(RefusedError, match=f"^{name} "):
        call_the_marshaller(which, **{name: None})

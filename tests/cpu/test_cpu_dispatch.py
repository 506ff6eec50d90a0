"""How the CPU back end chooses its instruction set and shares work between threads."""

import pytest
import torch
from support.cases import Case
from support.common import kernels_run
from support.typed import AS_TYPED

from flash_attn_rocm import flash_attn_func

VARIABLE = "FLASH_ATTN_ROCM_CPU_ISA"
ISAS = ["portable", "avx2", "avx512"]


def inputs(queries, keys, heads, key_heads, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(1, *shape, 72, generator=generator).to(dtype) for shape in shapes]


def kernel_for(queries):
    with kernels_run() as ran:
        flash_attn_func(*inputs(queries, 8, 1, 1))
    (name,) = ran
    return name


@pytest.fixture
def best_isa(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    return kernel_for(1).split("_")[1]


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_default_is_at_least_what_torch_detects(best_isa):
    detected = torch.backends.cpu.get_cpu_capability().lower()
    assert ISAS.index(best_isa) >= (ISAS.index(detected) if detected in ISAS else 0)


@pytest.mark.parametrize("value", [*ISAS, " AVX2 ", "Portable\n", "", " "])
def test_the_variable_caps_the_instruction_set(value, best_isa, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    isa = min(value.strip().lower() or best_isa, best_isa, key=ISAS.index)
    assert kernel_for(1) == f"cpu/decode_{isa}_bf16"
    assert kernel_for(64) == f"cpu/forward_{isa}_bf16"


@pytest.mark.parametrize("form", AS_TYPED)
def test_the_variable_is_read_however_it_was_typed(form, best_isa, monkeypatch):
    for value, isa in (("Portable", "portable"), ("", best_isa)):
        monkeypatch.setenv(VARIABLE, form.format(value))
        assert kernel_for(1) == f"cpu/decode_{isa}_bf16"


@pytest.mark.parametrize("value", ["avx", "avx22", "avx2 portable", "avx2\u00e9", "\u2014avx2"])
def test_an_unknown_value_is_refused_and_the_next_call_works(value, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    message = f'{VARIABLE} is "{value}"; it must be avx512, avx2 or portable'
    with kernels_run() as ran, pytest.raises(RuntimeError, match=message):
        flash_attn_func(*inputs(1, 8, 1, 1))
    assert not ran
    monkeypatch.delenv(VARIABLE)
    assert kernel_for(1).startswith("cpu/")


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("sizes", "window"),
    [
        pytest.param((333, 401, 3, 1), (150, 7), id="row-blocks"),
        pytest.param((5, 2000, 8, 1), (-1, 0), id="split-keys"),
        pytest.param((1, 1700, 14, 7), (1500, 0), id="decode-head-blocks"),
    ],
)
def test_results_do_not_depend_on_the_thread_count(sizes, window, dtype, isa, monkeypatch):
    monkeypatch.setenv(VARIABLE, isa)
    tensors, results = inputs(*sizes, dtype), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(flash_attn_func(*tensors, window_size=window, return_attn_probs=True)[:2])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("axes", ["k", "h1k", "qk"])
@pytest.mark.parametrize(("queries", "keys"), [(333, 401), (2, 1700)])
def test_masked_results_do_not_depend_on_the_thread_count(queries, keys, axes, isa, monkeypatch):
    monkeypatch.setenv(VARIABLE, isa)
    sizes = {"heads": 6, "key_heads": 2, "value_head_size": 136}
    case = Case("threads", queries, keys, **sizes, causal=True, mask=("bias_padding", axes))
    (tensors, options), results = case.inputs(torch.bfloat16), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(flash_attn_func(*tensors, **options, return_attn_probs=True)[:2])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("shared_by_rows", [True, False])
def test_a_nan_in_a_hidden_key_stays_hidden(queries, shared_by_rows):
    q, k, v = inputs(queries, 50, 1, 1)
    mask = (torch.arange(50) != 7).repeat(1 if shared_by_rows else queries, 1)
    clean = flash_attn_func(q, k, v, attn_mask=mask)
    k[:, 7] = torch.nan
    assert torch.equal(flash_attn_func(q, k, v, attn_mask=mask), clean)


def test_the_callers_floating_point_mode_survives():
    denormal = 5e-324
    flash_attn_func(*inputs(1, 2000, 1, 1))
    assert (denormal * 2).hex() == "0x0.0000000000002p-1022"

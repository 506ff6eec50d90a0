import pytest
import torch


@pytest.fixture(params=["portable", "avx2", "avx512"])
def each_isa(request, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_ROCM_CPU_ISA", request.param)


@pytest.fixture
def assert_same_for_any_threads():
    def check(compute):
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(compute())
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)

    before = torch.get_num_threads()
    yield check
    torch.set_num_threads(before)

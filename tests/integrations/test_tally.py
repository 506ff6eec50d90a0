import pytest

from flash_attn_rocm.integrations.tally import describe


@pytest.mark.parametrize(
    ("kernels", "fallbacks", "line"),
    [
        ({}, {}, "no attention call ran on our kernels; none went to PyTorch"),
        ({"cpu/a": 0}, {"dtype": 0}, "no attention call ran on our kernels; none went to PyTorch"),
        ({"cpu/a": 1}, {}, "1 attention call ran on the CPU (a: 1); none went to PyTorch"),
        (
            {"cpu/a": 2, "gfx1100/a": 60, "gfx1100/b": 1140},
            {"dtype": 1, "head size": 2},
            "1200 attention calls ran on gfx1100 (b: 1140, a: 60); 2 attention calls ran on the CPU (a: 2); "
            "3 went to PyTorch (head size: 2, dtype: 1)",
        ),
        (
            {f"gfx1030/k{n}": n for n in range(1, 8)},
            {},
            "28 attention calls ran on gfx1030 (k7: 7, k6: 6, k5: 5, k4: 4, 3 others: 6); none went to PyTorch",
        ),
    ],
)
def test_line(kernels, fallbacks, line):
    assert describe(kernels, fallbacks) == line

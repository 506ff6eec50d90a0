"""Properties of the backward pass that need altered inputs, for every tier.

Each takes a case, a dtype and `differentiate(tensors, options, out_gradient)`, which returns (dq, dk, dv).
"""

import torch
from cases import MOST_OFFSET_ERROR, Case
from reference import ExpectedGradients

SPOILT = (
    Case("spoilt", 70, 90, 32, heads=2),
    Case("spoilt-general", 70, 90, 32, heads=2, softcap=9.0, alibi="shared"),
)
HIDING = (
    Case("hidden-by-a-mask", 40, 300, 32, data="offset", mask=("bool_padding", "k")),
    Case("hidden-by-a-window", 40, 300, 32, data="offset", window_size=(200, 0)),
)


def check_that_nan_reaches_dv(case, dtype, device, differentiate):
    """A row with a NaN score has no finite probability, so all of its head's dV is NaN, as in PyTorch."""
    out_gradient, _ = case.result_gradients(dtype, device)
    clean = differentiate(*case.inputs(dtype, device), out_gradient)
    for which in (0, 1):
        tensors, options = case.inputs(dtype, device)
        tensors[which][0, 5, 1, 3] = torch.nan
        gradients = differentiate(tensors, options, out_gradient)
        assert gradients[2][:, :, 1].isnan().all()
        assert gradients[0][0, 5, 1].isnan().all()
        assert all(torch.equal(ours[:, :, 0], other[:, :, 0]) for ours, other in zip(gradients, clean, strict=True))


def check_that_hidden_keys_do_not_spoil_dq(case, dtype, device, differentiate):
    """The keys' centre is taken from all of them, the hidden ones too."""
    (q, k, v), options = case.inputs(dtype, device)
    k[:, :50] *= -1000
    out_gradient, _ = case.result_gradients(dtype, device)
    exact = ExpectedGradients(q, k, v, out_gradient, **options).exact[0]
    dq = differentiate((q, k, v), options, out_gradient)[0]
    assert (dq - exact).norm() <= MOST_OFFSET_ERROR * exact.norm()


PROPERTIES = (
    *((check_that_nan_reaches_dv, case) for case in SPOILT),
    *((check_that_hidden_keys_do_not_spoil_dq, case) for case in HIDING),
)

"""The accuracy rules that every tier applies."""

import torch

from flash_attn_rocm._reference.attention import attention


def _longest_row(x):
    return x.double().nan_to_num().norm(dim=-1).max().item() if x.numel() else 0.0


def _scale_size(q, options):
    scale = options.get("softmax_scale")
    return q.shape[-1] ** -0.5 if scale is None else abs(scale)


class Expected:
    """The fp64 result for one set of inputs, and the errors that plain PyTorch makes on them."""

    def __init__(self, q, k, v, function=attention, **options):
        self.dtype = q.dtype
        self.out, self.lse = function(q.double(), k.double(), v.double(), **options)
        plain, _ = function(q, k, v, **options)
        # Where plain PyTorch overflows it sets no bound, and correct rounding does.
        self.plain = torch.where(plain.isfinite(), plain, self.out.to(self.dtype))
        # fp32 scores are off by a few ulp of the largest sum that goes into one, and so is the LSE.
        self.score_size = _longest_row(q) * _longest_row(k) * _scale_size(q, options)

    def check(self, out, lse=None):
        assert out.shape == self.out.shape
        assert out.dtype == self.dtype
        if lse is not None:
            self._check_lse(lse.to(self.lse.device))
        if out.numel() == 0:
            return
        out = out.to(self.out.device).double()
        assert out.isfinite().all(), f"{(~out.isfinite()).sum()} of {out.numel()} outputs are not finite"
        assert (out[self.lse.isinf().transpose(1, 2)] == 0).all(), "a row with no keys is not zero"
        self._check_values(out)

    def _check_values(self, out):
        if self.dtype == torch.float32:
            self._check_fp32(out)
        else:
            self._check_flash_attention_rule(out)
            self._check_rows(out)

    def _check_lse(self, lse):
        assert lse.dtype == torch.float32
        tolerance = 2e-5 + 1e-6 * self.score_size
        torch.testing.assert_close(lse.double(), self.lse, rtol=1e-6, atol=tolerance)

    def _check_fp32(self, out):
        """2e-5 on unit-scale data; larger data may cost what it costs plain PyTorch, by FlashAttention's rule."""
        error = (out - self.out).abs().max()
        unit_scale = self.score_size < 64 and self.out.abs().max() < 8
        limit = 2e-5 if unit_scale else 2 * (self.plain - self.out).abs().max() + 2e-5 * max(1, self.out.abs().max())
        assert error <= limit, f"error {error:.3g} above {limit:.3g}"

    def _check_flash_attention_rule(self, out):
        rounded = self.out.to(self.dtype).double()
        error, plain_error = ((x - rounded).abs().max() for x in (out, self.plain))
        assert error <= 2 * plain_error + 1e-5, f"error {error:.3g}, plain PyTorch's {plain_error:.3g}"

    def _check_rows(self, out):
        size = self.out.norm(dim=-1).clamp_min(torch.finfo(self.dtype).tiny)
        worst, plain_worst = (((x - self.out).norm(dim=-1) / size).max() for x in (out, self.plain))
        assert worst <= 4 * plain_worst + 1e-7, f"worst row {worst:.3g}, plain PyTorch's {plain_worst:.3g}"

    def bias_in_ulp(self, out):
        """The mean signed error, in units in the last place of the output."""
        ulp = torch.finfo(self.dtype).eps * self.out.abs().log2().floor().exp2()
        return ((out.to(self.out.device).double() - self.out) / ulp).mean().item()


class ExpectedOfBytes(Expected):
    """The same for 8-bit attention, which may have `most_error` in relative L2 norm."""

    def __init__(self, q, k, v, most_error, **options):
        super().__init__(q, k, v, **options)
        self.most_error = most_error

    def _check_lse(self, lse):
        assert torch.equal(lse.isinf(), self.lse.isinf())
        error = ((lse - self.lse) / (1 + 0.1 * self.lse.abs())).nan_to_num(0, 0, 0)
        assert not lse.isnan().any()
        assert error.square().mean().sqrt() <= 2 * self.most_error, f"the LSE is off by up to {error.abs().max():.3g}"

    def _check_values(self, out):
        """A small row is held to the size of the others."""
        errors, sizes = (out - self.out).norm(dim=-1), self.out.norm(dim=-1)
        assert errors.norm() <= self.most_error * sizes.norm(), f"error {errors.norm() / sizes.norm():.2%}"
        limits = 10 * self.most_error * sizes.clamp_min(sizes.mean())
        assert (errors <= limits).all(), f"a row has {(errors / limits).max():.1f} times its limit"


class ExpectedGradients:
    """The fp64 gradients of q, k and v, and the errors that plain PyTorch makes on them."""

    def __init__(self, q, k, v, out_gradient, lse_gradient=None, function=attention, **options):
        def differentiate(dtype):
            leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
            sinks = {"sinks": options["sinks"].detach().requires_grad_()} if "sinks" in options else {}
            out, lse = function(*leaves, **options | sinks)
            results, seeds = [out], [out_gradient.to(dtype).reshape(out.shape)]
            if lse_gradient is not None:
                results, seeds = [out, lse], [*seeds, lse_gradient.to(lse.dtype).reshape(lse.shape)]
            dq, dk, dv, *of_sinks = torch.autograd.grad(results, [*leaves, *sinks.values()], seeds)
            return out.detach(), (dq, dk, dv), of_sinks, lse.detach()

        self.dtype, (out, self.exact, self.of_sinks, lse) = q.dtype, differentiate(torch.float64)
        if self.of_sinks:  # Each row adds -P delta, and delta is a sum of terms that each have a rounding error.
            products = (out * out_gradient.reshape(out.shape)).nan_to_num().norm(dim=-1).transpose(1, 2)
            self.sink_terms = ((options["sinks"][:, None] - lse).exp() * products).norm(dim=(0, 2))
        # A row of dq is a difference of terms of this size, and any flash algorithm takes one from the rounded output.
        terms = (out.reshape(out_gradient.shape) * out_gradient).norm(dim=-1)
        self.least_row_sizes = (terms * _longest_row(k) * _scale_size(q, options), 0, 0)
        pairs = zip(differentiate(q.dtype)[1], self.exact, strict=True)
        self.plain = [torch.where(plain.isfinite(), plain, exact.to(q.dtype)) for plain, exact in pairs]

    def check(self, gradients):
        gradients, of_sinks = gradients[:3], gradients[3:]
        for gradient, exact in zip(of_sinks, self.of_sinks, strict=True):
            limit = 4 * torch.finfo(self.dtype).eps * self.sink_terms + 2e-5 * max(1, exact.abs().max())
            assert gradient.dtype == torch.float32
            assert ((gradient.to(exact.device) - exact).abs() <= limit).all(), f"sinks: {gradient}, not {exact}"
        parts = zip(("dq", "dk", "dv"), gradients, self.exact, self.plain, self.least_row_sizes, strict=True)
        for name, gradient, exact, plain, least_row_size in parts:
            assert (gradient.shape, gradient.dtype) == (exact.shape, self.dtype), name
            if exact.numel():
                self._check_one(name, gradient.to(exact.device).double(), exact, plain.double(), least_row_size)

    def _check_one(self, name, gradient, exact, plain, least_row_size):
        assert gradient.isfinite().all(), f"{(~gradient.isfinite()).sum()} of {exact.numel()} of {name} are not finite"
        # FlashAttention's rule. fp32 gets the room that it has in the forward pass.
        rounded = exact.to(self.dtype).double()
        error, plain_error = ((x - rounded).abs().max() for x in (gradient, plain))
        room = 2e-5 * max(1, exact.abs().max()) if self.dtype == torch.float32 else 1e-5
        assert error <= 3 * plain_error + room, f"{name}: error {error:.3g}, plain PyTorch's {plain_error:.3g}"
        if self.dtype == torch.float32:
            return
        # That rule would miss a small row. A row in which large terms cancel is held to the size of the others.
        size = exact.norm(dim=-1)
        size = size.clamp_min(size.mean() / 2 + 1e-2).clamp_min(least_row_size)
        worst, plain_worst = (((x - exact).norm(dim=-1) / size).max() for x in (gradient, plain))
        limit = 4 * plain_worst + 4 * torch.finfo(self.dtype).eps
        assert worst <= limit, f"{name}: worst row {worst:.3g}, plain PyTorch's {plain_worst:.3g}"

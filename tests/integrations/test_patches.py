"""patch_sdpa and patch_diffusers among function modes, subclasses, other patches and checkpoints."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from support.common import at_once, kernels_run, on_each_device
from support.routes import routed
from test_sdpa import draw, torch_sdpa
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint

from flash_attn_rocm import flash_attn_func, patch_diffusers, patch_sdpa, scaled_dot_product_attention
from flash_attn_rocm.flash_attn_interface import _flash_attn_backward, _flash_attn_forward


class Attention(torch.nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.dropout_p = dropout_p

    def forward(self, x, mask=None):
        return functional.scaled_dot_product_attention(x, x, x, mask, dropout_p=self.dropout_p, scale=0.3)


PATCHES = {"sdpa": lambda _: patch_sdpa(), "diffusers": patch_diffusers}
each_patch = pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)


def is_patched(model):
    with kernels_run() as ran:
        model(torch.ones(1, 1, 2, 8))
    return bool(ran)


# ---- Function modes and subclasses ----


def with_more_keys(func, args, kwargs):
    """It depends on which arguments came by name, and changes both the inputs and the result."""
    q, k, v, mask = args
    with contextlib.nullcontext() if type(q) is torch.Tensor else torch._C.DisableTorchFunctionSubclass():
        return func(q, torch.cat((k, k.cos()), 2), torch.cat((v, v.sin()), 2), mask, **kwargs) * kwargs["scale"]


class LooksTheNameUp(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            return with_more_keys(torch_sdpa, args, kwargs)
        return func(*args, **(kwargs or {}))


class TookItOnImport(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch_sdpa:
            return with_more_keys(functional.scaled_dot_product_attention, args, kwargs)
        return func(*args, **(kwargs or {}))


class Recognises(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return with_more_keys(func, args, kwargs) if self.is_sdpa(func) else func(*args, **(kwargs or {}))


class TakesItWhenMade(Recognises):
    def __init__(self):
        self.function = functional.scaled_dot_product_attention

    def is_sdpa(self, func):
        return func is self.function


class AsksAMethod(Recognises):
    def is_sdpa(self, func):
        return func in (functional.linear, functional.scaled_dot_product_attention)


class ReadsTheName(Recognises):
    def is_sdpa(self, func):
        return getattr(func, "__name__", None) == "scaled_dot_product_attention"


def closes_over_a_table():
    table = {functional.scaled_dot_product_attention: True}
    return type("ClosesOverATable", (Recognises,), {"is_sdpa": lambda _, func: func in table})()


class FillsATableWhenMade(Recognises):
    def __init__(self):
        self.table = {functional.scaled_dot_product_attention: True}

    def is_sdpa(self, func):
        return func in self.table


class ImportsItEachTime(Recognises):
    def is_sdpa(self, func):
        from torch.nn.functional import scaled_dot_product_attention

        return func is scaled_dot_product_attention


class LeavesItToItsParent(LooksTheNameUp):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


MODES = [
    *(LooksTheNameUp, TookItOnImport, TakesItWhenMade, AsksAMethod, ReadsTheName, closes_over_a_table),
    *(FillsATableWhenMade, ImportsItEachTime, LeavesItToItsParent),
]


def under(modes, function, *inputs):
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode())
        return function(*inputs)


@on_each_device
@each_patch
@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids=lambda x: "-".join(y.__name__ for y in x))
def test_each_mode_sees_the_call_once_and_our_kernel_runs_beneath(device, patch, modes):
    model, (x,) = Attention(), draw((1, 2, 5, 8), device=device)
    expected = under(modes, model, x)
    assert not torch.allclose(expected, model(x))
    with patch(model), routed() as (ran, handed_over):
        result = under(modes, model, x)
    assert (sum(calls for name, calls in ran.items() if "_merge_" not in name), handed_over) == (1, {})
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_sees_the_call_under_both_patches_and_under_none(mode):
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    expected = under([mode], model, x)
    with kernels_run() as ran:
        with patch_sdpa(), patch_diffusers(model):
            torch.testing.assert_close(under([mode], model, x), expected)
        direct = functools.partial(scaled_dot_product_attention, scale=0.3)
        torch.testing.assert_close(under([mode], direct, x, x, x, None), expected)
    assert sum(ran.values()) == 2


@each_patch
@pytest.mark.parametrize("mode", [LooksTheNameUp, TookItOnImport, TakesItWhenMade, FillsATableWhenMade])
def test_a_mode_sees_the_call_in_compiled_code(patch, mode):
    torch.compiler.reset()
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    expected = under([mode], model, x)
    with patch(model), kernels_run() as ran:
        result = under([mode], torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    assert sum(ran.values()) == 1
    torch.testing.assert_close(result, expected)


def test_a_default_device_does_not_stop_a_checkpoint_from_compiling():
    torch.compiler.reset()
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with patch_sdpa(), torch.device("cpu"), kernels_run() as ran:
        result = compiled(x.requires_grad_())
    assert ran
    torch.testing.assert_close(result, model(x))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this compiler lets no function mode begin in a checkpoint")
@pytest.mark.parametrize("also", [contextlib.nullcontext, patch_sdpa])
def test_a_patched_model_compiles_whole_with_its_checkpoints(also):
    def results(function):
        out = function(x.requires_grad_())
        return out, torch.autograd.grad(out.sin().sum(), x)

    def checkpointed(x):
        return checkpoint(model, checkpoint(model, x, use_reentrant=False), use_reentrant=False)

    torch.compiler.reset()
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    with patch_diffusers(model), also(), kernels_run() as ran:
        result = results(torch.compile(checkpointed, fullgraph=True, backend="aot_eager"))
    assert sum(ran.values()) == 6
    assert not is_patched(model)
    torch.testing.assert_close(result, results(checkpointed))


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_replica_for_data_parallel_runs_its_own_weights(is_a_copy):
    class WeightedAttention(Attention):
        def forward(self, x):
            return super().forward(x) * self.weight

    model, (x,) = WeightedAttention(), draw((1, 2, 5, 8))
    model.weight = torch.nn.Parameter(torch.tensor(1.0))
    before = set(vars(model))
    with patch_diffusers(model), kernels_run() as ran:
        replica = (copy.deepcopy(model) if is_a_copy else model)._replicate_for_data_parallel()
        replica.weight = torch.tensor(3.0)  # As torch.nn.parallel.replicate gives it that device's.
        result = replica(x)
    assert ran
    torch.testing.assert_close(result, 3 * model(x))
    assert set(vars(model)) == before


def test_a_patched_attention_module_can_be_exported_by_itself():
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    with patch_diffusers(model):
        exported = torch.export.export(model, (x,), strict=False).module()
    with kernels_run() as ran:
        torch.testing.assert_close(exported(x), model(x))
    assert ran


def test_a_mode_sees_nothing_of_our_insides_and_may_decline_or_be_disabled():
    class Declines(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return NotImplemented

    seen, model, (x,) = [], Attention(), draw((1, 2, 5, 8))
    with patch_sdpa(), Declines():
        declined = model(x)
        with torch._C.DisableTorchFunction():
            unseen = model(x)
    assert seen == [torch_sdpa]
    torch.testing.assert_close([declined, unseen], [model(x)] * 2)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_made_of_modes_records_the_op(pre_dispatch):
    model, (x, y) = Attention(), draw(*[(1, 2, 5, 8)] * 2)
    with patch_sdpa():
        graph = make_fx(model, pre_dispatch=pre_dispatch)(x)
    assert "flash_attn_rocm.forward.default" in graph.code
    torch.testing.assert_close(graph(y), model(y))


@each_patch
@pytest.mark.parametrize("looks_the_name_up", [False, True])
def test_a_subclass_sees_the_call(patch, looks_the_name_up):
    def compares_with_the_name(cls, func, types, args=(), kwargs=None):
        assert func is functional.scaled_dot_product_attention
        return with_more_keys(func, args, kwargs)

    def compares_with_pytorchs(cls, func, types, args=(), kwargs=None):
        assert func is torch_sdpa
        return with_more_keys(func, args, kwargs)

    handler = classmethod(compares_with_the_name if looks_the_name_up else compares_with_pytorchs)
    model, (x,) = Attention(), draw((1, 2, 5, 8))
    expected = under([ReadsTheName], model, x)
    x = x.as_subclass(type("Subclass", (torch.Tensor,), {"__torch_function__": handler}))
    with patch(model):
        torch.testing.assert_close(model(x), expected)


# ---- Several patches ----


@each_patch
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_patches_end_in_any_order(patch, order):
    model = Attention()
    patches, states = [patch(model) for _ in order], []
    for index in order:
        patches[index].undo()
        patches[index].undo()
        states.append(is_patched(model))
    assert states == [True, True, False]
    assert (functional.scaled_dot_product_attention, "forward" in vars(model)) == (torch_sdpa, False)


@each_patch
def test_threads_patch_and_undo_at_once(patch):
    def run(_):
        for _ in range(200):
            with patch(model):
                assert functional.scaled_dot_product_attention is not torch_sdpa or "forward" in vars(model)

    model = Attention()
    at_once(run, range(4))
    assert not is_patched(model)


def test_another_librarys_patch_is_neither_dropped_nor_brought_back(monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", torch_sdpa)
    first = patch_sdpa()
    functional.scaled_dot_product_attention = theirs = mock.Mock()
    second = patch_sdpa()
    first.undo()
    assert functional.scaled_dot_product_attention is scaled_dot_product_attention
    second.undo()
    assert functional.scaled_dot_product_attention is theirs

    with patch_sdpa():
        functional.scaled_dot_product_attention = torch_sdpa  # Theirs ends.
    assert functional.scaled_dot_product_attention is torch_sdpa


def test_a_model_can_be_patched_again_after_a_hook_has_outlived_the_patch():
    model = Attention()
    with patch_diffusers(model):
        kept = model.forward
        model.forward = functools.partial(kept)  # A hook wraps it.
    model.forward = kept  # The hook is removed.
    assert not is_patched(model)
    with patch_diffusers(model):
        assert is_patched(model)
    assert "forward" not in vars(model)


@each_patch
def test_compiled_code_follows_the_patch(patch):
    torch.compiler.reset()
    model = Attention()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with patch(model):
        assert is_patched(compiled)
    assert not is_patched(compiled)


# ---- Checkpoints ----


class Replay(torch.autograd.Function):
    """Another library's checkpoint."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        torch.manual_seed(1)
        return function(x)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, gradient):
        torch.manual_seed(1)
        return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, gradient)


reentrant = functools.partial(checkpoint, use_reentrant=True)
not_reentrant = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "not-reentrant": not_reentrant,
    "nested": lambda model, x: reentrant(lambda x: reentrant(model, x * 1), x),
    "reentrant-inside": lambda model, x: not_reentrant(lambda x: reentrant(model, x * 1), x),
    "reentrant-outside": lambda model, x: reentrant(lambda x: not_reentrant(model, x * 1), x),
    "compiled": lambda model, x: reentrant(torch.compile(model, backend="aot_eager"), x),
    "another-librarys": Replay.apply,
}


def gradient_of(run, model, device, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    torch.compiler.reset()
    (x,) = draw((1, 2, 9, 8), device=device)
    torch.manual_seed(1)
    with forward():
        out = run(model, x.requires_grad_())
    with backward():
        out.sin().sum().backward()
    return x.grad


@on_each_device
@each_patch
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_dropout_in_a_checkpoint_is_right_under_the_patch_and_refused_after_it(device, patch, name):
    model, run = Attention(0.3), CHECKPOINTS[name]
    patched = functools.partial(patch, model)
    with routed() as (_, handed_over):
        expected = gradient_of(Attention.__call__, model, device, patched)
        torch.testing.assert_close(gradient_of(run, model, device, patched, patched), expected)
    assert not handed_over
    with pytest.raises(RuntimeError) as error:
        gradient_of(run, model, device, forward=patched)
    assert error.type is CheckpointError or "until backward() has returned" in str(error.value)


@each_patch
@pytest.mark.parametrize("name", ["reentrant", "not-reentrant", "compiled"])
def test_a_patch_that_begins_between_the_passes_is_refused_too(patch, name):
    model = Attention(0.3)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"Recomputed values|different number|until backward\(\) has returned"):
        gradient_of(CHECKPOINTS[name], model, "cpu", backward=functools.partial(patch, model))


@each_patch
def test_without_dropout_a_reentrant_checkpoint_outlives_the_patch(patch):
    model = Attention()
    result = gradient_of(reentrant, model, "cpu", forward=functools.partial(patch, model))
    torch.testing.assert_close(result, gradient_of(Attention.__call__, model, "cpu"))


@pytest.mark.parametrize("reason", ["wide heads", "learned mask", "math only"])
def test_a_call_that_goes_to_pytorch_with_gradients_does_so_in_both_runs_of_a_checkpoint(reason):
    def model(x):
        x = x.repeat(1, 1, 1, 33) if reason == "wide heads" else x
        with torch.nn.attention.sdpa_kernel(backend) if reason == "math only" else contextlib.nullcontext():
            return Attention(0.3)(x, torch.zeros(9, 9, requires_grad=reason == "learned mask"))

    backend = torch.nn.attention.SDPBackend.MATH
    expected = gradient_of(reentrant, model, "cpu")
    torch.testing.assert_close(gradient_of(reentrant, model, "cpu", patch_sdpa, patch_sdpa), expected)


def test_a_backward_pass_that_repeats_its_forward_pass_does_not_hide_a_switch():
    model = Attention(0.3)
    with patch_sdpa():
        exported = torch.export.export(model, (draw((1, 2, 9, 8))[0],)).module()
    x = draw((1, 2, 9, 8))[0].requires_grad_()
    with patch_sdpa():
        out = reentrant(lambda x: model(exported(x)), x)
    with pytest.raises(RuntimeError, match=r"until backward\(\) has returned"):
        out.sum().backward()


def test_a_mask_that_requires_a_gradient_only_when_recomputed_is_refused():
    weight = torch.zeros(9, 9, requires_grad=True)
    with patch_sdpa(), pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradient_of(reentrant, lambda x: Attention(0.3)(x, weight * 2), "cpu")


def test_a_function_that_replays_nothing_or_needs_no_patch_is_left_alone():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled_dot_product_attention(x, x, x, dropout_p=0.3)

        @staticmethod
        def backward(ctx, gradient):
            return torch.ones_like(gradient)

    def unpatched(x):
        return flash_attn_func(x, x, x, 0.3)

    assert gradient_of(lambda _, x: StraightThrough.apply(x), None, "cpu").eq(1).all()
    expected = gradient_of(lambda model, x: model(x), unpatched, "cpu")
    assert torch.equal(gradient_of(reentrant, unpatched, "cpu", forward=patch_sdpa), expected)


def test_a_function_that_keeps_the_seed_itself_may_outlive_a_patch():
    class KeepsTheSeed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out, lse, _, ctx.seed = _flash_attn_forward(x, x, x, *options, False)
            ctx.save_for_backward(x, x, x, out, lse)
            return out

        @staticmethod
        def backward(ctx, gradient):
            shares = torch.empty(3, *gradient.shape)
            _flash_attn_backward(gradient, *ctx.saved_tensors, *shares, *options, False, ctx.seed)
            return shares.sum(0)

    options = (0.3, None, False, -1, -1, 0.0, None)
    expected = gradient_of(lambda _, x: flash_attn_func(x, x, x, 0.3), None, "cpu")
    torch.testing.assert_close(gradient_of(lambda _, x: KeepsTheSeed.apply(x), None, "cpu", patch_sdpa), expected)

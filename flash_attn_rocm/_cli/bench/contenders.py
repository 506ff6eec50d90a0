"""Every implementation that can run a workload here, each with the check of its results."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_attn_rocm
from flash_attn_rocm._cli.bench import rivals
from flash_attn_rocm._cli.bench.checks import SPARSE_QUERIES, GradientCheck, OutputCheck, PackedCheck
from flash_attn_rocm._cli.bench.measure import Call
from flash_attn_rocm._cli.bench.rivals import Attention
from flash_attn_rocm._cli.bench.workloads import Workload
from flash_attn_rocm._reference import addressing
from flash_attn_rocm._reference.case import Options, Tensors
from flash_attn_rocm._selection.loop import has_own_loops, shared_loop

OURS = "flash_attn_rocm"
SHARED = "ours-shared-loop"  # Only on a GPU that has loops of its own.
UNMASKED, EXACT = "ours-no-mask", "ours-exact"
_MOST_MATH_SCORES = 2**28  # The math back end holds several fp32 copies of the scores.
_COMFYUI_GROUPS = ("diffusion", "masked", "wide", "fp32", "sparse", "int8")
_SDPA_BACKENDS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}


@dataclass(frozen=True)
class Contender:
    name: str  # Shared by the layouts of one rival; the faster one is reported.
    call: Call
    accepts: Callable[..., bool]  # Of the call's results.
    time_scale: float = 1.0  # The workload's FLOPs over this call's.
    error: Callable[..., float] | None = None  # Of the call's results, where it is reported.


def _sdpa(backend: SDPBackend, workload: Workload, mask: torch.Tensor | None, *inputs: torch.Tensor) -> torch.Tensor:
    if backend == SDPBackend.MATH and workload.scores > _MOST_MATH_SCORES:
        raise RuntimeError("not tried: too many scores to hold in memory")
    q, k, v = (x.transpose(1, 2) for x in inputs)
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=workload.causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def _layouts(inputs: Tensors) -> tuple[Tensors, Tensors]:
    """Token-major and head-major. Ours gets only the first."""
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs)
    return inputs, (q, k, v)


def _implementations(
    workload: Workload, layouts: tuple[Tensors, Tensors], options: Options
) -> Iterator[tuple[str, Attention, Tensors]]:
    """The exact ones."""
    yield OURS, functools.partial(flash_attn_rocm.flash_attn_func, **options), layouts[0]
    if workload.block_density:  # No rival takes a block mask, and spelled out it would need a byte for each score.
        return
    mask, is_cuda = options.get("attn_mask"), layouts[0][0].is_cuda
    absent = ("sdpa-cudnn", "sdpa-efficient") if not is_cuda else ("sdpa-math",) if workload.backward else ()
    for layout in layouts:
        for name, backend in _SDPA_BACKENDS.items():
            if name not in absent:
                yield name, functools.partial(_sdpa, backend, workload, mask), layout
        for name, function in rivals.flash_attentions(workload.causal) if is_cuda and mask is None else ():
            yield name, function, layout


def _call(function: Attention, *arguments: object, **options: object) -> Call:
    return lambda: (function(*arguments, **options),)


def _our_plain_call(name: str, inputs: Tensors, options: Options, time_scale: float = 1.0) -> Contender:
    """Shows what a mask, packing or paging costs."""
    options = options | {"attn_mask": None, "block_mask": None}
    call = _call(flash_attn_rocm.flash_attn_func, *inputs, **options)
    return Contender(name, call, OutputCheck(inputs, options), time_scale)


def _forward(workload: Workload, inputs: Tensors, options: Options) -> Iterator[Contender]:
    check = OutputCheck(inputs, options)
    yield from _beside_rivals(workload, inputs, options, check)
    if workload.mask or workload.stands_apart:
        yield _our_plain_call(UNMASKED, inputs, options)


def _approximate(workload: Workload, inputs: Tensors, options: Options) -> Iterator[Contender]:
    check = OutputCheck(inputs, options, SPARSE_QUERIES)
    if workload.keep:
        call = _call(flash_attn_rocm.sparse_attn_func, *inputs, keep=workload.keep, int8=workload.int8)
    else:
        call = _call(flash_attn_rocm.int8_attn_func, *inputs, causal=workload.causal)
    yield Contender(OURS, call, check.is_approximation if workload.keep else check.is_in_8_bits, error=check.error)
    for contender in _beside_rivals(workload, inputs, options, check):
        yield replace(contender, name=EXACT) if contender.name == OURS else contender


def _beside_rivals(workload: Workload, inputs: Tensors, options: Options, check: OutputCheck) -> Iterator[Contender]:
    layouts = _layouts(inputs)
    for name, attention, layout in _implementations(workload, layouts, options):
        yield Contender(name, _call(attention, *layout), check, error=check.error)
    is_comfyuis = workload.group in _COMFYUI_GROUPS and not workload.causal and workload.heads == inputs[1].shape[2]
    for name, attention in rivals.of_comfyui(options.get("attn_mask")) if is_comfyuis else ():
        for layout in layouts:
            yield Contender(name, _call(attention, *layout), check.is_near, error=check.error)


def _backward_call(attention: Attention, inputs: Tensors, out_gradient: torch.Tensor) -> Call:
    """Only the first call runs the forward pass. The output's gradient gets the output's layout, to spare a copy."""
    leaves = [x.detach().requires_grad_() for x in inputs]

    @functools.cache
    def forward() -> tuple[torch.Tensor, torch.Tensor]:
        out = attention(*leaves)
        return out, torch.empty_like(out).copy_(out_gradient)

    def backward() -> tuple[torch.Tensor, ...]:
        out, gradient = forward()
        return torch.autograd.grad(out, leaves, gradient, retain_graph=True)

    return backward


def _backward(workload: Workload, inputs: Tensors, options: Options) -> Iterator[Contender]:
    out_gradient = torch.randn_like(inputs[0])
    check = GradientCheck(inputs, options, out_gradient)
    for name, attention, layout in _implementations(workload, _layouts(inputs), options):
        yield Contender(name, _backward_call(attention, layout, out_gradient), check)


def _packed(workload: Workload, inputs: Tensors, options: Options) -> Iterator[Contender]:
    q, k, v = (x.flatten(0, 1) for x in inputs)
    packing = addressing.packing(workload.lengths, workload.lengths, q.device)
    call = _call(flash_attn_rocm.flash_attn_varlen_func, q, k, v, **packing, **options)
    yield Contender(OURS, call, PackedCheck((q, k, v), options, workload.lengths))
    yield _our_plain_call("ours-dense", inputs, options, workload.scores / workload.as_dense().scores)


def _paged(workload: Workload, inputs: Tensors, options: Options) -> Iterator[Contender]:
    q, k, v = inputs
    *pages, block_table = addressing.paginate(k, v, workload.page_size, workload.generator("pages"))
    lengths = q.new_full((workload.batch,), workload.keys, dtype=torch.int32)
    decode = functools.partial(flash_attn_rocm.flash_attn_with_kvcache, q, cache_seqlens=lengths, **options)
    plain = _our_plain_call("ours-contiguous", inputs, options)
    yield Contender(OURS, _call(decode, *pages, block_table=block_table), plain.accepts)
    yield plain
    yield Contender("ours-unpaged-cache", _call(decode, k, v), plain.accepts)


def _in_the_shared_loop(contender: Contender) -> Contender:
    name = SHARED if contender.name == OURS else f"{contender.name}-shared-loop"
    return replace(contender, name=name, call=shared_loop()(contender.call))


def _kind(workload: Workload) -> Callable[[Workload, Tensors, Options], Iterator[Contender]]:
    if workload.backward:
        return _backward
    if workload.is_approximate:
        return _approximate
    return _packed if workload.lengths else _paged if workload.page_size else _forward


def contenders(workload: Workload, device: torch.device) -> list[Contender]:
    found = list(_kind(workload)(workload, *workload.inputs_on(device)))
    ours = (x for x in found if x.name == OURS or x.name.startswith("ours-"))
    return found + list(map(_in_the_shared_loop, ours)) if has_own_loops(device) else found

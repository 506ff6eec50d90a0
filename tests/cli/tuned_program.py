"""Run on a real GPU after `tune`: a member of each class must go where the stored results say, and be right."""

import re

import torch
from support.routes import routed

from flash_attn_rocm import flash_attn_func, int8_attn_func, scaled_dot_product_attention
from flash_attn_rocm._cli.bench import checks, measure
from flash_attn_rocm._cli.tune import contest
from flash_attn_rocm._selection import choices, classes, store
from flash_attn_rocm.integrations import torch_backends

DEVICE = torch.device("cuda", 0)


def check(tuned, choice, multiprocessors):
    workload = contest.workload_for(tuned, tuned.kind.samples[1], multiprocessors)
    inputs, options = workload.inputs_on(DEVICE)
    is_right = checks.OutputCheck(inputs, options)

    def ours():
        return [flash_attn_func(*inputs, **options)]

    with routed() as (ran, handed_over):
        if workload.backward:
            inputs = [x.requires_grad_() for x in inputs]
            ours()[0].sum().backward()
        else:
            assert is_right(*measure.Stopwatch(DEVICE, 4).prepare(ours)[1])  # In a captured graph.
    kernels = " ".join(name for name in ran if ("backward" in name) == workload.backward)
    assert (max(map(int, re.findall(r"_t(\d)_", kernels)), default=0), handed_over) == (choice.tiling, {}), ran

    if choice.int8 is not None:
        with routed() as (ran, _):
            assert is_right.is_in_8_bits(
                int8_attn_func(*inputs, None, workload.causal, attn_mask=options.get("attn_mask"))
            )
        assert any("int8" in name for name in ran) == choice.int8

    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    to_sdpa = choice.winner not in (None, store.OURS)
    for attend in (scaled_dot_product_attention, *[compiled] * (tuned.head_size == 64)):
        torch.compiler.reset()
        with routed() as (ran, handed_over):
            out = attend(*(x.transpose(1, 2) for x in inputs), options.get("attn_mask"), is_causal=workload.causal)
        assert ("tuning" in handed_over) == to_sdpa, handed_over
        assert bool(ran) != bool(handed_over)
        assert is_right(out.detach().transpose(1, 2))


key = choices.key_of(0)
path = store.path_for(key)
# Who wins is the card's affair, so each mechanism also gets a winner that is planted.
backend = torch_backends.backend_for(0, torch_backends.Kind(torch.float16, 64, 64, False, False, False, False))
store.save(path, key, {"long fp16 d64": store.Choice(1, winner=backend, int8=True, torch=str(torch.__version__))})
stored = store.read(path, key).classes
assert len(stored) > 1
with measure.own_stream(DEVICE):
    for tuned in classes.CLASSES:
        if tuned.name in stored:
            print(tuned.name, stored[tuned.name], flush=True)
            check(tuned, stored[tuned.name], key.multiprocessors)

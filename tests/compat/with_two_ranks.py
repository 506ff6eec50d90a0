"""Run by test_compat.py as one of two ranks: the collectives, and a loss whose classes are shared out."""

import sys

import torch
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.modules.block import Block
from flash_attn.utils import distributed

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
group = torch.distributed.group.WORLD
torch.manual_seed(0)

logits, labels = torch.randn(5, 12, requires_grad=True), torch.tensor([0, 5, 6, -100, 11])
options = {"label_smoothing": 0.1, "lse_square_scale": 0.01}
whole = CrossEntropyLoss(**options)(logits, labels)
share = logits.chunk(2, 1)[rank]
loss = CrossEntropyLoss(**options, process_group=group)(share, labels)
torch.testing.assert_close(loss, whole)
torch.testing.assert_close(torch.autograd.grad(loss, share)[0], torch.autograd.grad(whole, logits)[0].chunk(2, 1)[rank])

for collective, result, gradient in (
    (distributed.all_gather, [1, 2, 11, 12], [[2, 4], [22, 24]][rank]),
    (distributed.reduce_scatter, [[12], [14]][rank], [12, 14]),
    (distributed.all_reduce, [12, 14], [12, 14]),
):
    x = (torch.tensor([1.0, 2.0]) + 10 * rank).requires_grad_()
    y = collective(x * 1, group)
    assert (y.tolist(), torch.autograd.grad(y, x, y.detach())[0].tolist()) == (result, gradient)

block = Block(64, sequence_parallel=True, mark_shared_params=True)
for parameter in block.parameters():
    parameter.grad = parameter.detach().fill_(rank + 1).clone()
distributed.sync_shared_params(block, group)
distributed.allreduce_sequence_parallel_grad(block, group)
for name, parameter in block.named_parameters():
    assert (parameter.mean(), parameter.grad.mean()) == ((1, 3) if "norm" in name else (rank + 1, rank + 1))
assert [distributed.get_dim_for_local_rank(20, 3, each, 4) for each in range(3)] == [8, 8, 4]

torch.distributed.destroy_process_group()

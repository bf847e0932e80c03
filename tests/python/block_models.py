"""Small models with repeated blocks, and ways to train them."""

import copy
import os
from datetime import timedelta

import kiln.torch
import torch
from torch import nn
from torch_checks import traces


class Block(nn.Module):
    def __init__(self, index=0, width=8):
        super().__init__()
        self.index, self.norm, self.linear = index, nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + nn.functional.dropout(self.linear(self.norm(x)), 0.25, self.training)


class Light(nn.Module):
    """The quickest to compile."""

    def __init__(self, index=0, width=8):
        super().__init__()
        self.index, self.weight = index, nn.Parameter(torch.randn(1, width))

    def forward(self, x):
        return x * self.weight


class Stack(nn.Module):
    """It has nothing to compile but its blocks."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, *more):
        for block in self.blocks:
            x = block(x, *more)
        return x


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.blocks = nn.ModuleList(Block(i) for i in range(depth))

    def forward(self, ids, scale=2):
        x = self.embed(ids) * scale
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x.tanh()), ids)


def outcome(model, *inputs):
    """The result, the gradients and the next random number."""
    torch.manual_seed(1)
    model.zero_grad()
    y = model(*copy.deepcopy(inputs))
    if y.requires_grad:
        (y * y.detach().cos()).sum().backward()
    return y, [x.grad for x in model.parameters()], torch.rand(1, device=y.device)


def check_pair(ours, theirs, *inputs):
    torch.testing.assert_close(
        outcome(ours, *inputs), outcome(theirs, *inputs), atol=1e-4, rtol=1e-4
    )


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def replicate(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)


def train(model, ids):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        losses.append(model(ids))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        weights = [getattr(x, "to_local", x.clone)() for x in model.parameters()]
    return losses, weights


def be_a_rank(rank, meeting_place):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", meeting_place, timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    model, ids = Model(), torch.arange(4) + rank
    for spread in (replicate, shard):
        expected = train(spread(copy.deepcopy(model)), ids)
        for first, second in ((spread, kiln.torch.compile), (kiln.torch.compile, spread)):
            kiln.torch.report(clear=True)
            torch.testing.assert_close(train(second(first(copy.deepcopy(model))), ids), expected)
            assert traces() == 3, kiln.torch.report()

    # Dynamo would not guard the attributes of a sharded module.
    model.blocks[1].eval()
    ours = kiln.torch.compile(shard(copy.deepcopy(model)))
    torch.testing.assert_close(train(ours, ids), train(shard(model), ids))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

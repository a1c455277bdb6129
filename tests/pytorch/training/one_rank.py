"""One of two processes: two optimiser steps of a parallel model, against the whole model on the whole batch."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightsched.pytorch.backend import compile_graph

COMPILE = {"backend": compile_graph, "options": {"device": "sim", "target": "sm_80", "strict": True}}


def parallel(kind, model):
    mesh = init_device_mesh("cpu", (2,))
    if kind == "ddp":
        dist._DEFAULT_FIRST_BUCKET_BYTES = 256  # buckets so small that Dynamo cuts the graph between them
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.0005), **COMPILE)
    if kind == "tensor":
        plan = {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()}
        return torch.compile(parallelize_module(model, mesh, plan), **COMPILE)
    for block in model:
        block.compile(**COMPILE)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def train(run, model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for x in batches:
        optimiser.zero_grad()
        with torch.profiler.profile() as watched:
            run(x).square().mean().backward()
        optimiser.step()
    return {event.key for event in watched.key_averages()}


def main(kind, rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole = Block(Block(nn.Linear(12, 16), nn.GELU()), Block(nn.Linear(16, 10), nn.Tanh()))
    model, batches = copy.deepcopy(whole), torch.randn(2, 8, 12)
    ran = train(parallel(kind, model), model, batches if kind == "tensor" else batches.chunk(2, 1)[rank].contiguous())
    assert not ran & {"aten::mm", "aten::addmm"}, "PyTorch ran a product"
    assert "aten::mm" in train(whole, whole, batches)
    got = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    torch.testing.assert_close(got, [*whole.parameters()])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])

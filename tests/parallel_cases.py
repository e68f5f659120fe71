"""Converted models under DDP, FSDP2 and tensor parallelism. test_examples.py starts this on two ranks."""

import copy
import os

import torch
from test_convert import tiny
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gemmery.torch import convert

mesh = init_device_mesh("cpu", (2,))
rank = mesh.get_rank()


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def losses(model):
    """Of enough steps for the later ones to be replayed."""
    optimiser, found = torch.optim.SGD(model.parameters(), 0.05), []
    ids = torch.randint(2, 64, (2, 12), generator=torch.Generator().manual_seed(rank))
    for _ in range(5):
        found.append(model(ids, labels=ids).loss)
        found[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    return found


for family in ("llama", "mixtral"):
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        torch.testing.assert_close(
            losses(wrap(convert(tiny(family)))), losses(wrap(tiny(family))), rtol=1e-4, atol=1e-4
        )
for wrap in (nn.parallel.DistributedDataParallel, sharded):
    fused = wrap(convert(tiny("llama").train(), fuse_loss=True))
    torch.testing.assert_close(losses(fused), losses(wrap(tiny("llama"))), rtol=1e-4, atol=1e-4)
for family in ("llama", "mixtral"):
    in_fp8 = [wrap(convert(tiny(family), train_in="e4m3")) for wrap in (sharded, nn.parallel.DistributedDataParallel)]
    torch.testing.assert_close(*map(losses, in_fp8), rtol=1e-4, atol=1e-4)

torch.manual_seed(0)
stock, x, seen = (
    nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)),
    torch.randn(3, 4, 8, requires_grad=True),
    [],
)
for model in (convert(copy.deepcopy(stock)), stock):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with CommDebugMode() as mode:
        (y := model(x)).square().sum().backward()
    gradients, x.grad = [x.grad, *(each.grad.full_tensor() for each in model.parameters())], None
    seen.append((dict(mode.get_comm_counts()), [y, *gradients]))
assert seen[0][0] == seen[1][0], seen
torch.testing.assert_close(seen[0][1], seen[1][1])

print("all match stock", flush=True)
torch.distributed.barrier()
os._exit(0)  # As in sharded_cases.py.

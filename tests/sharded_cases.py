"""DTensor operands, on two ranks. test_examples.py starts this with torchrun."""

import itertools
import os

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import gemmery as gm

torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2,))
whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5, 7), (7, 9), (9,))]
RULES = {
    (Shard(0), Replicate()): Shard(0),
    (Shard(1), Replicate()): Shard(1),
    (Replicate(), Shard(1)): Shard(2),
    (Shard(2), Shard(0)): Partial(),
}

for of_a, of_b, fused in itertools.product(
    (Replicate(), *map(Shard, range(3))), (Replicate(), Shard(0), Shard(1)), (False, True)
):
    a, b, bias = (
        distribute_tensor(x, mesh, [placement]) for x, placement in zip(whole, (of_a, of_b, Replicate()), strict=True)
    )
    result = (
        gm.matmul(a, b, epilogue=lambda acc, bias: gm.ops.tanh(acc + bias), args=(bias,)) if fused else gm.matmul(a, b)
    )
    expected = (whole[0] @ whole[1] + whole[2]).tanh() if fused else whole[0] @ whole[1]
    if not fused and (of_a, of_b) in RULES:
        assert result.placements == (RULES[of_a, of_b],)
    torch.testing.assert_close(result.full_tensor(), expected)
    ours = torch.autograd.grad(result.full_tensor().square().sum(), (a, b, bias)[: 2 + fused])
    torch.testing.assert_close(
        [each.full_tensor() for each in ours], list(torch.autograd.grad(expected.square().sum(), whole[: 2 + fused]))
    )

for placement in map(Shard, range(3)):
    x = distribute_tensor(whole[0], mesh, [placement])
    torch.testing.assert_close(gm.matmul(x, x.mT, symmetric=True).full_tensor(), whole[0] @ whole[0].mT)

with pytest.raises(gm.DeviceError, match="one mesh"):
    gm.matmul(a, whole[1])
print("all shardings agree", flush=True)
torch.distributed.barrier()
os._exit(0)  # The mesh keeps gloo's threads alive, and they can abort an interpreter that is shutting down.

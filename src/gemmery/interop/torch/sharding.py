"""Sharding rules, by which gm.matmul takes DTensors. torch.distributed does all the communicating.

Along each dimension of the mesh, one axis of the product is split: the one that A, or else B, is
already split along. Every array is moved to match, and each rank multiplies its own pieces.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.interop.sharding import Axis, K, axes_of, is_shardable
from gemmery.problem.products.dense import Dense, matmul_shape
from gemmery.problem.view import packed_strides
from gemmery.runtime.call import Call


def _split_axis(operands: list[tuple[Any, list[Axis]]], mesh_dim: int, splits_k: bool) -> Axis:
    for tensor, axes in operands:
        placement = tensor.placements[mesh_dim]
        axis = axes[int(placement.dim)] if type(placement) is Shard else None
        if axis is not None and (splits_k or axis != K):
            return axis
    return None


def run_sharded(call: Call, run: Callable[[Call], list[Any]]) -> list[Any]:
    signature, inputs = call.signature, call.inputs
    if not is_shardable(signature) or call.outs is not None:
        raise ConfigError(
            "DTensors work in gm.matmul only, without out=, scale arrays, LowBit, Gathered, gm.reduce or gm.quantize: "
            "use to_local() for the rest"
        )
    if not all(isinstance(tensor, DTensor) and tensor.device_mesh == inputs[0].device_mesh for tensor in inputs):
        raise DeviceError("all arrays of a call must be DTensors on one mesh: use distribute_tensor for the others")
    (a, b, *_), mesh, operands = inputs, inputs[0].device_mesh, len(signature.operands)
    if min(a.dim(), b.dim()) < 2 or any(each.shape[-2] != a.shape[-1] for each in inputs[1:operands]):
        raise ShapeError(
            f"DTensor operands must be matrices with one K, but a is {tuple(a.shape)} and b is {tuple(b.shape)}"
        )
    Dense().check(tuple(a.shape), tuple(b.shape), ())
    shape = matmul_shape(a.shape, b.shape)
    labelled = list(zip(inputs, axes_of(signature, [tensor.shape for tensor in inputs]), strict=True))
    # Partial sums cannot go through an epilogue, or each take C, so K is then gathered.
    splits_k = not (signature.epilogue or signature.has_c)
    split = [_split_axis(labelled[:operands], dim, splits_k) for dim in range(mesh.ndim)]

    pieces = []
    for tensor, axes in labelled:
        placements = [Shard(axes.index(axis)) if axis is not None and axis in axes else Replicate() for axis in split]
        # An array that every rank holds whole gets from each only that rank's share of its gradient.
        of_gradient = [
            Partial() if axis is not None and own == Replicate() else own
            for axis, own in zip(split, placements, strict=True)
        ]
        pieces.append(tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient))
    placements = [
        Replicate() if axis is None else Partial() if axis == K else Shard(len(shape) + int(axis)) for axis in split
    ]
    results = run(call._replace(inputs=pieces))
    return [
        DTensor.from_local(result, mesh, placements, shape=torch.Size(shape), stride=packed_strides(shape))
        for result in results
    ]

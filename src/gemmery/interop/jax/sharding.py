"""Keeps sharded arrays sharded: each device multiplies its own pieces, and a split K ends in one all-reduce.

Explicit shardings are known while tracing, and become a shard_map. Automatic ones are known only to XLA's partitioner.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from gemmery.expr.derivative import as_function
from gemmery.interop.jax.launching import Launching, job_of, results_of, swapped
from gemmery.interop.sharding import Axis, K, axes_of, is_shardable
from gemmery.problem.complex_values import linear_type
from gemmery.problem.dtypes import COMPLEX, FLOATS, FP8, I8, accumulator_type, dtype_of
from gemmery.problem.signature import BETA
from gemmery.runtime.backend import Backend
from gemmery.runtime.binding import bind_matmul
from gemmery.runtime.call import Call, Options, input_types, result_count

Run = Callable[[Call, Sequence[bool]], list[Any]]
"""Takes a call on one device's pieces, and says which of them are transposed."""
Split = dict[Axis, tuple[Any, ...]]
"""The names of the mesh's axes that each axis of the product is split along."""

_CALLBACK_TARGETS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def can_split(call: Call) -> bool:
    return is_shardable(call.signature) and min(len(each.shape) for each in call.inputs[:2]) >= 2


def _axes(call: Call, transposed: Sequence[bool]) -> tuple[list[tuple[Axis, ...]], list[Axis]]:
    """Of each input as it lies, and of the results."""
    shapes = [swapped(each.shape, flag) for each, flag in zip(call.inputs, transposed, strict=True)]
    found, rank = axes_of(call.signature, shapes), max(map(len, shapes[:2]))
    if dtype_of(call.inputs[0].dtype, "a") is I8:  # Its alpha and scales would round each device's sum.
        found = [[None if axis == K else axis for axis in axes] for axes in found]
    of_results: list[Axis] = [axis if any(axis in axes for axes in found) else None for axis in range(-rank, 0)]
    return [swapped(axes, flag) for axes, flag in zip(found, transposed, strict=True)], of_results


def _split(arrays: Sequence[Any], axes: Sequence[Sequence[Axis]]) -> Split:
    """The first array that uses an axis of the mesh decides about it."""
    split: Split = {}
    for array, own in zip(arrays, axes, strict=True):
        for axis, extent, names in zip(own, array.shape, getattr(array.sharding, "spec", ()), strict=False):
            names = names if isinstance(names, tuple) else () if names is None else (names,)
            is_free = not any(name in taken for taken in split.values() for name in names)
            is_even = extent % math.prod(array.sharding.mesh.shape[name] for name in names) == 0  # Or XLA would pad it.
            if axis is not None and names and is_free and is_even:
                split.setdefault(axis, names)
    return split


def _spec(split: Split, axes: Sequence[Axis]) -> Any:
    return PartitionSpec(*map(split.get, axes))


def _on_pieces(call: Call, transposed: Sequence[bool], summed: tuple[Any, ...], host: Backend, run: Run) -> list[Any]:
    """`summed` names the axes of the mesh along which K is split."""
    if not summed:
        return run(call, transposed)
    signature, count = call.signature, len(call.signature.operands)
    inputs = [each.mT if flag else each for each, flag in zip(call.inputs, transposed, strict=True)]
    types = [dtype_of(each.dtype, "out_dtype") for each in results_of(job_of(call._replace(inputs=inputs), host))]
    is_linear = not (signature.epilogue or signature.has_c or signature.symmetric)
    if is_linear and all(each in (*FLOATS, *COMPLEX) and each not in FP8 for each in types):
        return list(jax.lax.psum(run(call, transposed), summed))
    # Partial sums cannot go through an epilogue, take c or be mirrored. So the rest is a product with K = 0.
    wide = (accumulator_type(linear_type(signature, input_types(call))).name,) * (count - 1)
    bare = signature._replace(epilogue=None, args=0, has_c=False, zero_beta=True, symmetric=False, out_dtypes=wide)
    sums = jax.lax.psum(run(call._replace(signature=bare, inputs=call.inputs[:count]), transposed[:count]), summed)

    def epilogue(of_c: Any, first: Any, *rest: Any) -> Any:
        values = first + of_c, *rest
        return as_function(signature.epilogue, call.numbers)(*values) if signature.epilogue else values

    c, args = inputs[-1] if signature.has_c else None, [*sums, *inputs[count:][: signature.args]]
    names = tuple(each.name for each in types)
    options = Options(
        c,
        beta=signature.factor(BETA, call.numbers),
        out_dtype=names,
        epilogue=epilogue,
        args=args,
        symmetric=signature.symmetric,
    )
    shape, (a, b) = sums[0].shape, inputs[:2]
    last = bind_matmul(jnp.zeros((*shape[:-1], 0), a.dtype), jnp.zeros((0, shape[-1]), b.dtype), options=options)
    return run(last, [False] * len(last.inputs))


def is_explicitly_sharded(array: Any) -> bool:
    return any(jax.typeof(array).sharding.spec)


def run_explicit(call: Call, host: Backend, run: Callable[[Call], list[Any]]) -> list[Any]:
    """A call that cannot be split runs whole on every device."""
    kinds, transposed = list(map(jax.typeof, call.inputs)), [False] * len(call.inputs)
    mesh = next(kind.sharding.mesh for kind in kinds if any(kind.sharding.spec))
    axes, of_results = _axes(call, transposed) if can_split(call) else ([() for _ in kinds], [])
    job_of(call, host)  # Errors name the whole arrays' shapes.
    split = _split(kinds, axes)
    specs = tuple(_spec(split, own) for own in axes)

    def local(*pieces: Any) -> list[Any]:
        return _on_pieces(
            call._replace(inputs=list(pieces)), transposed, split.get(K, ()), host, lambda own, _: run(own)
        )

    inputs = [
        jax.sharding.reshard(each, NamedSharding(mesh, spec)) for each, spec in zip(call.inputs, specs, strict=True)
    ]
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=specs, out_specs=_spec(split, of_results), axis_names=set(mesh.explicit_axes)
    )
    return list(mapped(*inputs))


def run_partitioned(call: Call, transposed: Sequence[bool], ks: int, launching: Launching, module: Any) -> list[Any]:
    """While `module` is being lowered for several devices. With `ks` above 1, K is so many first axes of A and of B."""
    call, inputs, parts_of_k = call._replace(inputs=[]), call.inputs, [f"{K}{index}" for index in range(ks)]

    def on(arrays: Sequence[Any]) -> Call:
        return call._replace(
            inputs=[jax.lax.collapse(x, 0, ks) if i < 2 and ks > 1 else x for i, x in enumerate(arrays)]
        )

    axes, of_results = _axes(on(inputs), transposed)
    axes = [(*parts_of_k, own[1]) if i < 2 and ks > 1 else own for i, own in enumerate(axes)]
    # The partitioner lowers the pieces' program apart, and drops its callbacks. So they go through one of the module's.
    callbacks: dict[tuple[Any, ...], Callable[..., None]] = {}
    module.add_host_callback(lambda context, *buffers: callbacks[_key(buffers)](context, buffers) or ())
    index = np.uint64(len(module.host_callbacks) - 1)

    def calling_back(callback: Callable[..., None], results: list[Any]) -> Callable[..., Any]:
        def run(*arrays: Any) -> Any:
            count = len(arrays)
            callbacks[_key([*arrays, *results])] = lambda context, own: callback(context, own[count:], *own[:count])
            return jax.ffi.ffi_call(_CALLBACK_TARGETS[launching.platform], results)(*arrays, index=index)

        return run

    def partition(mesh: Any, arrays: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        split = _split([results[0], *arrays], [of_results, *axes])
        run = launching._replace(calling_back=calling_back).run
        summed = tuple(name for axis in (K, *parts_of_k) for name in split.get(axis, ()))

        def local(*pieces: Any) -> list[Any]:
            return _on_pieces(on(pieces), transposed, summed, launching.host, run)

        of_inputs = tuple(NamedSharding(mesh, _spec(split, own)) for own in axes)
        return mesh, local, [NamedSharding(mesh, _spec(split, of_results))] * len(results), of_inputs

    def infer(mesh: Any, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [NamedSharding(mesh, _spec(_split(arrays, axes), of_results))] * len(results)

    function = custom_partitioning(lambda *arrays: launching.run(on(arrays), transposed))
    rule = _rule([*axes, *[of_results] * result_count(call)], len(axes))
    function.def_partition(partition, infer_sharding_from_operands=infer, sharding_rule=rule)
    return list(function(*inputs))


def _key(buffers: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(each.shape) for each in buffers)


def _rule(axes: Sequence[Sequence[Axis]], inputs: int) -> Any:
    """For Shardy. An axis that stays whole is a factor of its own."""
    factors = tuple(
        tuple(f"whole_{i}_{j}" if axis is None else f"axis_{axis}".replace("-", "") for j, axis in enumerate(own))
        for i, own in enumerate(axes)
    )
    whole = tuple(name for own in factors for name in own if name.startswith("whole"))
    summed = tuple(dict.fromkeys(name for own in factors for name in own if name.startswith(f"axis_{K}")))
    return SdyShardingRule(factors[:inputs], factors[inputs:], reduction_factors=summed, need_replication_factors=whole)

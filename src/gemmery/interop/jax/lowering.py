"""Lowers a product, looking back past the steps that XLA would pay for and the kernels do not need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from gemmery.interop.jax import sharding
from gemmery.interop.jax.launching import Launching, swapped
from gemmery.problem.dtypes import I8
from gemmery.runtime.backend import Backend
from gemmery.runtime.call import FrozenCall


def lower(context: Any, given: Sequence[Any], call: FrozenCall, host: Backend) -> Any:
    values, transposed, module = list(given), [False] * len(given), context.module_context
    for index in range(len(values)):
        while (source := _before_transposing(values[index])) is not None:  # XLA would copy it.
            values[index], transposed[index] = source, not transposed[index]
    launching, whole = Launching(host, module.platforms[0]), call.on(context.avals_in)
    splits = len(getattr(module.axis_context, "device_assignment", None) or ()) > 1 and sharding.can_split(whole)

    # A weight's gradient flattens the batch into K. XLA would gather arrays that are split along its inner axes.
    ks, may_sum = 1, splits and len(call.signature.operands) == 2 and whole.inputs[0].dtype != I8.numpy
    if may_sum and transposed[:2] == [True, False]:
        a, b = map(_before_flattening, values[:2])
        if a is not None and b is not None and a.type.shape[:-1] == b.type.shape[:-1]:
            values[:2], ks = (a, b), len(a.type.shape) - 1

    def launch(*arrays: Any) -> list[Any]:
        if splits:
            return sharding.run_partitioned(call.on(arrays), transposed, ks, launching, module)
        return launching.run(call.on(arrays), transposed)

    kinds = [kind.update(shape=tuple(each.type.shape)) for kind, each in zip(context.avals_in, values, strict=True)]
    return mlir.lower_fun(launch, multiple_results=True)(context.replace(avals_in=kinds), *values)


def _made_by(name: str, value: Any) -> Any:
    operation = getattr(value.owner, "operation", None)
    return operation if operation is not None and operation.name == f"stablehlo.{name}" else None


def _before_transposing(value: Any) -> Any:
    operation, rank = _made_by("transpose", value), len(value.type.shape)
    if operation is None or rank < 2 or tuple(operation.attributes["permutation"]) != swapped(range(rank), True):
        return None
    return operation.operands[0]


def _before_flattening(value: Any) -> Any:
    if (operation := _made_by("reshape", value)) is None or len(value.type.shape) != 2:
        return None
    source = operation.operands[0]
    return source if len(source.type.shape) > 2 and source.type.shape[-1] == value.type.shape[-1] else None

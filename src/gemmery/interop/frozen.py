"""Quantised Bs beside a 16-bit A. They have no gradient, and that of A is a product with their transpose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from gemmery.problem.dtypes import F16, DType
from gemmery.problem.operands import LowBit, Scaled
from gemmery.problem.signature import QUANTIZE, Places
from gemmery.runtime.call import Call


def has_frozen_bs(call: Call) -> bool:
    signature = call.signature
    if signature.product == QUANTIZE or len(signature.operands) < 2:
        return False
    a, *bs = signature.operands
    if a.is_scaled or any([b.function is not None or b.gathered != 0 for b in bs]):
        return False
    return bool(call.inputs[call.members].dtype.itemsize == 1 < call.inputs[0].dtype.itemsize)


def weights_of(call: Call, columns: Sequence[Sequence[Any]], index: int) -> list[Any]:
    """Operand `index` of each member, as a LowBit or a Scaled."""
    own, places, weights = call.signature.operands[index], Places.of(call.signature), list[Any]()
    for member, values in enumerate(columns[places.operands[index]]):
        scale, order = (
            None if at is None else columns[at][member] for at in (places.scales[index], places.orders[index])
        )
        if own.coded:
            weights.append(
                LowBit(values, own.coded.coding, *own.coded.shapes[member], scale, order, own.coded.transposed)
            )
        else:
            number = 1.0 if own.scale_number is None else call.numbers[own.scale_number]
            weights.append(Scaled(values, number if scale is None else scale))
    return weights


class _Way(Enum):
    """A product takes no scale for each element along its K, which in the transpose is N."""

    AS_IT_IS = 0
    SCALE_APART = 1
    DENSE = 2


def _way_of(weight: Any) -> _Way:
    shape = tuple(getattr(weight.scale, "shape", ()))
    if len(weight.shape) < 2:
        return _Way.DENSE
    if type(weight) is LowBit:
        return _Way.SCALE_APART if shape and shape[-2] > 1 else _Way.AS_IT_IS
    if len(shape) < 2 or shape[-1] < 2 or shape[-1] != weight.shape[-1]:
        return _Way.AS_IT_IS
    return _Way.SCALE_APART if shape[-2] == 1 else _Way.DENSE


def for_gradient(weights: list[Any], dtype: DType, as_a: bool) -> tuple[list[Any], list[Any] | None]:
    """Weights whose transposes a product takes, and any factors, (..., 1, N), that the gradient must meet first.

    `as_a` says that they will be that product's A.
    """
    ways = set(map(_way_of, weights))
    if as_a or len(ways) > 1 or _Way.DENSE in ways:
        from gemmery.lowbit.decoding import dense_of

        return [dense_of(each, dtype) for each in weights], None
    if _Way.AS_IT_IS in ways:
        return weights, None
    pairs = [_with_scale_apart(each, dtype) for each in weights]
    return [weight for weight, _ in pairs], [factor for _, factor in pairs]


def _with_scale_apart(weight: Any, dtype: DType) -> tuple[Any, Any]:
    """Scales are small, and f16 would lose a gradient that met them. So the largest stays with the weight."""
    from gemmery.lowbit.array_ops import ops_for

    is_low_bit = type(weight) is LowBit
    factor = weight.scale.mT if is_low_bit else weight.scale
    if dtype is not F16:
        return replace(weight, scale=None) if is_low_bit else weight.values, factor
    ops = ops_for(scale=factor)
    factor = ops.cast(factor, "float32")
    largest = ops.xp.amax(ops.xp.abs(factor), -1)[..., None]
    largest = ops.xp.where(largest == 0, 1, largest)
    return replace(weight, scale=largest), factor / largest

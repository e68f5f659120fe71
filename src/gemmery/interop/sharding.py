"""The axes along which devices may share out a matmul, for any framework."""

from __future__ import annotations

from collections.abc import Sequence

from gemmery.problem.signature import MATMUL, Signature

K = "K"
"""The other axes go by their place in the result, counted from the end."""

Axis = int | str | None


def is_stackable(signature: Signature) -> bool:
    """Whether its arrays may be stacked along a new batch axis."""
    has_side_arrays = any(each.scale_array or each.gathered or each.coded for each in signature.operands)
    return signature.product == MATMUL and not (has_side_arrays or signature.quantizes)


def is_shardable(signature: Signature) -> bool:
    """Whether they may be cut along the axes of the result too."""
    return is_stackable(signature) and not signature.reduces


def axes_of(signature: Signature, shapes: Sequence[Sequence[int]]) -> list[list[Axis]]:
    """Of each input, where the operands are matrices. None marks an axis of which every device needs all."""
    whole, found = (-2, -1) if signature.symmetric else (), []  # A mirror needs all rows.
    for index, shape in enumerate(shapes):
        k = -1 if index == 0 else -2 if index < len(signature.operands) else None
        axes = [K if axis == k else axis for axis in range(-len(shape), 0)]
        found.append([None if extent == 1 or axis in whole else axis for axis, extent in zip(axes, shape, strict=True)])
    return found

"""How a vmap of any framework turns a product into one batched product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmery.interop.sharding import is_stackable
from gemmery.problem.signature import Signature

Shape = tuple[Any, ...]


def batched_shapes(
    signature: Signature, shapes: Sequence[Shape], is_mapped: Sequence[bool], size: int
) -> list[tuple[Shape, Shape]] | None:
    """For each input, the shape to give it and the one to broadcast that to. None if the entries must run one by one.

    Mapped inputs have the mapped axis first, and so will the results.
    """
    operands = len(signature.operands)
    ranks = [len(shape) - flag for shape, flag in zip(shapes, is_mapped, strict=True)]
    if not is_stackable(signature) or min(ranks[:operands]) < 2:
        return None
    # A carries the batch if no operand does, and the Bs must keep one shape.
    spread = [not any(is_mapped[:operands]), *[any(is_mapped[1:operands])] * (operands - 1)]
    found = []
    for index, (shape, flag, rank) in enumerate(zip(shapes, is_mapped, ranks, strict=True)):
        inner = (*[1] * (max(ranks[:operands]) - rank), *shape[flag:])
        is_batched = flag or any(spread[index : index + 1])
        found.append(((size if flag else 1, *inner), (size, *inner)) if is_batched else (tuple(shape), tuple(shape)))
    return found

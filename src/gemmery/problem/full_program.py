"""The whole element-wise program of a product: the scales, alpha, beta and C, and then the caller's epilogue."""

from __future__ import annotations

from functools import lru_cache

from gemmery.expr.operators import ADD, COMPLEX, EXCESS, MODERATED, MULTIPLY
from gemmery.expr.program import INPUT, NUMBER, Program, Recorder
from gemmery.problem.signature import ALPHA, BETA, Signature


@lru_cache(maxsize=1024)
def full_program(signature: Signature, factors: tuple[int | None, ...]) -> Program:
    """`factors` has, for each operand, the argument that scales the accumulators."""
    products = len(signature.operands) - 1
    record = Recorder()

    def scales(operand: int) -> list[int]:
        factor, number = factors[operand], signature.operands[operand].scale_number
        if factor is not None:
            return [record.leaf(INPUT, products + factor)]
        return [] if number is None or signature.zero_alpha else [record.leaf(NUMBER, number)]

    def factor(which: int) -> int:
        real, place = record.leaf(NUMBER, which), signature.imaginary_place(which)
        return real if place is None else record.apply(COMPLEX, [real, record.leaf(NUMBER, place)])

    def linear(what: str, index: int) -> int:
        value = record.leaf(what, index)
        if what != INPUT or index >= products:
            return value
        of_a, of_b, last = scales(0), scales(1 + index), []
        for operand, scale in ((0, of_a), (1 + index, of_b)):
            # An extreme scale could take the value out of range before the other brings it back, and an extreme
            # number may not fit f32. Their excess is applied last, with alpha, which costs an element nothing.
            if scale and (factors[operand] is None or (operand == 0 and of_b)):
                last.append(record.apply(EXCESS, scale))
                scale = [record.apply(MODERATED, scale)]
            value = record.apply(MULTIPLY, [value, *scale]) if scale else value
        alpha = factor(ALPHA)
        for excess in last:
            alpha = record.apply(MULTIPLY, [alpha, excess])
        value = record.apply(MULTIPLY, [value, alpha])
        if signature.has_c:
            c = record.leaf(INPUT, products + signature.args)
            value = record.apply(ADD, [value, record.apply(MULTIPLY, [c, factor(BETA)])])
        return value

    if signature.epilogue is None:
        return record.program([linear(INPUT, index) for index in range(products)])
    return record.program(signature.epilogue.run(linear, record.apply)).pruned()

"""All of a call but its arrays' layouts, their addresses and its numbers. Signatures are cache keys."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from gemmery.expr.operators import COMPLEX, CONJUGATE
from gemmery.expr.program import Program
from gemmery.expr.reductions import quantizes, reductions_of
from gemmery.problem.coding import Coding

MATMUL, GROUPED, RAGGED, PARTITIONED = "matmul", "grouped_matmul", "ragged_matmul", "partitioned_matmul"
QUANTIZE, ROUTINE = "quantize", "routine"
ALPHA, BETA = 0, 1
"""Their places among a call's numbers."""

Record = TypeVar("Record", bound=tuple[Any, ...])


class CodedSignature(NamedTuple):
    """All of a LowBit but its arrays. Its scale array keeps the weight's own orientation."""

    coding: Coding
    shapes: tuple[tuple[int, int], ...]
    """The weight's rows and columns, for each member of a group."""
    transposed: bool
    """As in LowBit, and so the opposite of Coded's."""
    ordered: bool
    shares_order: bool

    def shape_of(self, data: Sequence[Any]) -> tuple[Any, ...]:
        """Of a single member's operand, from its array's, which may be symbolic."""
        ((rows, columns),) = self.shapes
        return *data[:-2], *((columns, rows) if self.transposed else (rows, columns))


class OperandSignature(NamedTuple):
    scale_array: bool = False
    scale_number: int | None = None
    function: Program | None = None
    gathered: int = 0
    """The axis of the caller's array, -2 or -1, along which an index picks. 0 without one."""
    coded: CodedSignature | None = None

    @property
    def is_scaled(self) -> bool:
        return self.scale_array or self.scale_number is not None


class Signature(NamedTuple):
    product: str
    """The name of the function that was called."""
    operands: tuple[OperandSignature, ...]
    """A, then each B."""
    epilogue: Program | None = None
    args: int = 0
    has_c: bool = False
    numbers: int = 2
    zero_alpha: bool = False
    zero_beta: bool = True
    out_dtypes: tuple[Any, ...] = (None,)
    """One for each output, as the caller gave it, or None."""
    precision: Any = None
    batch_invariant: bool = False
    symmetric: bool = False
    partitions: tuple[int, int] | None = None
    """The count, and the multiple."""
    block: tuple[Any, ...] | None = None
    """For quantize, whose one operand is x. For a routine, which has only args, its name and its settings."""
    complex_factors: tuple[int, ...] = ()
    """Those of ALPHA and BETA that are complex. Their imaginary parts follow BETA among the numbers."""

    def imaginary_place(self, factor: int) -> int | None:
        return BETA + 1 + self.complex_factors.index(factor) if factor in self.complex_factors else None

    def factor(self, which: int, numbers: Sequence[float]) -> Any:
        """alpha or beta, as the caller gave it."""
        place = self.imaginary_place(which)
        return numbers[which] if place is None else complex(numbers[which], numbers[place])

    @property
    def has_complex_steps(self) -> bool:
        """Whether it has a complex number, or conjugates an operand."""
        mapped = [what for each in self.operands if each.function is not None for what, _ in each.function.steps]
        steps = mapped if self.epilogue is None else mapped + [what for what, _ in self.epilogue.steps]
        return bool(self.complex_factors) or COMPLEX in steps or CONJUGATE in mapped

    @property
    def gathers(self) -> bool:
        return any([operand.gathered for operand in self.operands])

    @property
    def is_coded(self) -> bool:
        return any([operand.coded is not None for operand in self.operands])

    def of_members(self, indices: Sequence[int]) -> "Signature":
        """As if a group had only these members."""
        if not self.is_coded:
            return self
        a, *bs = self.operands
        codeds = [b.coded and changed(b.coded, shapes=tuple([b.coded.shapes[i] for i in indices])) for b in bs]
        return changed(self, operands=(a, *[changed(b, coded=coded) for b, coded in zip(bs, codeds, strict=True)]))

    @property
    def reduces(self) -> bool:
        return self.epilogue is not None and any(reductions_of(self.epilogue))

    @property
    def quantizes(self) -> bool:
        """Whether its epilogue does."""
        return self.epilogue is not None and quantizes(self.epilogue)


class Places(NamedTuple):
    """Where each array is among those of a call, or of one member of a group. The outputs come last."""

    operands: tuple[int, ...]
    scales: tuple[int | None, ...]
    indices: tuple[int | None, ...]
    orders: tuple[int | None, ...]
    """Bs that share their order have one place for it."""
    ends: int | None
    args: tuple[int, ...]
    c: int | None
    outs: tuple[int, ...]
    labels: tuple[str, ...]
    """What the caller calls each array, for messages."""

    @staticmethod
    def of(signature: Signature) -> "Places":
        labels: list[str] = []

        def place(label: str) -> int:
            labels.append(label)
            return len(labels) - 1

        names = ["x"] if signature.product == QUANTIZE else ["a", *_numbered("b", len(signature.operands) - 1)]
        names, operands, scales = names[: len(signature.operands)], [], []
        for name, operand in zip(names, signature.operands, strict=True):
            operands.append(place(name))
            scales.append(place(f"the scale of {name}") if operand.scale_array else None)
        pairs = zip(names, signature.operands, strict=True)
        indices = tuple([place(f"the index of {name}") if operand.gathered else None for name, operand in pairs])
        orders: list[int | None] = []
        for name, operand in zip(names, signature.operands, strict=True):
            if operand.coded is None or not operand.coded.ordered:
                orders.append(None)
            else:
                is_known = operand.coded.shares_order and len(orders) > 1
                orders.append(orders[1] if is_known else place(f"the order of {name}"))
        ends = place("ends") if signature.product == RAGGED else None
        args = tuple(place(f"array {index} of args") for index in range(signature.args))
        c = place("c") if signature.has_c else None
        outs = tuple(map(place, _numbered("out", len(signature.out_dtypes))))
        return Places(tuple(operands), tuple(scales), indices, tuple(orders), ends, args, c, outs, tuple(labels))

    @property
    def inputs(self) -> int:
        return self.outs[0]

    @property
    def of_result(self) -> tuple[int, ...]:
        """The inputs that broadcast against the result."""
        return self.args if self.c is None else (*self.args, self.c)


places_of = lru_cache(maxsize=1024)(Places.of)
"""For code that torch.compile never traces."""


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def changed(record: Record, **fields: Any) -> Record:
    """A NamedTuple's `_replace`, which torch.compile cannot trace."""
    kind: Any = type(record)
    found: Record = kind(*[fields[name] if name in fields else getattr(record, name) for name in kind._fields])
    return found

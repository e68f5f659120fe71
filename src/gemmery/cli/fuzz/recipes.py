"""Draws a recipe: all that a kernel's source depends on, which is the product, types, layouts and epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple, TypeVar

from gemmery.cli.fuzz.case import Fill, Function
from gemmery.cli.fuzz.epilogues import Epilogue, Grammar, draw_epilogue
from gemmery.problem import dtypes
from gemmery.problem.dtypes import BF16, C64, C128, E4M3, E5M2, F16, F32, F64, I8, DType

Option = TypeVar("Option")

_PRODUCTS = {"dense": 6, "batched": 3, "grouped": 3, "ragged rows": 3, "ragged K": 2, "partitioned": 1}
_TYPES = dict.fromkeys(dtypes.OPERAND_TYPES, 1) | {BF16: 9, F16: 5, F32: 5, F64: 3, E4M3: 4, I8: 2}
_WIDE_LIMITS = {F64: 1 << 26, F32: 4099, F16: 1023, BF16: 127, I8: 127, C128: 1 << 26, C64: 2051}
"""Integers that need all of a type's bits, or for f32 more than tf32 has, and whose sums are still exact."""
_PRECISIONS = {F32: ("tf32", "bf16x6")} | dict.fromkeys(dtypes.FP8, ("fast_accumulate",))
_ANY_SIZE = 1 << 30


def weighted(random: Random, weights: Mapping[Option, float]) -> Option:
    return random.choices(list(weights), list(weights.values()))[0]


@dataclass(frozen=True)
class Storage:
    """How an array lies in memory, whatever its shape."""

    dtype: DType
    column_major: bool = False
    alignment: int = 16
    """In bytes: of its start, and of its lines if they are padded."""
    padded: bool = False
    quirk: str | None = None
    """The innermost axis is "spaced", the batch is "interleaved" with lines, or `axis` is "reversed" or "repeated"."""
    axis: int = 0
    broadcast: tuple[bool, ...] = ()
    """Which axes have one element, from the last."""
    fill: Fill = 3
    """Of an argument."""


@dataclass(frozen=True)
class Operand:
    storage: Storage
    limit: int
    function: Function | None
    scale: str | None
    """The grain: "number", "tensor", "line", "1x128" or "128x128"."""
    scale_storage: Storage


class Bounds(NamedTuple):
    """On the sizes of a recipe's cases."""

    min: tuple[int, int, int] = 0, 0, 0
    max: tuple[int, int, int] = _ANY_SIZE, _ANY_SIZE, _ANY_SIZE
    square: bool = False
    members: int = _ANY_SIZE
    """Of a group. Planning is slow where each has launches of its own."""
    matrices: int = _ANY_SIZE
    """Along the first batch axis."""
    elements: int = 500_000
    """Of A, B and the result together, unless the case is to fill the whole device."""
    sms: int | None = None
    """The most multiprocessors to plan for, where only few make a small product take the feature's kernels."""


class Scope(NamedTuple):
    """What a recipe may be drawn from. Families narrow it."""

    products: frozenset[str] = frozenset(_PRODUCTS)
    types: tuple[DType, DType] | None = None
    """Of A and B. None is any pair that needs no family."""
    value_types: tuple[DType, ...] = ()
    """Of the outputs, if the usual ones cannot hold the values. Arguments may then have them too."""
    precision: str | None = None
    grammar: Grammar = Grammar()
    block_scales: bool = True
    several_bs: bool = True
    vectors: bool = True
    batch_rank: int = 4
    batch_invariant: bool = True
    bounds: Bounds = Bounds()

    def without(self, *products: str) -> Scope:
        return self._replace(products=self.products.difference(products))

    def bounded(self, **bounds: object) -> Scope:
        return self._replace(bounds=self.bounds._replace(**bounds))  # type: ignore[arg-type]

    def exact(self) -> Scope:
        """For a family that adds steps of its own to the epilogue."""
        return self._replace(grammar=self.grammar._replace(inexact=()))


@dataclass(frozen=True)
class Recipe:
    product: str
    batch_rank: int
    steps: tuple[int, ...]
    """For M, N and K: 16 for multiples of 16, a smaller power of two for its odd multiples, and 0 for always 1."""
    vectors: tuple[bool, bool]
    """Whether A, and B, have one axis."""
    a: Operand
    bs: tuple[Operand, ...]
    c: Storage | None
    in_place: bool
    args: tuple[Storage | None, ...]
    """None is a number."""
    epilogue: Epilogue
    outs: tuple[Storage, ...]
    """For the first results. A family that adds others also adds their arrays."""
    mixed_layouts: bool
    """Whether every second A of a group is transposed."""
    precision: str | None
    accumulator: str | None
    batch_invariant: bool
    bounds: Bounds
    tidy: bool
    """Whether everything is aligned."""

    @property
    def short_sums(self) -> bool:
        """Whether sums are exact only up to 2048."""
        return self.accumulator is not None or self.precision == "fast_accumulate"


def draw_recipe(random: Random, scope: Scope) -> Recipe:
    product = weighted(random, {name: weight for name, weight in _PRODUCTS.items() if name in scope.products})
    types = a_type, b_type = scope.types or _types(random)
    precision = scope.precision or random.choice([None, *_PRECISIONS.get(dtypes.promoted_type(*types), ())])
    accumulator = "float16" if a_type is b_type is F16 and random.random() < 0.1 else None
    # Much of the fastest code runs only when everything is aligned, which independent draws would seldom give.
    tidy = random.random() < 0.5
    classes = {16: 6, 8: 2, 4: 1, 2: 1, 1: 4}
    steps = [16 if tidy else weighted(random, classes | {0: 1.5 * (low <= 1)}) for low in scope.bounds.min]
    steps[1] = steps[not scope.bounds.square]
    batch_rank = min(scope.batch_rank, weighted(random, {1: 6, 2: 3, 3: 1, 4: 1})) * (product == "batched")

    products = weighted(random, {1: 16, 2: 3, 3: 0.5}) if scope.several_bs else 1
    arg_types = dict.fromkeys(dtypes.ALL_TYPES, 1) | {F32: 5} | dict.fromkeys(scope.value_types, 5) | {a_type: 10}
    args = [
        None if random.random() < 0.15 else _argument(random, arg_types, tidy, batch_rank)
        for _ in range(weighted(random, {0: 6, 1: 3, 2: 2, 3: 0.5}))
    ]
    c = _argument(random, arg_types, tidy, batch_rank) if products == 1 and random.random() < 0.4 else None
    epilogue = draw_epilogue(random, scope.grammar, products, len(args))
    out_types = dict.fromkeys(scope.value_types, 1) or (
        dict.fromkeys(dtypes.OUTPUT_TYPES, 1) | {F32: 5} | {dtypes.result_type(*types): 14}
    )
    outs = tuple(output_storage(random, weighted(random, out_types), tidy) for _ in epilogue.results)

    operands = [_operand(random, scope, types, side, tidy, batch_rank) for side in (0, 1)]
    plain = not any(each.function or each.scale for each in operands)
    if accumulator or precision == "fast_accumulate":
        operands = [replace(each, limit=1) for each in operands]
    elif plain and not (precision == "tf32" or epilogue.multiplies or scope.bounds.square) and random.random() < 0.35:
        side = random.randrange(2)
        operands[side] = replace(operands[side], limit=_WIDE_LIMITS.get(types[side], 3))
    a, b = operands
    bs = [b] * products
    if products > 1 and not tidy and random.random() < 0.3:
        bs[1] = replace(b, storage=replace(draw_storage(random, b_type, tidy, 0.5), broadcast=b.storage.broadcast))
    may_be_vectors = scope.vectors and plain and product in ("dense", "batched")
    return Recipe(
        product=product,
        batch_rank=batch_rank,
        steps=tuple(steps),
        vectors=(may_be_vectors and not steps[0], may_be_vectors and not steps[1]),
        a=a,
        bs=tuple(bs),
        c=c,
        in_place=c is not None and random.random() < 0.3,
        args=tuple(args),
        epilogue=epilogue,
        outs=outs,
        mixed_layouts=product == "grouped" and random.random() < 0.2,
        precision=precision,
        accumulator=accumulator,
        batch_invariant=scope.batch_invariant and random.random() < 0.08,
        bounds=scope.bounds,
        tidy=tidy,
    )


def _types(random: Random) -> tuple[DType, DType]:
    a_type = weighted(random, _TYPES)
    mixed = a_type in dtypes.FP8 or (a_type in dtypes.HALVES and random.random() < 0.15)
    return a_type, weighted(random, dict.fromkeys(dtypes.FP8, 1) | {E4M3: 8, E5M2: 2}) if mixed else a_type


def output_storage(random: Random, dtype: DType, tidy: bool) -> Storage:
    return draw_storage(random, dtype, tidy, 0.2, written=True)


def draw_storage(random: Random, dtype: DType, tidy: bool, transposed: float, written: bool = False) -> Storage:
    storage = Storage(dtype, random.random() < transposed, padded=random.random() < 0.7)
    if tidy:
        return replace(storage, quirk=weighted(random, {None: 5, "interleaved": 1}))
    quirks = {None: 14, "interleaved": 2, "spaced": 2, "reversed": 2, "repeated": 0 if written else 1}
    return replace(
        storage,
        alignment=max(dtype.size, weighted(random, {16: 5, 8: 1, 4: 1, 1: 3})),
        quirk=weighted(random, quirks),
        axis=random.choice((0, -2, -1)),
    )


def _operand(random: Random, scope: Scope, types: tuple[DType, DType], side: int, tidy: bool, batches: int) -> Operand:
    dtype, broadcast = types[side], (False, False, *(random.random() < 0.25 for _ in range(batches)))
    storage = replace(draw_storage(random, dtype, tidy, (0.35, 0.65)[side]), broadcast=broadcast)
    takes_blocks = scope.block_scales and dtypes.accumulator_type(dtypes.promoted_type(*types)) is F32
    blocks = takes_blocks * (2 if dtype.size == 1 else 0.5)
    grains = {None: 5 if dtype.size == 1 else 20, "number": 1, "tensor": 1, "line": 2, "1x128": blocks}
    scale = weighted(random, grains | {"128x128": blocks})
    scale_types = dtypes.FLOATS if scale in ("tensor", "line") else dtypes.HALVES
    scale_type = random.choice(scale_types) if random.random() < 0.3 else F32
    is_mapped = not scale and random.random() < 0.08
    function = Function(f"lambda x: {random.choice(scope.grammar.maps)}") if is_mapped else None
    return Operand(storage, 3, function, scale, draw_storage(random, scale_type, tidy, 0.5))


def _argument(random: Random, types: Mapping[DType, float], tidy: bool, batch_rank: int) -> Storage:
    matrix = weighted(random, {(False, False): 5, (False, True): 4, (True, False): 2, (True, True): 1})
    broadcast = (*matrix, *(random.random() < 0.5 for _ in range(max(batch_rank, 1))))
    return replace(draw_storage(random, weighted(random, types), tidy, 0.2), broadcast=broadcast)

"""Draws a recipe: all that a kernel's source depends on, which is the product, types, layouts and epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

from gemmery.cli.fuzz.case import Function
from gemmery.cli.fuzz.reference import ACTIVATIONS
from gemmery.problem import dtypes
from gemmery.problem.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, DType

Option = TypeVar("Option")

_PRODUCTS = {"dense": 6, "batched": 3, "grouped": 3, "ragged rows": 3, "ragged K": 2, "partitioned": 1}
_TYPES = dict.fromkeys(dtypes.OPERAND_TYPES, 1) | {BF16: 9, F16: 5, F32: 5, F64: 3, E4M3: 4, I8: 2}
_WIDE_LIMITS = {F64: 1 << 26, F32: 4099, F16: 1023, BF16: 127, I8: 127}
"""Integers that need all of a type's bits, or for f32 more than tf32 has, and whose sums are still exact."""

_MAPS = ("ops.relu(x)", "-x", "x + 1", "1 - ops.abs(x)")
_UNARY = ("ops.relu({})", "ops.abs({})", "ops.clamp({}, -20, 30)", "-({})", "({}) * 0.5", "{} + 1")
_BINARY = (
    "{0} + {1}",
    "{0} - {1}",
    "({0}) * {1}",
    "ops.maximum({0}, {1})",
    "ops.minimum({0}, 4 * {1})",
    "ops.where({1} > 0, {0}, {1})",
)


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


@dataclass(frozen=True)
class Operand:
    storage: Storage
    limit: int
    function: Function | None
    scale: str | None
    """The grain: "number", "tensor", "line", "1x128" or "128x128"."""
    scale_storage: Storage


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
    epilogue: Function | None
    outs: tuple[Storage, ...]
    mixed_layouts: bool
    """Whether every second A of a group is transposed."""
    precision: str | None
    accumulator: str | None
    batch_invariant: bool

    @property
    def short_sums(self) -> bool:
        """Whether sums are exact only up to 2048."""
        return self.accumulator is not None or self.precision == "fast_accumulate"


def draw_recipe(random: Random) -> Recipe:
    product, a_type = weighted(random, _PRODUCTS), weighted(random, _TYPES)
    mixed = a_type in dtypes.FP8 or (a_type in dtypes.HALVES and random.random() < 0.15)
    b_type = weighted(random, dict.fromkeys(dtypes.FP8, 1) | {E4M3: 8, E5M2: 2}) if mixed else a_type
    precisions = ("tf32", "bf16x6") if a_type is F32 else ("fast_accumulate",) if a_type in dtypes.FP8 else ()
    precision = random.choice([None, *precisions])
    accumulator = "float16" if a_type is b_type is F16 and random.random() < 0.1 else None
    # Much of the fastest code runs only when everything is aligned, which independent draws would seldom give.
    tidy = random.random() < 0.5
    steps = tuple(16 if tidy else weighted(random, {16: 6, 8: 2, 4: 1, 2: 1, 1: 4, 0: 1.5}) for _ in "MNK")
    batch_rank = weighted(random, {1: 6, 2: 3, 3: 1, 4: 1}) * (product == "batched")

    a, b = (_operand(random, dtype, tidy, batch_rank, side) for side, dtype in enumerate((a_type, b_type)))
    plain = not any((a.function, a.scale, b.function, b.scale))
    if accumulator or precision == "fast_accumulate":
        a, b = replace(a, limit=1), replace(b, limit=1)
    elif plain and precision != "tf32" and random.random() < 0.3:
        a = replace(a, limit=_WIDE_LIMITS.get(a_type, a.limit))
    bs = [b] * weighted(random, {1: 16, 2: 3, 3: 0.5})
    if len(bs) > 1 and not tidy and random.random() < 0.3:
        bs[1] = replace(b, storage=replace(_storage(random, b_type, tidy, 0.5), broadcast=b.storage.broadcast))
    may_be_vectors = plain and product in ("dense", "batched")

    args = [
        None if random.random() < 0.15 else _argument(random, a_type, tidy, batch_rank)
        for _ in range(weighted(random, {0: 6, 1: 3, 2: 2, 3: 0.5}))
    ]
    epilogue, outputs = _epilogue(random, len(bs), len(args))
    usual = dtypes.result_type(a_type, b_type)
    out_types = dict.fromkeys(dtypes.OUTPUT_TYPES, 1) | {F32: 5} | {usual: 14}
    outs = tuple(_storage(random, weighted(random, out_types), tidy, 0.2, written=True) for _ in range(outputs))
    c = _argument(random, a_type, tidy, batch_rank) if len(bs) == 1 and random.random() < 0.4 else None
    return Recipe(
        product=product,
        batch_rank=batch_rank,
        steps=steps,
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
        batch_invariant=random.random() < 0.08,
    )


def _storage(random: Random, dtype: DType, tidy: bool, transposed: float, written: bool = False) -> Storage:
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


def _operand(random: Random, dtype: DType, tidy: bool, batch_rank: int, side: int) -> Operand:
    broadcast = (False, False, *(random.random() < 0.25 for _ in range(batch_rank)))
    storage = replace(_storage(random, dtype, tidy, (0.35, 0.65)[side]), broadcast=broadcast)
    blocks = 0 if dtype in (F64, I8) else 2 if dtype in dtypes.FP8 else 0.5
    grains = {None: 5 if dtype.size == 1 else 20, "number": 1, "tensor": 1, "line": 2, "1x128": blocks}
    scale = weighted(random, grains | {"128x128": blocks})
    scale_type = random.choice(dtypes.FLOATS) if scale in ("tensor", "line") and random.random() < 0.3 else F32
    function = Function(f"lambda x: {random.choice(_MAPS)}") if not scale and random.random() < 0.08 else None
    return Operand(storage, 3, function, scale, _storage(random, scale_type, tidy, 0.5))


def _argument(random: Random, usual: DType, tidy: bool, batch_rank: int) -> Storage:
    dtype = weighted(random, dict.fromkeys(dtypes.ALL_TYPES, 1) | {F32: 5} | {usual: 10})
    matrix = weighted(random, {(False, False): 5, (False, True): 4, (True, False): 2, (True, True): 1})
    broadcast = (*matrix, *(random.random() < 0.5 for _ in range(max(batch_rank, 1))))
    return replace(_storage(random, dtype, tidy, 0.2), broadcast=broadcast)


def _epilogue(random: Random, products: int, args: int) -> tuple[Function | None, int]:
    """With the number of outputs."""
    if not args and random.random() < 0.6:
        return None, products
    names = [f"sum{index}" for index in range(products)] + [f"arg{index}" for index in range(args)]
    value = names[0]
    for name in names[1:]:
        value = random.choice(_BINARY).format(value, name)
    if random.random() < 0.5:
        value = random.choice(_UNARY).format(value)
    if random.random() < 0.25:
        value = f"ops.{random.choice(list(ACTIVATIONS))}(({value}) * 0.125)"
    several = random.random() < 0.2
    return Function(f"lambda {', '.join(names)}: {f'({value}, sum0)' if several else value}"), 1 + several

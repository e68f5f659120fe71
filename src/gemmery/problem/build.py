"""Validates a call's layouts, once, and turns them into a Problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gemmery.arithmetic import ceil_div
from gemmery.epilogue.operators import ADD, EXCESS, MODERATED, MULTIPLY
from gemmery.epilogue.program import INPUT, NUMBER, Program, Recorder
from gemmery.errors import ConfigError, DTypeError, GemmError, ShapeError
from gemmery.problem import dtypes
from gemmery.problem.dtypes import DType, dtype_of
from gemmery.problem.form import ALPHA, BETA, Form
from gemmery.problem.geometry import Geometry, as_rows_of_k, geometry_of
from gemmery.problem.limits import MAX_INT8_K, check_counts, check_launches
from gemmery.problem.overlap import overlaps_itself
from gemmery.problem.problem import SCALE_BLOCK, Kind, Operand, Problem
from gemmery.problem.quantization import Quantization, quantization_of
from gemmery.problem.view import View

PRECISIONS = {"tf32": (dtypes.F32,), "bf16x6": (dtypes.F32,), "fast_accumulate": dtypes.FP8}


@dataclass(frozen=True, eq=False)
class Member:
    """One problem, with the views of its buffers as the caller has them: the inputs, then the outputs."""

    problem: Problem | Quantization
    views: tuple[View, ...]
    outputs: int

    @property
    def outs(self) -> tuple[View, ...]:
        return self.views[-self.outputs :]

    @cached_property
    def dtypes(self) -> list[DType]:
        return [view.dtype for view in self.views]

    def twins(self) -> list[tuple[int, int]]:
        """Pairs of an argument's buffer and an output's that have one layout."""
        assert isinstance(self.problem, Problem)
        return [
            (arg.buffer, out.buffer)
            for arg in self.problem.args
            for out in self.problem.outs
            if (arg.strides, arg.dtype.size) == (out.strides, out.dtype.size)
        ]


@dataclass(frozen=True, eq=False)
class Job:
    """What a back end runs. Of G members, buffer j of member i is the call's buffer j·G + i."""

    form: Form
    members: Sequence[Member]

    @property
    def problems(self) -> list[Problem]:
        """Empty for a quantization."""
        return [member.problem for member in self.members if isinstance(member.problem, Problem)]

    @property
    def grouped(self) -> bool:
        return self.form.product == "grouped_matmul"

    @property
    def outputs(self) -> int:
        """How many of the buffers, the last ones, are written."""
        return len(self.members) * len(self.form.out_dtypes)

    def views(self) -> list[View]:
        return [view for column in zip(*(member.views for member in self.members), strict=True) for view in column]


def build_job(form: Form, count: int, views_of: Callable[[int], tuple[View, ...]]) -> Job:
    """An error in a group names its member."""
    check_counts(form)
    _check_options(form)
    members: list[Member] = []
    for index in range(count):
        try:
            members.append(build_member(form, views_of(index)))
            if members[-1].dtypes != members[0].dtypes:
                raise DTypeError(
                    f"its arrays are {members[-1].dtypes}, but those of problem 0 are {members[0].dtypes}: "
                    "a group shares its types"
                )
        except GemmError as error:
            if form.product != "grouped_matmul":
                raise
            raise type(error)(f"problem {index}: {error}") from None
    return Job(form, members)


def _check_options(form: Form) -> None:
    """A Form becomes a key of several caches. A tensor can be hashed, and they would keep it alive."""
    for option in (*form.out_dtypes, form.precision, form.batch_invariant):
        if hasattr(option, "__array__") and not isinstance(option, type | np.generic):
            raise DTypeError("out_dtype, precision and batch_invariant each take one plain value, not an array")


@lru_cache(maxsize=16384)
def build_member(form: Form, views: tuple[View, ...]) -> Member:
    """`views` may stop before the outputs, which are then laid out packed."""
    if form.product == "quantize":
        return Member(*quantization_of(form, views), len(form.out_dtypes))
    named = dict(zip(form.roles(), views, strict=False))
    names = form.operand_names()
    a, b = named["a"], named[names[1]]
    default_type = _check_operands(named, names)
    ends = named.get("ends")
    if ends:
        dtype_of(ends.dtype, "ends", (dtypes.I32, dtypes.I64))
    geometry = geometry_of(form, a, b, ends)

    args = [geometry.output(view, role) for role, view in named.items() if role.endswith("of args") or role == "c"]
    unread = {len(args) - 1} if form.has_c and form.zero_beta else set()
    operands: list[Operand] = []
    factors: list[int | None] = []  # For each operand, the argument that scales the sums.
    for name, operand_form in zip(names, form.operands, strict=True):
        view = geometry.operand(named[name], name != "a", name)
        scale = named.get(f"the scale of {name}")
        block_scale, grain, factor = _scale_of(name, scale, named[name], geometry) if scale else (None, 0, None)
        operands.append(Operand(view, operand_form.function, block_scale, grain))
        factors.append(len(args) if factor else None)
        args += [factor] if factor else []
    if len({(operand.grain, operand.scale and operand.scale.dtype) for operand in operands[1:]}) > 1:
        raise ShapeError("the Bs have block scales of different grains or types: quantise them alike")

    no_groups = geometry.kind is Kind.RAGGED_ROWS and ends is not None and ends.shape == (0,)
    if form.zero_alpha:
        unread |= {factor for factor in factors if factor is not None}
    outs = _outputs(form, named, geometry, default_type)
    problem = Problem(
        a=operands[0],
        bs=tuple(operands[1:]),
        outs=tuple(geometry.output(out, "out") for out in outs),
        args=tuple(args),
        program=_program(form, factors),
        numbers=form.numbers,
        precision=_precision(form.precision, a.dtype),
        batch_invariant=form.batch_invariant,
        reads_operands=not (form.zero_alpha or no_groups),
        unread_args=frozenset(range(len(args)) if no_groups else unread),
        kind=geometry.kind,
        ends=ends,
        partition=geometry.partition,
    )
    check_launches(problem)
    return Member(problem, (*views[: outs[0].buffer], *outs), len(outs))


def _check_operands(named: dict[str, View], names: list[str]) -> DType:
    """Gives the default type of the result."""
    for name in names:
        dtype_of(named[name].dtype, name, dtypes.OPERAND_TYPES)
    a, b, *others = (named[name] for name in names)
    for name, other in zip(names[2:], others, strict=True):
        if other.dtype is not b.dtype:
            raise DTypeError(f"{name} is {other.dtype}, but b[0] is {b.dtype}: all Bs must have one type")
        if other.shape != b.shape:
            raise ShapeError(f"{name} has shape {other.shape}, but b[0] has {b.shape}: all Bs must have one shape")
    if a.dtype is dtypes.I8 and a.shape[-1:] > (MAX_INT8_K,):
        raise ShapeError(f"K is {a.shape[-1]:,}, and int8 sums could overflow past {MAX_INT8_K:,}: sum it in parts")
    return dtypes.result_type(a.dtype, b.dtype)


def _precision(given: object, operand: DType) -> str | None:
    if given is None:
        return None
    precision = str(given).strip().lower()
    if precision not in PRECISIONS:
        raise ConfigError(f"precision must be None or one of {', '.join(PRECISIONS)}, not {given!r}")
    if operand not in PRECISIONS[precision]:
        raise ConfigError(
            f"precision={precision!r} is for {' or '.join(map(str, PRECISIONS[precision]))} inputs, not {operand}"
        )
    return precision


def _scale_of(name: str, scale: View, values: View, geometry: Geometry) -> tuple[View | None, int, View | None]:
    """A block scale with its grain, or else a factor of the finished sums."""
    role, is_b = f"the scale of {name}", name != "a"
    dtype_of(scale.dtype, role, dtypes.FLOATS)
    scale = scale.squeezed_if_single(len(values.shape))
    if scale.shape and len(scale.shape) != len(values.shape):
        raise ShapeError(
            f"{role} has shape {scale.shape}, which is ambiguous for values of shape {values.shape}: "
            "give a scalar, or as many axes as the values have, such as (M, 1) or (1, N)"
        )
    as_rows_of_k(scale, is_b).broadcast((*values.shape[:-2], *as_rows_of_k(scale, is_b).shape[-2:]), role)
    lifted = geometry.operand(scale, is_b, role)
    rows, blocks = lifted.shape[-2:]
    extent = geometry.n if is_b else geometry.m
    if rows in (1, extent) and blocks == 1:
        factor = lifted.transposed if is_b else lifted
        return None, 0, factor.broadcast((*geometry.batch, geometry.m, geometry.n), role)
    if rows not in (1, extent, ceil_div(extent, SCALE_BLOCK)) or blocks not in (1, ceil_div(geometry.k, SCALE_BLOCK)):
        raise ShapeError(
            f"{role} has shape {scale.shape}, which does not fit values of shape {values.shape}: it needs one entry, "
            f"or one for each {SCALE_BLOCK} elements, along each axis, "
            f"or one for each element along {'N' if is_b else 'M'}"
        )
    if scale.dtype not in (dtypes.F32, *dtypes.HALVES) or dtypes.sum_type(values.dtype) is not dtypes.F32:
        raise DTypeError(
            "block scales must be float32, bfloat16 or float16, on values summed in float32, "
            f"but {role} is {scale.dtype} on {values.dtype}"
        )
    return lifted, 1 if rows == extent and rows > 1 else SCALE_BLOCK, None


def _outputs(form: Form, named: dict[str, View], geometry: Geometry, default_type: DType) -> list[View]:
    roles, outs = form.roles(), []
    first = len(roles) - len(form.out_dtypes)
    for buffer, asked in enumerate(form.out_dtypes, first):
        role = roles[buffer]
        wanted = None if asked is None else dtype_of(asked, "out_dtype", dtypes.OUTPUT_TYPES)
        out = named.get(role) or View.packed(buffer, wanted or default_type, geometry.result)
        if dtype_of(out.dtype, role, dtypes.OUTPUT_TYPES) is not (wanted or out.dtype):
            raise DTypeError(f"{role} is {out.dtype}, but out_dtype is {wanted}: leave out_dtype out")
        if out.shape != geometry.result:
            raise ShapeError(f"{role} has shape {out.shape}, but the result has {geometry.result}")
        if overlaps_itself(out):
            raise ShapeError(
                f"{role} overlaps itself (strides {out.strides}), as a broadcast view does: pass a real array"
            )
        outs.append(out)
    return outs


def _program(form: Form, factors: list[int | None]) -> Program:
    """The scales, alpha, beta and C, and then the caller's epilogue."""
    products = len(form.operands) - 1
    record = Recorder()

    def scales(operand: int) -> list[int]:
        factor, number = factors[operand], form.operands[operand].scale_number
        if factor is not None:
            return [record.leaf(INPUT, products + factor)]
        return [] if number is None or form.zero_alpha else [record.leaf(NUMBER, number)]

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
        alpha = record.leaf(NUMBER, ALPHA)
        for excess in last:
            alpha = record.apply(MULTIPLY, [alpha, excess])
        value = record.apply(MULTIPLY, [value, alpha])
        if form.has_c:
            c = record.leaf(INPUT, products + form.args)
            value = record.apply(ADD, [value, record.apply(MULTIPLY, [c, record.leaf(NUMBER, BETA)])])
        return value

    if form.epilogue is None:
        return record.program([linear(INPUT, index) for index in range(products)])
    return record.program(form.epilogue.run(linear, record.apply)).pruned()

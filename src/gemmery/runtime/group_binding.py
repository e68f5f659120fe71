"""Binds a grouped product as a single one, whose arrays each stand for a column of the members' own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmery.errors import DTypeError, ShapeError
from gemmery.expr.recording import NUMBER_TYPES
from gemmery.problem.operands import Gathered, LowBit, Mapped, Scaled
from gemmery.problem.signature import (
    GROUPED,
    changed,
)
from gemmery.runtime.binding import COMPOUND, CodedColumn, bind, kind_of
from gemmery.runtime.call import Call, Options


def bind_grouped(a: Any, b: Any, *, options: Options) -> Call:
    """Binds the first member, as a pattern for columns of arrays."""
    count = len(_listed("a", a, None))
    c_list, out_list = options.c, options.out
    for name, given in (("b", b), ("c", c_list), ("out", out_list)):
        if name == "b" or given is not None:
            _listed(name, given, count)
    a, b = (_column_of(name, given) for name, given in (("a", a), ("b", b)))
    args = options.args
    if type(args) in (tuple, list):
        args = [_Column(_listed("each list in args", arg, count)) if type(arg) is list else arg for arg in args]
    columns = {
        "args": args,
        "c": None if c_list is None else _Column(c_list),
        "out": None if out_list is None else _column_of("out", out_list),
    }
    call = bind(GROUPED, a, b, changed(options, **columns))

    def flat(columns: list[Any]) -> list[Any]:
        arrays: list[Any] = []
        for column in columns:
            arrays += column.arrays if type(column) in _COLUMNS else [column] * count
        return arrays

    return changed(call, inputs=flat(call.inputs), outs=call.outs and flat(call.outs), members=count)


class _Column(NamedTuple):
    """Stands for one array of every member."""

    arrays: Sequence[Any]


_COLUMNS = _Column, CodedColumn


def _listed(name: str, given: Any, count: int | None) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)):
        raise DTypeError(f"{name} must be a list with one entry for each problem, not {type(given).__name__}")
    if count is not None and len(given) != count:
        raise ShapeError(f"a has {count} entries, but {name} has {len(given)}: give one for each problem")
    return given


def _column_of(name: str, members: Sequence[Any]) -> Any:
    """A list of like things, as one such thing that holds columns."""
    kinds = set(map(type, members))
    if not kinds & COMPOUND:
        return _Column(members)
    first = members[0]
    if kinds == {tuple} and all(len(member) == len(first) for member in members):
        return tuple(_column_of(name, column) for column in zip(*members, strict=True))
    if kinds == {Mapped} and all(member.function is first.function for member in members):
        return Mapped(_Column([member.values for member in members]), first.function)
    if kinds == {Gathered} and all(member.axis == first.axis for member in members):
        values, indices = [member.values for member in members], [member.index for member in members]
        return Gathered(_Column(values), _Column(indices), axis=first.axis)
    if kinds == {LowBit} and all(
        [(kind_of(x), x.scale is None) == (kind_of(first), first.scale is None) for x in members]
    ):
        data = CodedColumn([x.data for x in members], tuple([(x.rows, x.columns) for x in members]))
        scale = None if first.scale is None else _Column([x.scale for x in members])
        order = None if first.order is None else _Column([x.order for x in members])
        return LowBit(data, first.coding, first.rows, first.columns, scale, order, first.transposed)
    if kinds == {Scaled}:
        scales = [member.scale for member in members]
        numbers = {float(scale) if isinstance(scale, NUMBER_TYPES) else None for scale in scales}
        if len(numbers) == 1:
            return Scaled(
                _Column([member.values for member in members]), _Column(scales) if None in numbers else first.scale
            )
    raise DTypeError(
        f"the entries of {name} must be alike: all arrays, tuples of one length, Mapped by one function, "
        "Gathered along one axis, 4-bit weights of one coding and orientation, or Scaled by arrays or by one number"
    )

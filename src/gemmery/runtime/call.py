"""A call that has been taken apart: into arrays, numbers, and the Signature that describes the rest."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.kernels.config import Config
from gemmery.problem.dtypes import DType, dtype_of
from gemmery.problem.signature import Signature

_new = tuple.__new__  # Three times as fast as a NamedTuple's own constructor.


class Call(NamedTuple):
    signature: Signature
    config: Config | None
    inputs: list[Any]
    outs: list[Any] | None
    """In a group, both hold the first array of every member, then the second, and so on."""
    numbers: list[float]
    members: int
    several: bool
    """Whether each result is a tuple."""


def result_count(call: Call) -> int:
    return call.members * len(call.signature.out_dtypes)


def input_types(call: Call) -> list[DType]:
    """Of the first member's arrays."""
    return [dtype_of(each.dtype, "an array") for each in call.inputs[:: call.members]]


class FrozenCall(NamedTuple):
    """All of a call but its arrays, as a key."""

    signature: Signature
    config: Config | None
    number_bits: bytes
    """As floats, 0 would equal -0, and NaN would not equal itself."""
    members: int
    inputs: int

    @staticmethod
    def of(call: Call) -> FrozenCall:
        signature, config, inputs, _, numbers, members, _ = call
        return _new(FrozenCall, (signature, config, array("d", numbers).tobytes(), members, len(inputs)))

    def on(self, arrays: Sequence[Any]) -> Call:
        """The inputs, and then any outputs."""
        inputs, outs, numbers = list(arrays[: self.inputs]), list(arrays[self.inputs :]), array("d", self.number_bits)
        return Call(self.signature, self.config, inputs, outs or None, numbers.tolist(), self.members, True)


class Options(NamedTuple):
    """The keywords that every product takes."""

    c: Any = None
    alpha: complex = 1.0
    beta: complex | None = None
    out: Any = None
    out_dtype: Any = None
    epilogue: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    precision: str | None = None
    batch_invariant: bool = False
    symmetric: bool = False
    config: Config | None = None

"""All of a problem but its sizes and its layout, as options that every command shares, and the call that it means."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.lib.stride_tricks import as_strided

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.cli.epilogues import EPILOGUES, NamedEpilogue
from gemmery.cli.problems import Size, numbers_in, with_options
from gemmery.interop import describe
from gemmery.lowbit.encoding import coding_for
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, LOW_BIT_FORMATS, NVFP4
from gemmery.problem.dtypes import F32, HALVES, I8, I32, DType, dtype_of
from gemmery.problem.job import Job
from gemmery.problem.operands import Block
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.problem.view import packed_strides
from gemmery.runtime.call import Call
from gemmery.runtime.request import validate

Allocate = Callable[[tuple[int, ...], DType], Any]
_GRAINS: dict[str, Block | None] = {"none": None, "tensor": (None, None), "row": (1, None)}
"""Of a matrix of (M or N, K)."""


def empty(shape: tuple[int, ...], dtype: DType) -> Any:
    try:
        return np.empty(shape, dtype.numpy)
    except ValueError as error:
        raise MemoryError(str(error)) from error


def unbacked(shape: tuple[int, ...], dtype: DType) -> Any:
    """A packed array with no memory behind it, for planning. Nothing may read it."""
    strides = [stride * dtype.size for stride in packed_strides(shape)]
    try:
        return as_strided(np.empty(1, f"V{dtype.size}"), shape, strides, writeable=False).view(dtype.numpy)
    except (ValueError, OverflowError) as error:
        raise gm.ShapeError(f"an array of shape {shape} is too large for any memory") from error


class Arguments(NamedTuple):
    product: Callable[..., Any]
    operands: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Any:
        return self.product(*self.operands, **self.keywords)

    def call(self) -> Call:
        return call_of("a command", *self)

    def job(self) -> Job:
        return validate(describe(self.call(), "a command"))


def _of_operands(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Operands and result", **more)


def _of_product(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Product (dense by default)", **more)


@dataclass(frozen=True)
class Description:
    """Its fields are the options, as they were typed. What no call could mean is refused here, and the rest by gm."""

    dtype: Annotated[str, _of_operands("The type of A and B, such as c64, f64, f32, f16, bf16, e4m3 or int8.")] = "bf16"
    b_dtype: Annotated[str | None, _of_operands("The type of B, if it differs.")] = None
    out_dtype: Annotated[str | None, _of_operands("The type of the result.")] = None
    weights: Annotated[str | None, _of_operands("B is quantised: int4, mxfp4, nvfp4, int8, e4m3 or e5m2.")] = None
    scales: Annotated[
        str | None,
        _of_operands("tensor, row, 1x128, 128x128 or none: for both operands, or as A,B. With --weights, for B."),
    ] = None
    gathered: Annotated[bool, _of_operands("An index picks A's rows, or its K with --ragged-k.", "--gathered")] = False
    gathered_from: Annotated[int | None, _of_operands("Likewise, from this many.", min=1)] = None
    gram: Annotated[bool, _of_operands("B is A's transpose, in the same memory.", "--gram")] = False
    symmetric: Annotated[bool, _of_operands("Promise a symmetric result.", "--symmetric")] = False
    epilogue: Annotated[str, _of_operands(f"{', '.join(EPILOGUES)}.")] = "none"
    precision: Annotated[str | None, _of_operands("emulated, tf32, bf16x6 or fast_accumulate.")] = None
    batch_invariant: Annotated[bool, _of_operands("Keep each row's bits independent of M.", "--batch-invariant")] = (
        False
    )
    batch: Annotated[int, _of_product("This many matrices of each shape.", min=1)] = 1
    grouped: Annotated[bool, _of_product("All the shapes as one group.", "--grouped")] = False
    ragged_rows: Annotated[int | None, _of_product("M in this many uneven groups.", min=1)] = None
    ragged_k: Annotated[int | None, _of_product("K in this many uneven groups.", min=1)] = None
    partitions: Annotated[int | None, _of_product("K in this many partitions.", min=1)] = None
    multiple: Annotated[int, _of_product("What a partition's size is a multiple of.", min=1)] = 1

    def __post_init__(self) -> None:
        if sum(map(bool, (self.batch > 1, self.grouped, self.ragged_rows, self.ragged_k, self.partitions))) > 1:
            raise gm.ConfigError("choose one of --batch, --grouped, --ragged-rows, --ragged-k and --partitions")
        (a, b), (of_a, of_b), bs = self.types, self.blocks, self.named_epilogue.bs
        for is_wrong, message in (
            (self.multiple > 1 and not self.partitions, "--multiple is for --partitions: give that too"),
            (self.weights and self.b_dtype, "--weights gives the type of B: leave --b-dtype out"),
            (self.weights and a not in HALVES, f"--weights needs a --dtype of f16 or bf16, not {a}"),
            (self.gathers and of_a, "a gathered A cannot have scales: scale B alone, as in --scales none,row"),
            (self.gathers and self.batch > 1, "--gathered takes one matrix: leave --batch out"),
            (
                self.gram and (a is not b or of_a != of_b or self.gathers or self.ragged_rows or bs > 1),
                "--gram makes B of A, so it takes no other type or scales for B, no --weights, --gathered or "
                "--ragged-rows, and no epilogue with two Bs",
            ),
        ):
            if is_wrong:
                raise gm.ConfigError(message)

    @property
    def gathers(self) -> bool:
        return self.gathered or self.gathered_from is not None

    @property
    def is_square(self) -> bool:
        return self.gram or self.symmetric

    @cached_property
    def named_epilogue(self) -> NamedEpilogue:
        if (name := self.epilogue.strip().lower().replace("_", "-")) not in EPILOGUES:
            raise gm.ConfigError(f"--epilogue must be one of {', '.join(EPILOGUES)}, not {self.epilogue!r}")
        return EPILOGUES[name]

    @cached_property
    def low_bit_format(self) -> str | None:
        return name if (name := (self.weights or "").strip().lower()) in LOW_BIT_FORMATS else None

    @cached_property
    def types(self) -> tuple[DType, DType]:
        """Of the arrays of A and B."""
        allowed = *dtypes.COMPLEX, *dtypes.OPERAND_TYPES
        a = dtype_of(self.dtype, "--dtype", allowed)
        if self.weights is None:
            return a, dtype_of(self.b_dtype or a, "--b-dtype", allowed)
        return a, I8 if self.low_bit_format else dtype_of(self.weights, "--weights", (I8, *dtypes.FP8), LOW_BIT_FORMATS)

    @cached_property
    def blocks(self) -> tuple[Block | None, Block | None]:
        """Of the scales of A and B. None gives a 4-bit weight its format's own."""
        if self.scales is None:
            return None, _GRAINS["row"] if self.weights and not self.low_bit_format else None
        *of_a, of_b = map(self._block, self.scales.lower().split(","))
        if len(of_a) > (not self.weights):
            wanted = "one grain with --weights, which is B's" if self.weights else "one grain, or A's and B's"
            raise gm.ConfigError(f"--scales takes {wanted}, not {self.scales!r}")
        return None if self.weights else of_a[0] if of_a else of_b, of_b

    def _block(self, word: str) -> Block | None:
        if word.strip() in _GRAINS:
            return _GRAINS[word.strip()]
        sides = numbers_in(word) or []
        if len(sides) == 2 and (self.low_bit_format or sides in ([1, SCALE_BLOCK], [SCALE_BLOCK, SCALE_BLOCK])):
            return sides[0], sides[1]
        raise gm.ConfigError(f"a grain of --scales is tensor, row, 1x128, 128x128 or none, not {word!r}")

    def __str__(self) -> str:
        a, b = self.types
        words = [a.name if a is b else f"{a} by {self.low_bit_format or b}"]
        words += [f"scales {self.scales}"] * bool(self.scales) + ["gathered"] * self.gathers
        words += ["by its own transpose"] * self.gram + ["symmetric"] * self.symmetric
        return ", ".join(words + [f"epilogue {self.epilogue}"] * (self.named_epilogue is not EPILOGUES["none"]))

    def problems(self, sizes: list[Size], layouts: list[str]) -> Iterator[tuple[list[Size], str]]:
        """The sizes and the layout of each call."""
        return (
            (members, layout) for members in ([sizes] if self.grouped else [[x] for x in sizes]) for layout in layouts
        )

    def flops(self, sizes: Sequence[Size]) -> float:
        """Of the whole result, even where it is symmetric."""
        parts = 1 << sum(dtype.part is not None for dtype in self.types)
        return parts * self.named_epilogue.bs * self.batch * sum(size.flops for size in sizes)

    def arguments(
        self, sizes: Sequence[Size], layout: str, config: gm.Config | None = None, allocate: Allocate = unbacked
    ) -> Arguments:
        """Its arrays lie as those of gm.quantize do, and their values are undefined."""
        members = [self._arrays(size, layout, allocate) for size in sizes]
        a, b, bias, c = map(list, zip(*members, strict=True)) if self.grouped else members[0]
        own = self.named_epilogue
        keywords = {
            "c": c if own.has_c else None,
            "epilogue": own.function,
            "args": (bias,) * own.has_bias,
            "out_dtype": self.out_dtype,
            "precision": self.precision,
            "batch_invariant": self.batch_invariant,
            "symmetric": self.symmetric,
            "config": config,
        }
        if self.partitions:
            return Arguments(gm.partitioned_matmul, (a, b, self.partitions), keywords | {"multiple": self.multiple})
        if groups := self.ragged_rows or self.ragged_k:
            return Arguments(gm.ragged_matmul, (a, b, allocate((groups,), I32)), keywords)
        return Arguments(gm.grouped_matmul if self.grouped else gm.matmul, (a, b), keywords)

    def _arrays(self, size: Size, layout: str, allocate: Allocate) -> tuple[Any, Any, Any, Any]:
        """One member's A, B or Bs, bias and C."""
        (m, n, k), own, stack = size, self.named_epilogue, (self.batch,) * (self.batch > 1)
        if self.gram and (m != n or layout[0] == layout[1]):
            raise gm.ShapeError(f"--gram needs M and N to be equal and a layout of tn or nt, not {size} {layout}")
        a = self._a(stack, size, layout[0] == "t", allocate)
        of_b = (*((self.ragged_rows,) if self.ragged_rows else stack), n, k)
        bs = tuple(a.mT if self.gram else self._b(of_b, layout[1] == "n", allocate) for _ in range(own.bs))
        result, slices = dtypes.result_type(*self.types), self.ragged_k or self.partitions
        bias = allocate((n,), result) if own.has_bias else None
        c = allocate((*((slices,) if slices else stack), m, n), result) if own.has_c else None
        return a, bs if own.bs > 1 else bs[0], bias, c

    def _a(self, stack: tuple[int, ...], size: Size, is_k_major: bool, allocate: Allocate) -> Any:
        (m, _, k), dtype = size, self.types[0]
        if not self.gathers:
            return _operand((*stack, m, k), dtype, self.blocks[0], is_k_major, allocate)
        if self.ragged_k:
            values = _operand((m, self.gathered_from or k), dtype, None, is_k_major, allocate)
            return gm.Gathered(values.T, allocate((k,), I32)).T
        return gm.Gathered(
            _operand((self.gathered_from or m, k), dtype, None, is_k_major, allocate), allocate((m,), I32)
        )

    def _b(self, shape: tuple[int, ...], is_k_major: bool, allocate: Allocate) -> Any:
        """`shape` is (..., N, K)."""
        if not self.low_bit_format:
            return _operand(shape, self.types[1], self.blocks[1], is_k_major, allocate).mT
        *stack, n, k = shape
        rows, columns = (n, k) if is_k_major else (k, n)
        coding = coding_for(self.low_bit_format, self.blocks[1], columns, self.types[0])
        data = allocate((*stack, ceil_div(rows, BAND_ROWS), coding.band_bytes(columns)), I8)
        scale = allocate((*stack, 1, 1) if stack else (), F32) if coding.format == NVFP4 else None
        return gm.LowBit(data, coding, rows, columns, scale, transposed=is_k_major)


def _operand(shape: tuple[int, ...], dtype: DType, block: Block | None, is_k_major: bool, allocate: Allocate) -> Any:
    """Of shape (..., M or N, K)."""

    def matrix(rows: int, columns: int, dtype: DType) -> Any:
        if is_k_major:
            return allocate((*shape[:-2], rows, columns), dtype)
        return allocate((*shape[:-2], columns, rows), dtype).mT

    values = matrix(shape[-2], shape[-1], dtype)
    if block is None:
        return values
    rows, columns = (ceil_div(extent, side) if side else 1 for extent, side in zip(shape[-2:], block, strict=True))
    return gm.Scaled(values, matrix(rows, columns, F32) if any(block) else allocate((), F32))


with_description = with_options(
    "description", list(inspect.signature(Description, eval_str=True).parameters.values()), Description
)

"""Validates a call's layouts, once, and turns them into a Problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.expr.reductions import Reduction, reductions_of
from gemmery.problem import coded_operands, dtypes, reduced
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType, dtype_of
from gemmery.problem.full_program import full_program
from gemmery.problem.geometry import Geometry, as_rows_of_k
from gemmery.problem.group import Group, checked_member
from gemmery.problem.job import Job, Member
from gemmery.problem.limits import MAX_INT8_K, check_counts, check_launches
from gemmery.problem.overlap import overlaps_itself
from gemmery.problem.problem import EMULATED, MAX_EXTENT, SCALE_BLOCK, Gather, Operand, Problem
from gemmery.problem.products import symmetric
from gemmery.problem.products.base import Product
from gemmery.problem.products.grouped import Apart
from gemmery.problem.products.registry import product_of
from gemmery.problem.quantization import quantization_of
from gemmery.problem.routines import Routine
from gemmery.problem.signature import GROUPED, QUANTIZE, ROUTINE, Places, Signature, places_of
from gemmery.problem.view import View

PRECISIONS = {
    "tf32": (dtypes.F32,),
    "bf16x6": (dtypes.F32,),
    "fast_accumulate": dtypes.FP8,
    EMULATED: (dtypes.F32, dtypes.F64, *dtypes.COMPLEX),
}
_RESULT_TYPES = (*dtypes.OUTPUT_TYPES, *dtypes.COMPLEX)


def build_job(
    signature: Signature,
    layouts: Sequence[Any],
    count: int,
    views_of: Callable[[Any], tuple[View, ...]],
    strides_in_bytes: bool = False,
    own_transpose: bool = False,
) -> Job:
    """Of `count` members. `views_of` turns the layouts of one member into views."""
    check_counts(signature)

    def build(index: int) -> Member:
        return build_member(signature.of_members([index]), views_of(layouts[index::count]), own_transpose)

    if signature.product != GROUPED:
        return Job(signature, [build(0)], own_transpose)
    first = checked_member(build, 0, None)
    if isinstance(first.problem, Problem) and first.problem.product.is_group:
        return Job(signature, Group(signature, layouts, count, strides_in_bytes, first, build))
    return Job(signature, [first, *(checked_member(build, index, first) for index in range(1, count))])


@lru_cache(maxsize=16384)
def build_member(signature: Signature, views: tuple[View, ...], own_transpose: bool = False) -> Member:
    """`views` may stop before the outputs, which are then laid out packed."""
    if signature.product == QUANTIZE:
        return Member(*quantization_of(signature, views), len(signature.out_dtypes))
    if signature.product == ROUTINE:
        return Member(routine := Routine.of(signature, views), (*routine.inputs, *routine.outs), len(routine.outs))
    places, given = places_of(signature), views
    views, gathers = _gathered(signature, places, views)
    if signature.is_coded:
        views = coded_operands.as_operands(signature, places, views)
    _check_operands(views, places)
    a, b = (views[place] for place in places.operands[:2])
    ends = None if places.ends is None else views[places.ends]
    if ends:
        dtype_of(ends.dtype, "ends", dtypes.INDEX_TYPES)
    product, has_complex = product_of(signature, b.shape), _has_complex(signature, views)
    geometry = Geometry.of(Apart() if has_complex and product.is_group else product, a, b, ends)

    args = [geometry.output(views[place], places.labels[place]) for place in places.of_result]
    unread = {len(args) - 1} if signature.has_c and signature.zero_beta else set()
    operands, factors = _operands(signature, places, views, geometry, args)
    if signature.zero_alpha:
        unread |= {factor for factor in factors if factor is not None}
    no_groups = geometry.product.cuts_rows and ends is not None and ends.shape == (0,)
    operands = [
        each._replace(gather=gather) if gather else each for each, gather in zip(operands, gathers, strict=True)
    ]
    for index, (own, place, at) in enumerate(zip(signature.operands, places.operands, places.orders, strict=True)):
        if own.coded:
            coded = coded_operands.coded_of(own.coded, given[place], None if at is None else given[at], geometry)
            operands[index] = operands[index]._replace(coded=coded)
    reductions = reduced.checked(signature, geometry)
    defaults = default_types(signature, [view.dtype for view in views], has_complex)
    product, outs, computed = _results(signature, places, views, geometry, defaults, reductions)
    problem = Problem(
        product=product,
        a=operands[0],
        bs=tuple(operands[1:]),
        outs=tuple(computed),
        args=tuple(args),
        program=full_program(signature, tuple(factors)),
        numbers=signature.numbers,
        precision=_precision(signature.precision, dtypes.promoted_type(a.dtype, b.dtype)),
        batch_invariant=signature.batch_invariant,
        reads_operands=not (signature.zero_alpha or no_groups),
        unread_args=frozenset(range(len(args)) if no_groups else unread),
        ends=ends,
    )
    is_hermitian, scales = False, len(args) - len(places.of_result)
    if has_complex:
        from gemmery.problem import complex_values

        problem = complex_values.problem_in_parts(problem)
        is_hermitian = own_transpose and complex_values.is_hermitian(signature, problem)
    if signature.symmetric:
        problem = symmetric.as_promised(problem, geometry.result, min(len(a.shape), len(b.shape)) < 2)
    elif own_transpose and not product.quantized:
        problem = symmetric.where_seen(problem, len(problem.args) - scales, is_hermitian)
    check_launches(problem)
    return Member(problem, (*given[: places.inputs], *outs), len(outs))


def _has_complex(signature: Signature, views: Sequence[View]) -> bool:
    asked = [dtype_of(each, "out_dtype") for each in signature.out_dtypes if each is not None]
    return any([dtype.part for dtype in (*asked, *(view.dtype for view in views))]) or signature.has_complex_steps


def default_types(signature: Signature, inputs: Sequence[DType], may_be_complex: bool = True) -> list[DType]:
    """Of each output, from the types of one member's inputs."""
    product = dtypes.result_type(inputs[0], inputs[1 + signature.operands[0].scale_array])
    are_complex = [False] * len(signature.out_dtypes)
    if may_be_complex:
        from gemmery.problem.complex_values import complex_results

        are_complex = complex_results(signature, inputs)
    reductions = [None] * len(are_complex) if signature.epilogue is None else reductions_of(signature.epilogue)
    pairs = zip(reductions, are_complex, strict=True)
    return [reduced.default_type(product, reduction, is_complex) for reduction, is_complex in pairs]


def _gathered(
    signature: Signature, places: Places, views: tuple[View, ...]
) -> tuple[tuple[View, ...], list[Gather | None]]:
    """The views, with each gathered operand in the shape that its index gives it."""
    seen, gathers = list(views), list[Gather | None]()
    for operand, place, at in zip(signature.operands, places.operands, places.indices, strict=True):
        if at is None:
            gathers.append(None)
            continue
        values, index, axis = views[place], views[at], operand.gathered
        if (len(values.shape), len(index.shape)) != (2, 1) or axis not in (-2, -1):
            raise ShapeError(
                f"Gathered takes a matrix and a vector of indices, but {places.labels[place]} has shapes "
                f"{values.shape} and {index.shape}: reshape them, and then the result"
            )
        if values.shape[axis] > MAX_EXTENT:
            raise ShapeError(f"Gathered picks among {MAX_EXTENT:,} rows at most, not {values.shape[axis]:,}")
        seen[place] = values.resized(axis, index.shape[0])
        gathers.append(Gather(index, along_k=(axis == -1) == (not gathers), bound=values.shape[axis]))
    if len({gather.indices.dtype for gather in gathers[1:] if gather}) > 1:
        raise DTypeError("the indices of all Bs must have one type")
    return tuple(seen), gathers


def _check_operands(views: tuple[View, ...], places: Places) -> None:
    for place in places.operands:
        dtype_of(views[place].dtype, places.labels[place], dtypes.FACTOR_TYPES)
    a, b, *others = (views[place] for place in places.operands)
    for other in others:
        label = places.labels[other.buffer]
        if other.dtype.plain is not b.dtype.plain:
            raise DTypeError(f"{label} is {other.dtype}, but b[0] is {b.dtype}: all Bs must have one type")
        if other.shape != b.shape:
            raise ShapeError(f"{label} has shape {other.shape}, but b[0] has {b.shape}: all Bs must have one shape")
    if a.dtype is dtypes.I8 and a.shape[-1:] > (MAX_INT8_K,):
        raise ShapeError(f"K is {a.shape[-1]:,}, and int8 sums could overflow past {MAX_INT8_K:,}: sum it in parts")
    dtypes.result_type(a.dtype, b.dtype)


def _operands(
    signature: Signature, places: Places, views: tuple[View, ...], geometry: Geometry, args: list[View]
) -> tuple[list[Operand], list[int | None]]:
    """Scales that apply to the finished accumulators join `args`. Also gives the index of each operand's there."""
    operands: list[Operand] = []
    factors: list[int | None] = []
    summed = dtypes.accumulator_type(dtypes.promoted_type(*(views[place].dtype for place in places.operands[:2])))
    for given, place, at in zip(signature.operands, places.operands, places.scales, strict=True):
        values, is_b = views[place], bool(operands)
        view = geometry.operand(values, is_b, places.labels[place])
        block_scale, grain, factor = (
            (None, 0, None) if at is None else _scale_of(places.labels[at], is_b, views[at], values, summed, geometry)
        )
        operands.append(Operand(view, given.function, block_scale, grain))
        factors.append(len(args) if factor else None)
        args += [factor] if factor else []
    if len({(operand.grain, operand.scale and operand.scale.dtype) for operand in operands[1:]}) > 1:
        raise ShapeError("the Bs have block scales of different grains or types: quantise them alike")
    return operands, factors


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


def _scale_of(
    label: str, is_b: bool, scale: View, values: View, summed: DType, geometry: Geometry
) -> tuple[View | None, int, View | None]:
    """A block scale with its grain, or else a factor of the finished accumulators."""
    dtype_of(scale.dtype, label, dtypes.FLOATS)
    scale = scale.squeezed_if_single(len(values.shape))
    if scale.shape and len(scale.shape) != len(values.shape):
        raise ShapeError(
            f"{label} has shape {scale.shape}, which is ambiguous for values of shape {values.shape}: "
            "give a scalar, or as many axes as the values have, such as (M, 1) or (1, N)"
        )
    as_rows_of_k(scale, is_b).broadcast((*values.shape[:-2], *as_rows_of_k(scale, is_b).shape[-2:]), label)
    lifted = geometry.operand(scale, is_b, label)
    rows, blocks = lifted.shape[-2:]
    extent = geometry.n if is_b else geometry.m
    if rows in (1, extent) and blocks == 1:
        factor = lifted.transposed if is_b else lifted
        return None, 0, factor.broadcast((*geometry.batch, geometry.m, geometry.n), label)
    if rows not in (1, extent, ceil_div(extent, SCALE_BLOCK)) or blocks not in (1, ceil_div(geometry.k, SCALE_BLOCK)):
        raise ShapeError(
            f"{label} has shape {scale.shape}, which does not fit values of shape {values.shape}: it needs one entry, "
            f"or one for each {SCALE_BLOCK} elements, along each axis, "
            f"or one for each element along {'N' if is_b else 'M'}"
        )
    if scale.dtype not in (dtypes.F32, *dtypes.HALVES) or summed is not dtypes.F32:
        raise DTypeError(
            "block scales must be float32, bfloat16 or float16, on values summed in float32, "
            f"but {label} is {scale.dtype} on {values.dtype}"
        )
    return lifted, 1 if rows == extent and rows > 1 else SCALE_BLOCK, None


def _results(
    signature: Signature,
    places: Places,
    views: tuple[View, ...],
    geometry: Geometry,
    defaults: Sequence[DType],
    reductions: Sequence[Reduction | None],
) -> tuple[Product, list[View], list[View]]:
    """The product with its sink, and the outputs as the caller has them and as the problem does."""
    groups = () if places.ends is None else views[places.ends].shape
    shapes = [reduced.shape_of(geometry.product, geometry.result, groups, each) for each in reductions]
    product = reduced.reducing(geometry, reductions) if any(reductions) else geometry.product
    if not signature.quantizes:
        outs = _outputs(signature, places, views, shapes, defaults, reductions)
        return product, outs, [reduced.spread(out, each, geometry) for out, each in zip(outs, reductions, strict=True)]
    from gemmery.problem import quantized

    kinds, inputs = quantized.checked(signature, geometry, views), [view.shape for view in views]
    shapes = [quantized.shape_of(signature, output, shape, inputs) for output, shape in enumerate(shapes)]
    outs = _outputs(signature, places, views, shapes, defaults, reductions)
    computed = [
        quantized.spread(out, own, geometry) if own else reduced.spread(out, reduction, geometry)
        for out, own, reduction in zip(outs, kinds, reductions, strict=True)
    ]
    return quantized.quantizing(product, kinds, computed), outs, computed


def _outputs(
    signature: Signature,
    places: Places,
    views: tuple[View, ...],
    shapes: Sequence[tuple[int, ...]],
    defaults: Sequence[DType],
    reductions: Sequence[Reduction | None],
) -> list[View]:
    outs, columns = [], (places.outs, signature.out_dtypes, shapes, defaults, reductions)
    for buffer, asked, shape, default, reduction in zip(*columns, strict=True):
        label = places.labels[buffer]
        allowed: tuple[DType, ...] = dtypes.OUTPUT_TYPES if reduction and not default.part else _RESULT_TYPES
        allowed = dtypes.INDEX_TYPES if reduction and reduction.gives_index else allowed
        wanted = None if asked is None else dtype_of(asked, "out_dtype", allowed)
        out = views[buffer] if buffer < len(views) else View.packed(buffer, wanted or default, shape)
        if dtype_of(out.dtype, label, allowed) is not (wanted or out.dtype):
            raise DTypeError(f"{label} is {out.dtype}, but out_dtype is {wanted}: leave out_dtype out")
        if default.part and not out.dtype.part:
            raise DTypeError(
                f"the result is complex, but {label} is {out.dtype}: use a complex type, or end the epilogue with "
                "gm.ops.real or gm.ops.abs"
            )
        if out.shape != shape:
            raise ShapeError(f"{label} has shape {out.shape}, but the result has {shape}")
        if overlaps_itself(out):
            raise ShapeError(
                f"{label} overlaps itself (strides {out.strides}), as a broadcast view does: pass a real array"
            )
        outs.append(out)
    return outs

"""Outputs of a product that are quantised: their rules for shapes, their views, and their way through a workspace.

A quantised value has an output for its values, and the next one holds any scales that are written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmery.errors import ConfigError, ShapeError
from gemmery.expr.program import INPUT, Program
from gemmery.expr.reductions import Quantized, quantized_of
from gemmery.problem.dtypes import F32
from gemmery.problem.geometry import Geometry
from gemmery.problem.problem import MAX_BATCH_RANK, SCALE_BLOCK, Problem
from gemmery.problem.products.base import Product, Shape
from gemmery.problem.quantization import Quantization, checked_scale, copy_shapes, scale_shape
from gemmery.problem.signature import Places, Signature
from gemmery.problem.view import WIDEST_ACCESS, View


def fixed_scale(program: Program, output: int) -> tuple[str, int]:
    """The step that gives it, as its kind and the index of its input or its number. Either of its outputs will do."""
    _, operands = program.steps[program.results[output]]
    what, (index, *_) = program.steps[(operands if len(operands) > 1 else program.steps[operands[0]][1])[1]]
    return what, index


def scale_place(signature: Signature, output: int) -> int | None:
    """Where an output's fixed scale is among the call's inputs. None for a number."""
    assert signature.epilogue is not None
    what, index = fixed_scale(signature.epilogue, output)
    return Places.of(signature).args[index - len(signature.operands) + 1] if what == INPUT else None


def shape_of(
    signature: Signature, output: int, result: Shape, inputs: Sequence[Shape], maximum: Callable[[Any, Any], Any] = max
) -> tuple[Any, ...]:
    """From the shape that the whole result would have, and those of the inputs. Sizes may be symbolic."""
    own = signature.epilogue and quantized_of(signature.epilogue)[output]
    if not own:
        return tuple(result)
    place = None if own.block else scale_place(signature, output)
    return copy_shapes(result, own.block, () if place is None else inputs[place], own.transposed, maximum)[own.is_scale]


def checked(signature: Signature, geometry: Geometry, inputs: Sequence[View]) -> list[Quantized | None]:
    """For each output."""
    assert signature.epilogue is not None
    if signature.symmetric:
        raise ConfigError("a quantised result needs every element, and symmetric=True computes half: leave it out")
    if None in geometry.result_axes[-2:]:
        raise ShapeError(f"the result has shape {geometry.result}, and gm.quantize needs matrices: give a second axis")
    kinds = list(quantized_of(signature.epilogue))
    for output, own in enumerate(kinds):
        if own and not own.block:
            place = scale_place(signature, output)
            is_scalar = place is None or not checked_scale(inputs[place], geometry.result).shape
            kinds[output] = own._replace(is_scale_alone=is_scalar and own.has_scales and 0 in geometry.result[:-2])
            if own.is_scale and len(geometry.batch) > MAX_BATCH_RANK:
                raise ShapeError(f"int8 with a fixed scale takes {MAX_BATCH_RANK} batch axes at most: reshape to fewer")
    return kinds


def spread(out: View, own: Quantized, geometry: Geometry) -> View:
    """As (*batch, M, N), or for scales with an entry for each block."""
    out = out if out.shape else out.with_axes(None, None)
    out = out.transposed if own.transposed else out
    out = out if own.is_scale else out.resized(-2, geometry.m)
    return out.broadcast((*geometry.batch, *out.shape[-2:]), "out")


def quantizing(product: Product, outputs: Sequence[Quantized | None], outs: Sequence[View]) -> Product:
    """An element-wise one needs nothing of the sink."""

    def fits_tiles(own: Quantized, out: View) -> bool:
        is_aligned = out.vector(-1) == WIDEST_ACCESS and out.shape[-1] % WIDEST_ACCESS == 0
        return own.block == (1, SCALE_BLOCK) and not (own.transposed or own.is_scale) and is_aligned

    quantized = tuple(own if own and not own.is_elementwise else None for own in outputs)
    if not any(quantized):
        return product
    in_tiles = frozenset(index for index, own in enumerate(quantized) if own and fits_tiles(own, outs[index]))
    stacks = product.stacks_rows and all(
        each.block == (1, SCALE_BLOCK) and not each.transposed for each in quantized if each
    )
    return replace(product, quantized=quantized, in_tiles=in_tiles, swaps=False, stacks_rows=stacks)


def kept_outputs(product: Product, in_tiles: frozenset[int]) -> list[int]:
    """Those that the product's kernel has, if it quantises the outputs `in_tiles` itself."""
    pairs = enumerate(product.quantized)
    return [index for index, own in pairs if not (own and own.is_scale) or index - 1 in in_tiles]


def unquantized(product: Product, kept: Sequence[int]) -> Product:
    reductions = tuple(product.reductions[index] for index in kept) if product.reductions else ()
    return replace(product, reductions=reductions, quantized=(), in_tiles=frozenset())


def through_workspace(
    problem: Problem, in_tiles: frozenset[int], scratch: Callable[[tuple[int, ...]], View]
) -> tuple[Problem, list[Quantization]]:
    """The problem with an f32 matrix from `scratch` for each value not `in_tiles`, and what then quantises those."""
    product, program, outs, jobs = problem.product, problem.program, list(problem.outs), []

    def stored(view: View) -> View:
        """Groups of rows share one matrix."""
        return view.laid_out((1, *view.shape[1:]), view.strides) if product.cuts_rows else view

    for index, own in enumerate(product.quantized):
        if not own or own.is_scale or index in in_tiles:
            continue
        values, scales = stored(outs[index]), stored(outs[index + 1]) if own.has_scales else None
        source = scratch(values.shape)
        outs[index] = source.broadcast(outs[index].shape, "out")
        job = Quantization(source, values, None, scales, (1, 1), False, not own.block, padded=own.transposed)
        if not own.block:
            what, at = fixed_scale(program, index)
            given = stored(problem.args[at - len(problem.bs)]) if what == INPUT else None
            job = job._replace(given_scale=given, number=(0 if given else at, problem.numbers))
        job = _with_block(job, own)
        jobs.append(job.of_scale_alone if own.is_scale_alone else job)
    kept = kept_outputs(product, in_tiles)
    results = tuple(program.results[index] for index in kept)
    changed = {"program": Program(program.steps, results), "outs": tuple(outs[index] for index in kept)}
    return replace(problem, product=unquantized(product, kept), **changed), jobs  # type: ignore[arg-type]


def _with_block(job: Quantization, own: Quantized) -> Quantization:
    extents = [max(1, extent) for extent in job.source.shape[-2:]]
    if own.block:
        sides = own.block[::-1] if own.transposed else own.block
        return job._replace(block=(min(sides[0], extents[0]), min(sides[1], extents[1])))
    given, scales = job.given_scale, job.new_scale or job.given_scale
    down, across = scales.strides[-2:] if scales else (0, 0)
    block = 1 if down else extents[0], 1 if across else extents[1]
    given = given and given.laid_out(scale_shape(given.shape, block), given.strides)
    return job._replace(block=block, given_scale=given, whole=bool(job.new_scale and not any(job.new_scale.strides)))


def f32_matrix(buffer: int, shape: tuple[int, ...], offset: int = 0) -> View:
    return View.packed(buffer, F32, shape)._replace(offset=offset)

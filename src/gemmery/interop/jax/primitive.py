"""Every product as one JAX primitive, whose rules are made of more products.

A second primitive is a product's tangent. Its transpose is the backward pass, and it is computed, where forward mode
asks for that, by transposing the backward pass again.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemmery import ops
from gemmery.expr.derivative import Rule
from gemmery.expr.operators import ABSOLUTE
from gemmery.expr.program import OPS
from gemmery.interop import gradients
from gemmery.interop.batching import batched_shapes
from gemmery.interop.jax import sharding
from gemmery.interop.jax.launching import job_of, results_of
from gemmery.interop.jax.lowering import lower
from gemmery.problem.operands import Gathered
from gemmery.runtime.backend import Backend
from gemmery.runtime.binding import bind_ragged
from gemmery.runtime.call import Call, FrozenCall, Options, result_count

_CONVENTIONS: dict[str, Any] = {
    ABSOLUTE: lambda x: 1 - 2 * (x < 0),
    ops.AT_LEAST: OPS[ops.MAXIMUM].derivative,
    ops.AT_MOST: OPS[ops.MINIMUM].derivative,
}
"""Where jnp.abs and jnp.clip have other derivatives at their kinks than PyTorch's."""

_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_product, _tangent = Primitive("gemmery_product"), Primitive("gemmery_tangent")
_product.multiple_results = _tangent.multiple_results = True


class _Work(NamedTuple):
    call: FrozenCall
    """Its numbers include those of the rules."""
    rules: tuple[Rule, ...]
    host: Backend

    def __repr__(self) -> str:
        return self.call.signature.product

    def run(self, call: Call) -> list[Any]:
        return run(call._replace(numbers=call.numbers[: call.signature.numbers]), self.host)

    def backward(
        self, inputs: Sequence[Any], needed: Sequence[bool], saved: Any, of_results: Sequence[Any]
    ) -> list[Any]:
        given = [None if type(each) is ad.Zero else each for each in of_results]
        tape = gradients.Tape(self.rules, tuple(needed))
        return gradients.backward(_Library(self), self.call.on(inputs), tape, saved, given)


class _Library:
    def __init__(self, work: _Work) -> None:
        self.run = work.run

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype)

    def in_convention(self, gradient: Any) -> Any:
        return gradient

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
        array = array.reshape((1,) * (len(padded) - array.ndim) + array.shape)
        return array.sum([axis for axis, extent in enumerate(padded) if extent == 1]).reshape(shape)

    def ones(self, like: Any, shape: Sequence[int]) -> Any:
        return jnp.ones(shape, like.dtype)

    def zeros_like(self, array: Any) -> Any:
        return jnp.zeros_like(array)

    def take_rows(self, matrix: Any, index: Any) -> Any:
        padded = jnp.pad(matrix, ((0, 1), (0, 0)))
        return padded[jnp.where((index >= 0) & (index < len(matrix)), index, len(matrix))]

    def add_rows(self, rows: Any, index: Any, count: int) -> Any:
        """As a product over sorted groups, since XLA's scatter races."""
        keys = jnp.where((index >= 0) & (index < count), index, count)
        order, ones = jnp.argsort(keys, stable=True), jnp.ones((1, len(keys)), rows.dtype)
        ends = jnp.searchsorted(keys[order], jnp.arange(count), side="right")
        return self.run(bind_ragged(ones, Gathered(rows, order), ends, options=Options()))[0][:, 0]

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any:
        return jnp.array([*range(size, size * count, size), k], jnp.int32)


def run(call: Call, host: Backend) -> list[Any]:
    is_traced = any(isinstance(array, jax.core.Tracer) for array in call.inputs)
    rules, numbers = gradients.rules_of(call, _CONVENTIONS) if is_traced else ((), call.numbers)
    return list(_compiled(_Work(FrozenCall.of(call._replace(numbers=numbers)), rules, host))(*call.inputs))


@lru_cache(maxsize=1024)
def _compiled(work: _Work) -> Any:
    """Inline, so that the lowering sees where the operands come from."""

    def product(*arrays: Any) -> Any:
        if any(map(sharding.is_explicitly_sharded, arrays)):
            return sharding.run_explicit(work.call.on(arrays), work.host, work.run)
        return _product.bind(*_varying_alike(arrays), work=work)

    return jax.jit(product, inline=_WHILE_TRACING)


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside a shard_map, marks each as varying wherever any does. JAX then sums a shared array's gradient."""
    kinds = map(jax.typeof, arrays)
    own = [
        frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma) for kind in kinds
    ]
    missing = [tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]


def _evaluate(*arrays: Any, work: _Work) -> Any:
    with jax.disable_jit(False):
        return _compiled(work)(*arrays)


def _result_types(*kinds: Any, work: _Work) -> list[Any]:
    whole = kinds[0].sharding.update(spec=jax.sharding.PartitionSpec())
    results = results_of(job_of(work.call.on(kinds), work.host))
    return [kinds[0].update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=whole) for each in results]


def _batch(given: Sequence[Any], axes: Sequence[int | None], *, work: _Work) -> tuple[list[Any], list[int]]:
    """A matmul of matrices becomes one batched product. Other calls run once for each entry."""
    arrays = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(given, axes, strict=True)]
    is_mapped = [axis is not None for axis in axes]
    mapped = list(itertools.compress(arrays, is_mapped))

    def of_entry(entry: Sequence[Any]) -> Any:
        own = iter(entry)
        return _compiled(work)(*(next(own) if flag else each for each, flag in zip(arrays, is_mapped, strict=True)))

    if shapes := batched_shapes(work.call.signature, [each.shape for each in arrays], is_mapped, len(mapped[0])):
        pairs = zip(arrays, shapes, strict=True)
        results = _compiled(work)(*(jnp.broadcast_to(each.reshape(own), wanted) for each, (own, wanted) in pairs))
    else:
        results = jax.lax.map(of_entry, mapped)
    return results, [0] * len(results)


def _jvp(inputs: Sequence[Any], tangents: Sequence[Any], *, work: _Work) -> tuple[list[Any], list[Any]]:
    call, needed = work.call.on(inputs), tuple(type(each) is not ad.Zero for each in tangents)
    found = work.run(gradients.saving(call, gradients.Tape(work.rules, needed)))
    results, saved = found[: result_count(call)], found[result_count(call) :]
    given = _varying_alike([*inputs, *saved, *itertools.compress(tangents, needed)])
    moving = iter(_tangent.bind(*given, work=work, needed=needed))
    return results, [next(moving) if _is_float(x) else ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _is_float(array: Any) -> bool:
    """Indices have no tangent."""
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _tangent_types(*kinds: Any, work: _Work, needed: tuple[bool, ...]) -> list[Any]:
    return list(filter(_is_float, _result_types(*kinds[: len(needed)], work=work)))


def _for_every_result(of_floats: Sequence[Any], inputs: Sequence[Any], work: _Work) -> list[Any]:
    return gradients.for_every_result(of_floats, map(_is_float, _result_types(*map(jax.typeof, inputs), work=work)))


def _zeros_for_undefined(arrays: Sequence[Any]) -> list[Any]:
    return [ad.zeros_like_aval(each.aval) if ad.is_undefined_primal(each) else each for each in arrays]


def _transpose(of_results: Sequence[Any], *inputs: Any, work: _Work) -> list[Any]:
    """For jax.linear_transpose, whose caller promises that the product is linear in these inputs."""
    return work.backward(_zeros_for_undefined(inputs), list(map(ad.is_undefined_primal, inputs)), None, of_results)


def _transpose_tangent(of_results: Sequence[Any], *given: Any, work: _Work, needed: tuple[bool, ...]) -> list[Any]:
    count, first = len(needed), len(given) - sum(needed)
    wanted = iter(map(ad.is_undefined_primal, given[first:]))
    found = work.backward(given[:count], needed, given[count:first], _for_every_result(of_results, given[:count], work))
    return [None] * first + [each if next(wanted) else None for each in itertools.compress(found, needed)]


def _push_forward(*given: Any, work: _Work, needed: tuple[bool, ...]) -> list[Any]:
    count, first = len(needed), len(given) - sum(needed)

    def backward(*of_results: Any) -> list[Any]:
        found = work.backward(
            given[:count], needed, given[count:first], _for_every_result(of_results, given[:count], work)
        )
        return list(itertools.compress(found, needed))

    zeros = map(ad.zeros_like_aval, _tangent_types(*map(jax.typeof, given[:count]), work=work, needed=needed))
    return list(jax.vjp(backward, *zeros)[1](list(given[first:])))


def _batch_tangent(given: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[list[Any], list[int]]:
    results = jax.vmap(partial(_push_forward, **parameters), tuple(axes))(*given)
    return results, [0] * len(results)


def _jvp_of_tangent(given: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    moving = {index: each for index, each in enumerate(tangents) if type(each) is not ad.Zero}

    def function(own: dict[int, Any]) -> list[Any]:
        return _push_forward(*(own.get(index, each) for index, each in enumerate(given)), **parameters)

    return jax.jvp(function, ({index: given[index] for index in moving},), (moving,))


_product.def_impl(_evaluate)
_product.def_abstract_eval(_result_types)
mlir.register_lowering(
    _product, lambda context, *values, work: lower(context, values, work.call, work.host), cacheable=False
)
batching.primitive_batchers[_product] = _batch
ad.primitive_jvps[_product], ad.primitive_transposes[_product] = _jvp, _transpose

_tangent.def_impl(_push_forward)
_tangent.def_abstract_eval(_tangent_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_push_forward, multiple_results=True), cacheable=False)
batching.primitive_batchers[_tangent] = _batch_tangent
ad.primitive_jvps[_tangent], ad.primitive_transposes[_tangent] = _jvp_of_tangent, _transpose_tangent

# Without this, a lowering cannot see its devices, and XLA gathers sharded operands.
getattr(dispatch, "prim_requires_devices_during_lowering", set()).update((_product, _tangent))

"""The four products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmery.errors import ConfigError
from gemmery.expr.trace import dynamo_is_tracing
from gemmery.interop import execute
from gemmery.kernels.config import Config
from gemmery.problem.signature import MATMUL
from gemmery.runtime.binding import bind, bind_matmul, bind_partitioned, bind_ragged
from gemmery.runtime.call import Call, Options
from gemmery.runtime.frameworks import BARE_PRODUCTS
from gemmery.runtime.group_binding import bind_grouped

Array = Any
"""NumPy's, PyTorch's, CuPy's or JAX's. An operand may also be a gm.Scaled, Mapped or Gathered, and b a gm.LowBit."""
_NO_ARGS = ()
_new = tuple.__new__


def matmul(
    a: Array,
    b: Array | tuple[Array, ...],
    *,
    c: Array = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = _NO_ARGS,
    precision: str | None = None,
    batch_invariant: bool = False,
    symmetric: bool = False,
    config: Config | None = None,
) -> Array:
    """epilogue(alpha·a·b + beta·c, *args), rounded once, by numpy.matmul's rules for batches and vectors.

    The result is of the inputs' kind, on their device. It is a tuple if `b` is, or if the epilogue returns one.

    Args:
        b: One array, or a tuple of matrices whose products with `a` all reach the epilogue.
        c: Broadcasts against the result, and may have any type.
        beta: 1 with `c`, and 0 without.
        out: Where the result goes. It may be `c`, or overlap any input.
        out_dtype: A name, or a framework's dtype. The default is that of `out`, or else follows the inputs.
        epilogue: An element-wise function, written with Python's operators and gm.ops.
        args: Its further arguments: numbers, or arrays that broadcast against the result.
        precision: "emulated" for f32, f64 and complex inputs, "tf32" or "bf16x6" for f32, "fast_accumulate" for fp8.
        batch_invariant: Whether a row's bits must not depend on M or on the other rows.
        symmetric: Promises a symmetric result, whose lower triangle is then mirrored. `x @ x.T` needs no promise.
        config: Fixes any part of the kernel.
    """
    if (
        c is beta is out is out_dtype is epilogue is precision is config is None  # type: ignore[comparison-overlap]
        and not dynamo_is_tracing()
        and (args is _NO_ARGS and batch_invariant is symmetric is False and type(alpha) is float and alpha == 1)
        and (bare_product := BARE_PRODUCTS.get(type(a)))
    ):
        return bare_product(a, b)
    options = c, alpha, beta, out, out_dtype, epilogue, args, precision, batch_invariant, symmetric, config
    return execute(bind(MATMUL, a, b, _new(Options, options)))


def grouped_matmul(
    a: Sequence[Array],
    b: Sequence[Array],
    *,
    c: Array = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = _NO_ARGS,
    precision: str | None = None,
    batch_invariant: bool = False,
    symmetric: bool = False,
    config: Config | None = None,
) -> list[Array]:
    """The list of a[i] @ b[i], for matrices of unrelated shapes, computed together.

    The keywords are those of `matmul`. `c` and `out` take lists. An entry of `args` is shared by all problems, unless
    it is a list.
    """
    results: list[Array] = execute(
        bind_grouped(
            a,
            b,
            options=Options(
                c, alpha, beta, out, out_dtype, epilogue, args, precision, batch_invariant, symmetric, config
            ),
        )
    )
    return results


def ragged_matmul(
    a: Array,
    b: Array | tuple[Array, ...],
    ends: Array,
    *,
    c: Array = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = _NO_ARGS,
    precision: str | None = None,
    batch_invariant: bool = False,
    symmetric: bool = False,
    config: Config | None = None,
) -> Array:
    """Products over consecutive groups, whose cumulative `ends` stay on the device.

    (T,K) @ (G,K,N) gives (T,N): each group of rows meets its own matrix, and rows past the last end are zero.
    (K,T) @ (T,N) gives (G,K,N): each group of T is summed apart. The keywords are those of `matmul`.
    """
    return execute(
        bind_ragged(
            a,
            b,
            ends,
            options=Options(
                c, alpha, beta, out, out_dtype, epilogue, args, precision, batch_invariant, symmetric, config
            ),
        )
    )


def partitioned_matmul(
    a: Array,
    b: Array | tuple[Array, ...],
    partitions: int,
    *,
    multiple: int = 1,
    c: Array = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = _NO_ARGS,
    precision: str | None = None,
    batch_invariant: bool = False,
    symmetric: bool = False,
    config: Config | None = None,
) -> Array:
    """(partitions, M, N): the product over each slice of K, unsummed.

    A slice is K // partitions long, rounded down to a `multiple`. The last one takes the rest. The other keywords are
    those of `matmul`.
    """
    options = Options(c, alpha, beta, out, out_dtype, epilogue, args, precision, batch_invariant, symmetric, config)
    return execute(bind_partitioned(a, b, partitions, multiple=multiple, options=options))


_BINDERS: dict[Callable[..., Any], Callable[..., Call]] = {
    matmul: bind_matmul,
    grouped_matmul: bind_grouped,
    ragged_matmul: bind_ragged,
    partitioned_matmul: bind_partitioned,
}


def binder_of(user: str, product: Callable[..., Any]) -> Callable[..., Call]:
    """For a function that takes a product as its argument."""
    if product not in tuple(_BINDERS):
        names = ", gm.".join(each.__name__ for each in _BINDERS)
        raise ConfigError(f"{user} takes one of gm.{names}, not {getattr(product, '__name__', product)!r}")
    return _BINDERS[product]


def call_of(user: str, product: Callable[..., Any], operands: Sequence[Any], keywords: dict[str, Any]) -> Call:
    """Binds `product(*operands, **keywords)`, and runs nothing."""
    own = dict(keywords)
    options = Options(**{name: own.pop(name) for name in keywords if name in Options._fields})
    return binder_of(user, product)(*operands, **own, options=options)

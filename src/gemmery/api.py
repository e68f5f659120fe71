"""The four products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypedDict, Unpack

from gemmery import shortcuts
from gemmery.arithmetic import whole_number
from gemmery.call import Call, bind, bind_group
from gemmery.dispatch import look_up, shaped
from gemmery.errors import ConfigError, ShapeError
from gemmery.frameworks import are_eager_tensors, pytorch_is_watching
from gemmery.frameworks.base import IndirectError
from gemmery.planning.config import Config

Parameters = ParamSpec("Parameters")


class Keywords(TypedDict, total=False):
    """What every product takes. The result is epilogue(alpha·A·B + beta·C, *args), rounded once."""

    c: Any
    """Broadcasts against the result, and may have any type."""
    alpha: float
    beta: float | None
    """1 with `c`, and 0 without."""
    out: Any
    """Where the result goes. It may be `c`, or overlap any input."""
    out_dtype: Any
    """A name, or a framework's dtype. The default is that of `out`, or else follows the inputs."""
    epilogue: Callable[..., Any] | None
    args: Sequence[Any]
    """Numbers, or arrays that broadcast against the result."""
    precision: str | None
    """"tf32" or "bf16x6" for f32 inputs, "fast_accumulate" for fp8."""
    batch_invariant: bool
    """Whether a row's bits must not depend on M or on the other rows."""
    config: Config | None


def execute(call: Call, learn: bool = False) -> Any:
    """Runs a call directly, unless its arrays' library must see it: to differentiate, cast, trace or shard it."""
    if not call.members:
        return []
    if not pytorch_is_watching(call.inputs[0]):
        try:
            prepared, arrays, addresses = look_up(call)
            if learn:
                shortcuts.learn(call, prepared)
            return shaped(call, prepared.run(call, arrays, addresses))
        except IndirectError:
            pass
    if hasattr(call.inputs[0], "requires_grad"):
        from gemmery.torch import operator

        return shaped(call, operator.run(call))
    from gemmery import jax

    return shaped(call, jax.run(call))


def _product(binder: Callable[Parameters, Call]) -> Callable[Parameters, Any]:
    """Makes a function that describes a call into one that runs it."""

    has_shortcuts = binder.__name__ == "matmul"

    @functools.wraps(binder, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def run(*args: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        bare = has_shortcuts and not keywords and len(args) == 2 and are_eager_tensors(*args)
        if bare and (result := shortcuts.repeat(*args)) is not None:
            return result
        return execute(binder(*args, **keywords), learn=bare)

    return run


@_product
def matmul(a: Any, b: Any, **keywords: Unpack[Keywords]) -> Call:
    """The matrix product, by numpy.matmul's rules: batches, broadcasting, vectors and any strides.

    The result is of the inputs' kind, on their device. `b` may be a tuple of matrices, whose products
    with `a` all reach the epilogue. The keywords are c, alpha, beta, out, out_dtype, epilogue, args,
    precision, batch_invariant and config: see `Keywords`.
    """
    return bind("matmul", a, b, **keywords)


@_product
def grouped_matmul(a: Sequence[Any], b: Sequence[Any], **keywords: Unpack[Keywords]) -> Call:
    """The list of a[i] @ b[i], for matrices of unrelated shapes, computed together.

    `c` and `out` take lists. An entry of `args` is shared by all problems, unless it is a list.
    """
    return bind_group(a, b, dict(keywords))


@_product
def ragged_matmul(a: Any, b: Any, ends: Any, **keywords: Unpack[Keywords]) -> Call:
    """Products over consecutive groups, whose cumulative `ends` stay on the device.

    (T,K) @ (G,K,N) gives (T,N): each group of rows meets its own matrix, and rows past the last end
    are zero. (K,T) @ (T,N) gives (G,K,N): each group of T is summed apart.
    """
    return bind("ragged_matmul", a, b, ends, **keywords)


@_product
def partitioned_matmul(a: Any, b: Any, partitions: int, *, multiple: int = 1, **keywords: Unpack[Keywords]) -> Call:
    """(partitions, M, N): the product over each slice of K, unsummed.

    A slice is K // partitions long, rounded down to a `multiple`. The last one takes the rest.
    """
    cut = whole_number("partitions", partitions, 1, ShapeError), whole_number("multiple", multiple, 1, ShapeError)
    return bind("partitioned_matmul", a, b, None, cut, **keywords)


def binder_of(product: Callable[..., Any], caller: str, takes_groups: bool = True) -> Callable[..., Call]:
    """The function that describes a call of `product`, and runs nothing."""
    products = matmul, *[grouped_matmul] * takes_groups, ragged_matmul, partitioned_matmul
    if product not in products:
        names = ", gm.".join(each.__name__ for each in products)
        raise ConfigError(f"{caller} takes one of gm.{names}, not {getattr(product, '__name__', product)!r}")
    binder: Callable[..., Call] = product.__wrapped__  # type: ignore[attr-defined]
    return binder

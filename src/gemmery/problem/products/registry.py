"""The registry of products. The rarer ones are imported at their first use, in a way that Dynamo can trace."""

from collections.abc import Callable

from gemmery.expr.reductions import quantized_of
from gemmery.problem.products.base import Product, Shape
from gemmery.problem.products.dense import Dense
from gemmery.problem.products.grouped import Apart, Grouped
from gemmery.problem.signature import GROUPED, MATMUL, PARTITIONED, RAGGED, Signature


def _ragged(signature: Signature, b: Shape) -> Product:
    from gemmery.problem.products.ragged import RaggedK, RaggedRows

    return RaggedK() if len(b) == 2 else RaggedRows()


def _partitioned(signature: Signature, b: Shape) -> Product:
    from gemmery.problem.products.partitioned import Partitioned

    return Partitioned(*signature.partitions or ())


def _grouped(signature: Signature, b: Shape) -> Product:
    quantized = [] if signature.epilogue is None else quantized_of(signature.epilogue)
    has_blocks = any([own is not None and not own.is_elementwise for own in quantized])
    return Apart() if signature.gathers or signature.reduces or signature.is_coded or has_blocks else Grouped()


_PRODUCTS: dict[str, Callable[[Signature, Shape], Product]] = {
    MATMUL: lambda signature, b: Dense(),
    GROUPED: _grouped,
    RAGGED: _ragged,
    PARTITIONED: _partitioned,
}


def product_of(signature: Signature, b: Shape) -> Product:
    return _PRODUCTS[signature.product](signature, b)

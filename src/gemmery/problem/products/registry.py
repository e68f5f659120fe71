"""The registry of products."""

from collections.abc import Callable

from gemmery.problem.products.base import Product, Shape
from gemmery.problem.products.dense import Dense
from gemmery.problem.products.grouped import Apart, Grouped
from gemmery.problem.products.partitioned import Partitioned
from gemmery.problem.products.ragged import RaggedK, RaggedRows
from gemmery.problem.signature import GROUPED, MATMUL, PARTITIONED, RAGGED, Signature

_PRODUCTS: dict[str, Callable[[Signature, Shape], Product]] = {
    MATMUL: lambda signature, b: Dense(),
    GROUPED: lambda signature, b: (
        Apart() if signature.gathers or signature.reduces or signature.is_coded else Grouped()
    ),
    RAGGED: lambda signature, b: RaggedK() if len(b) == 2 else RaggedRows(),
    PARTITIONED: lambda signature, b: Partitioned(*signature.partitions or ()),
}


def product_of(signature: Signature, b: Shape) -> Product:
    return _PRODUCTS[signature.product](signature, b)

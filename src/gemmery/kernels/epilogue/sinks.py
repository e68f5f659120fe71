"""The registry of sinks. A product names the one that it needs."""

from collections.abc import Callable

from gemmery.kernels.epilogue.base import Sink
from gemmery.kernels.epilogue.mirror import Mirror
from gemmery.problem.products.base import Product


def _folding(product: Product) -> Sink:
    from gemmery.kernels.epilogue.fold_sink import Folding  # Most programs never need it, and importing takes time.

    return Folding(product.reductions)


_SINKS: dict[str, Callable[[Product], Sink]] = {
    "store": lambda product: Sink(),
    "mirror": lambda product: Mirror(),
    "reduce": _folding,
}


def sink_of(product: Product) -> Sink:
    return _SINKS[product.sink](product)

"""The registry of sinks. A product names the one that it needs, and the rarer ones are imported only then."""

from collections.abc import Callable

from gemmery.kernels.epilogue.base import Sink
from gemmery.problem.products.base import Product


def _mirror(product: Product) -> Sink:
    from gemmery.kernels.epilogue.mirror import Mirror

    return Mirror()


def _folding(product: Product) -> Sink:
    from gemmery.kernels.epilogue.fold_sink import Folding

    return Folding(product.reductions)


def _pairs(product: Product) -> Sink:
    from gemmery.kernels.epilogue.pairs import Hermitian, Pairs

    return Hermitian() if product.is_symmetric else Pairs()


_SINKS: dict[str, Callable[[Product], Sink]] = {
    "store": lambda product: Sink(),
    "mirror": _mirror,
    "reduce": _folding,
    "pairs": _pairs,
}


def sink_of(product: Product) -> Sink:
    if product.quantized:
        from gemmery.kernels.epilogue.quantize_sink import Quantizing

        return Quantizing(product, product.in_tiles, sink_of)
    return _SINKS[product.sink](product)

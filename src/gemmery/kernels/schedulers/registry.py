"""The registries of schedulers and tilings. A product names the ones that it needs."""

from gemmery.kernels.schedulers.base import Scheduler
from gemmery.kernels.schedulers.dense import Dense
from gemmery.kernels.schedulers.rectangular import Tiling
from gemmery.kernels.schedulers.split import Split
from gemmery.lazy import LazyTable
from gemmery.problem.products.base import Product

SCHEDULERS = LazyTable[type[Scheduler]](
    __package__,
    {
        "dense": Dense,
        "split": Split,
        "grouped": "grouped:Grouped",
        "ragged_rows": "ragged_rows:RaggedRows",
        "sliced": "sliced:Sliced",
    },
)
TILINGS = LazyTable[type[Tiling]](__package__, {"rectangular": Tiling, "triangular": "triangular:Triangular"})


def schedulers_of(product: Product) -> list[Scheduler]:
    return [SCHEDULERS[name](TILINGS[product.tiling]()) for name in product.schedulers]


def cluster_scheduler_of(product: Product) -> Scheduler:
    from gemmery.kernels.schedulers.in_cluster import in_cluster  # Most programs never need it.

    return in_cluster(SCHEDULERS[product.schedulers[0]])(TILINGS[product.tiling]())

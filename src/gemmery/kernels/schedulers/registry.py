"""The registries of schedulers and tilings. A product names the ones that it needs."""

from gemmery.kernels.schedulers.base import Scheduler
from gemmery.kernels.schedulers.dense import Dense
from gemmery.kernels.schedulers.grouped import Grouped
from gemmery.kernels.schedulers.ragged_rows import RaggedRows
from gemmery.kernels.schedulers.rectangular import Tiling
from gemmery.kernels.schedulers.sliced import Sliced
from gemmery.kernels.schedulers.split import Split
from gemmery.kernels.schedulers.triangular import Triangular
from gemmery.problem.products.base import Product

SCHEDULERS: dict[str, type[Scheduler]] = {each.name: each for each in (Dense, Split, Grouped, RaggedRows, Sliced)}
TILINGS = {"rectangular": Tiling(), "triangular": Triangular()}


def schedulers_of(product: Product) -> list[Scheduler]:
    return [SCHEDULERS[name](TILINGS[product.tiling]) for name in product.schedulers]


def cluster_scheduler_of(product: Product) -> Scheduler:
    from gemmery.kernels.schedulers.in_cluster import in_cluster  # Most programs never need it.

    return in_cluster(SCHEDULERS[product.schedulers[0]])(TILINGS[product.tiling])

"""One mainloop's legal kernels for some parts. Problems of every size share them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from gemmery.kernels.config import Config
from gemmery.kernels.cost import Features
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.spec import KernelSpec, Parts


@dataclass(frozen=True, eq=False)
class Candidates:
    specs: tuple[KernelSpec, ...]

    @cached_property
    def features(self) -> Features:
        """The clusters of one tile are neighbours, and share most of theirs."""
        shared, rows, last = self.specs[0].operands.features() | self.specs[0].epilogue.features(), [], None
        for spec in self.specs:
            if last is None or spec.store is not last.store:
                last, of_tile = spec, shared | spec.tile_features()
            rows.append(of_tile | spec.cluster_features())
        return Features.of(rows)

    @property
    def may_spill(self) -> bool:
        return self.specs[0].spare_registers < 0


@lru_cache(maxsize=1024)
def candidates_of(mainloop: Mainloop, parts: Parts, config: Config, batch_invariant: bool) -> Candidates | str:
    """Kernels that are likely to spill are kept only if there are no others. A string is the mainloop's refusal."""
    if isinstance(specs := mainloop.candidates(parts, config), str):
        return specs
    if batch_invariant:
        specs = [spec for spec in specs if spec.order_of_additions == specs[0].order_of_additions]
    return Candidates(tuple([spec for spec in specs if spec.spare_registers >= 0] or specs))

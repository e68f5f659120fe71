"""One mainloop's legal kernels for some parts. Problems of every size share them."""

from __future__ import annotations

from functools import cached_property, lru_cache

from gemmery.kernels.config import Config
from gemmery.kernels.cost import Features
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.spec import KernelSpec, Parts


class Candidates:
    def __init__(self, specs: tuple[KernelSpec, ...]) -> None:
        self.specs = specs

    @cached_property
    def features(self) -> Features:
        """The clusters of one tile are neighbours, and share most of theirs."""
        tiles: list[dict[str, float]] = []
        of_spec = []
        for spec, before in zip(self.specs, (None, *self.specs), strict=False):
            if before is None or spec.store is not before.store:
                tiles.append(spec.tile_features())
            of_spec.append(len(tiles) - 1)
        shared = self.specs[0].operands.features() | self.specs[0].epilogue.features()
        return Features(
            **vars(Features.of([shared]).of_kernels([0] * len(of_spec))),
            **vars(Features.of(tiles).of_kernels(of_spec)),
            **vars(Features.of([spec.cluster_features() for spec in self.specs])),
        )

    @property
    def may_spill(self) -> bool:
        return self.specs[0].spare_registers < 0


@lru_cache(maxsize=1024)
def candidates_of(mainloop: Mainloop, parts: Parts, config: Config, batch_invariant: bool) -> Candidates | str:
    """Kernels that are likely to spill are kept only if there are no others. A string is the mainloop's refusal."""
    if isinstance(specs := mainloop.candidates(parts, config), str):
        return specs
    if not (specs := [spec for spec in specs if parts.epilogue.sink.suits(spec)]):
        return "none of its tiles suits the sink"
    if batch_invariant:
        specs = [spec for spec in specs if spec.order_of_additions == specs[0].order_of_additions]
    return Candidates(tuple([spec for spec in specs if spec.spare_registers >= 0] or specs))

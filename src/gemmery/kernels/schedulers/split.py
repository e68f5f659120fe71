"""Split-K and stream-K."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gemmery.kernels.cost import Constants, Features, Situation, Terms
from gemmery.kernels.epilogue.reduce import partial_bytes, reduction_launch, reduction_values
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work, batch_work
from gemmery.kernels.schedulers.cut import STREAM, Cut, parts_of
from gemmery.kernels.schema import Struct
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.arithmetic import ceil_div

MAX_PARTIAL_BYTES = 64 << 20
"""Unless the caller asks for the split."""
_SPLIT = Struct(
    "Split",
    **dict.fromkeys(("whole_tiles", "spans", "tile_steps", "run_steps", "run_spans", "team", "blocks_per_tile"), "u32"),
    **dict.fromkeys(("tile_m", "tile_n", "cluster_m", "cluster_n"), "u32"),
)


class Split(Scheduler):
    name = "split"
    fields: ClassVar[Mapping[str, Any]] = {"split": _SPLIT}
    options = frozenset({"prefetch", "split_k"})
    registers = 20
    knows_first_tile = True
    leaves_partials = True

    def cuts(self, kernels: Features, tiles: Any, steps: Any, wanted: int | None) -> tuple[Any, Any]:
        if wanted is not None:
            return np.full_like(tiles, wanted), True
        filling = np.maximum(2, np.minimum(steps, np.floor(kernels.clusters / tiles)))
        parts = np.concatenate(np.broadcast_arrays(2, 3, np.maximum(4, np.floor(filling / 2)), filling, STREAM), axis=1)
        cut = Cut.of(tiles, steps, kernels.clusters, parts)
        size = cut.slots * kernels.cluster_m * kernels.cluster_n * kernels.m * kernels.n * kernels.accumulator_size
        allowed = (cut.tiles > 0) & (steps >= np.maximum(2, parts)) & (size <= MAX_PARTIAL_BYTES)
        return parts, allowed & ((cut.tiles == tiles) | (kernels.unfolded == 0))  # Whole tiles would fill a matrix too.

    def terms(self, kernels: Features, situation: Situation, cut: Cut, constants: Constants) -> Terms:
        own, rows = constants.reduction, np.minimum(kernels.m, situation.shape.m[..., :1])
        late = kernels.crowds * (8 * situation.items > 7 * kernels.clusters)
        size = cut.slots * kernels.cluster_m * kernels.cluster_n * rows * kernels.n * kernels.accumulator_size
        in_turn = own.partial * cut.spans / np.maximum(1, cut.tiles) + own.tile * cut.tiles
        return {"reduction": (cut.tiles > 0) * (own.launch + own.late * late + size / own.rate + in_turn)}

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        problem, parts = assignment.problem, parts_of(assignment.config.split_k or 1)
        whole = batch_work(spec, assignment, problem.batch)
        steps = ceil_div(problem.k, spec.tile[2]) * problem.reads_operands
        cut = Cut(*map(int, Cut.of(whole.items, steps, spec.resident_clusters, parts)))
        split = {
            "whole_tiles": whole.items - cut.tiles,
            **{name: getattr(cut, name) for name in ("spans", "tile_steps", "run_steps", "run_spans")},
            **reduction_values(spec, problem.m, ceil_div(cut.spans, cut.tiles or 1)),
        }
        values = whole.values | {"split": split, "partials": launches.reserve(partial_bytes(spec, cut.slots))}
        reduction = reduction_launch(spec, values, cut.tiles) if cut.tiles else None
        return Work(values, whole.items + cut.spans - cut.tiles, 1 if parts == STREAM else None, reduction)

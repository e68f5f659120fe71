"""The wgmma mainloop's terms of the cost model."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmery.kernels.cost import Constants, Features, Situation, Terms, TileCost, soft_max
from gemmery.kernels.epilogue.base import Epilogue
from gemmery.kernels.epilogue.fragment_store import FragmentStore
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.problem.view import SECTOR


def tile_cost(kernels: Features, situation: Situation, constants: Constants, epilogue: Epilogue) -> TileCost:
    own, shape = constants.wgmma, situation.shape
    blocks = np.minimum(situation.items, kernels.clusters) * kernels.cluster_m * kernels.cluster_n
    reads = kernels.instructions * (16 + kernels.width / 4)
    terms = _math_terms(kernels, reads, own) | _load_terms(kernels, situation, blocks, constants.loads)
    step = own.power * reads * blocks + own.scaled_row * kernels.block_scaled * kernels.m
    step = step + soft_max(own.step_overlap, *terms.values())

    elements = np.minimum(kernels.m, shape.m) * np.minimum(kernels.n, shape.n)
    stored = sum(
        (FragmentStore.terms(kernels, elements, constants) | epilogue.terms(kernels, elements, constants)).values()
    )
    mainloop = np.ceil(shape.k / kernels.k) * step
    starting = constants.loads.first_indices * kernels.gathers_k  # An epilogue that stops the math hides it.
    contention = own.pingpong_argument * elements * kernels.full_arguments
    overlapped = soft_max(own.pingpong_overlap, mainloop + starting + contention, own.pingpong_epilogue * stored)
    tile = np.where(kernels.pingpong, overlapped, mainloop + stored)
    return TileCost(step, terms, stored, tile, kernels.pingpong * stored)


def _math_terms(kernels: Features, reads: Any, own: Constants) -> Terms:
    drains = np.maximum(kernels.promoted, kernels.a_in_registers)
    drained = np.where(drains, np.where(kernels.lone, own.lone_drained, own.drained), 1)
    return {
        "tensor cores": own.math * kernels.instructions * kernels.width / 2 * drained,
        "shared memory": own.shared * reads + own.scale_read * kernels.scale_reads,
        "issue": own.shortest_step
        + own.instruction * kernels.instructions
        + own.drained_step * drains
        + own.reloaded_step * kernels.a_in_registers,
        "block scales": own.scaled_step * kernels.block_scaled,
    }


def _load_terms(kernels: Features, situation: Situation, blocks: Any, own: Constants) -> Terms:
    """With so many blocks running."""

    def fetched(tile_bytes: Any, side: Any, extent: Any, alignment: Any) -> Any:
        """The bytes of an operand's mean tile, and what its alignment wastes."""
        waste = own.line_straddling * (1 - alignment / BANK_ROW) + own.sector_straddling * (alignment < SECTOR)
        return tile_bytes * extent / (np.ceil(extent / side) * side) * (1 + waste)

    def unmerged(readers: Any, chance: float, floor: float, sharers: Any) -> Any:
        """The share of a tile's loads that reach the L2 cache."""
        return np.where(sharers > 1, 1, floor + (1 - floor) / (1 + chance * (readers - 1)))

    (down, across), (a_alignment, b_alignment) = situation.grid, situation.alignments
    clustered, b_alignment = kernels.cluster_m * kernels.cluster_n > 1, np.minimum(b_alignment, kernels.b_alignment)
    a = fetched(kernels.a_bytes, kernels.m, situation.loaded_rows, a_alignment) / kernels.cluster_n
    b = fetched(kernels.b_bytes, kernels.n, situation.shape.n, b_alignment) / kernels.cluster_m
    columns = np.clip(situation.in_step / np.minimum(down, kernels.band), 1, across)
    rows = np.clip(situation.in_step / columns, 1, down)
    cached = a * unmerged(columns, own.a_merging, own.a_unmerged, kernels.cluster_n)
    cached = cached + b * unmerged(rows, own.b_merging, own.b_unmerged, kernels.cluster_m)
    locality = np.where(clustered, own.clustered, np.where(situation.k_neighbours, own.split, 1))
    copies = own.thread_access * kernels.copies + own.indices * kernels.gathers_k
    return {
        "latency": (own.latency + own.multicast_latency * clustered) / (kernels.stages - 1),
        "loads": np.where(kernels.copies, copies, (a + b) / own.block_rate),
        "L2 cache": cached * locality * blocks / own.l2_rate,
    }

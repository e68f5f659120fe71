"""The mixed mainloop's terms of the cost model."""

from __future__ import annotations

import numpy as np

from gemmery.kernels.cost import Constants, Features, Situation, TileCost, soft_max
from gemmery.kernels.epilogue.band_store import BandStore
from gemmery.kernels.epilogue.base import Epilogue


def tile_cost(kernels: Features, situation: Situation, constants: Constants, epilogue: Epilogue) -> TileCost:
    """The multiprocessor's time for one block, where the blocks that share it hide each other's waits."""
    own, shape = constants.mixed, situation.shape
    sms = kernels.clusters / kernels.resident
    sharing = np.minimum(kernels.resident, np.ceil(situation.items / sms))
    fragments, eights = kernels.slots * kernels.k / kernels.slices / 16, kernels.m / 8  # Of one warp.
    warps = np.ceil(kernels.warps * sharing / 4) / sharing  # Of the fullest scheduler.
    multiplying = np.where(kernels.wgmma, own.wgmma_issue, eights * own.ldmatrix / kernels.slots)
    promoting = kernels.promoted * kernels.slots * kernels.m / 2
    issue = own.step + fragments * (own.decoding * kernels.decoding + multiplying) + promoting
    tensor = np.where(kernels.wgmma, own.wgmma * np.maximum(own.narrowest, kernels.m) / 2, own.mma * eights) * fragments
    alone = own.lone_issue * issue + own.lone_math * tensor + own.turn * kernels.turns * kernels.wgmma
    loaded = kernels.a_bytes * np.minimum(1, situation.loaded_rows / kernels.m) + kernels.b_bytes
    terms = {
        "issue": warps * (issue + own.register_share * tensor),
        "tensor cores": warps * tensor,
        "too few warps": alone / sharing,
        "latency": own.latency / (kernels.stages - 1) / sharing,
        "loads": loaded / own.block_rate + own.box * kernels.k / 64 + own.thread_access * kernels.copies,
    }
    step = soft_max(own.overlap, *terms.values())
    elements = np.minimum(kernels.m, shape.m) * kernels.n
    storing = BandStore.terms(kernels, elements, constants) | epilogue.terms(kernels, elements, constants)
    adding = (kernels.slices > 1) * (own.meeting + own.slice * kernels.slices * kernels.slots * eights)
    stored = (adding + sum(storing.values())) / sharing
    return TileCost(step, terms, stored, np.ceil(shape.k / kernels.k) * step + stored, np.zeros(1))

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
    warps = np.ceil(kernels.warps / 4)  # Of the fullest scheduler.
    decoding = own.decoding * fragments * kernels.decoding + kernels.promoted * kernels.slots * kernels.m / 2
    tensor = fragments * np.where(kernels.wgmma, own.wgmma_issue + own.wgmma * kernels.m / 2, own.mma * eights)
    loaded = kernels.a_bytes * np.minimum(1, situation.loaded_rows / kernels.m) + kernels.b_bytes
    terms = {
        "decoding and tensor cores": warps * (decoding + tensor) + own.loading,  # They hardly overlap.
        "too few warps": (own.lone_decoding * decoding + own.lone_math * tensor) / sharing,
        "latency": own.latency / (kernels.stages - 1) / sharing,
        "loads": loaded / own.block_rate + own.thread_access * kernels.copies,
    }
    step = soft_max(own.overlap, *terms.values())
    elements = np.minimum(kernels.m, shape.m) * kernels.n
    storing = BandStore.terms(kernels, elements, constants) | epilogue.terms(kernels, elements, constants)
    adding = (kernels.slices > 1) * (own.meeting + own.slice * kernels.slices * kernels.slots * eights)
    stored = (adding + sum(storing.values())) / sharing
    return TileCost(step, terms, stored, np.ceil(shape.k / kernels.k) * step + stored, np.zeros(1))

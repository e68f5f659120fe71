"""Routes tokens to experts: see route.cuh.

From packed ids and weights, both (tokens, choices), to each sorted row's token, each pair's row, the groups' ends, and
each row's weight. Pairs whose id is out of range lie past the last end.
"""

from functools import cache
from typing import Any

import numpy as np

from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import DType
from gemmery.problem.routines import Routine

MAX_WARPS = 32
MIN_RUN = 256
"""So many pairs take a warp one round trip to memory."""
_ARRAYS = ("ids", "weights", "tokens", "places", "ends", "shares")
_PARAMS = Struct(
    "Params", **dict.fromkeys(_ARRAYS, "u64"), **dict.fromkeys(("pairs", "choices", "experts", "warps", "run"), "u32")
)


@cache
def _source(ids: DType, weights: DType) -> Source:
    provided = structs(Block={"THREADS": MAX_WARPS * WARP, "RESIDENT": 1}, Routing={"Id": ids, "Share": weights})
    return Source.assemble("gemmery_route", "routines/route.cuh", _PARAMS, provided)


def emit(launches: LaunchList, routine: Routine) -> None:
    (ids, weights), (tokens, _, ends, _) = routine.inputs, routine.outs
    (pairs,), (experts,) = tokens.shape, ends.shape
    warps = max(1, min(MAX_WARPS, ceil_div(pairs, MIN_RUN)))
    values = {
        **{name: Address(buffer) for buffer, name in enumerate(_ARRAYS)},
        "pairs": pairs,
        "choices": ids.shape[1],
        "experts": experts,
        "warps": warps,
        "run": round_up(ceil_div(pairs, warps), WARP),
    }
    launches.append(
        Launch(_source(ids.dtype, weights.dtype), _PARAMS.pack(values), experts + 1, warps * WARP, 8 * warps)
    )


def on_host(ids: Any, weights: Any, tokens: Any, places: Any, ends: Any, shares: Any) -> None:
    keys = np.where((ids >= 0) & (ids < len(ends)), ids, len(ends)).ravel()
    order = keys.argsort(kind="stable")
    tokens[...], shares[...] = order // max(1, ids.shape[1]), weights.ravel()[order, None]
    places[...] = order.argsort().reshape(ids.shape)
    ends[...] = np.bincount(keys, minlength=len(ends) + 1)[:-1].cumsum()

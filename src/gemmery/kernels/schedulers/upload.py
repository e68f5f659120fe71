"""Brings a table from the host to the workspace, through upload.cuh."""

from functools import cache

import numpy as np

from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address, Packed, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div, round_up

WORDS = (496, 4088)
"""A kernel's parameters may total 32,764 bytes. The smaller size launches faster."""
THREADS = 32


@cache
def _source(words: int) -> Source:
    params = Struct("Params", target="u64", count="u32", words=("u64", words))
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 1})
    return Source.assemble("gemmery_upload", "schedulers/upload.cuh", params, provided)


def upload(table: Packed, launches: LaunchList) -> Address:
    data, size = table.data.ljust(round_up(len(table.data), 16), b"\0"), 8 * WORDS[-1]
    address = launches.reserve(len(data))
    places, *rest = np.empty((3, 0), np.int64) if table.address_table is None else table.address_table
    numbers, within = np.divmod(places, size)
    for index, start in enumerate(range(0, len(data), size)):
        own = np.stack([within, *rest])[:, numbers == index]
        piece = Packed(data[start : start + size], address_table=own if own.size else None)
        count = len(piece.data) // 8
        source = _source(min(words for words in WORDS if words >= count))
        target = address._replace(offset=address.offset + start)
        params = source.params.pack({"target": target, "count": count, "words": piece})
        launches.append(Launch(source, params, ceil_div(count, 2 * THREADS), THREADS))
    return address

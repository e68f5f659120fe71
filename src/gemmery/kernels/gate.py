"""Launches that the GPU may cancel: see gate.cuh."""

from functools import lru_cache

from gemmery.kernels.launch import Launch
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, read_header

_ENTRY = "\nKERNEL(Params)"
MAX_LOOPING_BLOCKS = 1024
"""A cancelled block still takes about a nanosecond of the whole GPU."""


@lru_cache(maxsize=1024)
def _gated(source: Source) -> tuple[Source, Struct]:
    """The kernel's own parameters come first, so its Struct still says where they are."""
    before, after = source.body.split(_ENTRY)
    body = f"{read_header('gate.cuh')}\n{before}\nGATED_KERNEL(Params){after}"
    outer = Struct("Gated", own=source.params, flag="u64", wanted="u32")
    return Source(source.name, f"#define HIDES_ADDRESSES 1\n{source.head}", body, source.params), outer


def gated(launch: Launch, flag: Address, wanted: bool) -> Launch:
    """It runs only if an earlier launch has left `wanted` in the u32 at `flag`."""
    source, outer = _gated(launch.source)
    params = outer.pack({"own": launch.params, "flag": flag, "wanted": int(wanted)})
    params.maps += launch.params.maps
    blocks = min(launch.blocks, MAX_LOOPING_BLOCKS) if launch.loops else launch.blocks
    return launch._replace(source=source, params=params, blocks=blocks)

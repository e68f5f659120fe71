"""What a back end needs to run a call: launches in order, and the size of their scratch memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmery.kernels.schema import Address, Packed
from gemmery.kernels.source import Source
from gemmery.problem.arithmetic import round_up
from gemmery.problem.view import WORKSPACE

_WORKSPACE_ALIGNMENT = 256


class Launch(NamedTuple):
    source: Source
    params: Packed
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    loops: bool = False
    """Whether any number of blocks would do, since each loops over the tiles."""


class LaunchList:
    def __init__(self, launches: Iterable[Launch] = (), workspace_bytes: int = 0) -> None:
        self.in_order, self.workspace_bytes = list(launches), workspace_bytes
        self.in_use = workspace_bytes
        """Of the workspace, from its start."""

    def append(self, launch: Launch) -> None:
        self.in_order.append(launch)

    def __iter__(self) -> Iterator[Launch]:
        return iter(self.in_order)

    def reserve(self, size: int) -> Address:
        address = Address(WORKSPACE, self.in_use)
        self.in_use += round_up(size, _WORKSPACE_ALIGNMENT)
        self.workspace_bytes = max(self.workspace_bytes, self.in_use)
        return address

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """What is reserved inside is free again for later launches."""
        before = self.in_use
        yield
        self.in_use = before

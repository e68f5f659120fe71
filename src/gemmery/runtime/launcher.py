"""The last step of a call: allocates its results and its workspace through the arrays' library, and launches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from gemmery.kernels.launch import LaunchList
from gemmery.problem.dtypes import I8
from gemmery.problem.group import Group
from gemmery.problem.job import Job
from gemmery.problem.overlap import Overlaps
from gemmery.problem.signature import RAGGED
from gemmery.problem.view import View, packed_strides
from gemmery.runtime.arrays import Allocator, ArrayLibrary, Piece
from gemmery.runtime.backend import Executable
from gemmery.runtime.call import Call
from gemmery.runtime.request import Request
from gemmery.selection.choice import Choice

_CUT_ALIGNMENT = 128


class Launcher:
    """It holds no array. A library that allocates for itself, as JAX does, runs the `executable` directly."""

    def __init__(
        self,
        request: Request,
        job: Job,
        outs: Sequence[View],
        choices: list[Choice],
        launches: LaunchList,
        executable: Executable,
    ) -> None:
        """`outs` are the outputs of its first problem."""
        self.request, self.job, self.outs, self.choices, self.executable = request, job, outs, choices, executable
        self.kernels, self.workspace_bytes = len(launches.in_order), launches.workspace_bytes
        self.library, self.gpu_index = cast(ArrayLibrary, request.library), request.gpu_index()
        allocator, size = getattr(request.library, "allocator", None), executable.workspace_bytes
        self.results = [allocator(out.shape, out.dtype) for out in outs if not job.grouped] if allocator else []
        """Empty for a group."""
        self._workspace = allocator((size,), I8) if allocator and size else None
        self.sees_ends = request.signature.product == RAGGED and self.gpu_index is None

    @cached_property
    def overlaps(self) -> Overlaps:
        views, count = self.job.views(), len(self.job.members)
        twins = [
            (i + count * source, i + count * target)
            for i, member in enumerate(self.job.members)
            for source, target in member.twins()
        ]
        return Overlaps(views, len(views) - self.job.outputs, twins)

    @cached_property
    def _cuts(self) -> list[tuple[Allocator, list[Piece], list[int]]]:
        """A group's results are cut from one allocation for each output. The last list has their byte offsets."""
        members, cuts = self.job.members, []
        shapes: list[tuple[int, ...]]
        strides: list[tuple[int, ...]]
        for index, out in enumerate(self.outs):
            if isinstance(members, Group):
                m, n, counts = members.m.tolist(), members.n.tolist(), members.m * members.n
                shapes, strides = list(zip(m, n, strict=True)), list(zip(n, itertools.repeat(1)))
            else:
                shapes = [member.outs[index].shape for member in members]
                strides, counts = list(map(packed_strides, shapes)), np.array(list(map(math.prod, shapes)))
            grain = _CUT_ALIGNMENT // out.dtype.size
            ends = np.cumsum(sizes := -(-counts // grain) * grain)
            pieces: list[Piece] = list(zip(shapes, strides, (ends - sizes).tolist(), strict=True))
            allocate = self.library.allocator((int(ends[-1]),), out.dtype)
            cuts.append((allocate, pieces, ((ends - sizes) * out.dtype.size).tolist()))
        return cuts

    def run(self, call: Call, like: Any, addresses: list[int]) -> list[Any]:
        """`like` is any of the call's arrays."""
        if self.sees_ends:
            self.job.check_ends(addresses)
        if call.outs is not None:
            self.launch(like, addresses, call.numbers)
            self.library.written(call.outs)
            return call.outs
        outs = []
        for allocate in self.results:
            out, address = allocate(like)
            outs.append(out)
            addresses.append(address)
        for allocate, pieces, offsets in () if outs else self._cuts:
            flat, address = allocate(like)
            outs += self.library.cut(flat, pieces)
            addresses += [address + offset for offset in offsets]
        self.launch(like, addresses, call.numbers)
        return outs

    def launch(self, like: Any, addresses: list[int], numbers: list[float]) -> None:
        # The allocator reuses the workspace only for later work on this stream.
        _workspace, address = self._workspace(like) if self._workspace else (None, 0)
        addresses.append(address)
        self.executable.run(addresses, numbers, 0 if self.gpu_index is None else self.library.stream(self.gpu_index))

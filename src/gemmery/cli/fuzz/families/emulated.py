"""precision="emulated", at sizes where the planner takes it, on data that its guard passes and on data that it fails.

Both ways are exact on these values. A guard that passed the steep ramps would lose whole terms of the sums.
"""

from __future__ import annotations

from dataclasses import replace

from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import Array
from gemmery.cli.fuzz.families.base import Family
from gemmery.cli.fuzz.families.types import with_types
from gemmery.cli.fuzz.planning import Planned
from gemmery.cli.fuzz.recipes import Scope, weighted
from gemmery.problem.dtypes import BF16, C64, C128, F16, F32, F64

_TYPES = (F32, F32), (F64, F64), (C64, C64), (C128, C128), (BF16, F32), (F32, F32), (F32, F16)
_RAMPS = {0: 3, 2: 1, 30: 2}
_GUARD = "gemmery_decide"


class Emulated(Family):
    name, share, owns = "emulated", 1, frozenset(["types", "kernel"])
    spare_helpers = 2

    def scope(self, scope: Scope) -> Scope:
        scope = with_types(scope, *self.in_turn(_TYPES))._replace(products=frozenset(["dense", "batched"]))
        scope = scope._replace(precision="emulated", block_scales=False, batch_invariant=False, batch_rank=1)
        # On one multiprocessor, emulation pays from about ten million multiply-adds on.
        return scope.bounded(min=(56, 56, 1280), max=(150, 150, 3000), matrices=2, elements=800_000, sms=1)

    def change_member(self, member: Member, builder: Builder) -> None:
        """A's columns rise as B's rows fall, so their products are the small integers that they were."""
        reach, operands = weighted(self.random, _RAMPS), [member.a, *member.bs]
        # Later families may gather or mirror the operands, and then the ramps would not meet.
        if reach and builder.families[-1] is self and all(map(_takes_ramp, operands)):
            member.a, member.bs = (
                replace(member.a, ramp=(-1, reach)),
                [replace(b, ramp=(-2, -reach)) for b in member.bs],
            )

    def accepts(self, planned: Planned) -> bool:
        return any(launch.source.name == _GUARD for launch in planned.launches)


def _takes_ramp(operand: object) -> bool:
    """f16 has too little range, and a stride of 0 would repeat one factor."""
    return isinstance(operand, Array) and operand.dtype != F16.short and 0 not in operand.strides

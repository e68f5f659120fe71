"""The teams of lanes that are worth trying for some operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gemmery.kernels.config import Config
from gemmery.kernels.mainloops.base import legal
from gemmery.kernels.mainloops.streaming.spec import StreamingSpec, Team
from gemmery.kernels.mainloops.warp_instructions import MMA_INSTRUCTIONS, Instruction
from gemmery.kernels.operands.loads import Load
from gemmery.kernels.spec import Parts
from gemmery.problem.dtypes import F32, F64
from gemmery.problem.view import WIDEST_ACCESS

ALONG_K = (
    ((1, 1), (1, 1, 32), 8, 4),
    ((2, 1), (1, 1, 32), 4, 4),
    ((4, 1), (1, 1, 32), 1, 2),
    ((8, 1), (1, 1, 32), 4, 1),
    ((16, 1), (4, 1, 8), 1, 2),
    ((32, 1), (4, 1, 8), 1, 1),
    ((8, 2), (1, 1, 32), 4, 1),
    ((4, 4), (1, 1, 32), 4, 1),
    ((8, 4), (1, 1, 32), 1, 1),
    ((32, 4), (8, 1, 4), 1, 1),
    ((8, 8), (2, 1, 16), 4, 1),
    ((16, 8), (4, 1, 8), 1, 1),
)
"""For a long operand that is K-major: the tile, the lanes, the warps, and a lane's loads of each row."""
ALONG_ROWS = (
    (1, (8, 1, 4), 8, 8),
    (1, (32, 1, 1), 8, 8),
    (1, (8, 1, 4), 1, 8),
    (1, (32, 1, 1), 1, 4),
    (4, (8, 1, 4), 8, 4),
    (4, (32, 1, 1), 1, 4),
    (8, (8, 1, 4), 4, 4),
)
"""For one that is not: the short side, the lanes, the warps, and a lane's K. Each lane takes a vector of rows."""
ANY_LAYOUT = (
    ((2, 2), (1, 2, 1), 1, 2),
    ((4, 2), (1, 1, 1), 1, 4),
    ((2, 4), (1, 1, 1), 1, 4),
    ((128, 4), (32, 1, 1), 1, 4),
    ((8, 8), (4, 2, 1), 1, 8),
    ((16, 16), (4, 4, 1), 1, 4),
    ((4, 128), (1, 32, 1), 1, 4),
    ((8, 32), (1, 32, 1), 1, 8),
    ((32, 32), (8, 4, 1), 1, 4),
    ((64, 16), (8, 4, 1), 1, 4),
    ((16, 64), (2, 16, 1), 1, 4),
    ((4, 4), (1, 1, 32), 8, 2),
    ((8, 8), (2, 2, 8), 8, 4),
    ((16, 16), (4, 2, 4), 8, 4),
    ((32, 32), (8, 4, 1), 8, 4),
)
"""The tile, the lanes, the warps, and a lane's K."""
OUTER = ((8, (1, 32, 1), 1), (8, (1, 32, 1), 2), (32, (4, 8, 1), 2))
"""For a K of almost nothing: the rows, the lanes, and a lane's K. Each lane takes a vector of results."""
TALL = (64, 16)
"""With sums in f64, shorter tiles measured as fast or faster."""
BY_MMA = (
    ((16, 8), 1, 1),
    ((16, 16), 1, 2),
    ((32, 32), 1, 1),
    (TALL, 1, 1),
    ((16, 64), 1, 1),
    ((32, 8), 1, 4),
    ((8, 32), 1, 4),
    ((16, 8), 8, 4),
    ((16, 16), 8, 4),
    ((32, 32), 4, 2),
    ((64, 8), 4, 2),
    ((16, 64), 4, 2),
)
"""The tile, the warps, and the instructions along K."""
MIN_LOAD = 4
"""A lane takes at least so many elements of a long operand's line, even one by one."""


def _thin(long: Load) -> Iterator[Team]:
    """With the long operand as A."""
    if long.k_major:
        for tile, lanes, warps, loads in ALONG_K:
            yield Team(tile, lanes, warps, max(MIN_LOAD, loads * max(2, long.vector)))
    else:
        for side, lanes, warps, depth in ALONG_ROWS:
            yield Team((lanes[0] * min(max(MIN_LOAD, long.vector), 64 // side), side), lanes, warps, depth)


def _instruction(parts: Parts, config: Config) -> Instruction | None:
    """f32 is never rounded to tf32. It is widened, where the f64 tensor cores are fast."""
    element, accumulator = parts.operands.a.source, parts.operands.accumulator
    if element is not parts.operands.b.source or (element is F32 and not parts.target.sums_f32_in_f64):
        return None
    usable = [
        each
        for each in MMA_INSTRUCTIONS
        if (each.operand, each.accumulator) == ((F64, F64) if element is F32 else (element, accumulator))
        and 80 <= each.since <= parts.target.arch
        and config.instruction in (None, (1, 1, 1), each.shape)
    ]
    return usable[0] if usable else None


def _teams(parts: Parts, config: Config) -> Iterator[Team]:
    instruction, results = (
        _instruction(parts, config),
        WIDEST_ACCESS // min(out.dtype.size for out in parts.epilogue.outs),
    )
    if instruction:
        for tile, warps, count in BY_MMA:
            if instruction.operand is not F64 or tile != TALL:
                yield Team(tile, (8, 8, 4), warps, count * instruction.shape[2] // 4, instruction)
    outclassed = instruction and parts.operands.a.source is not F32
    yield from (Team(*row) for row in ANY_LAYOUT if not outclassed or min(row[0]) < 16)
    yield from (Team((rows, lanes[1] * min(8, max(4, results))), lanes, 1, depth) for rows, lanes, depth in OUTER)
    yield from _thin(parts.operands.a)
    yield from (team.transposed for team in _thin(parts.operands.b))


def candidates(parts: Parts, config: Config) -> Sequence[StreamingSpec] | str:
    if config.cluster not in (None, (1, 1)) or config.pingpong or config.prefetch or config.stages:
        return "it has no stages, clusters, pingpong or prefetch"
    made = (
        StreamingSpec(
            **vars(parts), tile=team.whole_tile, warps=(1, 1, team.warps), wanted_stages=None, cluster=(1, 1), team=team
        )
        for team in _teams(parts, config)
    )
    summing = [spec for spec in made if config.accumulator in (None, spec.running_type.name)]
    if not summing:
        return f"it accumulates {parts.operands.a.source} in {parts.operands.accumulator}"
    named = {(spec.tile, spec.warps, spec.instruction_shape): spec for spec in summing}
    asked = config.tile, config.warps, config.instruction
    specs = [spec for own, spec in named.items() if all(x in (None, y) for x, y in zip(asked, own, strict=True))]
    if not specs:
        return f"its tiles and warps for these operands are {', '.join(f'{own[0]} by {own[1]}' for own in named)}"
    return legal(spec.refusal() or spec for spec in specs)

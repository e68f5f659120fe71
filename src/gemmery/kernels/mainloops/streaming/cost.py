"""The streaming mainloop's terms of the cost model. Counts are those of one warp."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmery.kernels.cost import Constants, Features, Situation, TileCost, soft_max
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.problem.view import SECTOR

if TYPE_CHECKING:
    from gemmery.kernels.mainloops.streaming.spec import StreamingSpec


def features(spec: StreamingSpec) -> dict[str, float]:
    team, operands, store, word = spec.team, spec.operands, spec.store, spec.operands.accumulator.size // 4
    products = math.prod(spec.counts) * operands.bs * team.depth
    narrow = sum(spec.loads[i] * spec.vectors[i] for i in (0, 1) if operands[i].source.size < 4)
    ready = sum(spec.loads[i] * spec.vectors[i] for i in (0, 1) if operands[i].k_major and spec.vectors[i] > 1)
    vector = min(store.runs[1], spec.epilogue.outs[0].vector)
    found = {
        "crowds": True,
        "teams": spec.teams,
        "warps": spec.team_threads / WARP,
        "multiply_adds": 0 if team.instruction else products * word,
        "instructions": products * 256 / math.prod(spec.instruction_shape) if team.instruction else 0,
        "conversions": max(0, narrow - ready) if team.instruction else narrow,
        "in_f64": spec.running_type.size == 8,
        "doubled": spec.doubles * sum(spec.loads[i] * spec.vectors[i] for i in (0, 1)),
        "halved": spec.doubles * spec.accumulator_registers,
        "shuffles": spec.accumulator_registers * math.log2(spec.summed_lanes),
        "dealt": spec.accumulator_registers * (spec.dealt_pitch > 0),
        "exchanged": spec.accumulator_registers * (team.warps - 1),
        "results": spec.accumulator_registers // operands.bs,
        "stores": spec.accumulator_registers / word / operands.bs / vector,
        "store_span": store.lanes[1] * store.runs[1],
        "store_gaps": store.runs[1] / vector,
        "argument_rounds": store.tile[0] / store.lanes[0] / store.rows_ahead,
    }
    for side, name in enumerate("ab"):
        load, rows, along = operands[side], (team.lanes[side], spec.runs[side]), (team.lanes[2], spec.runs[2])
        inner, outer = (along, rows) if load.k_major else (rows, along)
        found |= {
            f"{name}_k_major": load.k_major,
            f"{name}_loads": spec.loads[side],
            f"{name}_words": max(1, spec.vectors[side] * load.source.size / 4),
            f"{name}_span": math.prod(inner) * (load.source.size if load.contiguous else SECTOR),
            f"{name}_lines": outer[0],
        }
    return found


def _accesses(kernels: Features, name: str, rows: Any, tile_rows: Any, k: Any, own: Constants) -> Any:
    """The L1 cache's cycles for one step's loads of an operand. Short lines count as adjacent."""
    k_major, loads, words, span, lines, size = (
        getattr(kernels, f"{name}_{each}") for each in ("k_major", "loads", "words", "span", "lines", "size")
    )
    line_bytes, line_count = np.where(k_major, k, rows) * size, np.minimum(lines, np.where(k_major, rows, k))
    touched = np.maximum(1, 1 / kernels.warps) * line_count * np.minimum(line_bytes, span + BANK_ROW) / BANK_ROW
    # The next team of a warp starts a whole tile on, so one load of theirs also spans the lines that it skips.
    tile_lines = np.where(k_major, np.minimum(rows, tile_rows), k)
    spanned = np.minimum(line_count, tile_lines * line_bytes / BANK_ROW) / kernels.warps * (kernels.warps < 1)
    filled = np.minimum(1, rows / tile_rows) * np.minimum(1, k / kernels.k)
    each = own.word * words + own.line * touched + own.spanned_line * spanned
    return loads * each * (own.masked + (1 - own.masked) * filled)


def _fetched(kernels: Features, name: str, tile_rows: Any, rows: Any) -> Any:
    """A team's bytes for each K. Where rows are adjacent, its block takes a whole sector, however few it needs."""
    k_major, size = (getattr(kernels, f"{name}_{each}") for each in ("k_major", "size"))
    return np.maximum(tile_rows * size, np.where(k_major, 0, np.minimum(rows * size, SECTOR) / kernels.teams))


def tile_cost(kernels: Features, situation: Situation, constants: Constants) -> TileCost:
    """A multiprocessor's time for one tile, among those that share it."""
    own, shape, (down, across) = constants.streaming, situation.shape, situation.grid
    sms = kernels.clusters / kernels.resident
    each = np.ceil(situation.items / kernels.teams / sms) * kernels.teams
    crowding = each / np.ceil(situation.items / sms)  # Teams come in whole blocks.
    waits = np.ceil(each / kernels.resident) / each
    rows, columns, depth = (
        np.minimum(kernels.m, shape.m),
        np.minimum(kernels.n, shape.n),
        np.minimum(kernels.k, shape.k),
    )

    issue = (
        own.step
        + own.load * (kernels.a_loads + kernels.b_loads)
        + own.multiply_add * kernels.multiply_adds
        + np.where(kernels.in_f64, own.f64_instruction, own.instruction) * kernels.instructions
        + own.doubling * kernels.doubled
        + own.conversion * kernels.conversions
    )
    accesses = _accesses(kernels, "a", shape.m, kernels.m, shape.k, own)
    accesses = accesses + _accesses(kernels, "b", shape.n, kernels.n, shape.k, own)
    # Neighbours in a block share their rows of A. A small B stays in the cache for all of them.
    of_a = _fetched(kernels, "a", rows, shape.m) / np.minimum(across, kernels.teams)
    of_b = _fetched(kernels, "b", columns, shape.n) / np.minimum(down, np.maximum(1, kernels.teams / across))
    kept = np.minimum(1, own.cache_bytes / (shape.n * shape.k * kernels.b_size + 1)) * (
        1 - 1 / np.maximum(1, down / sms)
    )
    in_warp = np.maximum(1, 1 / kernels.warps)  # Teams.
    lone_step = own.latency + own.lone_issue * issue + own.lone_instruction * kernels.instructions
    lone_step = lone_step + own.lone_access * accesses * in_warp ** (own.teams_loading - 1)
    terms = {
        "issue": issue * kernels.warps,
        "L1 cache": accesses * kernels.warps,
        "L2 cache": depth * (of_a + of_b * (1 - kept)) / own.l2_rate,
        "latency": lone_step * waits,
    }
    step = soft_max(own.overlap, *terms.values()) * crowding

    storing_warps = np.minimum(1, kernels.warps)
    element = own.result + own.program_step * kernels.epilogue_steps + own.argument * kernels.full_arguments
    finishing = own.store * kernels.stores + element * kernels.results + own.exchange * kernels.exchanged
    starting = own.tile + own.shuffle * kernels.shuffles + own.dealt * kernels.dealt + own.halving * kernels.halved
    pieces = np.ceil(columns / kernels.store_span) * (kernels.out_size > 0)
    pieces = pieces * (own.piece + own.straddling * kernels.out_askew)
    sectors = rows * kernels.store_gaps**own.gaps * (columns * kernels.out_size / SECTOR + pieces)
    alone = own.lone_issue * (starting + finishing) + own.lone_sector * sectors * in_warp**own.teams_storing
    alone = alone + own.lone_dealt * kernels.dealt + own.lone_shuffle * kernels.shuffles
    alone = alone + own.meeting * (kernels.warps > 1)
    alone = alone + own.latency * kernels.argument_rounds * (kernels.full_arguments > 0)
    around = {
        "issue": starting * kernels.warps + finishing * storing_warps,
        "stores": sectors * own.sector * (1 + kernels.full_arguments),
        "latency": alone * waits,
    }
    steps = np.ceil(shape.k / kernels.k)
    whole = {name: steps * terms.get(name, 0) + around.get(name, 0) for name in terms | around}
    stored, tile = (soft_max(own.overlap, *costs.values()) * crowding for costs in (around, whole))
    return TileCost(step, terms, stored, tile, np.zeros(1))

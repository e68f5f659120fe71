"""Refits the floats of planning/cost.py to the timings of tools/sweep.py. Needs SciPy.

python tools/fit.py timings.jsonl --write
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from scipy.optimize import least_squares
from sweep import candidates, random_workload

import gemmery as gm
from gemmery.cli.benchmark.workloads import SUITES
from gemmery.planning import cost
from gemmery.planning.select import Choice

SEEDS = 1000
THROTTLED = 1000
"""Microseconds. A longer wgmma kernel reaches the power cap between the sweep's short rests."""
LEVEL_WEIGHT = 1.5
"""Of the error that all of a case's candidates share, which does not change their ranking."""
LOSS_WEIGHT, SHARPNESS = 8, 100
"""What the model's choice loses against the best matters most. Near ties share the choice."""
STIFFNESS = 0.1
"""Holds a constant near its present value where the timings say little about it."""

Case = tuple[str, list[Choice], NDArray[np.float64]]


def _key(choice: Choice) -> gm.Config:
    """The estimate does not depend on the band."""
    return replace(choice.config, band=None)


def read_cases(paths: list[Path]) -> list[Case]:
    timed: dict[str, dict[gm.Config, float]] = defaultdict(dict)
    for path in paths:
        for row in map(json.loads, path.read_text(encoding="utf-8-sig").splitlines()):
            timed[row["case"]][gm.Config(**row["config"] | {"band": None})] = row["microseconds"]
    known = {w.name: w for w in (*map(random_workload, range(SEEDS)), *(w for suite in SUITES.values() for w in suite))}
    cases = []
    for name in sorted(timed.keys() & known.keys()):
        found = [choice for choice in candidates(known[name]) if _key(choice) in timed[name]]
        if len(found) > 1 and not (found[0].config.mainloop == "wgmma" and min(timed[name].values()) > THROTTLED):
            cases.append((name, found, np.array([timed[name][_key(choice)] for choice in found])))
    return cases


def predicted(found: list[Choice]) -> NDArray[np.float64]:
    packing = sum(2 * pack.bytes for pack in found[0].setting.staged.packs if pack) / cost.MEMORY_RATE
    return np.array([cost.estimate(c.kernel, c.shapes, c.split) + packing for c in found]) / cost.CYCLES_PER_MICROSECOND


def report(cases: list[Case]) -> None:
    losses = {name: times[predicted(found).argmin()] / times.min() for name, found, times in cases}
    print(f"{len(cases)} cases: the model's choice takes {np.mean(list(losses.values())):.3f} of the best's time")
    for name in sorted(losses, key=losses.__getitem__)[-6:]:
        print(f"  {losses[name]:.2f}  {name}")


def main(paths: list[Path], write: Annotated[bool, typer.Option(help="Rewrite planning/cost.py.")] = False) -> None:
    cases = read_cases(paths)
    start = {name: value for name, value in vars(cost).items() if isinstance(value, float)}

    def residuals(changes: NDArray[np.float64]) -> NDArray[np.float64]:
        vars(cost).update(zip(start, (np.exp(changes) * list(start.values())).tolist(), strict=True))
        parts = [STIFFNESS * changes]
        for _, found, times in cases:
            errors, weights = np.log(predicted(found) / times), (times.min() / times) ** 2
            level = np.average(errors, weights=weights)
            estimates = times * np.exp(errors)
            chances = (estimates.min() / estimates) ** SHARPNESS
            loss = np.average(np.log(times / times.min()), weights=chances)
            parts += [weights * (errors - level), [LEVEL_WEIGHT * level, LOSS_WEIGHT * loss]]
        return np.concatenate(parts)

    report(cases)
    residuals(least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.05, max_nfev=30).x)
    report(cases)
    path = Path(cost.__file__)
    text = path.read_text(encoding="utf-8")
    for name, before in start.items():
        value = float(f"{getattr(cost, name):.3g}")
        print(f"{name} = {value}  (was {before})")
        text = re.sub(rf"(?m)^{name} = [\d.e-]+", f"{name} = {value}", text)
    if write:
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

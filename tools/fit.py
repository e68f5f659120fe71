"""Fits the cost model's constants to the timings of tools/sweep.py, starting from their present values. Needs SciPy.

python tools/fit.py --write
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timings
import typer
from numpy.typing import NDArray
from scipy.optimize import least_squares

from gemmery.algorithms.steps import Placement
from gemmery.cli.benchmark.suites import SUITES
from gemmery.kernels.cost import Constants, Features, Shape
from gemmery.kernels.schedulers.cut import Cut
from gemmery.selection.choice import Choice
from gemmery.selection.estimate import CONSTANTS_FILE, CYCLES_PER_MICROSECOND, constants_of, estimate

LEVEL_WEIGHT = 1.0
"""Of the error that all of a case's candidates share, which does not change their ranking."""
LOSS_WEIGHT, SHARPNESS = 6, 150
"""What the model's choice loses against the best matters most. Near ties share the choice."""
SUITE_WEIGHT = 20
"""The benchmark's fixed suites hold the commonest products, so a loss there counts this much more."""
STIFFNESS = 2.0
"""Holds a constant near its present value where the timings say little about it."""
OUTLIER = 0.1
"""Errors beyond this count by their size, and not by its square."""

Floats = NDArray[np.float64]
Table = dict[str, dict[str, list[Any]]]
"""As in constants.json."""


class Timed:
    """Every timed candidate, case after case."""

    def __init__(self, cases: list[timings.Case]) -> None:
        choices = [choice for case in cases for choice, _ in case.timed]
        self.names = [case.name for case in cases]
        self.times = np.array([time for case in cases for _, time in case.timed])
        self.case = np.repeat(np.arange(len(cases)), [len(case.timed) for case in cases])
        self.starts = np.searchsorted(self.case, np.arange(len(cases)))
        common = [workload.name for suite in SUITES.values() for workload in suite]
        self.importance = np.where(np.isin(self.names, common), SUITE_WEIGHT, 1)
        alike = defaultdict(list)
        for index, choice in enumerate(choices):
            alike[type(choice.spec), choice.spec.scheduler, choice.spec.epilogue.sink, choice.shape.m.size].append(
                index
            )
        self._batches = [(indices, _arguments([choices[i] for i in indices])) for indices in alike.values()]

    def predicted(self, constants: Constants) -> Floats:
        cycles = np.empty(len(self.times))
        for indices, arguments in self._batches:
            cycles[indices] = estimate(*arguments, constants).cycles.ravel()
        return cycles / CYCLES_PER_MICROSECOND

    def over_best(self, values: Floats) -> Floats:
        return values / np.minimum.reduceat(values, self.starts)[self.case]

    def means(self, values: Floats, weights: Floats) -> Floats:
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def residuals(self, constants: Constants) -> Floats:
        predicted, slowness = self.predicted(constants), self.over_best(self.times)
        errors, weights = np.log(predicted / self.times), slowness**-2
        level = self.means(errors, weights)
        loss = self.means(np.log(slowness), self.over_best(predicted) ** -SHARPNESS)
        return np.concatenate(
            [weights * (errors - level[self.case]), LEVEL_WEIGHT * level, LOSS_WEIGHT * self.importance * loss]
        )

    def report(self, table: Table) -> None:
        losses = self.means(self.over_best(self.times), self.over_best(self.predicted(constants_of(table))) == 1)
        print(f"{len(losses)} cases: the model's first choice takes {losses.mean():.3f} of the best's time")
        for case in np.argsort(losses)[-6:]:
            print(f"  {losses[case]:.2f}  {self.names[case]}")


def _arguments(choices: list[Choice]) -> tuple[Any, ...]:
    """For `estimate`, with one candidate in place of each kernel."""

    def stacked(rows: list[Any]) -> list[Floats]:
        return [
            np.array([np.ravel(each) for each in column], float)[:, None, None] for column in zip(*rows, strict=True)
        ]

    features = [vars(choice.approach.candidates.features.of_kernels([choice.index])) for choice in choices]
    return (
        choices[0].spec,
        Features(**{name: np.concatenate([each[name] for each in features]) for name in features[0]}),
        Shape(*stacked([choice.shape for choice in choices])),
        Cut(*stacked([choice.table().cut for choice in choices])),
        Placement(*stacked([choice.approach.steps.placement for choice in choices])),
    )


def fit(timed: Timed, start: Table, only: list[str] | None = None) -> Table:
    """With `only`, those parts' constants move, and more freely. A large loss counts once more, by its square."""
    moving = only or list(start)

    def scaled(changes: Floats, digits: int = 17) -> Table:
        factors = iter(np.exp(changes))
        return start | {
            part: {
                name: [float(f"{value * next(factors):.{digits}g}"), meaning]
                for name, (value, meaning) in start[part].items()
            }
            for part in moving
        }

    def residuals(changes: Floats) -> Floats:
        errors = timed.residuals(constants_of(scaled(changes)))
        tempered, losses = errors / (1 + (errors / OUTLIER) ** 2) ** 0.25, errors[-len(timed.names) :]
        return np.concatenate([STIFFNESS * changes / (2 if only else 1), tempered, losses / timed.importance])

    unchanged = np.zeros(sum(len(start[part]) for part in moving))
    return scaled(least_squares(residuals, unchanged, max_nfev=40).x, 3)


def text_of(table: Table) -> str:
    """A line for each constant."""
    parts = (
        f'  "{part}": {{\n' + ",\n".join(f'    "{name}": {json.dumps(row)}' for name, row in rows.items()) + "\n  }"
        for part, rows in table.items()
    )
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main(
    path: Annotated[list[Path] | None, typer.Option(help="Timings, in place of the kept ones.")] = None,
    part: Annotated[list[str] | None, typer.Option(help="Fit only these parts' constants.")] = None,
    write: Annotated[bool, typer.Option(help="Rewrite constants.json.")] = False,
) -> None:
    cases = [case for each in path or (timings.FILE, timings.LOSERS) for case in timings.load(each)]
    timed, start = Timed(cases), json.loads(CONSTANTS_FILE.read_bytes())
    timed.report(start)
    timed.report(fitted := fit(timed, start, part))
    if write:
        CONSTANTS_FILE.write_text(text_of(fitted), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

"""`gemmery tune`."""

from __future__ import annotations

import gemmery as gm
from gemmery.api.tuning import tune_and_keep
from gemmery.cli import problems
from gemmery.cli.description import Description, with_description
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table
from gemmery.selection.store import store_directory


@problems.with_config_options
@with_description
def tune(
    shapes: problems.ShapesArgument,
    description: Description,
    layout: problems.LayoutsOption = "tn",
    json: JsonOption = False,
    config: gm.Config | None = None,
) -> None:
    """Find the fastest kernel for each product on this GPU, and use it from now on."""
    calls = {
        (" ".join(map(str, members)), order): description.arguments(members, order, config)
        for members, order in description.problems(problems.parse_sizes(shapes), problems.parse_layouts(layout))
    }
    for arguments in calls.values():
        arguments.job()  # A wrong problem is refused before any is tuned.
    with gm.device("cuda"):
        outcomes = {problem: tune_and_keep(*arguments) for problem, arguments in calls.items()}
    if json:
        found = [
            {
                "problem": size,
                "layout": order,
                "config": it.config.given(),
                "microseconds": it.microseconds,
                "default": it.default.given(),
                "default_microseconds": it.default_microseconds,
            }
            for (size, order), it in outcomes.items()
        ]
        print_json({"directory": str(store_directory()), "problems": found})
        return
    rows = [
        (*problem, problems.config_summary(it.config), figure(it.microseconds), figure(it.default_microseconds))
        for problem, it in outcomes.items()
    ]
    print_table(("problem", "layout", "fastest kernel", "µs", "default, µs"), rows)
    console.print(f"Kept in {store_directory()}", soft_wrap=True)

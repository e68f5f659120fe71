"""Runs one case, and judges its results and every other byte that it could reach."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gemmery.cli.fuzz import reference
from gemmery.cli.fuzz.arena import Arena
from gemmery.cli.fuzz.case import Case, leaves_in
from gemmery.cli.fuzz.expected import Expected
from gemmery.cli.fuzz.families.registry import FAMILIES
from gemmery.cli.fuzz.machine import Device

_NAMES = {"ops": reference.OPS} | {name: form for each in FAMILIES.values() for name, form in each.references.items()}
_FORMS = {function: form for each in FAMILIES.values() for function, form in each.forms.items()}


def check(device: Device, product: Callable[..., Any], /, *operands: Any, **keywords: Any) -> None:
    """Calls `product`, with Arrays and Functions made real. Raises AssertionError unless all that it did is right."""
    arena = Arena(Case(product, operands, keywords))
    arena.fill()
    before = arena.memory.copy()
    returned, overrun = device.run(arena)
    faults = ["bytes beside the workspace or a new result were written"] * overrun
    with np.errstate(all="ignore"):
        wanted = _expected(arena.case.for_reference(partial(arena.view, memory=before), _NAMES))
        for index, (got, expected) in enumerate(zip(leaves_in(returned), wanted, strict=True)):
            if fault := expected.fault(np.asarray(got), f"output {index}"):
                faults.append(fault)
                break
    if stray := arena.stray_writes(before):
        faults.append(stray)
    if faults:
        raise AssertionError("; ".join(faults))


def _expected(case: Case) -> list[Expected]:
    if form := _FORMS.get(case.product):
        return reference.outputs_of(form(*case.operands, **case.keywords), reference.Frame(case.operands[0].shape))
    return reference.expected(case)

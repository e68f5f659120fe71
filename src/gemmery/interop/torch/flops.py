"""Tells FlopCounterMode about a custom op."""

from collections.abc import Callable
from typing import Any

from torch.utils import flop_counter

from gemmery.interop.torch import internals


def count_flops(op: Any, formula: Callable[..., int]) -> None:
    """The formula takes the op's own arguments, and its results as `out_val`."""
    flop_counter.register_flop_formula(op, get_raw=True)(formula)
    # A counter copies the formulas when it is made, and a first call may register its op inside one.
    for mode in internals.active_modes():
        getattr(getattr(mode, "counter", None), "flop_registry", {})[op] = formula

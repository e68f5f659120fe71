"""Integer helpers."""

import operator

from gemmery.errors import GemmError


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def lowest_bit(value: int) -> int:
    """The largest power of two that divides `value`."""
    return value & -value


def whole_number(name: str, value: object, minimum: int, error: type[GemmError]) -> int:
    """A user's `value` as an int, or `error` if it is no integer or is below `minimum`."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise error(f"{name} must be a whole number, not {value!r}") from None
    if number < minimum:
        raise error(f"{name} must be at least {minimum}, not {number}")
    return number

"""Python's operators as ops. A comparison gives 1 or 0, and any value but 0 counts as true."""

import numpy as np

from gemmery.epilogue.program import Op

ADD = Op("+", 2, "x + y", np.add)
SUBTRACT = Op("-", 2, "x - y", np.subtract)
MULTIPLY = Op("*", 2, "x * y", np.multiply)
DIVIDE = Op("/", 2, "x / y", np.divide)
FLOOR_DIVIDE = Op("//", 2, "floor(x / y)", lambda x, y: np.floor(x / y))
REMAINDER = Op("%", 2, "fmod(x, y) + (fmod(x, y) != 0 && (x < 0) != (y < 0) ? y : 0)", np.remainder)
POWER = Op("**", 2, "y == 2 ? x * x : pow(x, y)", np.power)
NEGATE = Op("-", 1, "-x", np.negative)
ABSOLUTE = Op("abs", 1, "fabs(x)", np.abs)

LESS = Op("<", 2, "x < y", np.less)
LESS_EQUAL = Op("<=", 2, "x <= y", np.less_equal)
EQUAL = Op("==", 2, "x == y", np.equal)
UNEQUAL = Op("!=", 2, "x != y", np.not_equal)
AND = Op("&", 2, "x != 0 && y != 0", np.logical_and)
OR = Op("|", 2, "x != 0 || y != 0", np.logical_or)
XOR = Op("^", 2, "(x != 0) != (y != 0)", np.logical_xor)
NOT = Op("~", 1, "x == 0", np.logical_not)

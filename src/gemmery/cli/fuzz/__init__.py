"""The differential fuzzer of `gemmery verify`. These names are what a printed failure needs to run again.

recipes.py draws what a kernel's source depends on, and each of families/ adds a feature to that. variations.py draws
calls that use the kernel, checking.py judges one against reference.py, and campaign.py shares them out among processes.
"""

from gemmery.cli.fuzz.case import Array, Function, Transposed
from gemmery.cli.fuzz.checking import check
from gemmery.cli.fuzz.families.lowbit import Weight
from gemmery.cli.fuzz.machine import Device

__all__ = ["Array", "Device", "Function", "Transposed", "Weight", "check"]

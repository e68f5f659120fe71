"""Tuning results: a JSON file for each GPU model and problem, under tuning/ in the cache's directory.

A file is written under another name and then renamed, so writers need no lock and lose no entry.
Users keep these files. So a problem's description and the file's name never change, and a file that
cannot be read is reported and left as it is.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gemmery.errors import ConfigError
from gemmery.expr.program import INTEGER, NUMBER, Program
from gemmery.kernels.cache import cache_directory, write_atomically
from gemmery.kernels.config import Config
from gemmery.kernels.target import Target
from gemmery.problem.job import Job, Member
from gemmery.problem.signature import CodedSignature

VERSION = 1
SETTLING_SECONDS = 2
"""The coarsest step of file systems' clocks. Within it, a directory may change again and keep its time."""
_UNREADABLE = OSError, ValueError, KeyError, TypeError, RecursionError


def store_directory() -> Path:
    return cache_directory() / "tuning"


def may_hold(directory: str, shape: Sequence[int]) -> bool:
    """False only if no result is for a problem whose first array has this shape. It costs far less than an Entry."""
    try:
        changed = os.stat(directory).st_mtime
    except OSError:
        return False
    shapes = _first_shapes(directory, changed) if time.time() - changed > SETTLING_SECONDS else None
    return shapes is None or tuple(shape) in shapes


@lru_cache(maxsize=4)
def _first_shapes(directory: str, changed: float) -> set[tuple[int, ...]] | None:
    """None if a file does not say truly what it is for. Only the call that it is named after can tell."""
    shapes = set()
    try:
        for path in [each for each in Path(directory).iterdir() if each.suffix == ".json"]:
            stored = json.loads(path.read_bytes())
            if path.stem != _digest([stored["gpu"], stored["problem"]]):
                return None
            first = stored["problem"]["arrays"][0]
            shapes.add(tuple(json.loads(first[first.index("[") : first.index("]") + 1])))
    except _UNREADABLE:
        return None
    return shapes


class Entry(NamedTuple):
    """The place of one result."""

    gpu: str
    problem: dict[str, Any]
    asked: Config

    @staticmethod
    def of(gpu: str, target: Target, job: Job, asked: Config) -> Entry:
        return Entry(f"{gpu}, {target.sms} multiprocessors", _described(job, asked), asked)

    def with_fallbacks(self) -> list[Entry]:
        """A product that is seen to be symmetric takes the result of a whole one, until it has its own."""
        whole = {name: value for name, value in self.problem.items() if name != "symmetric"}
        return [self, Entry(self.gpu, whole, self.asked)] if self.problem.get("symmetric") == "seen" else [self]

    @property
    def path(self) -> Path:
        return store_directory() / f"{_digest([self.gpu, self.problem])}.json"

    def read(self) -> Config | None:
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']!r}, and this gemmery reads version {VERSION}")
            # A file may choose the kernel, but neither overrule the caller nor lower the precision.
            return Config(**stored["config"] | {"accumulator": None} | self.asked.given())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except _UNREADABLE as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ConfigError(f"the tuning result {self.path} cannot be used ({cause}): mend or delete it") from None

    def write(self, config: Config, microseconds: float, default_microseconds: float) -> None:
        self.read()
        fields = {
            "version": VERSION,
            "gpu": self.gpu,
            "problem": self.problem,
            "config": {name: value for name, value in config.given().items() if name != "accumulator"},
            "microseconds": round(microseconds, 2),
            "default_microseconds": round(default_microseconds, 2),
        }
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        try:
            write_atomically(self.path, f"{{\n{lines}\n}}\n".encode(), 0o644)
        except OSError as error:
            raise ConfigError(f"cannot keep {config} (GEMMERY_CACHE_DIR moves the store): {error}") from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _described(job: Job, asked: Config) -> dict[str, Any]:
    """What is not in use is left out, so that a new option leaves old descriptions as they are."""
    signature, arrays = job.signature, {member: _arrays(member) for member in dict.fromkeys(job.members)}
    described = {
        "product": signature.product,
        "arrays": arrays[job.members[0]],
        "members": job.grouped and [len(job.members), _digest([arrays[member] for member in job.members])],
        "has_c": signature.has_c,
        "scaled": [index for index, operand in enumerate(signature.operands) if operand.scale_array],
        "epilogue": _steps(signature.epilogue),
        "mapped": {
            str(i): _steps(operand.function) for i, operand in enumerate(signature.operands) if operand.function
        },
        "gathered": {str(i): operand.gathered for i, operand in enumerate(signature.operands) if operand.gathered},
        "coded": [_coding(operand.coded) for operand in signature.operands if operand.coded],
        "precision": job.problems[0].precision,
        "symmetric": job.problems[0].product.is_symmetric and ("promised" if signature.symmetric else "seen"),
        "partitions": signature.partitions,
        "zero_alpha": signature.zero_alpha,
        "config": asked.given(),
    }
    return {name: value for name, value in described.items() if value}


def _coding(coded: CodedSignature) -> str:
    flags = {"transposed": coded.transposed, "zeros": coded.coding.zeros, "ordered": coded.ordered}
    named = [name for name, flag in flags.items() if flag] + ["shared"] * (coded.ordered and coded.shares_order)
    return " ".join(map(str, (*coded.coding[:3], *named)))


def _arrays(member: Member) -> list[str]:
    return [
        f"{view.dtype} {list(view.shape)} strides {list(view.strides)}"
        + f" misaligned by {view.misalignment}" * bool(view.misalignment)
        for view in member.views
    ]


def _steps(program: Program | None) -> str:
    """An op goes by its name alone, whatever its CUDA form."""
    steps = [(NUMBER if what == INTEGER else what, operands) for what, operands in program.steps] if program else []
    return " ".join(f"{what.partition(':')[0]}{list(operands)}" for what, operands in steps)

"""A kernel's source: hand-written headers, and the generated definitions that they ask for.

A header states what it needs. `#include "path.cuh"` names another header, from this folder. `#include <Name>` names
something that the kernel's parts provide: a generated struct, or their own header. Each is written out once, before
its first user, so a source is one text that needs no include path.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from gemmery.kernels.schema import Struct
from gemmery.problem.dtypes import DType

_KERNELS = os.path.dirname(__file__)
_INCLUDE = re.compile(r'\n#include [<"](.+)[>"](?=\n)')  # A search for "^" would try every character.

Definitions = Mapping[str, "int | bool | DType | str"]
"""Numbers become constants, and types or strings become type aliases."""
Provided = dict[str, str]
"""The text for each `#include <Name>`."""


@cache
def read_header(name: str) -> str:
    with open(os.path.join(_KERNELS, name), encoding="utf-8") as file:
        return f"// ======== {name}\n\n{file.read()}"


def include(header: str) -> str:
    return f'#include "{header}"\n'


@dataclass(frozen=True, eq=False)
class Source:
    """One kernel, but for its `ptx` layer, which goes between the head and the body."""

    name: str
    head: str
    body: str
    params: Struct

    @staticmethod
    def assemble(name: str, entry: str, params: Struct, provided: Provided, macros: Mapping[str, str] = {}) -> Source:
        """`entry` names the header, or the provided text, that holds the kernel's function."""
        head = "".join(f"#define {key} {value}\n" for key, value in {"KERNEL_NAME": name, **macros}.items())
        provided = provided | {"Params": "\n".join(params.declarations())}
        written: dict[str, str] = {}

        def write(wanted: str) -> None:
            if wanted not in written:
                text = provided[wanted] if wanted in provided else read_header(wanted)
                pieces = _INCLUDE.split(f"\n{text}")
                for needed in pieces[1::2]:
                    write(needed)
                written[wanted] = "".join(pieces[::2])[1:]

        for header in ("numbers.cuh", entry):
            write(header)
        return Source(name, f"{head}\n{read_header('base.cuh')}", "\n".join(filter(None, written.values())), params)

    def text(self, ptx_layer: str | None = None) -> str:
        return "\n".join([self.head, ptx_layer or read_header("ptx.cuh"), self.body])


def define_struct(name: str, definitions: Definitions, functions: Sequence[str] = ()) -> str:
    lines = []
    for key, value in definitions.items():
        if isinstance(value, int):
            lines.append(f"static constexpr {type(value).__name__} {key} = {str(value).lower()};")
        else:
            lines.append(f"using {key} = {value.cuda if isinstance(value, DType) else value};")
    lines += [line for function in functions for line in function.splitlines()]
    return f"struct {name} {{\n" + "".join(f"  {line}\n" for line in lines) + "};\n"


def structs(**definitions: Definitions) -> Provided:
    return {name: define_struct(name, own) for name, own in definitions.items()}

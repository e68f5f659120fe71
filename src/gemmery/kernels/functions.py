"""Programs as C++. Ops are numbered, so no name that a user chose reaches the source."""

from __future__ import annotations

from gemmery.expr.program import INPUT, OPS, Program
from gemmery.kernels.source import include
from gemmery.problem.dtypes import I64
from gemmery.problem.epilogue_types import EpilogueTypes


class Functions:
    """The element-wise functions of one kernel, and the ops that they share."""

    def __init__(self) -> None:
        self._ops: dict[tuple[int, str], str] = {}
        self._headers: set[str] = set()

    def body(self, program: Program, types: EpilogueTypes, input_format: str) -> tuple[str, str]:
        """The statements, and the list of results."""
        statements, names = "", []
        for (what, operands), taken, stored in zip(program.steps, types.operands, types.values, strict=True):
            if what not in OPS:
                names.append((input_format if what == INPUT else "numbers[{}]").format(operands[0]))
                continue
            op = OPS[what]
            self._headers.update(op.headers)
            name = self._ops.setdefault(
                (op.arity, op.integer if taken is I64 and op.integer else op.cuda), f"op_{len(self._ops)}"
            )
            call = f"{name}<{taken.cuda}>({', '.join(names[each] for each in operands)})"
            names.append(f"v{len(names)}")
            statements += f"  const {stored.cuda} {names[-1]} = {call};\n"
        return statements, ", ".join(f"{types.results.cuda}({names[result]})" for result in program.results)

    def ops(self) -> str:
        return "".join(map(include, sorted(self._headers))) + "".join(
            f"template <class T> DEVICE T {name}({', '.join(f'T {x}' for x in 'xyzw'[:arity])}) {{ return {text}; }}\n"
            for (arity, text), name in self._ops.items()
        )

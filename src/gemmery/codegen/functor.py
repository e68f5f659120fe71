"""Programs as C++. Ops are numbered, so no name that a user chose reaches the source."""

from __future__ import annotations

from collections.abc import Sequence

from gemmery.codegen.source import define, define_struct
from gemmery.epilogue.program import OPS, Program
from gemmery.planning.traits import Traits


class Functions:
    """The element-wise functions of one kernel, and the ops that they share."""

    def __init__(self) -> None:
        self._ops: dict[str, str] = {}

    def body(self, program: Program, input_format: str) -> tuple[str, str]:
        """The statements, and the list of results."""
        statements: list[str] = []

        def apply(op: str, operands: Sequence[str]) -> str:
            name = self._ops.setdefault(op, f"op_{len(self._ops)}")
            statements.append(f"  const Compute v{len(statements)} = {name}({', '.join(operands)});\n")
            return f"v{len(statements) - 1}"

        results = program.run(input_format.format, "numbers[{}]".format, apply)
        return "".join(statements), ", ".join(results)

    def ops(self) -> str:
        return "".join(
            f"template <class T> DEVICE T {name}({', '.join(f'T {x}' for x in 'xyzw'[: OPS[op].arity])}) "
            f"{{ return {OPS[op].cuda}; }}\n"
            for op, name in self._ops.items()
        )


def epilogue_definitions(traits: Traits, functions: Functions) -> str:
    """What kernels/epilogue/window.cuh needs."""
    arrays = (*traits.outs, *traits.args)
    statements, results = functions.body(traits.program, "input({})")
    return "\n".join(
        [
            define({"OUTPUTS": len(traits.outs), "ARRAYS": len(arrays)}),
            "template <int I> struct Array;",
            *(
                define_struct(
                    f"template <> struct Array<{index}>",
                    {
                        "Type": array.dtype,
                        "CONTIGUOUS": array.contiguous,
                        "VECTOR": array.vector,
                        "ROWS_DIFFER": array.rows_differ,
                        "COLUMNS_DIFFER": array.columns_differ,
                    },
                )
                for index, array in enumerate(arrays)
            ),
            "template <class Input> DEVICE Vector<Compute, OUTPUTS> epilogue(const Compute* numbers, Input input) {\n"
            f"{statements}  return {{{results}}};\n}}\n",
        ]
    )

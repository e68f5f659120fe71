"""Programs as C++. Ops are numbered, so no name that a user chose reaches the source."""

from __future__ import annotations

from gemmery.codegen.source import define, define_struct
from gemmery.epilogue.program import INPUT, OPS, Program
from gemmery.planning.traits import Traits
from gemmery.problem.dtypes import I64
from gemmery.problem.epilogue_types import EpilogueTypes


class Functions:
    """The element-wise functions of one kernel, and the ops that they share."""

    def __init__(self) -> None:
        self._ops: dict[tuple[int, str], str] = {}

    def body(self, program: Program, types: EpilogueTypes, input_format: str) -> tuple[str, str]:
        """The statements, and the list of results."""
        statements, names = "", []
        for (what, operands), taken, stored in zip(program.steps, types.operands, types.values, strict=True):
            if what not in OPS:
                names.append((input_format if what == INPUT else "numbers[{}]").format(operands[0]))
                continue
            op = OPS[what]
            name = self._ops.setdefault(
                (op.arity, op.integer if taken is I64 and op.integer else op.cuda), f"op_{len(self._ops)}"
            )
            call = f"{name}<{taken.cuda}>({', '.join(names[each] for each in operands)})"
            names.append(f"v{len(names)}")
            statements += f"  const {stored.cuda} {names[-1]} = {call};\n"
        return statements, ", ".join(f"{types.results.cuda}({names[result]})" for result in program.results)

    def ops(self) -> str:
        return "".join(
            f"template <class T> DEVICE T {name}({', '.join(f'T {x}' for x in 'xyzw'[:arity])}) {{ return {text}; }}\n"
            for (arity, text), name in self._ops.items()
        )


def epilogue_definitions(traits: Traits, functions: Functions) -> str:
    """What kernels/epilogue/window.cuh needs."""
    arrays = (*traits.outs, *traits.args)
    types = traits.epilogue_types
    statements, results = functions.body(traits.program, types, "input(Index<{}>{{}})")
    values = (*[types.results] * len(traits.outs), *types.inputs[traits.products :])
    return "\n".join(
        [
            define(
                {"OUTPUTS": len(traits.outs), "ARRAYS": len(arrays), "Input": types.inputs[0], "Result": types.results}
            ),
            "template <int I> struct Array;",
            *(
                define_struct(
                    f"template <> struct Array<{index}>",
                    {
                        "Type": array.dtype,
                        "Value": values[index],
                        "CONTIGUOUS": array.contiguous,
                        "VECTOR": array.vector,
                        "ROWS_DIFFER": array.rows_differ,
                        "COLUMNS_DIFFER": array.columns_differ,
                    },
                )
                for index, array in enumerate(arrays)
            ),
            "template <class Inputs> DEVICE Vector<Result, OUTPUTS> epilogue(const Number* numbers, Inputs input) {\n"
            f"{statements}  return {{{results}}};\n}}\n",
        ]
    )

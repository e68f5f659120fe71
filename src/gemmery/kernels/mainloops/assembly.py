"""Helps to spell a tensor-core instruction, as the macros that ptx::mma and ptx::wgmma expand."""

from gemmery.problem.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32

PTX_OPERANDS = {F16: "f16", BF16: "bf16", F32: "tf32", F64: "f64", I8: "s8", E4M3: "e4m3", E5M2: "e5m2"}
PTX_ACCUMULATORS = {F16: "f16", F32: "f32", F64: "f64", I32: "s32"}
_CONSTRAINTS = {"float": "f", "double": "d", "int": "r", "u32": "r"}


def register_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bindings(name: str, count: int, register: str, modifier: str = "") -> str:
    return ", ".join(f'"{modifier}{_CONSTRAINTS[register]}"({name}[{i}])' for i in range(count))

"""Makes a Scaled or a LowBit operand from a wider array, and turns one back."""

from __future__ import annotations

from typing import Any, Literal, overload

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.expr.functions import function_of, is_traced
from gemmery.expr.recording import NUMBER_TYPES, TracedScaled
from gemmery.expr.reductions import QUANTIZED_BLOCKS, QUANTIZED_TYPES, QUANTIZING_KEYS, SCALES, Quantized
from gemmery.interop import execute, is_column_major
from gemmery.problem.coding import LOW_BIT_FORMATS
from gemmery.problem.dtypes import F32, F64, HALVES, I8, dtype_of
from gemmery.problem.operands import Block, LowBit, Scaled
from gemmery.problem.quantization import TARGET_TYPES
from gemmery.problem.signature import QUANTIZE, OperandSignature, Signature
from gemmery.runtime.call import Call

_FUNCTIONS, _scales_of = {own: function_of(key) for own, key in QUANTIZING_KEYS.items()}, function_of(SCALES)


@overload
def quantize(x: Any, dtype: Literal["int4", "mxfp4", "nvfp4"], *, block: Block | None = None) -> LowBit: ...
@overload
def quantize(
    x: Any, dtype: Any = ..., *, block: Block | None = None, scale: Any = None, with_transpose: Literal[False] = False
) -> Scaled: ...
@overload
def quantize(
    x: Any, dtype: Any = ..., *, block: Block | None = None, scale: Any = None, with_transpose: Literal[True]
) -> tuple[Scaled, Scaled]: ...
def quantize(
    x: Any, dtype: Any = "float8_e4m3fn", *, block: Block | None = None, scale: Any = None, with_transpose: bool = False
) -> Scaled | LowBit | tuple[Scaled, Scaled]:
    """Rounds x / scale to an fp8 format or to int8, keeping x's row- or column-major order.

    `block` is the (rows, columns) that share a scale, each 1, 128, or None for the whole axis.
    Without it, all of x shares one. A scale maps its block's largest finite magnitude to the type's
    largest value, and is 1 for a block of zeros. A fixed `scale`, a number or an array of any
    grain, is used as it is, and values past the type's range saturate. int8 cannot hold NaN, so a
    block that has one gets a NaN scale.

    `with_transpose=True` gives a pair. The second is x.mT, row-major, with the same `block` applied to it, or with a
    fixed scale transposed.

    An epilogue may return the quantisation of a traced value, with the bits that its f32 result would get. The block
    is then (1, 128), (128, 1) or (128, 128), or the scale is a number or one of the epilogue's args.

    That gives a Scaled. "int4", "mxfp4" and "nvfp4" give a LowBit, from a weight of (..., N, K), by rounding to
    nearest with no calibration. The block of int4 is (1, 128), (1, another multiple of 32), or (1, None). The others'
    are fixed. A block that holds NaN or infinity gets a NaN scale.
    """
    if type(x) is TracedScaled:
        x.refuse()
    if block is not None and scale is not None:
        raise ConfigError("give block= or scale=, not both: a fixed scale's shape sets its grain")
    if block is not None and not (isinstance(block, (tuple, list)) and len(block) == 2):
        raise ShapeError(f"block must be (rows, columns), such as (1, 128), not {block!r}")
    if isinstance(dtype, str) and (format := dtype.strip().lower()) in LOW_BIT_FORMATS:
        from gemmery.lowbit import encoding

        if is_traced(x):
            raise DTypeError(
                f"an epilogue quantises to {', '.join(QUANTIZED_TYPES)}, not {format}: that is for weights"
            )
        if scale is not None:
            raise ConfigError(f"{format} finds its own scales: leave scale= out, or read given ones with gm.formats")
        if with_transpose:
            raise ConfigError(f"with_transpose is for fp8 and int8, not {format}: quantise x.mT in a call of its own")
        return encoding.quantize(x, format, block)
    is_number = isinstance(scale, NUMBER_TYPES)
    if is_number and not 2.0**-149 <= abs(scale) < 2.0**128:
        raise ConfigError(f"scale must be finite and not 0 in float32, not {scale}")
    dtype = dtype_of(dtype, "quantize's dtype", TARGET_TYPES, LOW_BIT_FORMATS).name
    if is_traced(x):
        own = _in_epilogue(x, dtype, block, float(scale) if is_number else scale, False)
        return (
            (own, _in_epilogue(x, dtype, block, float(scale) if is_number else scale, True)) if with_transpose else own
        )
    inputs = [x] if scale is None or is_number else [x, scale]
    if is_column_major(x):
        transposed = Scaled(x, scale).mT
        own = quantize(transposed.values, dtype, block=block and (block[1], block[0]), scale=transposed.scale).mT
        return (own, quantize(transposed.values, dtype, block=block, scale=transposed.scale)) if with_transpose else own
    of_a_copy = (dtype, "float32") if scale is None or dtype == I8.name else (dtype,)
    signature = Signature(
        QUANTIZE,
        (OperandSignature(scale_array=len(inputs) == 2, scale_number=0 if is_number else None),),
        numbers=1,
        out_dtypes=of_a_copy * (2 if with_transpose else 1),
        block=block and tuple(block),
    )
    found = execute(Call(signature, None, inputs, None, [float(scale) if is_number else 0.0], 1, True))
    own = Scaled(found[0], found[1] if len(of_a_copy) > 1 else scale)
    if not with_transpose:
        return own
    return own, Scaled(found[len(of_a_copy)][..., : x.shape[-2]], found[3] if len(of_a_copy) > 1 else own.mT.scale)


def _in_epilogue(x: Any, dtype: str, block: Block | None, scale: Any, transposed: bool) -> Any:
    """The product turns it into a Scaled."""
    sides = next((each for each in QUANTIZED_BLOCKS if block is not None and tuple(block) == each), None)
    if sides is None and scale is None:
        raise ShapeError(
            f"an epilogue quantises with block=(1, 128), (128, 1) or (128, 128), or a fixed scale=, not block={block}: "
            "for other grains, return the value and quantise the result"
        )
    values = _FUNCTIONS[dtype, sides, transposed](*([x] if sides else [x, scale]))
    return TracedScaled([values, _scales_of(values)] if Quantized(dtype, sides, transposed).has_scales else [values])


def dequantize(x: LowBit | Scaled, dtype: Any = "float32") -> Any:
    """The exact values of x, rounded once to float64, float32, float16 or bfloat16. The result has no gradient."""
    from gemmery.lowbit.decoding import dense_of

    return dense_of(x, dtype_of(dtype, "dequantize's dtype", (F64, F32, *HALVES)))

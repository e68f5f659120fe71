"""Turns a checkpoint's own 4-bit tensors into a gm.LowBit of shape (..., N, K), with no change to any value.

N counts outputs and K inputs, and nibble 0 is a word's lowest. Every tensor may have leading batch axes, as those of
experts do. The arrays are NumPy's, PyTorch's, CuPy's or JAX's, and the weight is made on their device.
"""

from __future__ import annotations

from typing import Any

from gemmery.problem.operands import LowBit

__all__ = ["awq", "compressed_tensors", "gptq", "mxfp4", "nvfp4"]


def gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int = 1) -> LowBit:
    """(q - z) × scale.

    Args:
        qweight: int32, (K / 8, N). Nibble i of row r is input 8r + i.
        qzeros: int32, (groups, N / 8), in order along N.
        scales: (groups, N).
        g_idx: (K,), the group of each input. Under act-order it is not sorted.
        version: 1 stores z - 1, and 2, whose `checkpoint_format` is "gptq_v2", stores z.
    """
    from gemmery.lowbit import checkpoints

    return checkpoints.gptq(qweight, qzeros, scales, g_idx, version=version)


def awq(qweight: Any, qzeros: Any, scales: Any) -> LowBit:
    """(q - z) × scale, in AWQ's "gemm" layout.

    Args:
        qweight: int32, (K, N / 8). Nibble i of word c is output 8c + (0, 2, 4, 6, 1, 3, 5, 7)[i].
        qzeros: int32, (groups, N / 8), in the same order.
        scales: (groups, N).
    """
    from gemmery.lowbit import checkpoints

    return checkpoints.awq(qweight, qzeros, scales)


def compressed_tensors(weight_packed: Any, weight_scale: Any, weight_zero_point: Any = None) -> LowBit:
    """(q - z) × scale, in the "pack-quantized" layout, which stores both q and z plus 8.

    Args:
        weight_packed: int32, (N, K / 8). Nibble i of word c is input 8c + i.
        weight_scale: (N, groups).
        weight_zero_point: int32, (N / 8, groups), in order along N. None for a symmetric weight.
    """
    from gemmery.lowbit import checkpoints

    return checkpoints.compressed_tensors(weight_packed, weight_scale, weight_zero_point)


def mxfp4(blocks: Any, scales: Any) -> LowBit:
    """e2m1 × 2^(scale - 127), as gpt-oss holds it.

    Args:
        blocks: uint8, (N, K / 32, 16). The low nibble is the even input.
        scales: uint8, (N, K / 32). 255 is NaN.
    """
    from gemmery.lowbit import checkpoints

    return checkpoints.mxfp4(blocks, scales)


def nvfp4(weight: Any, weight_scale: Any, weight_scale_2: Any) -> LowBit:
    """e2m1 × weight_scale × weight_scale_2, as ModelOpt holds it.

    Args:
        weight: uint8, (N, K / 2). The low nibble is the even input.
        weight_scale: float8_e4m3fn, (N, K / 16).
        weight_scale_2: One number, one for each matrix, or (N, 1). For compressed-tensors, 1 / weight_global_scale.
    """
    from gemmery.lowbit import checkpoints

    return checkpoints.nvfp4(weight, weight_scale, weight_scale_2)

"""One quantised matrix as the tensors that compressed-tensors saves, read and written bit for bit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmery.errors import ConfigError, DTypeError, GemmError, ShapeError
from gemmery.interop.torch.tensors import DTYPES
from gemmery.lowbit import checkpoints
from gemmery.lowbit.packing import FIXED_CODINGS, pack, unpack
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.coding import INT4, MXFP4, NVFP4
from gemmery.problem.dtypes import FP8
from gemmery.problem.operands import Block
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.torch.packed import DIVISOR, PER_ROW, PER_TENSOR, Packed, of_low_bit, of_scaled

NAMES = ["weight", *[f"weight_{each}" for each in ("packed", "scale", "zero_point", "g_idx", "shape", "global_scale")]]
EIGHT_BITS = (torch.int8, *[DTYPES[each] for each in FP8])
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_SIGN = 0x80


class Saved(NamedTuple):
    """The tensors of one matrix, by the last parts of their names, and the shape that the model gives it."""

    prefix: str
    tensors: dict[str, Tensor]
    rows: int
    columns: int

    def take(self, name: str, types: Sequence[torch.dtype] = (), shape: Sequence[int] | None = None) -> Tensor:
        if name not in self.tensors:
            others = " and ".join(self.prefix + each for each in self.tensors)
            advice = f": it must be loaded together with {others}" if others else ""
            raise ShapeError(f"{self.prefix}{name} is missing{advice}")
        tensor = self.tensors[name]
        if types and tensor.dtype not in types:
            raise DTypeError(f"{self.prefix}{name} is {tensor.dtype}, but must be {' or '.join(map(str, types))}")
        if shape is not None and tensor.shape != tuple(shape):
            raise ShapeError(
                f"{self.prefix}{name} has shape {tuple(tensor.shape)}, "
                f"but a weight of {(self.rows, self.columns)} in this format needs {tuple(shape)}"
            )
        return tensor

    @contextmanager
    def named(self) -> Iterator[None]:
        """Gives a tensor its full name in an error."""
        try:
            yield
        except GemmError as error:
            if str(error).startswith(self.prefix):
                raise
            starts_with_name = str(error).partition(" ")[0] in self.tensors
            raise type(error)(f"{self.prefix}{'' if starts_with_name else 'weight: '}{error}") from None


def format_of(saved: Saved, expects_int4: bool) -> str:
    """As the types and shapes show it. A dense weight gives its type's name. One word may hold int4 or int8."""
    if "weight_packed" not in saved.tensors:
        return str(saved.take("weight" if "weight" in saved.tensors else "weight_packed").dtype).removeprefix("torch.")
    words = saved.take("weight_packed", (torch.int32, torch.uint8))
    if words.dtype == torch.uint8:
        return NVFP4 if saved.take("weight_scale").dtype == torch.float8_e4m3fn else MXFP4
    fits_int4, fits_int8 = (words.shape[-1:] == (ceil_div(saved.columns, count),) for count in (8, 4))
    return INT4 if (expects_int4 if fits_int4 == fits_int8 else fits_int4) else "int8"


def read(saved: Saved, format: str, group: int | None = None) -> Packed:
    """`group` is int4's, with -1 for the whole row. Without it, the shapes decide."""
    shape = saved.tensors.get("weight_shape")
    if shape is not None and not shape.is_meta and shape.tolist() != [saved.rows, saved.columns]:
        raise ShapeError(f"{saved.prefix}weight_shape is {shape.tolist()}, but the layer's is {[*saved[2:]]}")
    with saved.named():
        if format == INT4:
            return _read_int4(saved, group)
        for name in ("weight_zero_point", "weight_g_idx"):
            if name in saved.tensors and saved.tensors[name].view(torch.uint8).any():
                raise ConfigError(f"{name} is not supported: only int4 may have zero points or act-order")
        if format in FIXED_CODINGS:
            return read_fp4(saved, format, "weight_packed")
        if "weight_packed" not in saved.tensors:
            return read_scaled(saved, saved.take("weight", EIGHT_BITS, saved[2:]))
        words = saved.take("weight_packed", [torch.int32], (saved.rows, ceil_div(saved.columns, 4)))
        return read_scaled(saved, (words.contiguous().view(torch.uint8)[:, : saved.columns] ^ _SIGN).view(torch.int8))


def _read_int4(saved: Saved, group: int | None) -> Packed:
    words = saved.take("weight_packed", [torch.int32], (saved.rows, ceil_div(saved.columns, 8)))
    scale, points, indices = saved.take("weight_scale"), *map(saved.tensors.get, ("weight_zero_point", "weight_g_idx"))
    if scale.shape in ((), (1,)) and points is None:
        scale = scale.expand(saved.rows, 1)
    weight = checkpoints.compressed_tensors(
        words, scale, points, weight_g_idx=indices, columns=saved.columns, group=group
    )
    return of_low_bit(weight)


def read_fp4(saved: Saved, format: str, name: str, factor: str | None = None) -> Packed:
    """`factor` names an NVFP4 scale that multiplies, in the place of the one that divides."""
    group = FIXED_CODINGS[format].group
    pairs = saved.take(name, [torch.uint8], (saved.rows, ceil_div(saved.columns, 2)))
    types = [torch.float8_e4m3fn] if format == NVFP4 else [torch.uint8, torch.float8_e8m0fnu]
    scale = saved.take("weight_scale", types, (saved.rows, ceil_div(saved.columns, group)))
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, : saved.columns]
    if format == MXFP4:
        return of_low_bit(pack(codes, scale, None, format))
    overall = saved.take(factor or "weight_global_scale", SCALE_TYPES).float()
    if overall.numel() != 1:
        raise ShapeError(f"{factor or 'weight_global_scale'} has shape {tuple(overall.shape)}, but must be one number")
    return of_low_bit(pack(codes, scale, None, format, scale=overall.reshape(())), None if factor else overall)


def read_scaled(saved: Saved, values: Tensor, name: str = "weight_scale") -> Packed:
    scale, (rows, columns) = saved.take(name, SCALE_TYPES), values.shape
    across, down = ceil_div(columns, SCALE_BLOCK), ceil_div(rows, SCALE_BLOCK)
    blocks: dict[tuple[int, ...], Block] = {
        **dict.fromkeys([(), (1,), (1, 1)], PER_TENSOR),
        (down, across): (SCALE_BLOCK, SCALE_BLOCK),
        (rows, across): (1, SCALE_BLOCK),
        (rows, 1): PER_ROW,
    }
    if scale.shape not in blocks:
        raise ShapeError(
            f"{saved.prefix}{name} has shape {tuple(scale.shape)}, but an 8-bit weight of {(rows, columns)} has one "
            f"scale, or one for each row, each group of {SCALE_BLOCK}, or each block of {SCALE_BLOCK} by {SCALE_BLOCK}"
        )
    return of_scaled(values, scale, blocks[scale.shape])


def written(packed: Packed) -> dict[str, Tensor]:
    """Of one matrix."""
    storage, weight = packed.storage, packed.operand
    shape = torch.tensor([storage.rows, storage.columns], device="cpu")
    if storage.coding is None:
        scale = weight.scale.reshape(1) if storage.block == PER_TENSOR else weight.scale
        if storage.format != "int8":
            return {"weight": weight.values, "weight_scale": scale}
        words = _words(weight.values.view(torch.uint8) ^ _SIGN)
        return {"weight_packed": words, "weight_scale": scale, "weight_shape": shape}
    codes, scales, zeros = unpack(weight)
    if storage.format != INT4:
        found = {"weight_packed": _pairs(codes), "weight_scale": scales}
        if storage.format == NVFP4:
            found["weight_global_scale"] = packed.arrays[DIVISOR].view(torch.float32).reshape(1)
        return found
    found = {"weight_scale": scales, "weight_shape": shape}
    if zeros is not None:
        found["weight_zero_point"] = _words(_pairs(zeros.T)).T.contiguous()
    if storage.ordered:
        places = weight.order.argsort()
        codes, found["weight_g_idx"] = codes[:, places], (places // storage.coding.group).int()
    return {"weight_packed": _words(_pairs(codes)), **found}


def _padded(array: Tensor, multiple: int) -> Tensor:
    return functional.pad(array, (0, round_up(array.shape[-1], multiple) - array.shape[-1])).contiguous()


def _pairs(nibbles: Tensor) -> Tensor:
    nibbles = _padded(nibbles, 2)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def _words(data: Tensor) -> Tensor:
    return _padded(data, 4).view(-1).view(torch.int32).view(len(data), -1)

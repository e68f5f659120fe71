"""PyTorch tensors, on the CPU or on a CUDA device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gemmery.errors import DeviceError, DTypeError, ShapeError
from gemmery.interop.torch import internals
from gemmery.interop.torch.internals import current_device, empty_on_current_device
from gemmery.problem.dtypes import ALL_TYPES, COMPLEX, CONJUGATED, DType
from gemmery.problem.view import packed_strides
from gemmery.runtime.arrays import Allocator, ArrayLibrary, Layout, Piece, layout_of, refuse_foreign

PLAIN = (torch.Tensor, torch.nn.Parameter)
WRAPPERS = ("DTensor", "FakeTensor", "FunctionalTensor")
"""The subclasses that the products take, through the custom op."""
DTYPES = {dtype: getattr(torch, dtype.name) for dtype in (*ALL_TYPES, *COMPLEX)}
_CONJUGATED = {DTYPES[plain]: own for plain, own in CONJUGATED.items()}
MANY = 64
"""From so many tensors on, it is quicker to read one fact of all than all facts of one."""


def are_plain(tensors: Sequence[Any]) -> bool:
    return set(map(type, tensors)).issubset(PLAIN)


class Tensors:
    name = "PyTorch"
    strides_in_bytes = False
    stream = staticmethod(internals.current_stream)

    def __reduce__(self) -> str:
        return "TENSORS"

    def inspect(self, arrays: list[Any], first_output: int) -> tuple[list[Layout], list[int]]:
        layouts: list[Layout] = []
        addresses: list[int] = []
        try:
            if len(arrays) >= MANY and (found := _inspect_by_columns(arrays)):
                return found
            for tensor in arrays:
                if type(tensor) not in PLAIN or tensor.is_neg():
                    tensor = arrays[len(addresses)] = self._unusual(tensor, len(addresses) >= first_output)
                address = tensor.data_ptr()
                if not address and tensor.numel():
                    tensor = arrays[len(addresses)] = _without_memory(tensor, len(addresses) >= first_output)
                    address = tensor.data_ptr()
                addresses.append(address)
                dtype = _conjugated(tensor, len(addresses) > first_output) if tensor.is_conj() else tensor.dtype
                layouts.append(layout_of(dtype, tensor.shape, tensor.stride(), address & 15, tensor.device))
        except RuntimeError as error:
            if isinstance(error, DeviceError):
                raise
            raise DTypeError(
                f"a tensor is not an ordinary strided one ({error}): convert it, as with to_dense()"
            ) from error
        return layouts, addresses

    def _unusual(self, tensor: Any, is_output: bool) -> Any:
        if type(tensor) not in PLAIN:
            refuse_foreign(tensor, self.name)
        if is_output and tensor.is_neg():
            raise ShapeError("out is a lazily negated view: pass an ordinary tensor")
        return tensor.resolve_neg()

    def gpu_index(self, device: Any) -> int | None:
        if device.type == "cpu":
            return None
        if device.type != "cuda" or torch.version.cuda is None:
            raise DeviceError(f"tensors on {device} are not supported: move them to an NVIDIA GPU or to the CPU")
        return int(device.index)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Allocator:
        strides, wanted = packed_strides(shape), DTYPES[dtype]

        def allocate(like: Any) -> tuple[Any, int]:
            if like.is_cuda and like.get_device() == current_device():
                tensor = empty_on_current_device(shape, strides, wanted)
            else:
                tensor = like.new_empty(shape, dtype=wanted)
            return tensor, tensor.data_ptr()

        return allocate

    def cut(self, flat: Any, pieces: Sequence[Piece]) -> list[Any]:
        return list(starmap(flat.as_strided, pieces))

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return flat.as_strided(shape, [stride * flat.stride(0) for stride in strides])

    def assign(self, out: Any, values: Any) -> None:
        out.copy_(values)

    def written(self, outs: list[Any]) -> None:
        internals.increment_version(outs)


def _inspect_by_columns(tensors: list[Any]) -> tuple[list[Layout], list[int]] | None:
    """None unless each can be read as it lies."""
    if not are_plain(tensors) or any(map(Tensor.is_neg, tensors)):
        return None
    if not all(addresses := list(map(Tensor.data_ptr, tensors))):
        return None
    dtypes, shapes, devices = (list(map(attrgetter(name), tensors)) for name in ("dtype", "shape", "device"))
    if not _CONJUGATED.keys().isdisjoint(dtypes):
        return None
    misalignments = [address & 15 for address in addresses]
    return list(map(layout_of, dtypes, shapes, map(Tensor.stride, tensors), misalignments, devices)), addresses


def _conjugated(tensor: Any, is_output: bool) -> Any:
    if is_output:
        raise ShapeError("out is a lazily conjugated view: pass an ordinary tensor")
    return _CONJUGATED.get(tensor.dtype, tensor.dtype)


def _without_memory(tensor: Any, is_output: bool) -> Any:
    """Autograd passes some gradients on as tensors of zeros that have no storage."""
    if tensor.is_meta:
        raise DeviceError("tensors on meta are not supported: move them to an NVIDIA GPU or to the CPU")
    if is_output or not internals.is_zero_tensor(tensor):
        raise DTypeError("a tensor has no memory: its storage was freed")
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


TENSORS: ArrayLibrary = Tensors()

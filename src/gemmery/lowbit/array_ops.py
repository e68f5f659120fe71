"""The few array functions that the libraries spell differently. `xp` has those that they spell alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from gemmery.errors import ConfigError, DeviceError, DTypeError, ShapeError
from gemmery.problem.dtypes import FP8, dtype_of

HOST_SLAB, GPU_SLAB = 1 << 19, 1 << 23
"""How many weights to take at a time: few enough for a processor's cache, and enough to repay a launch."""
_BYTE_FLOATS = tuple(each.name for each in FP8)


def _refuse_gradient(*_: Any) -> NoReturn:
    raise ConfigError("quantised operands have no gradient: detach them, or stop gradients around the call")


def type_name(array: Any) -> str:
    return f"{array.dtype}".removeprefix("torch.")


@cache
def _values_of_bytes(name: str) -> Any:
    return np.arange(256, dtype=np.uint8).view(dtype_of(name, "a type").numpy).astype(np.float32)


class ArrayOps:
    """NumPy's. Types go by name."""

    xp: Any = np
    slab = HOST_SLAB

    def __init__(self, like: Any) -> None:
        self.like = like

    @property
    def place(self) -> str:
        """The library and the device."""
        return "NumPy"

    def scope(self) -> AbstractContextManager[Any]:
        """All the work is done inside it."""
        return np.errstate(all="ignore")

    def with_float64(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        """function(self, *arrays, **settings). JAX compiles it whole, since it would otherwise compile each step."""
        return function(self, *arrays, **settings)

    def constant(self, array: Any) -> Any:
        """Raises if its gradient is asked for."""
        return array

    def dtype(self, name: str) -> Any:
        return np.dtype(name) if hasattr(np, name) else dtype_of(name, "a type").numpy

    def cast(self, array: Any, name: str) -> Any:
        if (own := type_name(array)) in _BYTE_FLOATS:  # NumPy converts these slowly, and CuPy not at all.
            array = self.xp.asarray(_values_of_bytes(own))[self.bits(array, "uint8")]
        return array.astype(self.dtype(name), copy=False)

    def bits(self, array: Any, name: str) -> Any:
        """The same bytes as another type. The last axis grows or shrinks."""
        dtype = self.dtype(name)
        return (array if array.itemsize == dtype.itemsize else self.xp.ascontiguousarray(array)).view(dtype)

    def permute(self, array: Any, *axes: int) -> Any:
        return array.transpose(axes)

    def full(self, shape: Sequence[int], value: float, name: str) -> Any:
        return self.xp.full(shape, value, self.dtype(name))

    def empty(self, shape: Sequence[int], name: str) -> Any:
        return self.xp.empty(shape, self.dtype(name))

    def arange(self, count: int) -> Any:
        return self.xp.arange(count, dtype=self.dtype("int32"))

    def argsort(self, array: Any) -> Any:
        """Stable, along the last axis."""
        return self.xp.argsort(array, axis=-1, kind="stable")

    def take(self, vector: Any, index: Any) -> Any:
        return vector.take(index)

    def take_columns(self, array: Any, index: Any) -> Any:
        """Of (B, N, K), by an index of (B, 1, K)."""
        return self.xp.take_along_axis(array, index, -1)

    def on_host(self, array: Any) -> Any:
        """A NumPy array, or None for one that has no values."""
        return np.asarray(array)

    def joined(self, pieces: Iterable[Any], shape: Sequence[int], name: str) -> Any:
        """A new packed array whose elements, in order, are those of the pieces."""
        flat, start = self.empty((math.prod(shape),), name), 0
        for piece in pieces:
            end = start + math.prod(piece.shape)
            flat[start:end].reshape(piece.shape)[...] = piece
            start = end
        return flat.reshape(shape)

    def padded(self, array: Any, axis: int, extent: int, value: Any) -> Any:
        """`value` is a number, or an array that broadcasts."""
        shape = list(array.shape)
        shape[axis] = extent - shape[axis]
        if not shape[axis]:
            return array
        is_array = hasattr(value, "shape")
        rest = self.xp.broadcast_to(value, shape) if is_array else self.full(shape, value, type_name(array))
        return self.xp.concatenate([array, rest], axis)


class _CuPy(ArrayOps):
    slab = GPU_SLAB

    def __init__(self, like: Any) -> None:
        import cupy

        self.like, self.xp = like, cupy

    @property
    def place(self) -> str:
        return f"CuPy, on GPU {self.like.device.id}"

    def scope(self) -> AbstractContextManager[Any]:
        return self.xp.cuda.Device(self.like.device.id)  # type: ignore[no-any-return]

    def argsort(self, array: Any) -> Any:
        return self.xp.argsort(array, axis=-1)

    def on_host(self, array: Any) -> Any:
        return array.get()


class _Jax(ArrayOps):
    slab = GPU_SLAB

    def __init__(self, like: Any) -> None:
        import jax

        self.like, self.jax, self.xp = like, jax, jax.numpy

    @property
    def place(self) -> str:
        return "JAX"

    def with_float64(self) -> AbstractContextManager[Any]:
        return self.jax.enable_x64(True)  # type: ignore[no-any-return]

    def constant(self, array: Any) -> Any:
        identity = self.jax.custom_jvp(lambda x: x)
        identity.defjvp(_refuse_gradient)
        return identity(array)

    def cast(self, array: Any, name: str) -> Any:
        cast = array.astype(self.dtype(name))
        # XLA may skip a rounding whose result is widened again.
        return self.jax.lax.optimization_barrier(cast) if name in ("float16", "bfloat16") else cast

    def run(self, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        return _jitted(function, **settings)(*arrays)

    def bits(self, array: Any, name: str) -> Any:
        return array.view(self.dtype(name))

    def argsort(self, array: Any) -> Any:
        return self.xp.argsort(array, axis=-1, stable=True)

    def on_host(self, array: Any) -> Any:
        return None if isinstance(array, self.jax.core.Tracer) else np.asarray(array)

    def joined(self, pieces: Iterable[Any], shape: Sequence[int], name: str) -> Any:
        flat = [piece.reshape(-1) for piece in pieces]
        return self.xp.concatenate(flat).reshape(shape) if flat else self.empty(shape, name)


@lru_cache(maxsize=256)
def _jitted(function: Callable[..., Any], **settings: Any) -> Any:
    ops = _Jax(None)
    return ops.jax.jit(partial(function, ops, **settings))


class _PyTorch(ArrayOps):
    def __init__(self, like: Any) -> None:
        import torch

        self.like, self.xp = like, torch
        self.slab = HOST_SLAB if like.is_cpu else 1 << 62 if like.is_meta else GPU_SLAB

    @property
    def place(self) -> str:
        return f"PyTorch, on {self.like.device}"

    def scope(self) -> AbstractContextManager[Any]:
        return self.xp.no_grad()  # type: ignore[no-any-return]

    def constant(self, array: Any) -> Any:
        return _refuse_gradient() if array.requires_grad and self.xp.is_grad_enabled() else array

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def cast(self, array: Any, name: str) -> Any:
        return array.to(self.dtype(name))

    def bits(self, array: Any, name: str) -> Any:
        dtype = self.dtype(name)
        if array.dtype.itemsize == dtype.itemsize:
            return array.view(dtype)
        shape = *array.shape[:-1], array.shape[-1] * array.dtype.itemsize // dtype.itemsize
        return array.clone(memory_format=self.xp.contiguous_format).view(-1).view(dtype).view(shape)

    def permute(self, array: Any, *axes: int) -> Any:
        return array.permute(axes)

    def full(self, shape: Sequence[int], value: float, name: str) -> Any:
        return self.like.new_full(shape, value, dtype=self.dtype(name))

    def empty(self, shape: Sequence[int], name: str) -> Any:
        return self.like.new_empty(shape, dtype=self.dtype(name))

    def arange(self, count: int) -> Any:
        return self.xp.arange(count, dtype=self.xp.int32, device=self.like.device)

    def argsort(self, array: Any) -> Any:
        return array.argsort(dim=-1, stable=True)

    def take(self, vector: Any, index: Any) -> Any:
        return vector.index_select(0, index.reshape(-1)).reshape(index.shape)

    def take_columns(self, array: Any, index: Any) -> Any:
        return array.gather(-1, index.long().expand(array.shape))

    def on_host(self, array: Any) -> Any:
        return None if array.is_meta else array.cpu().numpy()


def _ops_of(label: str, array: Any) -> ArrayOps:
    if hasattr(array, "requires_grad"):
        return _PyTorch(array)
    if isinstance(array, np.ndarray | np.generic):
        return ArrayOps(array)
    packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "cupy" in packages:
        return _CuPy(array)
    if packages & {"jax", "jaxlib"}:
        return _Jax(array)
    raise DTypeError(f"{label} must be a NumPy, PyTorch, CuPy or JAX array, not {type(array).__name__}")


def ops_for(**arrays: Any) -> ArrayOps:
    """For arrays of one library, on one device. They go by the caller's names, and all but the first may be None."""
    (first, like), *others = arrays.items()
    ops = _ops_of(first, like)
    for label, array in others:
        if array is not None and (place := _ops_of(label, array).place) != ops.place:
            raise DeviceError(f"{label} is of {place}, but {first} is of {ops.place}: move them to one place")
    return ops


def check_type(label: str, array: Any, *names: str) -> None:
    if (found := "missing" if array is None else type_name(array)) not in names:
        raise DTypeError(f"{label} is {found}, but must be {' or '.join(names)}")


def check_shape(label: str, array: Any, shape: Sequence[int], reason: str) -> None:
    if tuple(array.shape) != tuple(shape):
        raise ShapeError(f"{label} has shape {tuple(array.shape)}, but {reason} needs {tuple(shape)}")

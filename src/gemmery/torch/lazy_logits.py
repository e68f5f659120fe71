"""Stands for an output head's result, and follows what a model does to it on the way to its cross-entropy.

It knows reshaping, slicing of tokens, casts, scaling and a soft cap. Anything else makes the real logits, and from then
on every step acts on those, so the model's own code always gives its own loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.torch.linear import linear
from gemmery.torch.loss import scaled_cross_entropy


class LazyLogits:
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._x, self._weight, self._bias, self.dtype, self.device = x, weight, bias, dtype, x.device
        self._scales = 1.0, 0.0
        self._origin: tuple[LazyLogits, Callable[[Any], Any]] | None = None
        self._real: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self._x.shape[:-1], self._weight.shape[0]])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def real(self) -> Any:
        if self._real is None:
            origin = self._origin
            self._real = (
                linear(None, self._x, self._weight, self._bias) if origin is None else origin[1](origin[0].real())
            )
        return self._real

    def _is_lazy(self) -> bool:
        return self._real is None and (self._origin is None or self._origin[0]._is_lazy())

    def _then(
        self, step: Callable[[Any], Any], is_known: bool, x: Any = None, dtype: Any = None, scales: Any = None
    ) -> Any:
        """`x` does the same step to the head's input."""
        if not (is_known and self._is_lazy()):
            return step(self.real())
        found = LazyLogits(self._x if x is None else x(self._x), self._weight, self._bias, dtype or self.dtype)
        found._scales, found._origin = scales or self._scales, (self, step)
        return found

    def float(self) -> Any:
        return self.to(torch.float32)

    def to(self, *args: Any, **keywords: Any) -> Any:
        given = [*args, *keywords.values()]
        types = [each for each in given if isinstance(each, torch.dtype) and each.is_floating_point]
        here = [each for each in given if isinstance(each, torch.device) and each == self.device]
        is_known = len(types) + len(here) == len(given)
        return self._then(lambda z: z.to(*args, **keywords), is_known, dtype=types[0] if types else None)

    def contiguous(self) -> Any:
        return self._then(lambda z: z.contiguous(), True)

    def reshape(self, *shape: Any) -> Any:
        is_known = len(shape) > 1 and bool(shape[-1] == self.shape[-1])
        return self._then(lambda z: z.reshape(*shape), is_known, lambda x: x.reshape(*shape[:-1], x.shape[-1]))

    def view(self, *shape: Any) -> Any:
        return self.reshape(*shape) if len(shape) > 1 and self._is_lazy() else self.real().view(*shape)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        parts = parts[:-1] if parts and parts[-1] is ... else parts
        slices = all([isinstance(each, slice) or each is ... for each in parts])
        reaches_classes = len(parts) >= len(self.shape) or any([each is ... for each in parts])
        is_known = slices and (not reaches_classes or parts[-1] == slice(None))
        return self._then(lambda z: z[index], is_known, lambda x: x[index])

    def __mul__(self, other: Any) -> Any:
        return self._scaled(lambda z: z * other, other if isinstance(other, (int, float)) else 0)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(lambda z: z / other, 1 / other if isinstance(other, (int, float)) and other else 0)

    def _scaled(self, step: Callable[[Any], Any], factor: Any) -> Any:
        inner, outer = self._scales
        return self._then(step, factor != 0, scales=(inner, outer * factor) if outer else (inner * factor, 0.0))

    def tanh(self) -> Any:
        return self._then(torch.tanh, not self._scales[1], scales=(self._scales[0], 1.0))

    def _cross_entropy(
        self, target: Any, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
        reduce: Any = None, reduction: str = "mean", label_smoothing: Any = 0.0,
    ) -> Any:  # fmt: skip
        """None unless it is of the usual form."""
        is_usual = weight is None and size_average is None and reduce is None and isinstance(target, Tensor)
        if not (is_usual and self._is_lazy() and len(self.shape) == 2 and not target.is_floating_point()):
            return None
        options = ignore_index, reduction, label_smoothing, self._scales
        loss = scaled_cross_entropy(self._x, self._weight, target, self._bias, *options)
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], LazyLogits):
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is nn.functional.cross_entropy:
                loss = args[0]._cross_entropy(*args[1:], **kwargs or {})
                if loss is not None:
                    return loss
        return function(*made_real(args), **{name: made_real(each) for name, each in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real(), name)

    def __len__(self) -> int:
        return int(self.shape[0])


def made_real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([made_real(each) for each in value])
    return value.real() if isinstance(value, LazyLogits) else value


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(made_real(args[0]), name)(*made_real(args[1:]))


for _name in "add radd sub rsub rtruediv pow matmul neg abs lt le gt ge eq ne setitem iter".split():  # noqa: SIM905
    setattr(LazyLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))

"""The base of the modules that hold quantised weights. Their state dicts never show the inner layout."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.errors import ConfigError, GemmError
from gemmery.interop.torch.routines import autocast_input
from gemmery.problem.coding import INT4, LOW_BIT_FORMATS
from gemmery.torch.packed import DIVISOR, ORDER, SCALE, VALUES, Packed, Storage
from gemmery.torch.saved_tensors import Saved, format_of, read

HALVES = (torch.float16, torch.bfloat16)


def in_16_bits(x: Tensor) -> Any:
    """As a quantised weight needs its input. bf16 has the range of f32."""
    x = autocast_input(x)
    return x if x.dtype in HALVES else x.to(torch.bfloat16)


class Holder(nn.Module):  # type: ignore[misc]
    """Each weight has a slot, which is the start of its buffers' names."""

    dense_type: torch.dtype
    """The type that the weights would have if they were not quantised. It follows `to`."""
    storages: tuple[Storage, ...]
    orders: tuple[bytes | None, ...]
    """A digest of each weight's act-order, by which equal ones are known on any device."""
    _slots: tuple[str, ...]
    _arrays: tuple[str, ...]
    """The names of the buffers that the products read, in order."""

    def hold(self, weights: dict[str, Packed]) -> None:
        for slot, packed in weights.items():
            for name in (VALUES, SCALE, ORDER, DIVISOR):
                self._buffers.pop(slot + name, None)
            for name, array in packed.arrays.items():
                self.register_buffer(slot + name, array, persistent=False)
        self._slots, self.storages = tuple(weights), tuple(each.storage for each in weights.values())
        self._arrays = tuple(slot + name for slot, each in weights.items() for name in each.storage.arrays)
        self.orders = tuple(_digest(each.arrays.get(ORDER)) for each in weights.values())

    def held(self) -> dict[str, Packed]:
        buffers, names = self._buffers, (VALUES, SCALE, ORDER, DIVISOR)
        return {
            slot: Packed(storage, {name: buffers[slot + name] for name in names if slot + name in buffers})
            for slot, storage in zip(self._slots, self.storages, strict=True)
        }

    def arrays(self) -> list[Tensor]:
        buffers = self._buffers
        return [buffers[name] for name in self._arrays]

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **keywords: Any) -> Any:
        """`Module.type` would cast even integer buffers."""
        own = {id(each) for packed in self.held().values() for each in packed.arrays.values()}
        self.dense_type = fn(self.arrays()[0].new_empty(0, dtype=self.dense_type)).dtype

        def applied(tensor: Tensor) -> Tensor:
            if id(tensor) in own and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(applied, *args, **keywords)

    def saved(self) -> dict[str, Tensor]:
        """Its weights' entries in the state dict."""
        raise NotImplementedError

    def loaded(self, state: dict[str, Tensor], prefix: str) -> dict[str, Packed] | None:
        """The inverse, which takes those entries out of `state`. None if it has none of them."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in self.saved().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        try:
            weights = self.loaded(state_dict, prefix)
        except GemmError as error:
            errors.append(str(error))
            return
        if weights is None:
            missing += [prefix + name for name in self.saved()]
        elif metadata.get("assign_to_params_buffers"):
            self.hold(weights)
        else:
            self.hold({slot: _copied(weights[slot], own) for slot, own in self.held().items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)


def read_like(saved: Saved, own: Storage) -> Packed:
    """The format must be the layer's. The groups, zero points, order and type of scales are the saved ones."""
    if (format := format_of(saved, own.format == INT4)) != own.format:
        raise another_format(saved.prefix, [format], own.format)
    group = own.coding and own.coding.group
    fits = group and saved.take("weight_scale").shape[-1:] == (-(-own.columns // group),)
    return read(saved, format, group if fits else None)


def another_format(prefix: str, formats: list[str], own: str) -> ConfigError:
    own, *formats = [each if each in LOW_BIT_FORMATS else f"torch.{each}" for each in (own, *formats)]
    return ConfigError(
        f"{prefix}weight was saved in {' or '.join(formats)}, but this layer holds {own}: "
        "load it into a model that was converted as the saved one was"
    )


def _copied(new: Packed, own: Packed) -> Packed:
    """Into the same memory where that fits, since a CUDA graph or a tied layer may read it."""
    if new.storage != own.storage:
        return new.to(own.arrays[VALUES].device, copy=True)
    for name, array in own.arrays.items():
        array.copy_(new.arrays[name])
    return own


def _digest(order: Tensor | None) -> bytes | None:
    return None if order is None or order.is_meta else hashlib.sha256(order.cpu().numpy().tobytes()).digest()

"""Finds a checkpoint's quantised tensors, and gives them to a model's layers, one matrix at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from gemmery.errors import ConfigError, ShapeError
from gemmery.torch.packed import Packed
from gemmery.torch.quantized_experts import Layout, block_names, from_blocks, from_matrices, layout_of
from gemmery.torch.quantizing import hold_in_experts, hold_in_linear
from gemmery.torch.saved_tensors import Saved
from gemmery.torch.transformers_layers import is_experts
from gemmery.torch.transformers_names import Names
from gemmery.transformers.methods import SIGNS, Settings, check_method, quantizes_input, read_matrix

_WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
_OF_AN_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)")


class Checkpoint:
    """A stem is a tensor's name less its last part."""

    def __init__(self, model: Any, files: Sequence[str], settings: Settings, closing: ExitStack) -> None:
        """The model is still on the meta device."""
        self._settings, self._names = settings, Names(model)
        self._modules = dict(model.named_modules())
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._own = {*model.state_dict()}
        self._stems: dict[str, dict[str, Any]] = {}
        """The file of each tensor."""
        for path in files:
            file = closing.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                stem, _, name = key.rpartition(".")
                self._stems.setdefault(stem, {})[name] = file
        self.layers: dict[str, str] = {}
        """The stem of each quantised linear layer."""
        self.experts: dict[str, str] = {}
        """The stem of each module of quantised experts."""
        self._layouts: dict[str, Layout] = {}
        for stem in self._stems:
            self._place(stem)
        if not (self.layers or self.experts):
            check_method(settings)

    def _is_narrow(self, stem: str, name: str) -> bool:
        return self._stems[stem][name].get_slice(f"{stem}.{name}" if stem else name).get_dtype() not in _WIDE_FLOATS

    def _place(self, stem: str) -> None:
        names = self._stems[stem]
        signs = [name for name in names if name in SIGNS or (name == "weight" and self._is_narrow(stem, name))]
        if signs and not any(self._names.parameter(f"{stem}.{name}")[0] in self._own for name in SIGNS & {*names}):
            self._place_matrix(stem, f"{stem}.{signs[0]}")
        elif any(name.endswith(("_proj_blocks", "_proj_scales")) for name in names):
            self._place_experts(self._names.parameter(f"{stem}.down_proj")[0].rpartition(".")[0], stem)
        else:
            for name in names:
                parameter = self._parameters.get(self._names.parameter(f"{stem}.{name}")[0])
                if parameter is not None and parameter.is_floating_point() and self._is_narrow(stem, name):
                    raise ConfigError(f"{stem}.{name} is quantised in a layout that is not supported")

    def _place_matrix(self, stem: str, key: str) -> None:
        """One that belongs to no module is left, as are the layers that only speculative decoding uses."""
        name, is_changed = self._names.parameter(f"{stem}.weight")
        path = name.rpartition(".")[0]
        if expert := _OF_AN_EXPERT.fullmatch(stem):
            for each in (path, self._names.parameter(f"{expert[1]}.down_proj")[0].rpartition(".")[0]):
                if self._place_experts(each, expert[1]):
                    return
        if (module := self._modules.get(path)) is None:
            return
        if type(module) is not nn.Linear:
            raise ConfigError(f"{key} is of a {type(module).__name__}, but only nn.Linear and experts may be quantised")
        if is_changed:
            raise ConfigError(f"{key} is quantised, but transformers rearranges that weight as it loads this model")
        self.layers[path] = stem

    def _place_experts(self, path: str, stem: str) -> bool:
        if path not in self.experts and is_experts(module := self._modules.get(path)):
            layout = layout_of(module)
            self._layouts[path] = layout._replace(names=self._names.of_experts(path, layout.has_gate))
            self.experts[path] = stem
        return path in self.experts

    def dense_names(self, path: str) -> tuple[str, ...]:
        """The parameters of a module that its quantised weights replace."""
        return ("weight",) if path in self.layers else self._layouts[path].parameters

    def nbytes(self, path: str) -> int:
        """What a module's quantised weights will take, near enough to choose its device."""
        stems = [self.layers[path]] if path in self.layers else [self.experts[path], *self._of_experts(path).values()]
        tensors = (file.get_tensor(f"{x}.{name}") for x in stems for name, file in self._stems.get(x, {}).items())
        return sum(each.nbytes for each in tensors)

    def _of_experts(self, path: str) -> dict[tuple[str, int], str]:
        layout = self._layouts[path]
        names = {slot: name for slot, (name, _, _) in layout.slots.items()}
        return {(x, e): f"{self.experts[path]}.{e}.{names[x]}" for x in names for e in range(layout.experts)}

    def _tensors(self, stem: str, device: Any, names: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Copies, since the files may be overwritten while the model lives."""
        files = {name: each for name, each in self._stems.get(stem, {}).items() if names is None or name in names}
        return {name: file.get_tensor(f"{stem}.{name}").to(device, copy=True) for name, file in files.items()}

    def _matrix(self, stem: str, rows: int, columns: int, device: Any, has_bias: bool = False) -> Packed:
        tensors = self._tensors(stem, device)
        # GPTQ's own tools save a bias of zeros for a layer that has none.
        if (bias := tensors.pop("bias", None)) is not None and not has_bias and bias.any():
            raise ShapeError(f"{stem}.bias is not zero, but the model's layer has no bias")
        if not tensors:
            raise ShapeError(f"the tensors of {stem} are missing")
        return read_matrix(self._settings, Saved(f"{stem}.", tensors, rows, columns))

    def fill(self, path: str, device: Any) -> None:
        module = self._modules[path]
        dtype = getattr(module, self.dense_names(path)[0]).dtype
        if path in self.layers:
            rows, columns = module.weight.shape
            packed = self._matrix(self.layers[path], rows, columns, device, module.bias is not None)
            return hold_in_linear(module, packed, dtype, quantizes_input(self._settings, packed))
        layout, stem = self._layouts[path], self.experts[path]
        if blocks := self._tensors(stem, device, block_names(layout)):
            weights = from_blocks(layout, f"{stem}.", blocks)
        else:
            weights = from_matrices(layout, partial(self._of_expert, layout, self._of_experts(path), device))
        return hold_in_experts(module, layout, weights, dtype)

    def _of_expert(
        self, layout: Layout, stems: dict[tuple[str, int], str], device: Any, slot: str, index: int
    ) -> tuple[str, Packed]:
        _, rows, columns = layout.slots[slot]
        return stems[slot, index], self._matrix(stems[slot, index], rows, columns, device)

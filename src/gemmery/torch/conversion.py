"""Turns a model's own layers into gemmery's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gemmery.api.quantizing import quantize
from gemmery.errors import ConfigError
from gemmery.interop.torch.tensors import DTYPES
from gemmery.problem.dtypes import FP8, dtype_of
from gemmery.torch.coverage import SKIPPED
from gemmery.torch.expected import expect_layers
from gemmery.torch.fused_loss import OutputHead, language_model_of, with_fused_loss
from gemmery.torch.fusion import fusion_of
from gemmery.torch.linear import Linear
from gemmery.torch.quantized import QuantizedLinear, quantization_config
from gemmery.torch.subclasses import subclass_with

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, quantize_to: Any = None, skip: str | Iterable[str] = (), fuse_loss: bool = False) -> Model:
    """Moves a model's linear layers, gated MLPs and experts onto gemmery's kernels, in place, and returns the model.

    Each layer stays the same object, with its parameters, ties and hooks. Subclasses of nn.Linear are left as they
    are, and so is each module that a name or a glob pattern in `skip` matches, with all that it holds. With
    `quantize_to`, an fp8 format, the nn.Linear layers become QuantizedLinear. With `fuse_loss`, a language model that
    is given labels in training computes its loss without the logits, which are then None.
    """
    target = None if quantize_to is None else DTYPES[dtype_of(quantize_to, "quantize_to", FP8)]
    skipped = _matching(model, [skip] if isinstance(skip, str) else list(skip))
    modules = [module for module in model.modules() if module not in skipped]
    layers = [module for module in modules if type(module) in (nn.Linear, Linear) and not module.weight.is_complex()]
    owner, head = language_model_of(model, () if target else layers) if fuse_loss else (None, "")
    if target is None:
        for layer in layers:
            _become(layer, Linear)
    else:
        _quantize(model, layers, target)
    if "transformers" in sys.modules:
        _convert_transformers_layers(modules)
    for module in modules:
        if fusion := fusion_of(module):
            _become(module, fusion[0])
            module._gemmery_roles = fusion[1]
    if owner is not None and not hasattr(owner, "_gemmery_head"):
        _become(owner.get_submodule(head), OutputHead)
        _become(owner, subclass_with(with_fused_loss, type(owner)))
        owner._gemmery_head = head
    expect_layers(modules)
    for module in skipped:
        setattr(module, SKIPPED, True)
    return model


def _matching(model: nn.Module, patterns: list[str]) -> set[nn.Module]:
    """A pattern may leave out the first parts of a module's name."""
    named, found = dict(model.named_modules(remove_duplicate=False)), set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ConfigError(f"skip takes names or glob patterns, not {type(pattern).__name__}")
        names = [name for name in named if fnmatchcase(f".{name}", f"*.{pattern.strip()}")]
        if not names or not pattern.strip():
            close = get_close_matches(pattern, {*named, *(name.rpartition(".")[2] for name in named)}, 1)
            raise ConfigError(f"skip's {pattern!r} matches no module" + "".join(f": is it {each!r}?" for each in close))
        found |= {module for name in names for module in named[name].modules()}
    return found


def _convert_transformers_layers(modules: list[nn.Module]) -> None:
    from gemmery.torch import transformers_layers as layers

    for module in modules:
        if layers.is_stock_conv1d(module):
            _become(module, layers.Conv1D)
        elif layers.is_experts(module):
            from gemmery.torch.transformers_experts import take_over

            take_over(module)


def _quantize(model: nn.Module, layers: list[nn.Module], target: torch.dtype) -> None:
    # Every weight is quantised before any layer changes, so that a failure leaves the model whole.
    users = {id(layer.weight): layer for layer in layers}
    keys = [id(layer.weight) for layer in layers]
    bits = {key: _quantized_bits(layer, target) for key, layer in users.items()}
    for layer, key in zip(layers, keys, strict=True):
        del layer.weight
        _become(layer, QuantizedLinear)
        layer.format = target
        layer.register_buffer("weight_bits", bits[key][0])
        layer.register_buffer("scale_bits", bits[key][1])
    _record_in_configs(model, target)


def _quantized_bits(layer: nn.Module, target: torch.dtype) -> tuple[Tensor, Tensor]:
    with _weight_in_place(layer):
        found = quantize(layer.weight.detach(), target, block=(1, None))
    return found.values.view(torch.uint8), found.scale.view(torch.int32)


@contextlib.contextmanager
def _weight_in_place(layer: nn.Module) -> Iterator[None]:
    """accelerate keeps an offloaded weight on the meta device between calls, and its hook brings it back."""
    hook = getattr(layer, "_hf_hook", None)
    if hook is None or not layer.weight.is_meta:
        yield
        return
    if any(getattr(each, "offload_buffers", False) for each in getattr(hook, "hooks", [hook])):
        raise ConfigError("a quantised weight cannot be offloaded: offload this model without offload_buffers")
    hook.pre_forward(layer)
    try:
        yield
    finally:
        hook.post_forward(layer, None)


def _become(layer: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper that was put around `forward`, as accelerate's hooks are, still holds the old class's method."""
    old, visited = type(layer).forward, set()
    layer.__class__ = kind

    def rebound(value: Any) -> Any:
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is old:
            return MethodType(kind.forward, layer)
        if id(value) in visited:
            return value
        visited.add(id(value))
        if isinstance(value, MethodType):
            rebound(value.__func__)
        elif isinstance(value, partial):
            keywords = {name: rebound(each) for name, each in value.keywords.items()}
            value.__setstate__((rebound(value.func), tuple(map(rebound, value.args)), keywords, vars(value)))  # type: ignore[attr-defined]
        elif isinstance(value, FunctionType):
            value.__defaults__ = value.__defaults__ and tuple(map(rebound, value.__defaults__))
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    cell.cell_contents = rebound(cell.cell_contents)
        return value

    if "forward" in vars(layer):
        vars(layer).update({name: rebound(value) for name, value in vars(layer).items()})


def _record_in_configs(model: nn.Module, target: torch.dtype) -> None:
    """Without this, transformers would load the saved codes as if they were the weights."""
    owners: dict[int, nn.Module] = {}
    for module in model.modules():
        if hasattr(module, "save_pretrained") and hasattr(getattr(module, "config", None), "to_dict"):
            owners.setdefault(id(module.config), module)
    for owner in owners.values():
        quantized = {f"{name}.weight" for name, each in owner.named_modules() if isinstance(each, QuantizedLinear)}
        if not quantized:
            continue
        ties = getattr(owner, "all_tied_weights_keys", {})
        broken = [tie for tie in ties.items() if quantized.intersection(tie)]
        # One flag makes all of a model's ties, so it can be cleared only if none of them is left.
        unties = bool(broken) and len(broken) == len(ties)
        if unties:
            owner.config.tie_word_embeddings = owner.config.get_text_config().tie_word_embeddings = False
        left = [name for name, module in owner.named_modules() if isinstance(module, nn.Linear)]
        owner.config.quantization_config = quantization_config(target, left, bool(broken) and not unties)

"""Turns a model's own layers into gemmery's."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from gemmery.errors import ConfigError
from gemmery.torch.coverage import SKIPPED
from gemmery.torch.expected import expect_layers
from gemmery.torch.fp8.choosing import check_format, train_in_fp8
from gemmery.torch.fp8.dense import Fp8Linear
from gemmery.torch.fused_loss import OutputHead, language_model_of, with_fused_loss
from gemmery.torch.fusion import fusion_of
from gemmery.torch.gated import Experts
from gemmery.torch.holder import Holder
from gemmery.torch.linear import Linear
from gemmery.torch.quantizing import checked_format, quantize_modules
from gemmery.torch.sharing import share_inputs
from gemmery.torch.subclasses import become, subclass_with

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    quantize_to: Any = None,
    train_in: Any = None,
    skip: str | Iterable[str] = (),
    fuse_loss: bool = False,
) -> Model:
    """Moves a model's linear layers, gated MLPs and experts onto gemmery's kernels, in place, and returns the model.

    Each layer stays the same object, with its parameters, ties and hooks. Subclasses of nn.Linear are left as they
    are, and so is each module that a name or a glob pattern in `skip` matches, with all that it holds. With
    `fuse_loss`, a language model that is given labels in training computes its loss without the logits, which are then
    None.

    `quantize_to` is "int8", "int4", "mxfp4", "nvfp4" or an fp8 format. The weights of the nn.Linear layers and the
    experts are rounded to nearest, with no calibration, and frozen. In fp8, a linear layer's input is rounded too,
    unless it is a few tokens in 16 bits. peft's adapters are left unquantised.

    `train_in="float8_e4m3fn"` keeps the parameters as they are, and runs each layer's forward product and both of its
    gradient products in block-scaled fp8. The output head, routers and peft's adapters stay in their own types.
    """
    if train_in is not None:
        check_format(train_in, quantize_to)
    target = None if quantize_to is None else checked_format(quantize_to)
    skipped = _matching(model, [skip] if isinstance(skip, str) else list(skip))
    modules = [module for module in model.modules() if module not in skipped]
    kinds = (nn.Linear, Linear, Fp8Linear) if target else (nn.Linear, Linear)
    layers = [module for module in modules if type(module) in kinds and not module.weight.is_complex()]
    owner, head = language_model_of(model, () if target else layers) if fuse_loss else (None, "")
    for layer in layers:
        become(layer, Linear)
    convolutions, experts = _convert_transformers_layers(modules) if "transformers" in sys.modules else ([], [])
    experts += [module for module in modules if type(module) is Experts]
    if train_in is not None:
        train_in_fp8(model, layers + convolutions, experts, _adapters(model))
    if target is not None:
        kept = _adapters(model)
        quantize_modules(model, [x for x in layers if x not in kept], [x for x in experts if x not in kept], target)
    for module in modules:
        if fusion := fusion_of(module):
            become(module, fusion[0])
            module._gemmery_roles = fusion[1]
    if owner is not None and not hasattr(owner, "_gemmery_head"):
        become(owner.get_submodule(head), OutputHead)
        become(owner, subclass_with(with_fused_loss, type(owner)))
        owner._gemmery_head = head
    for module in modules:
        share_inputs(module)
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


def _adapters(model: nn.Module) -> set[nn.Module]:
    """What peft trains."""
    holders = [getattr(each, name, None) for each in model.modules() for name in _adapter_names(each)]
    return {module for each in holders if isinstance(each, nn.Module) for module in each.modules()}


def _adapter_names(module: nn.Module) -> Iterable[str]:
    return getattr(module, "adapter_layer_names", ()) if hasattr(type(module), "adapter_layer_names") else ()


def _convert_transformers_layers(modules: list[nn.Module]) -> tuple[list[nn.Module], list[nn.Module]]:
    """Gives the Conv1D layers, and the experts that are not yet quantised."""
    from gemmery.torch import transformers_layers as layers

    experts = []
    for module in modules:
        if layers.is_stock_conv1d(module):
            become(module, layers.Conv1D)
        elif layers.is_experts(module):
            from gemmery.torch.transformers_experts import take_over

            take_over(module)
            experts += [] if isinstance(module, Holder) else [module]
    return [module for module in modules if type(module) is layers.Conv1D], experts

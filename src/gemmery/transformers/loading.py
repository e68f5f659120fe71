"""`from_pretrained`. transformers builds the model and loads all its dense tensors, and checkpoint.py the others."""

from __future__ import annotations

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmery.errors import ConfigError, ShapeError
from gemmery.torch.conversion import convert
from gemmery.torch.saved_config import record_in_configs
from gemmery.transformers.checkpoint import Checkpoint
from gemmery.transformers.methods import OF_ACTIVATIONS, Settings

_METHOD, _ROOM = "gemmery", "_gemmery_room"
_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FIXED = {
    "trust_remote_code": False,
    "use_safetensors": True,
    "gguf_file": None,
    "quantization_config": None,
    "ignore_mismatched_sizes": False,
    "output_loading_info": False,
}


def from_pretrained(name: str | os.PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """Loads a transformers model from a folder or the hub, and converts it. Quantised weights stay packed.

    It reads GPTQ, AWQ, compressed-tensors, MXFP4, ModelOpt and fp8 checkpoints, and unquantised ones, from safetensors
    files. It runs no remote code. A tensor that is missing or does not fit is an error.

    Args:
        model_class: Such as AutoModelForCausalLM. Without it, the class that saved the checkpoint.
        options: Those of transformers' own `from_pretrained`, such as `dtype`, `device_map` and `revision`.
    """
    for option, value in _FIXED.items():
        if options.pop(option, None) not in (None, value):
            raise ConfigError(f"gemmery.transformers.from_pretrained supports only {option}={value}")
    hub = {option: options.pop(option) for option in _OF_THE_HUB if option in options}
    config, options = _config_of(name, hub, options)
    settings = _taken_from(config) or _beside_config(name, hub)
    saved_by = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    with ExitStack() as closing:
        loading = _Loading(settings, closing)
        model, report = (model_class or saved_by).from_pretrained(
            name,
            config=config,
            quantization_config=_Hook(lambda model, files: loading.start(model, files)),
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub,
            **options,
        )
        loading.finish(model, report)
    record_in_configs(convert(model))
    return model


def _config_of(name: Any, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the options that are not its own."""
    given = options.pop("config", name)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    types = {option: options.pop(option) for option in ("dtype", "torch_dtype") if option in options}
    config, others = transformers.AutoConfig.from_pretrained(
        given, trust_remote_code=False, return_unused_kwargs=True, **hub, **options
    )
    return config, {option: value for option, value in options.items() if option in others} | types


def _taken_from(config: Any) -> Settings:
    """transformers would hand the model to that method's own package."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    settings = found[0] or found[1] or {}
    return settings if isinstance(settings, dict) else dict(settings.to_dict())


def _beside_config(name: Any, hub: dict[str, Any]) -> Settings:
    """ModelOpt and early GPTQ tools write a file of their own."""
    for file, method in (("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq")):
        with suppress(OSError):
            if path := cached_file(name, file, **hub):
                settings = json.loads(Path(path).read_text(encoding="utf-8"))
                return {"quant_method": method, **settings.get("quantization", settings)}
    return {}


def _patterns_under(paths: Sequence[str]) -> set[str]:
    """transformers tries every pattern on every tensor, so paths that differ only in their numbers share one."""
    alike = defaultdict(list)
    for path in paths:
        pieces = re.split(r"(\d+)", f"{path}.")
        alike[tuple(pieces[::2])].append(pieces)
    return {
        "^" + "".join(f"(?:{'|'.join(map(re.escape, set(column)))})" for column in zip(*rows, strict=True))
        for rows in alike.values()
    }


class _Loading:
    """A quantised module gives up its dense parameters before transformers loads any.

    Meanwhile it has an empty buffer of its weights' size, so that a `device_map` counts it and gives it a device.
    """

    def __init__(self, settings: Settings, closing: ExitStack) -> None:
        self._settings, self._closing = settings, closing

    def start(self, model: Any, files: Sequence[str]) -> None:
        self._checkpoint = checkpoint = Checkpoint(model, files, self._settings, self._closing)
        self._paths, replaced = [*checkpoint.layers, *checkpoint.experts], set()
        for path in self._paths:
            module = model.get_submodule(path)
            for name in checkpoint.dense_names(path):
                stand_in = getattr(module, name).detach()  # The model's own initialisers look for it.
                delattr(module, name)
                setattr(module, name, stand_in)
                replaced.add(f"{path}.{name}")
            module.register_buffer(_ROOM, torch.empty(checkpoint.nbytes(path), dtype=torch.uint8, device="meta"))
        ties = model.all_tied_weights_keys
        self._ties = {target: ties.pop(target) for target, source in [*ties.items()] if replaced & {target, source}}
        self._shapes = {name: each.shape for name, each in model.state_dict().items()}
        read = _patterns_under(self._paths) | {f"\\.{name}$" for name in OF_ACTIVATIONS}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *read}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), _ROOM}

    def finish(self, model: Any, report: dict[str, Any]) -> None:
        # Under a quantizer, some versions of transformers take a tensor of any shape.
        misfits = [(name, each.shape, self._shapes.get(name, each.shape)) for name, each in model.state_dict().items()]
        for name, found, wanted in (*report["mismatched_keys"], *misfits):
            if found != wanted:
                raise ShapeError(f"{name} has shape {tuple(found)}, but the model needs {tuple(wanted)}")
        if missing := sorted(report["missing_keys"]):
            more = f", and so are {len(missing) - 1} more tensors" * (len(missing) > 1)
            raise ShapeError(f"{missing[0]} is missing from the checkpoint{more}")
        for path in self._paths:
            module = model.get_submodule(path)
            device = getattr(module, _ROOM).device
            delattr(module, _ROOM)
            self._checkpoint.fill(path, device)
        model.all_tied_weights_keys.update(self._ties)
        for module in model.modules():
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            if isinstance(module, transformers.PreTrainedModel):
                vars(module.config).pop("quantization_config", None)
                vars(module.config).pop("_is_quantized", None)


@register_quantization_config(_METHOD)
class _Hook(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, start: Callable[[Any, Sequence[str]], None]) -> None:
        """`start` is a plain function, which copies of the config share."""
        self.quant_method, self.start = _METHOD, start

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """A quantizer is what transformers shows the model to, before it has any values."""

    is_trainable = True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        self.quantization_config.start(model, checkpoint_files)

    def is_serializable(self) -> bool:
        return True

"""The `quantization_config` of a transformers model, without which its saved codes would be loaded as weights.

It is that of compressed-tensors. Where stock transformers would misread the model, each type carries a reason, and is
therefore refused. gemmery.transformers reads those too.
"""

from __future__ import annotations

import json
import re
from typing import Any

from torch import nn

from gemmery.problem.coding import INT4, NVFP4
from gemmery.torch.holder import Holder
from gemmery.torch.packed import PER_ROW, PER_TENSOR, Storage
from gemmery.torch.quantized import QuantizedLinear
from gemmery.torch.quantized_experts import QuantizedExperts

_READABLE_FP8 = "float8_e4m3fn"


def owners_in(model: nn.Module) -> list[Any]:
    """The outermost transformers model of each config."""
    owners: dict[int, nn.Module] = {}
    for module in model.modules():
        if hasattr(module, "save_pretrained") and hasattr(vars(module).get("config"), "to_dict"):
            owners.setdefault(id(module.config), module)
    return list(owners.values())


def record_in_configs(model: nn.Module) -> None:
    for owner in owners_in(model):
        if any(isinstance(each, Holder) for each in owner.modules()):
            _record(owner)
            if not vars(owner).get("_gemmery_records"):
                owner._gemmery_records = True
                owner.register_load_state_dict_post_hook(_record)  # A state dict may bring other groups.


def _record(owner: Any, _keys: Any = None) -> None:
    modules = dict(owner.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in modules.items() if isinstance(each, QuantizedLinear)}
    experts = {name: each for name, each in modules.items() if isinstance(each, QuantizedExperts)}
    dense = [name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in layers]
    dense_experts = [name for name, each in modules.items() if hasattr(each, "has_gate") and name not in experts]
    if not (layers or dense_experts) and all(each.saves_blocks for each in experts.values()):
        owner.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": dense}
        return
    reason = " with tied layers" if _keeps_ties(owner, layers) else _reason_of_experts(experts, dense_experts, layers)
    if any(type(each).__name__ == "Llama4TextExperts" for each in modules.values()):
        reason = " with unquantised experts"  # transformers would look for a quantised layer for each.
    of_layers: dict[str, list[str]] = {}
    for name, layer in layers.items():
        of_layers.setdefault(json.dumps(_scheme(layer.storages[0], layer.quantizes_input, reason)), []).append(name)
    targets = {scheme: ["Linear"] if len(of_layers) == 1 else names for scheme, names in of_layers.items()}
    of_experts: dict[str, list[str]] = {}
    for name, module in experts.items():
        for storage, (layer_name, _, _) in zip(module.storages, module.layout.slots.values(), strict=True):
            pattern = rf"re:.*\.{re.escape(name.rpartition('.')[2])}\.\d+\.{layer_name}$"
            if pattern not in (patterns := of_experts.setdefault(json.dumps(_scheme(storage, False, reason)), [])):
                patterns.append(pattern)
    if len(targets) == 1 and of_experts.keys() == targets.keys():  # Each expert's layers count as Linear.
        of_experts.clear()
    groups = [json.loads(scheme) | {"targets": names} for scheme, names in (*targets.items(), *of_experts.items())]
    formats = {group["format"] for group in groups}
    owner.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": dense,
    }


def _keeps_ties(owner: Any, layers: dict[str, Any]) -> bool:
    """Unties the quantised layers. One flag makes all of a model's ties, so it is cleared only if no other is left."""
    ties = getattr(owner, "all_tied_weights_keys", {})
    broken = [tie for tie in ties.items() if any(each.removesuffix(".weight") in layers for each in tie)]
    if broken and len(broken) == len(ties):
        owner.config.tie_word_embeddings = owner.config.get_text_config().tie_word_embeddings = False
    return 0 < len(broken) < len(ties)


def _reason_of_experts(experts: dict[str, Any], dense: list[str], layers: dict[str, Any]) -> str:
    """transformers expands all experts by one scheme, and drops NVFP4's factor. It refuses zero points by itself."""
    storages = [storage for each in experts.values() for storage in each.storages]
    if dense and (storages or any(not each.storages[0].format.startswith("float8") for each in layers.values())):
        return " with unquantised experts"
    is_known = all(each.layout.names for each in experts.values()) and all(x.format != NVFP4 for x in storages)
    schemes = {json.dumps(_scheme(each, False, "")) for each in storages}
    return "" if is_known and len(schemes) <= 1 else " with experts that need gemmery.transformers.from_pretrained"


def _scheme(storage: Storage, quantizes_input: bool, reason: str) -> dict[str, Any]:
    coding, format = storage.coding, storage.format
    if format.startswith("float8"):
        kind, layout = "float" if format == _READABLE_FP8 and not reason else format, "float-quantized"
    else:
        kind, layout = ("int", "pack-quantized") if format in (INT4, "int8") else ("float", f"{format}-pack-quantized")
    common = {"num_bits": 4 if coding else 8, "type": kind + reason, "symmetric": not (coding and coding.zeros)}
    weights = common | _grain(storage) | {"dynamic": False}
    if coding and format != INT4:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format == NVFP4 else "torch.uint8"
    if storage.ordered:
        weights["actorder"] = "group"
    inputs = {"input_activations": common | {"strategy": "token", "dynamic": True}} if quantizes_input else {}
    return {"format": layout, "weights": weights, **inputs}


def _grain(storage: Storage) -> dict[str, Any]:
    if storage.block in (PER_TENSOR, PER_ROW):
        return {"strategy": "channel" if storage.block == PER_ROW else "tensor"}
    if storage.block[0] != 1:
        return {"strategy": "block", "block_structure": storage.block}
    return {"strategy": "tensor_group" if storage.format == NVFP4 else "group", "group_size": storage.block[1]}

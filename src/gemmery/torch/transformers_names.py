"""How transformers finds the parameter for each tensor of a checkpoint."""

from __future__ import annotations

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

_OF_EACH_EXPERT = re.compile(r"\*\\?\.(\w+)\\?\.weight")


class Names:
    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._keys = {name: True for name, _ in model.named_parameters(remove_duplicate=False)}

    def parameter(self, key: str) -> tuple[str, bool]:
        """The parameter's name, and whether the tensor is changed on its way there."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self._keys)
        return (key, False) if name not in self._keys and key in self._keys else (name, pattern is not None)

    def of_experts(self, path: str, has_gate: bool) -> tuple[str, ...] | None:
        """What one expert's gate, up and down layers are called in a checkpoint. None if it has no such layers."""
        sources: dict[str, list[str]] = {}
        for converter in self._converters:
            names = [found[1] for each in converter.source_patterns if (found := _OF_EACH_EXPERT.search(each))]
            if names:
                sources[self.parameter(f"{path}.0.{names[0]}.weight")[0]] = names
        first = "gate_up_proj" if has_gate else "up_proj"
        names = [*sources.get(f"{path}.{first}", ()), *sources.get(f"{path}.down_proj", ())]
        return tuple(names) if len(names) == 2 + has_gate else None

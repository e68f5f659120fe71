"""`convert(fuse_loss=True)`: a language model that trains on labels never makes its logits."""

from __future__ import annotations

import inspect
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from gemmery.errors import ConfigError
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.internals import may_be_hooked
from gemmery.interop.torch.tensors import PLAIN
from gemmery.torch.lazy_logits import LazyLogits
from gemmery.torch.linear import Linear, can_multiply
from gemmery.torch.subclasses import Forward


class OutputHead(Linear):
    is_lazy = False
    """Set while its model computes a loss."""

    def forward(self, input: Tensor) -> Any:
        if self.is_lazy and type(self.weight) in PLAIN and can_multiply(input, self.weight):
            return LazyLogits(input, self.weight, self.bias, autocast_type(self.weight))
        return super().forward(input)


def language_model_of(model: nn.Module, layers: Container[nn.Module]) -> tuple[nn.Module, str]:
    """The innermost module that takes labels and has an output head among these layers, and that head's name."""
    for owner in reversed(list(model.modules())):
        if hasattr(type(owner), "get_output_embeddings") and "labels" in inspect.signature(owner.forward).parameters:
            head = owner.get_output_embeddings()
            if type(head) is OutputHead or (head in layers and getattr(head, "activation", None) is None):
                return owner, next(name for name, module in owner.named_modules() if module is head)
    raise ConfigError(
        "fuse_loss needs a language model whose forward takes labels, and whose get_output_embeddings() is an "
        "nn.Linear that is neither skipped nor quantised: otherwise, call gemmery.torch.linear_cross_entropy"
    )


def with_fused_loss(own: Any, own_forward: Forward) -> Forward:
    place = list(inspect.signature(own_forward).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        """A hook on the way from the head must see real logits, and may take the weight away once it has run."""
        path = [self]
        for name in self._gemmery_head.split("."):
            path.append(getattr(path[-1], name))
        head, labels = path[-1], args[place] if len(args) > place else keywords.get("labels")
        if not (self.training and labels is not None and type(head) is OutputHead) or may_be_hooked(path[1:]):
            return own.forward(self, *args, **keywords)
        head.is_lazy = True
        try:
            return _without_logits(own.forward(self, *args, **keywords))
        finally:
            head.is_lazy = False

    return forward


def _without_logits(output: Any) -> Any:
    """Of transformers' outputs, or a tuple."""
    if isinstance(output, dict):
        return type(output)(**{name: _without_logits(each) for name, each in output.items()})
    if type(output) is tuple:
        return tuple([_without_logits(each) for each in output])
    return None if isinstance(output, LazyLogits) else output

"""Loads checkpoints onto gemmery's kernels. Importing this also registers `experts_implementation="gemmery"`."""

from importlib import import_module
from importlib.util import find_spec

if not find_spec("transformers.integrations.moe"):
    raise ImportError("gemmery.transformers needs transformers 5 or later: upgrade it, or use gemmery.torch.convert")
import_module("gemmery.torch.transformers_experts")

from gemmery.transformers.loading import from_pretrained  # noqa: E402

__all__ = ["from_pretrained"]

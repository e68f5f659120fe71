"""Importing this registers `experts_implementation="gemmery"` with transformers."""

from importlib import import_module
from importlib.util import find_spec

if not find_spec("transformers.integrations.moe"):
    raise ImportError("gemmery.transformers needs transformers 5 or later: upgrade it, or use gemmery.torch.convert")
import_module("gemmery.torch.transformers_experts")

"""One problem of each kind, as the commands describe it."""

from gemmery.cli.description import Description, empty
from gemmery.cli.problems import Size

SIZE = Size(144, 144, 384)
LARGE = Size(4096, 4096, 4096)
"""Smaller products are not worth emulating."""
KINDS = {
    "gram": {"gram": True},
    "gram-scaled": {"gram": True, "dtype": "e4m3", "scales": "row"},
    "symmetric": {"symmetric": True, "epilogue": "add"},
    "gathered": {"gathered_from": 500},
    "gathered-experts": {"gathered": True, "ragged_rows": 3, "epilogue": "swiglu"},
    "gathered-k": {"gathered_from": 100, "ragged_k": 3},
    "bias-gelu": {"epilogue": "bias-gelu"},
    "sum": {"epilogue": "sum"},
    "argmax": {"epilogue": "argmax", "dtype": "f32"},
    "logsumexp": {"epilogue": "logsumexp", "ragged_rows": 3},
    "quantize": {"epilogue": "quantize"},
    "swiglu-quantize": {"epilogue": "swiglu-quantize", "dtype": "e4m3", "scales": "1x128,128x128", "ragged_rows": 2},
    "int4": {"weights": "int4", "scales": "1x64", "epilogue": "bias"},
    "mxfp4": {"weights": "mxfp4", "ragged_rows": 3},
    "nvfp4": {"weights": "nvfp4", "dtype": "f16", "batch": 2},
    "int8-weights": {"weights": "int8"},
    "fp8-weights": {"weights": "e4m3", "scales": "128x128"},
    "tensor-scales": {"dtype": "e4m3", "b_dtype": "e5m2", "scales": "tensor"},
    "row-scales": {"dtype": "int8", "scales": "row", "out_dtype": "bf16"},
    "block-scales": {"dtype": "e4m3", "scales": "1x128", "ragged_k": 2},
    "complex": {"dtype": "c128", "epilogue": "add"},
    "complex-group": {"dtype": "c64", "grouped": True},
    "int4-group": {"weights": "int4", "grouped": True, "epilogue": "bias-relu"},
    "unequal": {"dtype": "f32", "b_dtype": "bf16"},
    "partitions": {"partitions": 3, "multiple": 8, "epilogue": "add"},
    "emulated-f32": {"dtype": "f32", "precision": "emulated"},
    "emulated-f64": {"dtype": "f64", "precision": "emulated"},
}


def options_of(kind):
    words = ([f"--{name.replace('_', '-')}"] + [str(x)] * (x is not True) for name, x in KINDS[kind].items())
    return [word for option in words for word in option]


def sizes_of(kind, size=SIZE):
    return [size, Size(40, 24, 64)] if KINDS[kind].get("grouped") else [size]


def arguments_of(kind, size=SIZE, layout="tn", config=None):
    return Description(**KINDS[kind]).arguments(sizes_of(kind, size), layout, config, empty)

"""The fixed pool of kernel configurations. With OTHERS and QUANTIZATIONS, they use every part of every kernel."""

from dataclasses import dataclass, field

import numpy as np
from harness import LAYOUTS, guarded, integers, numpy_type

import gemmery as gm


@dataclass
class Case:
    dtype: str
    layout: str
    fields: dict
    arch: str = "sm_90"
    out: str | None = None
    out_order: str = "t"
    aligned: bool = True
    b_dtype: str | None = None
    keywords: dict = field(default_factory=dict)

    def __str__(self):
        parts = [
            self.arch,
            self.dtype,
            self.b_dtype,
            self.layout + self.out_order,
            self.out,
            not self.aligned and "odd",
        ]
        parts += [f"{key}={value}".replace(" ", "") for key, value in (self.fields | self.keywords).items()]
        return "-".join(part for part in parts if part)

    def call(self, rng, m, n, k, batch=()):
        """The operands and the keywords."""
        options = {"align": True} if self.aligned else {"pad": 1, "shift": 1}
        a = integers(rng, (*batch, m, k), self.dtype, self.layout[0], **options)
        b = integers(rng, (*batch, k, n), self.b_dtype or self.dtype, self.layout[1], **options)
        default = {"i8": "i32"}.get(self.dtype, "bf16" if self.dtype.startswith("e") else self.dtype)
        out = guarded((*batch, m, n), self.out or default, self.out_order, **options)
        return (a, b), {"out": out, "config": gm.Config(**{"split_k": 1} | self.fields), **self.keywords}


def hopper(m, n, k=64, cluster=(1, 1), pingpong=False, **more):
    return {"mainloop": "wgmma", "tile": (m, n, k), "cluster": cluster, "pingpong": pingpong, **more}


def mma(tile, warps, **more):
    return {"mainloop": "mma", "tile": tile, "warps": warps, **more}


def simt(tile, warps, **more):
    return {"mainloop": "simt", "tile": tile, "warps": warps, **more}


def streaming(tile, warps=1, **more):
    return {"mainloop": "streaming", "tile": tile, "warps": (1, 1, warps), **more}


TF32 = {"precision": "tf32"}
VOLTA = {"instruction": (8, 8, 4), "accumulator": "float16", "tile": (64, 64, 32), "warps": (1, 1, 1), "stages": 2}

POOL = [
    *(Case("bf16", layout, hopper(128, 256, cluster=(2, 1))) for layout in LAYOUTS),
    *(Case("f16", layout, hopper(128, 208, cluster=(1, 2))) for layout in ("tn", "nt")),
    Case("f16", "tt", hopper(256, 192, cluster=(2, 2))),
    Case("f16", "tt", hopper(192, 192), out="f32"),
    Case("bf16", "tn", hopper(160, 256, warps=(1, 8, 1))),
    Case("bf16", "tn", hopper(128, 192, pingpong=True, stages=5)),
    Case("f16", "nn", hopper(64, 104), out="f32"),
    Case("f16", "tn", hopper(192, 128, 128, stages=2)),
    Case("bf16", "tt", hopper(128, 208, cluster=(2, 1), pingpong=True)),
    Case("bf16", "tn", hopper(64, 64, pingpong=True, stages=3), out="f64"),
    Case("bf16", "tn", hopper(64, 8)),
    Case("bf16", "tt", hopper(256, 128, cluster=(1, 2)), out_order="n"),
    Case("f16", "tn", hopper(128, 104), out_order="n"),
    *(Case("bf16", layout, hopper(128, 256, cluster=(2, 1)), aligned=False) for layout in ("tn", "nt")),
    Case("f16", "tn", hopper(128, 128, cluster=(2, 1), split_k=3)),
    Case("f16", "tt", hopper(64, 128, pingpong=True, split_k="stream"), aligned=False),
    *(Case("f32", layout, hopper(128, 256, 32, cluster=(2, 1)), keywords=TF32) for layout in ("tn", "nt")),
    *(Case("i8", layout, hopper(128, 128, 128)) for layout in ("tn", "nt")),
    Case("f32", "tt", hopper(256, 128, 32, warps=(1, 8, 1)), keywords=TF32),
    Case("f32", "nn", hopper(256, 104, 32, cluster=(1, 2), warps=(8, 1, 1)), keywords=TF32),
    Case("f16", "tt", hopper(104, 128, cluster=(2, 1), warps=(1, 8, 1))),
    Case("bf16", "nn", hopper(192, 128, pingpong=True, warps=(1, 8, 1), prefetch=3)),
    Case("bf16", "tn", hopper(64, 48, 128, cluster=(1, 2), warps=(4, 1, 1)), out_order="n"),
    Case("f16", "tt", hopper(64, 128, cluster=(4, 1), warps=(4, 1, 1), split_k=2)),
    Case("f16", "tn", hopper(64, 104), out="e4m3"),
    Case("i8", "tn", hopper(64, 64, 128, split_k=2)),
    Case("e4m3", "tn", hopper(256, 128, 128, cluster=(1, 2))),
    Case("e4m3", "tt", hopper(128, 192, 128), b_dtype="e5m2", out="f32"),
    Case("e5m2", "tn", hopper(128, 256, 128), keywords={"precision": "fast_accumulate"}),
    Case("e4m3fnuz", "tn", hopper(128, 128), b_dtype="e5m2fnuz"),
    Case("bf16", "tn", hopper(128, 128), b_dtype="e4m3"),
    *(Case("f16", layout, mma((128, 128, 32), (2, 2, 1), stages=3), "sm_80") for layout in LAYOUTS),
    Case("f16", "nn", mma((128, 128, 32), (2, 2, 1), instruction=(16, 8, 16), stages=3), out="f32", out_order="n"),
    Case("bf16", "tn", mma((128, 256, 64), (2, 4, 1))),
    *(Case("bf16", layout, mma((64, 64, 64), (2, 2, 1)), "sm_80", aligned=False) for layout in ("tn", "nt")),
    Case("f16", "tt", mma((96, 96, 64), (2, 2, 2)), "sm_89"),
    Case("f16", "tn", mma((64, 64, 32), (2, 2, 1), accumulator="f16", split_k=2), "sm_80"),
    *(Case("f16", layout, mma((128, 64, 32), (2, 2, 1), instruction=(16, 8, 8)), "sm_75") for layout in ("tn", "nt")),
    *(Case("f16", layout, VOLTA, "sm_70") for layout in LAYOUTS),
    Case("f16", "tt", mma((64, 64, 32), (2, 2, 1), instruction=(8, 8, 4)), "sm_70"),
    *(Case("f32", layout, mma((128, 64, 32), (2, 2, 1)), "sm_80", keywords=TF32) for layout in ("tn", "nt")),
    *(Case("i8", layout, mma((64, 64, 128), (2, 2, 1)), "sm_80") for layout in ("tn", "nt")),
    Case("e5m2", "tt", mma((64, 64, 64), (2, 2, 1)), "sm_120"),
    Case("f16", "tn", mma((16, 32, 128), (1, 4, 1)), "sm_100", b_dtype="e4m3fnuz"),
    Case("bf16", "tn", mma((16, 32, 256), (1, 2, 4)), b_dtype="e4m3"),
    Case("f16", "nn", mma((32, 32, 64), (2, 2, 1)), "sm_80", b_dtype="e5m2"),
    Case("f64", "tt", mma((64, 64, 16), (2, 2, 1), instruction=(8, 8, 4), stages=4), "sm_80", out_order="n"),
    Case("f64", "tn", mma((128, 128, 16), (2, 4, 1), instruction=(16, 8, 4))),
    Case("f64", "nt", mma((64, 64, 16), (2, 2, 1), instruction=(16, 8, 8), split_k="stream"), aligned=False),
    Case("f64", "nn", mma((32, 64, 32), (2, 2, 1), instruction=(16, 8, 16))),
    Case("f64", "tt", mma((64, 64, 16), (2, 2, 1))),
    Case("f64", "tt", mma((32, 64, 16), (2, 2, 1), split_k=3)),
    Case("f32", "tt", mma((64, 64, 16), (2, 2, 1)), aligned=False),
    Case("f32", "tn", mma((128, 128, 32), (2, 4, 1))),
    Case("f32", "nt", mma((128, 128, 32), (2, 4, 1), split_k="stream")),
    Case("f32", "tn", mma((64, 64, 64), (2, 4, 1))),
    Case("f32", "nn", mma((32, 64, 32), (2, 2, 1)), aligned=False),
    Case("f32", "tt", mma((32, 32, 128), (1, 2, 4), split_k=2, combiner="cluster"), out_order="n"),
    Case("f32", "tt", simt((128, 64, 8), (2, 2, 1), instruction=(1, 1, 1), stages=4)),
    Case("f32", "tn", simt((128, 256, 16), (2, 4, 1))),
    Case("f32", "nt", simt((64, 64, 16), (2, 2, 1), split_k=2), "sm_70", aligned=False),
    Case("f64", "nn", simt((32, 32, 8), (2, 1, 1)), "sm_75"),
    Case("bf16", "tt", simt((64, 64, 16), (2, 2, 1)), "sm_70"),
    Case("bf16", "tn", hopper(128, 128, split_k=3, combiner="cluster")),
    Case("i8", "tn", hopper(64, 112, 128, split_k=5, combiner="cluster"), out_order="n"),
    Case("f64", "nt", mma((64, 64, 16), (2, 2, 1), split_k=2, combiner="cluster")),
    Case("i8", "tn", simt((16, 32, 8), (2, 2, 2)), "sm_75"),
    Case("e4m3", "tn", hopper(128, 256, 128, cluster=(2, 1))),
    Case("f32", "tt", streaming((128, 4, 4)), "sm_70", aligned=False),
    Case("f16", "nt", streaming((8, 8, 8)), "sm_75"),
    Case("f64", "tn", streaming((4, 4, 512), 4, split_k=3), aligned=False),
    Case("f32", "nn", streaming((32, 4, 128), 8, split_k="stream"), aligned=False),
    Case("e4m3", "tt", streaming((8, 256, 2)), "sm_89", b_dtype="e5m2"),
    Case("bf16", "tt", streaming((64, 16, 16), instruction=(16, 8, 16))),
    Case("f16", "nt", streaming((16, 16, 512), 8, split_k=2), "sm_80", aligned=False),
    Case("f64", "nn", streaming((8, 32, 16), instruction=(8, 8, 4)), "sm_80"),
    Case("i8", "tn", streaming((16, 16, 64)), "sm_80"),
    Case("f32", "nt", streaming((16, 16, 16), instruction=(16, 8, 8)), aligned=False),
]


def mixed(m, n, k, warps, wgmma=True, slices=1, **more):
    instruction = (64, m, 16) if wgmma else (16, 8, 16)
    fields = {"tile": (m, n, k), "warps": (1, warps, slices), "instruction": instruction, "split_k": 1, **more}
    return gm.Config(mainloop="mixed", **fields)


def in_cluster(parts):
    return {"split_k": parts, "combiner": "cluster"}


MIXED = {
    f"{kind} {dtype} {arch} {config.tile}": (kind, dtype, arch, config)
    for kind, dtype, arch, config in (
        ("int4-128", "bf16", "sm_90", mixed(8, 64, 512, 2, False, 4, **in_cluster(4))),
        ("int4-row", "f16", "sm_90", mixed(16, 224, 256, 2, False, 4, stages=3)),
        ("int4-96", "bf16", "sm_90", mixed(256, 128, 64, 8)),
        ("int4-256s", "f16", "sm_90", mixed(128, 256, 64, 8, **in_cluster(3))),
        ("mxfp4", "bf16", "sm_90", mixed(64, 192, 128, 12, split_k="stream")),
        ("nvfp4", "bf16", "sm_90", mixed(16, 32, 512, 2, False, 2, **in_cluster(8))),
        ("nvfp4", "f16", "sm_80", mixed(32, 128, 128, 4, False, split_k=2)),
        ("e4m3-row", "bf16", "sm_90", mixed(96, 64, 128, 4, slices=2)),
        ("e5m2-block", "bf16", "sm_90", mixed(64, 64, 256, 4, slices=2, **in_cluster(2))),
        ("i8-128", "f16", "sm_89", mixed(8, 48, 512, 1, False, 4)),
    )
}
"""By name: a kind of weight, as weights.py has them, the activations' type, the GPU and the kernel."""


def _untouched(dtype, *shape):
    return np.empty(shape, numpy_type(dtype))


def heavy_epilogue(s, g, u, share):
    """As much as the backward pass of an expert layer does."""
    hidden = gm.ops.silu(g) * u
    return s * share * u * gm.ops.sigmoid(g), s * share * gm.ops.silu(g), hidden * share, gm.reduce.sum(s * hidden)


def quantized_gate(g, u):
    return gm.quantize(gm.ops.silu(g) * u, block=(1, 128))


def other_calls(dtype, mainloop):
    """By name, a product with its arguments, for the parts that a plain dense product does not use."""
    x, w, experts = _untouched(dtype, 4096, 1024), _untouched(dtype, 2048, 1024).T, _untouched(dtype, 8, 2048, 1024).mT
    ends, bias, config = np.arange(1, 9) * 512, _untouched(dtype, 2048), gm.Config(mainloop=mainloop)
    residual, ids = _untouched(dtype, 4096, 2048), _untouched("i64", 4096, 1)
    tokens = _untouched("i32", 4096)
    calls = {
        "ragged rows": (gm.ragged_matmul, (x, experts, ends), {}),
        "ragged K": (gm.ragged_matmul, (x.T, residual, ends), {}),
        "partitioned": (gm.partitioned_matmul, (x, w, 3), {}),
        "grouped": (gm.grouped_matmul, ([x, x[:512]], [w, w]), {}),
        "residual": (gm.matmul, (x, w), {"epilogue": lambda s, b, r: gm.ops.gelu(s + b) + r, "args": (bias, residual)}),
        "gelu": (gm.matmul, (x, _untouched(dtype, 4096, 1024).T), {"epilogue": gm.ops.gelu}),
        "gated": (gm.matmul, (x, (w, w)), {"epilogue": lambda g, u: (gm.ops.silu(g) * u, g, u)}),
        "masked": (gm.matmul, (x, w), {"epilogue": lambda s, i: gm.ops.where(i == 0, 0, s), "args": (ids,)}),
        "symmetric": (gm.matmul, (x, x.T), {"symmetric": True}),
        "symmetric residual": (gm.matmul, (w.T, w), {"c": residual[:2048], "symmetric": True}),
        "row reductions": (gm.matmul, (x, w), {"epilogue": lambda s: (gm.reduce.logsumexp(s), gm.reduce.argmax(s))}),
        "column sums": (gm.ragged_matmul, (x, experts, ends), {"epilogue": lambda s: (s, gm.reduce.sum(s, -2))}),
        "gathered rows": (gm.ragged_matmul, (gm.Gathered(x, tokens), experts, ends), {}),
        "gathered K": (gm.ragged_matmul, (gm.Gathered(x, tokens).T, residual, ends), {}),
        "quantised": (gm.matmul, (x, (w, w)), {"epilogue": quantized_gate}),
        "fixed scale": (gm.matmul, (x, w), {"epilogue": lambda s: gm.quantize(s, scale=0.5)}),
        "mapped": (gm.matmul, (gm.Mapped(x, gm.ops.relu), w), {}),
    }
    if mainloop == "wgmma":
        heavy = {"epilogue": heavy_epilogue, "args": (residual, residual, _untouched("f32", 4096, 1))}
        calls["boxed arguments"] = gm.ragged_matmul, (gm.Gathered(x, tokens), experts, ends), heavy
        saving = {"epilogue": lambda g, u: (quantized_gate(g, u), g, u)}
        calls["quantised experts"] = gm.ragged_matmul, (gm.Gathered(x, tokens), (experts, experts), ends), saving
    if mainloop == "streaming":
        calls = {name: call for name, call in calls.items() if "gathered" not in name}
    if mainloop in ("wgmma", "mma"):
        eight, weights, f32 = (
            _untouched("e4m3", 4096, 1024),
            _untouched("e4m3", 2048, 1024),
            _untouched("f32", 1024, 1024),
        )
        for name, scales, shapes in (
            ("row scales", "f32", ((4096, 1), (2048, 1))),
            ("block scales", "f32", ((4096, 8), (16, 8))),
            ("gradient scales", "f32", ((4096, 8), (2048, 8))),
            ("bf16 block scales", "bf16", ((4096, 8), (16, 8))),
        ):
            a, b = (gm.Scaled(each, _untouched(scales, *s)) for each, s in zip((eight, weights), shapes, strict=True))
            calls[name] = gm.matmul, (a, b.T), {}
        calls["gated block scales"] = gm.matmul, (a, (b.T, b.T)), {"epilogue": lambda g, u: gm.ops.silu(g) * u}
        calls["bf16x6"] = gm.matmul, (f32, f32), {"precision": "bf16x6"}
    return {name: (product, given, keywords | {"config": config}) for name, (product, given, keywords) in calls.items()}


OTHERS = {
    f"{mainloop} {name}": call
    for dtype, mainloop in (("bf16", "wgmma"), ("f16", "mma"), ("f32", "simt"), ("f16", "streaming"))
    for name, call in other_calls(dtype, mainloop).items()
}
QUANTIZATIONS = [{"block": (1, 128)}, {"block": (128, 128), "dtype": "i8"}, {}, {"scale": 0.5}]
QUANTIZATIONS += [{"block": (1, None)}, {"block": (1, 128), "with_transpose": True}]

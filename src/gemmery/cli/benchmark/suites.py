"""The benchmark's fixed suites."""

import gemmery as gm
from gemmery.cli.benchmark.workloads import (
    Workload,
    dense,
    experts,
    fused,
    gram,
    grouped,
    invariant,
    narrow_weights,
    quantized,
    scaled,
    scaled_experts,
)
from gemmery.cli.problems import LAYOUTS
from gemmery.problem.coding import LOW_BIT_FORMATS

_WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
"""The N and K of a language model's layers."""

SUITES: dict[str, list[Workload]] = {
    "large": [
        dense(2048, 2048, 2048, "bf16"),
        *(dense(4096, 4096, 4096, "bf16", layout) for layout in LAYOUTS),
        *(
            dense(*size, "bf16")
            for size in ((8192, 8192, 8192), (8192, 8192, 512), (4096, 6144, 4096), (4096, 4096, 14336))
        ),
    ],
    "wave": [
        dense(m, n, 4096, "f16", layout)
        for m, n in ((2048, 3328), (2048, 1664), (1024, 1664), (1024, 832))
        for layout in LAYOUTS
    ],
    "decode": [dense(m, n, k, "bf16") for n, k in _WEIGHTS for m in (1, 16, 128)],
    "unaligned": [
        dense(m, n, k, "bf16", peers="unaligned")
        for m, n, k in (
            (4095, 4095, 4095),
            (4100, 4100, 4100),
            (4096, 50257, 768),
            (4096, 768, 50257),
            (1000, 1001, 1002),
        )
    ],
    "deep-k": [
        dense(*size, "f16") for size in ((128, 256, 88), (128, 256, 65536), (64, 64, 1048576), (512, 512, 32768))
    ],
    "batched": [
        dense(*size, "f16", batch=batch)
        for batch, size in (
            (10, (32, 64, 128)),
            (10000, (32, 64, 128)),
            (256, (512, 512, 64)),
            (64, (1024, 1024, 1024)),
        )
    ],
    "grouped": [*(grouped(24, 1024, dtype) for dtype in ("f16", "f32", "f64")), grouped(256, 528, "f16")],
    "moe": [
        experts(8, 8192, 14336, 4096),
        experts(128, 32768, 1536, 2048),
        experts(128, 32768, 1536, 2048, gradient=True),
        experts(128, 32768, 2048, 768),
        experts(128, 512, 1536, 2048),
        experts(32, 16384, 4096, 7168),
    ],
    "fused": [
        fused(*size, kind)
        for size in ((8192, 3072, 768), (4096, 16384, 4096))
        for kind in ("gelu", "residual", "swiglu")
    ],
    "fp8": [
        scaled(*size, grain)
        for size in ((4096, 4096, 4096), (8192, 8192, 8192), (16, 28672, 4096))
        for grain in ("tensor", "row", "block")
    ],
    "fp8-blocks": [
        *(
            scaled(*size, "block")
            for size in ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 2048), (4096, 7168, 16384))
        ),
        *(scaled(*size, "gradient") for size in ((4096, 4096, 4096), (14336, 4096, 8192))),
        scaled_experts(8, 4096, 4096, 7168),
        scaled_experts(32, 256, 4096, 7168),
        scaled_experts(8, 4096, 4096, 7168, gradient=True),
    ],
    "int8": [dense(*size, "i8", peers="int8") for size in ((4096, 4096, 4096), (8192, 8192, 8192), (32, 14336, 4096))],
    "thin": [
        dense(*size, dtype, layout)
        for dtype in ("f64", "f32", "bf16")
        for size, layout in (
            ((8192, 1, 8192), "tn"),
            ((8192, 1, 8192), "nn"),
            ((1, 1, 1 << 25), "tn"),
            ((8192, 8192, 1), "tt"),
            ((1 << 21, 16, 16), "tt"),
            ((16, 16, 1 << 21), "nt"),
        )
    ],
    "tiny": [
        dense(*size, dtype, "tt", batch, "tiny")
        for dtype in ("f64", "f32", "f16")
        for batch, size in (
            (0, (1 << 22, 3, 3)),
            (1 << 20, (3, 3, 3)),
            (1 << 18, (8, 8, 8)),
            (1 << 14, (27, 27, 27)),
            (1 << 15, (32, 1, 32)),
        )
    ],
    "head": [
        dense(4096, 128256, 4096, "bf16"),
        dense(4096, 4096, 128256, "bf16", "tt"),
        dense(128256, 4096, 4096, "bf16", "nt"),
    ],
    "wide": [
        dense(4096, 4096, 4096, "f64"),
        dense(32, 64, 128, "f64", batch=4000),
        dense(4096, 4096, 4096, "f32"),
        *(dense(4096, 4096, 4096, "f32", layout, precision="tf32") for layout in ("tn", "tt", "nt")),
    ],
    "bf16x6": [dense(side, side, side, "f32", "tt", precision="bf16x6") for side in (4096, 8192)],
    "fp8-weights": [narrow_weights(m, n, k) for n, k in _WEIGHTS for m in (1, 16)],
    "lowbit": [
        quantized(m, n, k, format)
        for format in (*LOW_BIT_FORMATS, "e4m3", "int8")
        for m in (1, 16, 64, 256, 4096)
        for n, k in _WEIGHTS
    ],
    "symmetric": [gram(8192, 8192, "bf16"), gram(4096, 4096, "bf16"), gram(2048, 8192, "bf16", batch=8)],
    "mma": [dense(4096, 4096, 4096, "bf16", config=gm.Config(mainloop="mma"))],
}
SUITES["invariant"] = [invariant(workload) for workload in SUITES["large"] + SUITES["decode"]]

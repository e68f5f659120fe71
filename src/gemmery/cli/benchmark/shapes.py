"""The suite `random`: products like those that people run, drawn from a seed."""

from __future__ import annotations

import numpy as np

from gemmery.cli.benchmark.workloads import Workload, dense, scaled, with_bias
from gemmery.cli.problems import LAYOUTS

COUNT, FREE_COUNT = 100, 60
TYPES = {"bf16": 0.56, "f16": 0.2, "fp8": 0.08, "tf32": 0.05, "f32": 0.06, "f64": 0.05}
USES = {
    "decode": 0.2,
    "forward": 0.22,
    "input gradient": 0.1,
    "weight gradient": 0.1,
    "any": 0.23,
    "batch": 0.1,
    "odd": 0.05,
}
MAX_FLOPS = {"f32": 4e10, "f64": 4e10, "tf32": 2e11}
"""About a millisecond. The other types may have 6e11."""
MIN_FLOPS, MAX_ELEMENTS = 2e7, 2e8
FREE_TYPES = ("bf16", "f16", "tf32", "f32", "f64")
"""Those that cuBLAS takes in any shape."""
FREE_BITS, FREE_ELEMENTS, BIASED = 20, 5e7, 0.3
"""Each size and the batch go up to 2^FREE_BITS, all arrays together to so many elements, and that share has a bias."""


def random_suite(seed: int, count: int = COUNT, free_count: int = FREE_COUNT) -> list[Workload]:
    """First shapes by their use, and then free ones, which are mostly thin or tiny."""
    random = np.random.default_rng(seed)
    return [_draw(random) for _ in range(count)] + [_draw_freely(random) for _ in range(free_count)]


def _plain(m: int, n: int, k: int, dtype: str, layout: str, batch: int) -> Workload:
    if dtype == "tf32":
        return dense(m, n, k, "f32", layout, batch, precision="tf32")
    return dense(m, n, k, dtype, layout, batch)


def _draw_freely(random: np.random.Generator) -> Workload:
    """Sizes are uniform in their logarithms, from 1 up. Half of the products have a batch."""
    dtype, layout, batched = str(random.choice(FREE_TYPES)), str(random.choice(LAYOUTS)), random.random() < 0.5
    while True:
        m, n, k, batch = (int(2 ** (FREE_BITS * share)) for share in random.random(4) * (1, 1, 1, batched))
        if batch * (m * k + k * n + m * n) <= FREE_ELEMENTS and 2 * batch * m * n * k < MAX_FLOPS.get(dtype, 6e11):
            plain = _plain(m, n, k, dtype, layout, batch * batched)
            return with_bias(plain, n, dtype.replace("tf32", "f32")) if random.random() < BIASED else plain


def _draw(random: np.random.Generator) -> Workload:
    dtype = str(random.choice(list(TYPES), p=list(TYPES.values())))
    while True:
        use = str(random.choice(list(USES), p=list(USES.values())))
        m, n, k, layout, batch = _shape(random, use)
        copies = batch or 1
        fits = MIN_FLOPS < 2 * copies * m * n * k < MAX_FLOPS.get(dtype, 6e11)
        if not fits or copies * (m * k + k * n + m * n) > MAX_ELEMENTS:
            continue
        if dtype != "fp8":
            return _plain(m, n, k, dtype, layout, batch)
        if use in ("decode", "forward"):  # All that cuBLAS takes in fp8.
            return scaled(m, n, k, "tensor")


def _shape(random: np.random.Generator, use: str) -> tuple[int, int, int, str, int]:
    """M, N, K, the layout, and the size of the batch or 0."""

    def size(low: int, high: int, *multiples: int) -> int:
        """Uniform in its logarithm."""
        multiple = int(random.choice(multiples))
        return max(1, round(low * (high / low) ** random.random() / multiple)) * multiple

    outputs, inputs, tokens = (
        size(512, 16384, 128, 256, 1024),
        size(512, 16384, 128, 256, 1024),
        size(256, 16384, 1, 8, 256),
    )
    layout = str(random.choice(LAYOUTS))
    match use:
        case "decode":
            return size(1, 256, 1, 8), outputs, inputs, "tn", 0
        case "forward":
            return tokens, outputs, inputs, "tn", 0
        case "input gradient":
            return tokens, inputs, outputs, "tt", 0
        case "weight gradient":
            return outputs, inputs, tokens, "nt", 0
        case "batch":
            return size(32, 2048, 8, 64), size(32, 2048, 8, 64), size(32, 2048, 8, 64), layout, size(2, 512, 1)
        case "odd":
            return size(8, 8192, 1), size(128, 8192, 1), size(128, 8192, 1), layout, 0
    return size(128, 8192, 8, 64), size(128, 8192, 8, 64), size(128, 8192, 8, 64), layout, 0

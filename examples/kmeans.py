"""k-means, whose distances never reach memory: the nearest centre is found as each tile is computed.

python examples/kmeans.py          # NumPy, on the CPU
python examples/kmeans.py cupy     # CuPy, on the GPU
"""

import importlib
import sys
from typing import Any

import numpy as np

import gemmery as gm

POINTS, WIDTH, CENTRES = 50_000, 32, 64

xp = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "numpy")
random = np.random.default_rng(0)
truth = 3 * random.standard_normal((CENTRES, WIDTH))
x = xp.asarray(truth[random.integers(CENTRES, size=POINTS)] + random.standard_normal((POINTS, WIDTH)), xp.float32)
centres, ones = x[:CENTRES].copy(), xp.ones((1, POINTS), xp.float32)


def nearest(dot: Any, half_norm: Any) -> Any:
    """Half the squared distance, less the point's own half norm, which is the same for every centre."""
    return gm.reduce.argmin(half_norm - dot, axis=-1), gm.reduce.min(half_norm - dot, axis=-1)


errors = []
for _ in range(10):
    labels, least = gm.matmul(x, centres.T, epilogue=nearest, args=((centres * centres).sum(axis=1) / 2,))
    errors.append(float(2 * least.mean() + (x * x).sum() / POINTS))
    counts = xp.bincount(labels, minlength=CENTRES)
    sums = gm.ragged_matmul(ones, gm.Gathered(x, labels.argsort()), counts.cumsum())[:, 0]
    centres = xp.where(counts[:, None] > 0, sums / counts.clip(1)[:, None], centres).astype(xp.float32)

print(f"mean squared distance with {xp.__name__}: {errors[0]:.1f} -> {errors[-1]:.1f}")
assert errors[-1] < 0.7 * errors[0]

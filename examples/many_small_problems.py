"""Multiplies thousands of small f64 matrices of different sizes in one call.

python examples/many_small_problems.py          # NumPy, on the CPU
python examples/many_small_problems.py cupy     # CuPy, on the GPU
"""

import importlib
import sys

import numpy as np

import gemmery as gm

xp = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "numpy")
random = np.random.default_rng(0)

# The elements of a mesh: each has a stiffness Bᵀ·D·B, whose size follows its number of nodes.
strains = [xp.asarray(random.standard_normal((6, 3 * nodes))) for nodes in random.choice([4, 8, 10, 20], 3000)]
material = xp.asarray(np.diag([3.0, 3, 3, 1, 1, 1]))

stresses = gm.grouped_matmul([material] * len(strains), strains)
stiffnesses = gm.grouped_matmul([b.T for b in strains], stresses)

error = max(float(abs(found - b.T @ material @ b).max()) for found, b in zip(stiffnesses, strains, strict=True))
print(f"{len(stiffnesses)} stiffness matrices with {xp.__name__}, largest error {error:.1e}")
assert error < 1e-12

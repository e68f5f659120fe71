"""What the tests of 4-bit weights share: each array library behind one face, and values."""

import ml_dtypes
import numpy as np
import pytest
from harness import numpy_type, wide

import gemmery as gm

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Library:
    """Moves NumPy arrays to another library, and back."""

    def __init__(self, name):
        self.name, _, self.device = name.partition("-")
        self.module = pytest.importorskip(self.name)

    def __call__(self, array):
        if array is None or self.name == "numpy":
            return array
        if self.name == "jax":
            return self.module.numpy.asarray(array)
        if self.name == "cupy":  # It copies no fp8, but can view bytes as such.
            return self.module.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)
        bits = self.module.from_numpy(array.copy().view(f"i{array.itemsize}"))
        return bits.view(getattr(self.module, array.dtype.name)).to(self.device)

    def back(self, array):
        if self.name != "torch":
            return (
                array.view(f"u{array.itemsize}").get().view(array.dtype) if self.name == "cupy" else np.asarray(array)
            )
        name = str(array.dtype).removeprefix("torch.")
        bits = array.view(getattr(self.module, f"int{8 * array.dtype.itemsize}"))
        return bits.cpu().numpy().view(getattr(ml_dtypes, name, name))

    def dense(self, weight, dtype="float32"):
        return wide(self.back(gm.dequantize(weight, dtype)))


def random_scales(rng, *shape, dtype="f16"):
    return rng.uniform(-2, 2, shape).astype(numpy_type(dtype))


def nibble(word, index):
    return int(word) >> 4 * index & 15


def random_words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, np.int32)


def parts_of(rng, format, shape, group, scale="f16", zeros=False):
    of_groups = *shape[:-1], -(-shape[-1] // group)
    if format == "int4":
        scales = random_scales(rng, *of_groups, dtype=scale)
    else:
        scales = rng.integers(0, 256, of_groups, np.uint8).view(np.uint8 if format == "mxfp4" else numpy_type("e4m3"))
    return rng.integers(0, 16, shape, np.uint8), scales, rng.integers(0, 16, of_groups, np.uint8) if zeros else None

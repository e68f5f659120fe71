"""Adds an op of one's own, and runs it inside the real kernel on the emulator, which needs no GPU."""

import numpy as np

import gemmery as gm

softplus = gm.ops.define(
    "softplus",
    cuda="fmax(x, T(0)) + log1p(exp(-fabs(x)))",  # T is float or double.
    numpy=lambda x: np.logaddexp(x, 0),
    derivative=gm.ops.sigmoid,  # For PyTorch and JAX.
)


def mish(acc: float, bias: float) -> float:
    x = acc + bias
    return x * gm.ops.tanh(softplus(x))


random = np.random.default_rng(0)
x, w, bias = (random.standard_normal(shape).astype(np.float16) for shape in ((100, 64), (64, 72), (72,)))

on_numpy = gm.matmul(x, w, epilogue=mish, args=(bias,), out_dtype="float32")
with gm.device("emulator"):
    in_kernel = gm.matmul(x, w, epilogue=mish, args=(bias,), out_dtype="float32")

print(f"the kernel and NumPy differ by {abs(in_kernel - on_numpy).max():.1e} at most")
np.testing.assert_allclose(in_kernel, on_numpy, rtol=1e-5, atol=1e-5)

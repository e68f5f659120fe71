"""Seeded random epilogues, which run on gm.ops or on another library's own operations."""

import operator

import numpy as np

# Each stays finite and well conditioned on any input, so that one tolerance serves. `f` is a namespace of ops.
STEPS = [
    lambda f, x, y, n: x + y,
    lambda f, x, y, n: n - x,
    lambda f, x, y, n: x * f.tanh(y),
    lambda f, x, y, n: x / (f.abs(y) + n),
    lambda f, x, y, n: f.sqrt(x * x + n),
    lambda f, x, y, n: f.log(abs(x) + n),
    lambda f, x, y, n: f.exp(-f.abs(x)),
    lambda f, x, y, n: (f.sigmoid(x) + 1) ** n,
    lambda f, x, y, n: n ** f.tanh(x),
    lambda f, x, y, n: f.relu(x),
    lambda f, x, y, n: f.gelu(x),
    lambda f, x, y, n: f.gelu_tanh(x) - y,
    lambda f, x, y, n: f.silu(x) * f.erf(y),
    lambda f, x, y, n: f.minimum(x, y),
    lambda f, x, y, n: f.maximum(x, -y),
    lambda f, x, y, n: f.clamp(x, -n, n),
    lambda f, x, y, n: f.where((x > n) | ~(y <= 0), x, y * n),
    lambda f, x, y, n: f.where((n == x) ^ (n != y), x, operator.neg(y)),
]


def random_graph(seed, inputs, length=6):
    """A function of the ops, a positive number, and so many inputs. It gives two results."""
    rng = np.random.default_rng(seed)
    chosen = [(STEPS[rng.integers(len(STEPS))], *map(int, rng.integers(0, inputs + i, 2))) for i in range(length)]

    def graph(f, n, *values):
        values = list(values)
        for step, i, j in chosen:
            values.append(step(f, values[i], values[j], n))
        return sum(values[-3:], f.tanh(sum(values[1:inputs], values[0]))), values[-4] * values[0]

    return graph

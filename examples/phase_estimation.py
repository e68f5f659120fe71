"""Quantum phase estimation on 20 qubits, with NumPy or with `python phase_estimation.py cupy`.

The state is a matrix, whose rows and columns each belong to ten qubits. The inverse Fourier transform is then one
dense gate on each half, with controlled phases between the two. Those phases, and the probabilities at the end, are
epilogues.
"""

import importlib
import sys
from typing import Any

import gemmery as gm

xp = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "numpy")
SIDE = 2**10
STATES = SIDE**2


def probabilities(state: Any) -> Any:
    """Of each outcome, after the inverse transform."""
    turns = xp.outer(xp.arange(SIDE), xp.arange(SIDE))
    inverse = gm.Mapped(xp.exp(2j * xp.pi * (turns % SIDE) / SIDE), gm.ops.conj)  # The gate is symmetric.
    half = gm.matmul(
        inverse,
        state.reshape(SIDE, SIDE),
        epilogue=lambda amplitude, turn: amplitude * gm.ops.exp(-2j * xp.pi / STATES * turn),
        args=(turns,),
        precision="emulated",
    )
    found = gm.matmul(half, inverse, alpha=1 / SIDE, epilogue=lambda z: abs(z) ** 2, precision="emulated")
    return found.T.reshape(-1)


if __name__ == "__main__":
    phase = 0.3183098861837907
    state = xp.exp(2j * xp.pi * (phase * xp.arange(STATES) % 1)) / SIDE  # What the controlled powers of a gate leave.
    found = probabilities(state)
    best = int(found.argmax())
    print(f"phase {best / STATES:.7f}, with probability {float(found[best]):.3f}, on {xp.__name__}")
    assert abs(best / STATES - phase) < 1 / STATES
    assert abs(found - abs(xp.fft.fft(state) / SIDE) ** 2).max() < 1e-13

"""The gradient of a chunk's logits with no pass over them, for plain cross-entropy in bf16.

The product stores exponentials relative to the target's logit, for which bf16 has the range. They are the gradient, but
for the target's own element and a factor for each token. kernels/routines/softmax_gradient.py has the details.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery import reduce
from gemmery.api.products import matmul
from gemmery.interop.torch.routines import row_dots, softmax_gradient
from gemmery.kernels.routines.softmax_gradient import exponential, kept


class Factored(NamedTuple):
    """What the two products of a chunk's gradients need, beside the matrix that stands for its logits' gradient."""

    of_rows: dict[str, Any]
    """Keywords that finish the product with the weight."""
    x: Tensor
    """What takes the place of x."""


def _scaled(product: Any, factor: Any) -> Any:
    return product * factor


class Exponentials:
    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, inner: float, scaled: Tensor
    ) -> None:
        """A token with no target has the label -1. `scaled` has room for a chunk of x, or has no columns."""
        self._x, self._weight, self._labels, self._inner = x, weight, labels, inner
        self._biases, places = () if bias is None else (bias,), labels.clamp(min=0)
        logits = self._logit(row_dots(x, weight, places), *[each[places] for each in self._biases])
        self._references = torch.where(labels < 0, torch.inf, logits.float())
        self._sums, self.losses, self._factors = x.new_empty(3, len(x), dtype=torch.float32)
        self._scaled = scaled

    def _logit(self, s: Any, *biases: Any) -> Any:
        z = s + biases[0] if biases else s
        return z if self._inner == 1 else self._inner * z

    def _epilogue(self, s: Any, reference: Any, *biases: Any) -> Any:
        z = self._logit(s, *biases)
        e = exponential(z, reference)
        return reduce.sum(e), kept(e, z)

    def differentiate(self, rows: slice, matrix: Tensor, weights: Tensor) -> Factored:
        x, references, sums, factors = self._x[rows], self._references[rows], self._sums[rows], self._factors[rows]
        args, scaled = (references[:, None], *self._biases), self._scaled[: len(x)]
        matmul(x, self._weight.mT, epilogue=self._epilogue, args=args, out=(sums, matrix))
        weights = weights if self._inner == 1 else weights * self._inner
        inputs = [x[:, : scaled.shape[1]], self._labels[rows], references, sums, weights]
        softmax_gradient(inputs, [matrix, scaled, self.losses[rows], factors])
        return Factored({"epilogue": _scaled, "args": (factors[:, None],)}, scaled)

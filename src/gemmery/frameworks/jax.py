"""JAX arrays are immutable and may be traced, so only gemmery/jax.py reaches their memory."""

from __future__ import annotations

from typing import Any, NoReturn

from gemmery.frameworks.base import IndirectError


class JaxAdapter:
    def inspect(self, arrays: list[Any], first_output: int) -> NoReturn:
        raise IndirectError("JAX arrays work in the products and in quantize, but not in plans or gm.blas: use jax.jit")


ADAPTER = JaxAdapter()

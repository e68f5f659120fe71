"""The entry for calls on JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gemmery.errors import ConfigError, DeviceError, DTypeError
from gemmery.interop.jax import primitive
from gemmery.interop.jax.launching import job_of
from gemmery.problem.shapes import output_reductions
from gemmery.problem.signature import Places
from gemmery.runtime.call import Call
from gemmery.runtime.frameworks import REGISTERED, Framework
from gemmery.runtime.hosts import host_backend


class Jax(Framework):
    takes_numpy = True

    def run(self, call: Call) -> list[Any]:
        if call.outs is not None:
            raise ConfigError("JAX arrays cannot be written: leave out= out, and use the result")
        for array in call.inputs:
            if not isinstance(array, jax.Array | np.ndarray):
                raise DTypeError(f"expected a JAX array, like the first operand, not {type(array).__name__}")
        if call.signature.reduces and not jax.config.jax_enable_x64:  # Indices are then int32, as JAX's own are.
            pairs = zip(call.signature.out_dtypes, output_reductions(call.signature), strict=True)
            types = tuple("int32" if asked is None and own and own.gives_index else asked for asked, own in pairs)
            call = call._replace(signature=call.signature._replace(out_dtypes=types))
        platforms = {
            device.platform
            for array in call.inputs
            if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
            for device in array.devices()
        }
        if len(platforms) > 1:
            raise DeviceError(f"the arrays are on different devices ({', '.join(sorted(platforms))}): move them to one")
        # An error in a callback would reach the caller as XLA's.
        if (platforms.pop() if platforms else jax.default_backend()) == "cpu":
            index = Places.of(call.signature).ends
            if index and not isinstance(call.inputs[index], jax.core.Tracer):
                ends = np.ascontiguousarray(call.inputs[index])
                job_of(call, host_backend.get()).check_ends([ends.ctypes.data] * len(call.inputs))
        return primitive.run(call, host_backend.get())

    def library_for(self, arrays: list[Any]) -> str:
        return "takes no JAX arrays, which work in the products and in quantize: use jax.jit"


REGISTERED[__name__] = Jax()

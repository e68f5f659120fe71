"""The quickest way through a repeated `a @ b` on PyTorch tensors: one check in C++, then the launch.

A shortcut is made from a call that has been checked. Whatever it does not recognise takes the long way.
"""

from __future__ import annotations

from typing import Any

from gemmery.interop.torch.tensors import PLAIN, recogniser
from gemmery.kernels import cache
from gemmery.problem.products.symmetric import is_own_transpose
from gemmery.problem.signature import MATMUL, OperandSignature
from gemmery.problem.view import WIDEST_ACCESS
from gemmery.runtime.call import Call
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import Shortcut


def shortcut_of(call: Call, launcher: Launcher) -> Shortcut | None:
    arrays, signature = call.inputs + (call.outs or []), call.signature
    plain = signature.operands == (OperandSignature(), OperandSignature()) and not (
        signature.epilogue or signature.has_c
    )
    if signature.product != MATMUL or call.several or not plain or not all(type(each) in PLAIN for each in arrays):
        return None
    addresses_of, numbers, backend = recogniser(arrays), call.numbers, host_backend.get()
    if not addresses_of or any(view.misalignment for view in launcher.job.views()):
        return None
    allocate, written, kernels = launcher.results[0], launcher.library.written, launcher.kernels
    clobbers, launch = launcher.overlaps.clobber_inputs, launcher.launch

    own_transpose = launcher.job.own_transpose
    may_mirror = is_own_transpose(signature, launcher.request.layouts, (0, 0))

    def run(*tensors: Any) -> Any:
        addresses = addresses_of(*tensors)
        if not addresses or 0 in addresses or (addresses[0] | addresses[1] | addresses[-1]) % WIDEST_ACCESS:
            return None
        if host_backend.get() is not backend or (len(tensors) == 3 and clobbers(addresses)):
            return None
        if may_mirror and (addresses[0] == addresses[1]) is not own_transpose:
            return None
        cache.reuses[0] += kernels
        if len(tensors) == 3:
            out = tensors[2]
            launch(out, addresses, numbers)
            written([out])
        else:
            out, address = allocate(tensors[0])
            addresses.append(address)
            launch(out, addresses, numbers)
        return out

    return run

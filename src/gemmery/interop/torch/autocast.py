"""What autocast does to a product's operands."""

from __future__ import annotations

import torch
from torch import Tensor

from gemmery.interop.frozen import has_frozen_bs
from gemmery.problem.signature import QUANTIZE, changed
from gemmery.runtime.call import Call

_CAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast_type(tensor: Tensor) -> torch.dtype:
    """What autocast would make of an operand."""
    kind = tensor.device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype in _CAST_TYPES
    return torch.get_autocast_dtype(kind) if casts else tensor.dtype


def autocast_operand(tensor: Tensor) -> Tensor:
    return tensor if (dtype := autocast_type(tensor)) == tensor.dtype else tensor.to(dtype)


def autocast_call(call: Call) -> Call:
    """As in PyTorch, a call with out= is left alone. So is one that asks for a precision, or is scaled.

    Beside a quantised B, only A is cast.
    """
    signature, is_frozen = call.signature, has_frozen_bs(call)
    scaled = signature.product == QUANTIZE or any(each.scale_array for each in signature.operands)
    if call.outs is not None or signature.precision is not None or (scaled and not is_frozen):
        return call
    count = call.members if is_frozen else len(signature.operands) * call.members
    return changed(call, inputs=[autocast_operand(each) for each in call.inputs[:count]] + call.inputs[count:])

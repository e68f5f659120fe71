"""The fp8 linear layer, and how it is saved: in the layout of compressed-tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.api.quantizing import quantize
from gemmery.errors import ConfigError
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.replay import directly, repeated
from gemmery.problem.operands import Scaled
from gemmery.torch.activations import Activation
from gemmery.torch.linear import affine

_LARGEST_CODES = {
    torch.float8_e4m3fn: 0x7E,
    torch.float8_e5m2: 0x7B,
    torch.float8_e4m3fnuz: 0x7F,
    torch.float8_e5m2fnuz: 0x7F,
}


def _forward(
    setting: tuple[torch.dtype, Activation | None], x: Tensor, bits: Tensor, scale_bits: Tensor, bias: Any = None
) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        raise ConfigError("a quantised layer has no gradient: run the model under torch.no_grad() or inference_mode()")
    (dtype, activation), (outputs, inputs) = setting, bits.shape
    rows = quantize(x.reshape(-1, inputs), dtype, block=(1, None))
    weight = Scaled(bits.view(dtype), scale_bits.view(torch.float32))
    result = affine(rows, weight, None if bias is None else bias.detach(), activation, autocast_type(x))
    return result.reshape(*x.shape[:-1], outputs)


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    """For serving. Weights are fp8 with a scale for each output, and each row of the input is quantised on the way in.

    `convert` makes these. The state dict has `weight` in its fp8 type, and `weight_scale`. The buffers hold raw bits,
    so that `model.half()` and its kin leave them alone. The attribute `weight` is None: a model's own code would
    take it for unscaled values, or cast its activations to fp8.
    """

    activation: Activation | None = None
    weight = None

    @property
    def weight_scale(self) -> Tensor:
        return self.scale_bits.view(torch.float32)

    def forward(self, input: Tensor) -> Tensor:
        run, bias = directly if callable(self.activation) else repeated, () if self.bias is None else (self.bias,)
        return run(_forward, (self.format, self.activation), input, self.weight_bits, self.scale_bits, *bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self.format}"

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination.pop(f"{prefix}weight_bits").view(self.format)
        destination[f"{prefix}weight_scale"] = destination.pop(f"{prefix}scale_bits").view(torch.float32)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Earlier files hold the buffers as they are, `weight_bits` and `scale_bits`, and do not name the format."""
        saved_as = {f"{prefix}weight_bits": f"{prefix}weight", f"{prefix}scale_bits": f"{prefix}weight_scale"}
        (bits_key, weight_key), (scale_bits_key, scale_key) = saved_as.items()
        if weight_key in state_dict:
            weight = state_dict.pop(weight_key)
            formats, state_dict[bits_key] = [weight.dtype], weight.view(torch.uint8)
        else:
            formats = _formats_that_fit(state_dict[bits_key]) if bits_key in state_dict else []
        if scale_key in state_dict:
            state_dict[scale_bits_key] = state_dict.pop(scale_key).float().view(torch.int32)
        if formats and self.format not in formats:
            errors.append(
                f"{weight_key} was saved in {' or '.join(map(str, formats))}, but this layer holds {self.format}: "
                "load it into a model that was converted as the saved one was"
            )
        elif (bits_key in state_dict) != (scale_bits_key in state_dict):
            errors.append(f"{weight_key} and {scale_key} must be loaded together, but one is missing")
        else:
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
            missing[:] = [saved_as.get(key, key) for key in missing]


def _formats_that_fit(bits: Tensor) -> list[torch.dtype]:
    """Each row was scaled to reach its format's largest code. Empty if the rows do not tell, as when all are zero."""
    if bits.is_meta or not bits.numel():
        return []
    largest = (bits & 0x7F).amax(dim=-1)
    usual = largest[largest > 0].median() if largest.any() else None
    return [dtype for dtype, code in _LARGEST_CODES.items() if code == usual]


def quantization_config(dtype: torch.dtype, ignored: Sequence[str], has_tied_layers: bool) -> dict[str, Any]:
    """As compressed-tensors writes it.

    That reads only e4m3fn, and would tie an embedding to a layer's codes. Any such model gets a type which it refuses.
    """
    kind = str(dtype).removeprefix("torch.") + " with tied layers" * has_tied_layers
    kind = "float" if kind == "float8_e4m3fn" else kind
    eight_bits = {"num_bits": 8, "type": kind, "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": eight_bits | {"strategy": "channel", "dynamic": False},
        "input_activations": eight_bits | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": list(ignored),
    }

"""Reads one matrix of a checkpoint by its `quantization_config`, and refuses whatever it would read wrongly.

Scales of activations are left out: inputs stay in 16 bits, which is at least as exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmery.errors import ConfigError, ShapeError
from gemmery.lowbit import checkpoints
from gemmery.lowbit.packing import FIXED_CODINGS
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import INT4, NVFP4
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.torch.packed import PER_ROW, Packed, of_low_bit
from gemmery.torch.saved_tensors import EIGHT_BITS, NAMES, Saved, format_of, read, read_fp4, read_scaled

Settings = dict[str, Any]
OF_ACTIVATIONS = ["input_scale", "input_global_scale", "input_zero_point", "activation_scale", "k_scale", "v_scale"]
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


def _require(holds: bool, found: str, supported: str) -> None:
    if not holds:
        raise ConfigError(f"{found} is not supported, only {supported}")


def _group_of_4_bits(settings: Settings) -> Any:
    bits = settings.get("bits", settings.get("w_bit", 4))
    _require(bits == 4, f"a width of {bits} bits", "4")
    return settings.get("group_size", settings.get("q_group_size"))


def _gptq(settings: Settings, saved: Saved) -> Packed:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require(layout in ("gptq", "gptq_v2"), f"the checkpoint_format {layout!r}", "'gptq' and 'gptq_v2'")
    group = _group_of_4_bits(settings)
    codes = saved.take("qweight", [torch.int32], (saved.columns // 8, saved.rows))
    indices = saved.take("g_idx") if settings.get("desc_act") else saved.tensors.get("g_idx")
    given = codes, saved.take("qzeros"), saved.take("scales"), indices
    group = None if settings.get("dynamic") else group  # That sets other groups for some layers.
    return of_low_bit(checkpoints.gptq(*given, version=1 + (layout == "gptq_v2"), group=group))


def _awq(settings: Settings, saved: Saved) -> Packed:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require(layout == "gemm", f"AWQ's version {layout!r}", "'gemm'")
    group = _group_of_4_bits(settings)
    codes = saved.take("qweight", [torch.int32], (saved.columns, saved.rows // 8))
    return of_low_bit(checkpoints.awq(codes, saved.take("qzeros"), saved.take("scales"), group=group))


def _fp8(settings: Settings, saved: Saved) -> Packed:
    block = settings.get("weight_block_size")
    _require(block is None or list(block) == _BLOCK, f"a weight_block_size of {block}", str(_BLOCK))
    values = saved.take("weight", EIGHT_BITS[1:], saved[2:])
    name = "weight_scale" if "weight_scale" in saved.tensors else "weight_scale_inv"  # Either one multiplies.
    scale = saved.take(name, shape=block and [ceil_div(extent, SCALE_BLOCK) for extent in values.shape])
    if scale.dtype == torch.float8_e8m0fnu:
        saved.tensors[name] = scale.float()
    return read_scaled(saved, values, name)


def _modelopt(settings: Settings, saved: Saved) -> Packed:
    algorithm = settings.get("quant_algo") or "NVFP4"
    known = ("NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION")
    _require(algorithm in known, f"the quant_algo {algorithm!r}", ", ".join(known))
    if saved.take("weight").dtype != torch.uint8:
        return _fp8({}, saved)
    group = settings.get("group_size") or FIXED_CODINGS[NVFP4].group
    _require(group == FIXED_CODINGS[NVFP4].group, f"a group size of {group}", "16 in NVFP4")
    return read_fp4(saved, NVFP4, "weight", "weight_scale_2")


def _compressed_tensors(settings: Settings, saved: Saved) -> Packed:
    """The tensors show which of the config's schemes is theirs."""
    _require(not settings.get("transform_config"), "a transform_config", "plain weights")
    schemes = [group["weights"] for group in _groups(settings)]
    for bits, kind in map(_type_of, schemes):
        _require(bits in (4, 8) and kind in ("int", "float"), f"a width of {bits} bits, of type {kind},", "4 and 8")
    format = format_of(saved, (4, "int") in map(_type_of, schemes))
    own = (4 if format == INT4 or format in FIXED_CODINGS else 8, "int" if format.startswith("int") else "float")
    schemes = [each for each in schemes if _type_of(each) == own] or schemes
    name = "weight" if "weight" in saved.tensors else "weight_packed"
    if not schemes or _type_of(schemes[0]) != own:
        declared = " or ".join(f"{kind}{bits}" for bits, kind in map(_type_of, schemes)) or "no scheme"
        tensor = saved.tensors[name]
        raise ShapeError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, which does not fit {declared} "
            f"for a weight of {saved[2:]}"
        )
    shape = saved.take("weight_scale").shape
    fitting = [each for each in schemes if _fits(each, saved, shape)]
    if not fitting:
        grains = " or ".join(map(_grain, schemes))
        raise ShapeError(f"weight_scale has shape {tuple(shape)}, which does not fit {grains} in {saved[2:]}")
    group, block = fitting[0].get("group_size"), fitting[0].get("block_structure")
    if format != INT4:
        size = FIXED_CODINGS[format].group if format in FIXED_CODINGS else SCALE_BLOCK
        _require(group in (None, -1, size) and block in (None, _BLOCK, tuple(_BLOCK)), _grain(fitting[0]), f"{size}")
    if not any(each.get("symmetric", True) for each in fitting):
        saved.take("weight_zero_point")
    if all(each.get("actorder") in (True, "group", "dynamic") for each in fitting):
        saved.take("weight_g_idx")
    return read(saved, format, group or -1)


def _groups(settings: Settings) -> list[Settings]:
    return [each for each in (settings.get("config_groups") or {}).values() if each.get("weights")]


def _type_of(scheme: Settings) -> tuple[int, str]:
    """Our own configs may say more after the type."""
    kind = str(scheme.get("type", "int"))
    return scheme.get("num_bits", 8), next((each for each in ("int", "float") if kind.startswith(each)), kind)


def _grain(scheme: Settings) -> str:
    if block := scheme.get("block_structure"):
        return f"a block of {block}"
    group = scheme.get("group_size")
    return f"a group size of {group}" if group else f"one scale for each {scheme.get('strategy') or 'tensor'}"


def _fits(scheme: Settings, saved: Saved, shape: torch.Size) -> bool:
    group = scheme.get("group_size") or (-1 if scheme.get("strategy") == "channel" else None)
    block = scheme.get("block_structure") or (group and (1, saved.columns if group < 0 else group))
    return bool(shape == tuple(map(ceil_div, saved[2:], block)) if block else shape.numel() == 1)


class _Method(NamedTuple):
    read: Callable[[Settings, Saved], Packed]
    names: list[str]
    """Of the tensors that it knows."""


_FP8 = _Method(_fp8, ["weight", "weight_scale", "weight_scale_inv"])
_METHODS = {
    "gptq": _Method(_gptq, ["qweight", "qzeros", "scales", "g_idx"]),
    "awq": _Method(_awq, ["qweight", "qzeros", "scales"]),
    "compressed-tensors": _Method(_compressed_tensors, NAMES),
    "modelopt": _Method(_modelopt, ["weight", "weight_scale", "weight_scale_2"]),
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
}
SIGNS = {name for method in _METHODS.values() for name in method.names} - {"weight"}
"""A layer that has a tensor with such a name is quantised."""


def method_of(settings: Settings) -> str:
    name = settings.get("quant_method")
    return str(getattr(name, "value", name)).lower()


def check_method(settings: Settings) -> None:
    """gpt-oss's stacked MXFP4 tensors need no settings."""
    if settings and method_of(settings) not in (*_METHODS, "mxfp4"):
        known = ", ".join([*_METHODS, "mxfp4"])
        raise ConfigError(f"the quant_method {method_of(settings)!r} is not supported, only {known}")


def read_matrix(settings: Settings, saved: Saved) -> Packed:
    with saved.named():
        check_method(settings)
        if (method := _METHODS.get(method_of(settings))) is None:
            raise ConfigError(f"{next(iter(saved.tensors))} is quantised, but the config does not say how")
        packed = method.read(settings, saved)
        if unknown := sorted(saved.tensors.keys() - {*method.names, *OF_ACTIVATIONS}):
            raise ConfigError(f"{unknown[0]} is not supported in a {method_of(settings)} checkpoint")
        return packed


def quantizes_input(settings: Settings, packed: Packed) -> bool:
    """Only in the scheme that `convert` gives to fp8 layers."""
    storage, schemes = packed.storage, _groups(settings) if method_of(settings) == "compressed-tensors" else []
    inputs = [each.get("input_activations") or {} for each in schemes if _type_of(each["weights"]) == (8, "float")]
    by_token = any(each.get("strategy") == "token" and _type_of(each) == (8, "float") for each in inputs)
    return by_token and storage.format.startswith("float8") and storage.block == PER_ROW

"""Tiny transformers models, and quantised checkpoints of them that are written from each layout's description.

A writer takes (N, K) and gives random tensors in its layout, with the f32 weight that they stand for.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    **dict.fromkeys(("hidden_size", "d_model"), 64),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "d_ff"), 192),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    # Each token takes every expert, so that no rounding can change its choice.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 3),
    **{"num_hidden_layers": 1, "head_dim": 32, "d_kv": 32, "vocab_size": 80, "initializer_range": 0.1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1},
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def tiny(family, dtype=torch.float16, **settings):
    torch.manual_seed(0)
    known = transformers.AutoConfig.for_model(family)
    sizes = {name: size for name, size in SIZES.items() if hasattr(known, name)}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@torch.no_grad()
def logits(model):
    ids = torch.arange(2, 14, device=model.device)[None]
    return model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}).logits.float()


def error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def words(values, bits=4, order=None):
    """Along the last axis, with the first value in the lowest bits."""
    count, packed = 32 // bits, 0
    for place, index in enumerate(order or range(count)):
        packed = packed | values[..., index::count].long() << bits * place
    return packed.to(torch.int32)


def pairs(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def scales_of(*shape, size=0.02, dtype=torch.float16):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def _int4(rows, columns, group, symmetric, shuffled=False):
    indices = torch.arange(columns) // (columns if group == -1 else group)
    if shuffled:  # It is also the seed.
        indices = indices[torch.randperm(columns, generator=torch.Generator().manual_seed(int(shuffled)))]
    codes, shape = torch.randint(16, (rows, columns)), (rows, int(indices.max()) + 1)
    zeros, scales = torch.full(shape, 8) if symmetric else torch.randint(6, 10, shape), scales_of(*shape)
    return codes, zeros, scales, indices.int(), (codes - zeros[:, indices]) * scales.float()[:, indices]


def gptq(rows, columns, group=32, version=1, symmetric=False, shuffled=False):
    codes, zeros, scales, indices, weight = _int4(rows, columns, group, symmetric, shuffled)
    qzeros = words(zeros.T - int(version == 1))
    return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": indices}, weight


def awq(rows, columns):
    codes, zeros, scales, _, weight = _int4(rows, columns, 64, False)
    tensors = {"qweight": words(codes.T, order=AWQ_ORDER), "qzeros": words(zeros.T, order=AWQ_ORDER)}
    return tensors | {"scales": scales.T}, weight


def packed_int4(rows, columns, group=32, symmetric=True, shuffled=False):
    codes, zeros, scales, indices, weight = _int4(rows, columns, group, symmetric, shuffled)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({"weight_g_idx": indices} if shuffled else {}), weight


def _blocks(rows, columns, block, size, dtype=torch.float16):
    down, across = torch.arange(rows) // (block[0] or rows), torch.arange(columns) // (block[1] or columns)
    scales = scales_of(int(down[-1]) + 1, int(across[-1]) + 1, size=size, dtype=dtype)
    return scales, scales.float()[down][:, across]


def packed_int8(rows, columns, block=(1, None)):
    codes, (scales, factors) = torch.randint(256, (rows, columns)), _blocks(rows, columns, block, 0.001)
    tensors = {"weight_packed": words(codes, 8), "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}
    return tensors, (codes - 128) * factors


def fp8(rows, columns, block=(128, 128), name="weight_scale"):
    values = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
    scales, factors = _blocks(rows, columns, block, 0.002, torch.float32)
    return {"weight": values, name: scales.flatten() if block == (None, None) else scales}, values.float() * factors


def mxfp4(rows, columns):
    codes, exponents = torch.randint(16, (rows, columns)), torch.randint(120, 123, (rows, columns // 32))
    weight = E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    return {"weight_packed": pairs(codes), "weight_scale": exponents.to(torch.uint8)}, weight


def nvfp4(rows, columns, modelopt=False):
    codes, divisor = torch.randint(16, (rows, columns)), scales_of(1, size=3000, dtype=torch.float32)
    scales = scales_of(rows, columns // 16, size=100, dtype=torch.float8_e4m3fn)
    weight = (E2M1[codes].double() * scales.double().repeat_interleave(16, 1) * (1 / divisor).double()).float()
    if modelopt:
        more = {"weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(0.5)}
        return {"weight": pairs(codes), "weight_scale": scales, **more}, weight
    return {"weight_packed": pairs(codes), "weight_scale": scales, "weight_global_scale": divisor}, weight


def compressed(format, bits, kind, strategy, symmetric=True, **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": symmetric, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def write(folder, tensors, config, shards=1):
    """In the place of the folder's weights."""
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in {*files.values()}:
        own = {name: each.contiguous().clone() for name, each in tensors.items() if files[name] == file}
        save_file(own, folder / (file if shards > 1 else "model.safetensors"), {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    settings = json.loads((folder / "config.json").read_text())
    settings.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(settings | ({"quantization_config": config} if config else {})))


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def quantized(model, folder, writer):
    """Saves the model, and gives its tensors with each projection replaced: quantised, and as their values."""
    model.save_pretrained(folder)
    tensors, dense = {}, read(folder)
    for name, each in dense.items():
        if re.search(r"(_proj|\.w\d)\.weight$", name):
            own, dense[name] = writer(*each.shape)
            tensors |= {name.removesuffix("weight") + key: value for key, value in own.items()}
        else:
            tensors[name] = each
    return tensors, dense

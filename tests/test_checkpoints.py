"""Loading other tools' checkpoints, and saving for stock transformers."""

import json
import subprocess
import sys
from functools import partial

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import checkpoint_files as files  # noqa: E402
from checkpoint_files import compressed, error, logits, tiny  # noqa: E402

from gemmery.torch import QuantizedLinear, convert, summary  # noqa: E402
from gemmery.transformers import from_pretrained  # noqa: E402

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
INT4 = partial(compressed, "pack", 4, "int")
KINDS = {
    "gptq": (files.gptq, GPTQ),
    "gptq-v2": (partial(files.gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq-act-order": (partial(files.gptq, shuffled=True, symmetric=True), GPTQ | {"desc_act": True}),
    "gptq-many-orders": (lambda *shape: files.gptq(*shape, shuffled=torch.randint(1, 99, ())), GPTQ),
    "gptq-rows": (partial(files.gptq, group=-1), GPTQ | {"group_size": -1}),
    "gptq-partial-group": (partial(files.gptq, group=128), GPTQ | {"group_size": 128}),
    "awq": (files.awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}),
    "int4": (files.packed_int4, INT4("group", group_size=32)),
    "int4-zeros": (partial(files.packed_int4, symmetric=False), INT4("group", False, group_size=32)),
    "int4-act-order": (partial(files.packed_int4, shuffled=True), INT4("group", group_size=32, actorder="group")),
    "int4-rows": (partial(files.packed_int4, group=-1), INT4("channel")),
    "int8": (files.packed_int8, compressed("pack", 8, "int", "channel")),
    "int8-groups": (partial(files.packed_int8, block=(1, 128)), compressed("pack", 8, "int", "group", group_size=128)),
    "fp8": (partial(files.fp8, block=(1, None)), compressed("float", 8, "float", "channel")),
    "fp8-tensor": (partial(files.fp8, block=(None, None)), compressed("float", 8, "float", "tensor")),
    "fp8-blocks": (files.fp8, compressed("float", 8, "float", "block", block_structure=[128, 128])),
    "mxfp4": (files.mxfp4, compressed("mxfp4-pack", 4, "float", "group", group_size=32)),
    "nvfp4": (files.nvfp4, compressed("nvfp4-pack", 4, "float", "tensor_group", group_size=16)),
    "modelopt": (partial(files.nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "deepseek": (partial(files.fp8, name="weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}
F16_ERROR = 0.01
"""Of a tiny model's logits, between two orders of rounding to f16."""


def checkpoint(folder, kind, family="llama", shards=1, **settings):
    """Gives its tensors, and the stock f32 model that has their values."""
    writer, config = KINDS[kind]
    tensors, dense = files.quantized(tiny(family, **settings), folder, writer)
    files.write(folder, dense, None)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    files.write(folder, tensors, config, shards)
    return tensors, stock


def assert_equal_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert (found[name].dtype, found[name].shape) == (each.dtype, each.shape), name
        assert torch.equal(*(x.cpu().flatten().view(torch.uint8) for x in (found[name], each))), name


def assert_has_the_values(model, stock):
    """ModelOpt's factor may move by one bit."""
    for name, expected in stock.named_parameters():
        path, _, last = name.rpartition(".")
        found = getattr(model.get_submodule(path), last).cpu()
        torch.testing.assert_close(found, expected, rtol=2**-22, atol=0, msg=name)


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "llama") for kind in KINDS),
        *((kind, "mixtral") for kind in ("gptq-act-order", "gptq-many-orders", "int4", "modelopt")),
        *((kind, "qwen3_moe") for kind in ("awq", "nvfp4", "deepseek")),
        ("gptq", "qwen2"),
        ("gptq-act-order", "phi3"),
        ("deepseek", "phi3"),
    ],
)
def test_a_checkpoint_loads_exactly_and_is_saved_again(kind, family, device, tmp_path):
    tensors, stock = checkpoint(tmp_path, kind, family, shards=1 + 2 * (family != "llama"))
    model = from_pretrained(tmp_path, device_map=device)
    assert type(model.model.layers[0].self_attn.o_proj) is QuantizedLinear and summary(model).share > 0.99
    assert model.dtype == torch.float16 and not model.training
    assert error(expected := logits(model), logits(stock).to(device)) < F16_ERROR
    model.save_pretrained(tmp_path)
    if KINDS[kind][1]["quant_method"] == "compressed-tensors":
        assert_equal_tensors(files.read(tmp_path), tensors)
    again = from_pretrained(tmp_path, device_map=device)
    assert_equal_tensors(again.state_dict(), model.state_dict())
    assert torch.equal(logits(again), expected)
    assert_has_the_values(model.float(), stock)


def gpt_oss(folder):
    tiny("gpt_oss").save_pretrained(folder)
    tensors, dense = files.read(folder), files.read(folder)
    for name in [name for name in dense if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        own, weight = files.mxfp4(experts * rows, columns)
        dense[name] = weight.view(experts, rows, columns).mT
        tensors[f"{name}_blocks"] = own["weight_packed"].view(experts, rows, -1, 16)
        tensors[f"{name}_scales"] = own["weight_scale"].view(experts, rows, -1)
    files.write(folder, dense, None)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    files.write(folder, tensors, {"quant_method": "mxfp4"}, shards=2)
    return tensors, stock


def test_gpt_oss(device, tmp_path):
    tensors, stock = gpt_oss(tmp_path)
    model = from_pretrained(tmp_path, device_map=device)
    model.model.layers[0].mlp.experts.limit = stock.model.layers[0].mlp.experts.limit = 1.0
    assert error(logits(model), logits(stock).to(device)) < F16_ERROR
    model.save_pretrained(tmp_path / "again")
    saved = files.read(tmp_path / "again")
    assert_equal_tensors(*({name: x for name, x in each.items() if "experts" in name} for each in (saved, tensors)))
    assert_has_the_values(model.float(), stock)


@pytest.mark.parametrize("kind", ["gptq", "modelopt"])
def test_settings_in_a_file_of_their_own(kind, tmp_path):
    tensors, stock = checkpoint(tmp_path, kind)
    files.write(tmp_path, tensors, None)
    with pytest.raises(gm.ConfigError, match=r"layers\.0\..* is quantised, but the config does not say how"):
        from_pretrained(tmp_path)
    file, settings = {
        "gptq": ("quantize_config.json", {"bits": 4, "group_size": 32}),
        "modelopt": ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    }[kind]
    (tmp_path / file).write_text(json.dumps(settings))
    assert_has_the_values(from_pretrained(tmp_path, dtype=torch.float32), stock)


def test_ties_zero_biases_and_another_class(tmp_path):
    tensors, stock = checkpoint(tmp_path, "gptq", tie_word_embeddings=True)
    files.write(tmp_path, tensors | {"model.layers.0.mlp.up_proj.bias": torch.zeros(192)}, GPTQ)
    model = from_pretrained(tmp_path, dtype=torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_has_the_values(model, stock)
    assert_has_the_values(from_pretrained(tmp_path, model_class=transformers.AutoModel).float(), stock.model)


def test_tensors_of_a_layer_that_the_model_lacks_are_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.utils.logging.get_logger(), "propagate", True)
    checkpoint(tmp_path, "gptq", num_hidden_layers=2)
    from_pretrained(tmp_path)
    assert "qweight" not in caplog.text
    from_pretrained(tmp_path, num_hidden_layers=1)
    assert "layers.1.mlp.up_proj.qweight" in caplog.text and "layers.0" not in caplog.text


def test_a_device_map_may_offload(tmp_path):
    pytest.importorskip("accelerate")
    checkpoint(tmp_path, "int4", "mixtral")
    places = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    model = from_pretrained(tmp_path, device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "offloaded")
    assert torch.equal(logits(model), logits(from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": "1GB"})))


def test_no_dense_copy_is_made(tmp_path):
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        floats = 0

        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            found = function(*args, **keywords or {})
            if isinstance(found, torch.Tensor) and found.is_floating_point() and found.is_cpu:
                self.floats = max(self.floats, found.untyped_storage().nbytes() // found.itemsize * bool(found.dim()))
            return found

    tensors, _ = checkpoint(tmp_path, "gptq-act-order", "mixtral", hidden_size=128, intermediate_size=256, head_dim=64)
    with Largest() as largest:
        model = from_pretrained(tmp_path)
    assert 0 < largest.floats <= model.lm_head.weight.numel() < 128 * 128
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert held <= 1.03 * sum(each.nbytes for each in tensors.values())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_unquantised_checkpoint_is_converted(family, device, tmp_path):
    (stock := tiny(family, torch.float32)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device_map=device, attn_implementation="eager")
    assert summary(model).share > 0.99 and not hasattr(model.config, "quantization_config")
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(logits(model).cpu(), logits(stock), rtol=1e-4, atol=1e-4)


UP, EXPERT = "model.layers.0.mlp.up_proj.", "model.layers.0.block_sparse_moe.experts.1.w3."
FAULTS = [
    ("gptq", {}, {"bits": 3}, r"_proj\.weight: a width of 3 bits"),
    ("gptq", {}, {"bits": 8}, r"_proj\.weight: a width of 8 bits"),
    ("gptq", {}, {"group_size": 64}, r"_proj\.(g_idx|scales) has .*groups"),
    ("gptq", {}, {"checkpoint_format": "marlin"}, "_proj.*'marlin' is not supported"),
    ("gptq", {}, {"quant_method": "hqq"}, "_proj.*'hqq' is not supported"),
    ("gptq", {UP + "qzeros": None}, {}, UP + "qzeros is missing"),
    ("gptq", {UP + "qweight": None}, {}, UP + "qweight is missing"),
    ("gptq", {UP + "qweight": lambda x: x[1:]}, {}, UP + r"qweight has shape \(7, 192\)"),
    ("gptq", {UP + "scales": lambda x: x[:, 1:]}, {}, UP + "scales has shape"),
    ("gptq", {UP + "bias": torch.ones(192)}, {}, UP + "bias is not zero"),
    ("gptq", {"model.norm.weight": None}, {}, "model.norm.weight is missing"),
    ("gptq", {"model.norm.weight": lambda x: x[1:]}, {}, r"model.norm.weight has shape \(63,\)"),
    ("gptq-act-order", {UP + "g_idx": None}, {}, UP + "g_idx is missing"),
    ("awq", {}, {"version": "gemv"}, "_proj.*'gemv' is not supported"),
    ("awq", {"model.layers.0.mlp.act_fn.scales": torch.ones(192)}, {}, "act_fn.scales is of a SiLU"),
    ("int4", {}, INT4("group", group_size=64), r"_proj\.weight_scale has shape .* a group size of 64"),
    ("int4", {}, compressed("pack", 2, "int", "channel"), "_proj.*a width of 2 bits"),
    ("int4", {}, {"transform_config": {"config_groups": {}}}, "_proj.*transform_config"),
    ("int4", {UP + "weight_scale": lambda x: x.repeat(1, 2)}, {}, UP + "weight_scale has shape"),
    ("int4", {UP + "weight_shape": lambda x: x + 1}, {}, UP + "weight_shape is"),
    ("int4", {"model.embed_tokens.weight_scale": torch.ones(80, 1)}, {}, "embed_tokens.weight_scale is of a"),
    ("int4-zeros", {UP + "weight_zero_point": None}, {}, UP + "weight_zero_point is missing"),
    ("int8", {UP + "weight_zero_point": torch.ones(48, 1).int()}, {}, UP + "weight_zero_point is not supported"),
    ("nvfp4", {UP + "weight_global_scale": None}, {}, UP + "weight_global_scale is missing"),
    ("modelopt", {UP + "pre_quant_scale": torch.ones(64)}, {}, UP + "pre_quant_scale is not supported"),
    ("deepseek", {UP + "weight_scale_inv": None}, {}, UP + "weight_scale_inv is missing"),
    ("deepseek", {}, {"weight_block_size": [64, 64]}, "_proj.*weight_block_size"),
    ("int4", {EXPERT + "weight_scale": None}, {}, EXPERT + "weight_scale is missing"),
    ("int4", dict.fromkeys(f"{EXPERT}weight_{x}" for x in ("packed", "scale", "shape")), {}, EXPERT[:-1] + " are miss"),
]


@pytest.mark.parametrize(("kind", "changes", "settings", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(kind, changes, settings, message, tmp_path):
    writer, config = KINDS[kind]
    tensors, _ = files.quantized(tiny("mixtral" if "experts" in message else "llama"), tmp_path, writer)
    tensors |= {name: each(tensors[name]) if callable(each) else each for name, each in changes.items()}
    files.write(tmp_path, {name: each for name, each in tensors.items() if each is not None}, config | settings)
    with pytest.raises(gm.GemmError, match=message):
        from_pretrained(tmp_path)


def test_a_group_of_16_is_refused(tmp_path):
    tensors, _ = files.quantized(tiny("llama"), tmp_path, partial(files.gptq, group=16))
    files.write(tmp_path, tensors, GPTQ | {"group_size": 16})
    with pytest.raises(gm.ShapeError, match=r"_proj\.scales has groups of 16"):
        from_pretrained(tmp_path)


def test_only_safetensors_and_no_remote_code(tmp_path):
    (model := tiny("llama")).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        from_pretrained(tmp_path)
    with pytest.raises(gm.ConfigError, match="trust_remote_code"):
        from_pretrained(tmp_path, trust_remote_code=True)


STOCK = """
import sys, torch, transformers
from pathlib import Path
for folder in Path(sys.argv[1]).iterdir():
    try:
        kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
        model, ids = kind.from_pretrained(folder, dtype=torch.bfloat16), torch.arange(2, 14)[None]
        torch.save(model(ids).logits.detach().cpu(), folder / "logits.pt")
    except Exception as error:
        (folder / "error.txt").write_text(repr(error))
assert "gemmery" not in sys.modules
"""
READ = [
    *(("llama", format, ()) for format in ("int8", "int4", "mxfp4", "nvfp4")),
    *(("mixtral", format, ()) for format in ("int8", "int4", "mxfp4", "float8_e4m3fn")),
    ("qwen3_moe", "int4", ("self_attn", "lm_head")),
    ("gpt_oss", "mxfp4", ("self_attn", "lm_head")),
]
REFUSED = [("mixtral", "nvfp4", ()), ("mixtral", "int4", "experts"), ("gpt_oss", "int4", ()), ("t5", "int4", ())]


def test_stock_transformers_reads_what_is_saved_or_refuses_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    expected = []
    for index, (family, format, skip) in enumerate(READ + REFUSED):
        model = convert(tiny(family, torch.bfloat16, tie_word_embeddings=True), quantize_to=format, skip=skip)
        model.save_pretrained(tmp_path / str(index))
        expected.append(logits(convert(model)))
        assert torch.equal(logits(from_pretrained(tmp_path / str(index))), expected[-1])
    for index, kind in enumerate(["gptq", "awq", "modelopt", "deepseek"], len(expected)):
        checkpoint(tmp_path / str(index), kind, intermediate_size=256)
        (model := from_pretrained(tmp_path / str(index), dtype=torch.bfloat16)).save_pretrained(tmp_path / str(index))
        expected.append(logits(model))
    subprocess.run([sys.executable, "-c", STOCK, tmp_path], check=True, capture_output=True, timeout=300)
    for index, each in enumerate(expected):
        refusal = tmp_path / str(index) / "error.txt"
        if 0 <= index - len(READ) < len(REFUSED):
            assert " with " in refusal.read_text(), index
        else:
            assert not refusal.exists(), (index, refusal.read_text())
            # bf16 has three bits fewer than f16.
            assert error(torch.load(refusal.with_name("logits.pt")), each) < 8 * F16_ERROR, index

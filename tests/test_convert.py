"""`convert` on transformers' own models, beside stock."""

import copy
import pickle

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import gemmery.transformers  # noqa: E402
from gemmery.torch import Linear, convert, summary  # noqa: E402

SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "eos_token_id"), 1),
    **{"vocab_size": 64, "pad_token_id": 0, "rotary_dim": 8, "initializer_range": 0.2},
}
DENSE = "llama mistral qwen2 qwen3 gemma gemma2 phi phi3 gpt2 gpt_neox gptj opt olmo2 stablelm starcoder2 cohere"
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "glm4_moe", "granitemoe"]
GATED = "llama mistral qwen2 qwen3 gemma gemma2 phi3 olmo2 stablelm cohere qwen2_moe glm4_moe"
ENCODERS = ["bert", "roberta", "electra"]


def tiny(family, device="cpu", **more):
    torch.manual_seed(0)
    known = transformers.AutoConfig.for_model(family)
    config = transformers.AutoConfig.for_model(
        family, **{name: size for name, size in SIZES.items() if hasattr(known, name)}
    )
    kind = transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM
    model = kind.from_config(config, **more).eval().to(device)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def assert_same_loss_and_gradients(ours, stock):
    ids = torch.randint(2, 64, (2, 12), generator=torch.Generator().manual_seed(0)).to(stock.device)
    losses = [model(ids, labels=ids).loss for model in (ours, stock)]
    torch.testing.assert_close(*losses)
    found, expected = (
        torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad], materialize_grads=True)
        for loss, model in zip(losses, (ours, stock), strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", [*DENSE.split(), *MIXTURES, *ENCODERS])
def test_a_converted_model_has_stocks_loss_and_gradients(family, device):
    stock = tiny(family, device, experts_implementation="eager")
    ours = convert(copy.deepcopy(stock))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert summary(ours).share > 0.97 and summary(stock).share == 0
    assert bool(summary(ours).fused) == (family in GATED.split())
    assert_same_loss_and_gradients(ours, stock)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_training_with_checkpoints_and_adapters(family, device):
    peft = pytest.importorskip("peft")
    models = [convert(tiny(family, device)), tiny(family, device)]
    for model in models:
        model.gradient_checkpointing_enable()
        for module in model.train().modules():
            module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    for _ in range(3):
        assert_same_loss_and_gradients(*models)
    targets = {"llama": ["q_proj", "up_proj"], "gpt2": ["c_fc"], "mixtral": ["q_proj"]}[family]
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=family == "gpt2")
        peft.inject_adapter_in_model(config, model).enable_input_require_grads()
    assert_same_loss_and_gradients(*models)


def test_a_real_chat_model_generates_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    assert torch.equal(convert(model).generate(**prompt, max_new_tokens=20, do_sample=False), expected)
    assert "Paris" in tokenizer.decode(expected[0]) and (summary(model).share, summary(model).fused) == (1, 30)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_implementation(family, device):
    ours, stock = (tiny(family, device, experts_implementation=name) for name in ("gemmery", "eager"))
    assert 0.5 < summary(ours).share < 0.97
    assert_same_loss_and_gradients(ours, stock)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_id_past_the_last_expert_adds_nothing(family):
    experts = convert(tiny(family)).model.layers[0].mlp.experts
    x, weights, ids = torch.randn(3, 32), torch.rand(3, 2), torch.tensor([[0, 4], [3, 4], [4, 4]])
    torch.testing.assert_close(experts(x, ids, weights), experts(x, ids % 4, weights * (ids < 4)))


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_converted_model_is_pickled_compiled_and_generates(family):
    stock, ids = tiny(family), torch.tensor([[5, 9, 7]])
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(stock))))
    assert torch.equal(*(model.generate(ids, max_new_tokens=6, do_sample=False) for model in (ours, stock)))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("skip", [["lm_head", "*.layers.0"], ("lm_head ", "layers.0"), ["lm_*", "model.layers.0.*"]])
def test_skip(skip):
    model = convert(tiny("mixtral"), skip=skip)
    rows = {(row.name.rpartition(".")[2], row.left_because): row.modules for row in summary(model).rows}
    assert [rows[name, why] for name in ("experts", "q_proj") for why in (None, "skipped")] == [1, 1, 1, 1]
    assert type(model.lm_head) is torch.nn.Linear and type(model.model.layers[1].self_attn.q_proj) is Linear
    assert "PyTorch: skipped" in str(summary(model)) and f"{summary(model).share:.1%}" in str(summary(model))


def test_a_pattern_that_matches_nothing_changes_nothing():
    model = tiny("llama")
    with pytest.raises(gm.ConfigError, match=r"'lm_haed' matches no module.*'lm_head'"):
        convert(model, skip="lm_haed")
    assert summary(model).share == 0


def test_a_skipped_layer_is_not_quantised():
    model = convert(tiny("llama"), quantize_to="float8_e4m3fn", skip="lm_head")
    assert model.lm_head.weight.dtype == torch.float32
    assert model.config.quantization_config["ignore"] == ["lm_head"]


def test_a_complex_layer_is_left_alone():
    layer = convert(torch.nn.Linear(4, 4, dtype=torch.complex64))
    assert layer(torch.ones(4, dtype=torch.complex64)).shape == (4,) and "complex" in str(summary(layer))


class Tagged(torch.Tensor):
    pass


def test_what_is_not_a_plain_tensor_gets_pytorchs_own_layer():
    stock, x = torch.nn.Sequential(torch.nn.Linear(8, 4)), torch.randn(5, 8)
    ours = convert(copy.deepcopy(stock))
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    torch.testing.assert_close(ours(jagged).values(), stock(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), stock(x))
    assert type(ours(x.as_subclass(Tagged))) is Tagged
    for name in ("bias", "weight"):
        tagged = copy.deepcopy(ours)
        setattr(tagged[0], name, torch.nn.Parameter(getattr(ours[0], name).detach().as_subclass(Tagged)))
        torch.testing.assert_close(tagged(x).as_subclass(torch.Tensor), stock(x))
    assert ours.to("meta")(x.to("meta")).shape == (5, 4)

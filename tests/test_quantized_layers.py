"""`convert(quantize_to=...)`, against stock modules whose weights are decoded here from the state dict."""

import copy
import io
import pickle
import weakref

import pytest
from harness import wait_for_the_background

import gemmery as gm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from checkpoint_files import E2M1, error, logits, tiny  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmery.torch import Experts, GatedMLP, Linear, QuantizedLinear, convert, summary  # noqa: E402

FP8 = "float8_e4m3fn"
WEIGHT_ONLY = ["int8", "int4", "mxfp4", "nvfp4"]
FORMATS = [*WEIGHT_ONLY, FP8]
ROUNDING = {"int8": 0.01, "int4": 0.12, "mxfp4": 0.13, "nvfp4": 0.11, FP8: 0.03}
"""The relative error of a normally distributed weight."""
F16_ERROR, BF16_ERROR = 0.005, 0.02


def fields(array, bits):
    shifts = range(0, 8 * array.itemsize, bits)
    return torch.stack([array.long() >> shift & 2**bits - 1 for shift in shifts], -1).flatten(-2)


def decoded(state, prefix, format, shape):
    own = {key.removeprefix(prefix): each.cpu() for key, each in state.items() if key.startswith(prefix)}
    scale, (rows, columns) = own["weight_scale"].float(), shape
    if format == FP8:
        values = own["weight"].float()
    elif format in ("int8", "int4"):
        values = fields(own["weight_packed"], int(format[3])) - 2 ** (int(format[3]) - 1)
    else:
        values = E2M1[fields(own["weight_packed"], 4)]
        scale = 2 ** (scale - 127) if format == "mxfp4" else scale / own["weight_global_scale"]
    groups = torch.arange(columns) // {"mxfp4": 32, "nvfp4": 16}.get(format, columns // scale.shape[1])
    zeros = fields(own["weight_zero_point"].T, 4).T[:rows, groups] - 8 if "weight_zero_point" in own else 0
    return (values[:, :columns] - zeros) * scale[:, groups]


@torch.no_grad()
def with_decoded_weights(stock, ours, format):
    """A copy of the stock model in f32."""
    twin, state = copy.deepcopy(stock).float(), ours.state_dict()

    def put(weight, prefix):
        found = decoded(state, prefix.removeprefix("."), format, weight.shape).to(weight.device)
        assert error(found, weight) < ROUNDING[format]
        weight.copy_(found)

    for path, module in twin.named_modules():
        if isinstance(ours.get_submodule(path), QuantizedLinear):
            put(module.weight, f"{path}.")
        elif isinstance(down := getattr(module, "down_proj", None), torch.Tensor):
            first = module.gate_up_proj if getattr(module, "has_gate", True) else module.up_proj
            first, down = (first.mT, down.mT) if getattr(module, "is_transposed", False) else (first, down)
            halves = first.chunk(2, 1) if getattr(module, "is_concatenated", True) else (first[:, ::2], first[:, 1::2])
            stacks = {"gate_proj": halves[0], "up_proj": halves[1], "down_proj": down}
            stacks = stacks if getattr(module, "has_gate", True) else {"up_proj": first, "down_proj": down}
            for name, stack in stacks.items():
                for index, weight in enumerate(stack):
                    put(weight, f"{path}.{index}.{name}.")
    return twin


def module_of(kind, device, dtype=torch.float16):
    """With its arguments after x."""
    like = {"device": device, "dtype": dtype}
    routing = torch.tensor([[0, 2], [2, 1], [1, 7]], device=device), torch.rand(3, 2, **like)
    return {
        "linear": lambda: (nn.Linear(64, 37, **like), ()),
        "activation": lambda: (Linear(64, 48, activation="relu", **like), ()),
        "mlp": lambda: (GatedMLP(64, 96, **like), ()),
        "experts": lambda: (Experts(3, 64, 96, **like), routing),
        "custom experts": lambda: (Experts(3, 64, 40, bias=True, gate=lambda g, u: g * u + g, **like), routing),
    }[kind]()


def pair_of(kind, format, device, dtype=torch.float16):
    stock, more = module_of(kind, device, dtype)
    ours = convert(copy.deepcopy(stock), quantize_to=format)
    x = torch.randn(3, 64, device=device, dtype=dtype)
    return ours, with_decoded_weights(stock, ours, format), [x, *more]


def wide(tensors):
    return [each.detach().float() if each.is_floating_point() else each for each in tensors]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["linear", "activation", "mlp", "experts", "custom experts"])
def test_values_and_gradients(kind, format, device):
    ours, twin, inputs = pair_of(kind, format, device)
    assert summary(ours).share == 1
    if format != FP8 or "experts" in kind:
        with torch.no_grad():
            assert error(ours(*inputs), twin(*wide(inputs))) < F16_ERROR
    found = []
    for module, given in ((ours, inputs), (twin, wide(inputs))):
        wanted = [each.requires_grad_() for each in given if each.is_floating_point()]
        wanted += [module.get_parameter(name) for name, each in ours.named_parameters() if each.requires_grad]
        y = module(*given)
        found.append([y, *torch.autograd.grad(y.square().sum(), wanted)])
    assert max(map(error, *found)) < F16_ERROR


@pytest.mark.parametrize("format", ["int8", "nvfp4", "int4"])
@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
@torch.no_grad()
def test_f32_autocast_and_shortcuts(kind, format, device, monkeypatch):
    ours, twin, inputs = pair_of(kind, format, device, torch.float32)
    with torch.autocast(device, torch.float16):
        assert ours(*inputs).dtype == twin(*inputs).dtype == torch.float16
    ours(*inputs)
    wait_for_the_background()  # Nothing is replayed while a converted model is being rehearsed.
    expected, *_ = (ours(*inputs) for _ in range(3))
    assert expected.dtype == torch.float32 and error(expected, twin(*inputs)) < BF16_ERROR
    other = pair_of(kind, format, device, torch.float32)[0]
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    assert torch.equal(ours(*inputs), expected) and not torch.equal(other(*inputs), expected)


@pytest.mark.parametrize(
    ("kind", "format", "launches"), [("mlp", "int4", 2), ("experts", "int4", 4), ("experts", FP8, 4)]
)
@torch.no_grad()
def test_launches(kind, format, launches, device):
    ours, _, inputs = pair_of(kind, format, device)
    computing = []

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            computing.extend([] if function.is_view else [function.namespace])
            return function(*args, **keywords or {})

    with Watcher():
        ours(*inputs)
    assert computing == ["gemmery"] * launches


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["linear", "experts"])
@torch.no_grad()
def test_casts_copies_and_skeletons_keep_the_weights(kind, format, device):
    ours, _, inputs = pair_of(kind, format, device)
    expected, state = ours(*inputs), copy.deepcopy(ours.state_dict())
    skeleton = convert(module_of(kind, "meta", torch.float32)[0], quantize_to=format)
    assert [(key, x.shape) for key, x in skeleton.state_dict().items()] == [(key, x.shape) for key, x in state.items()]
    other = convert(module_of(kind, device)[0], quantize_to=format)
    places = [each.data_ptr() for each in other.buffers()]
    other.load_state_dict(state)
    assert places == [each.data_ptr() for each in other.buffers()]
    skeleton.load_state_dict(state, assign=True)
    cast = copy.deepcopy(ours).double().type(torch.float32).cpu().to(device, torch.float16)
    for each in (skeleton, other, cast, pickle.loads(pickle.dumps(ours))):
        assert torch.equal(each(*inputs), expected)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_state_dict_that_does_not_fit_is_refused(kind):
    models = {format: convert(module_of(kind, "cpu")[0], quantize_to=format) for format in [*FORMATS, None]}
    for format in FORMATS:
        for saved in models.keys() - {format}:
            with pytest.raises(RuntimeError, match=f"but this layer holds (torch.)?{format}"):
                models[format].load_state_dict(models[saved].state_dict(), strict=False)
        state = models[format].state_dict()
        key = next(key for key in reversed(state) if key.endswith("weight_scale"))
        for changed in ({name: x for name, x in state.items() if name != key}, state | {key: state[key][1:]}):
            with pytest.raises(RuntimeError, match=f"{key} (is missing|has shape)"):
                models[format].load_state_dict(changed, strict=False)
        assert models[format].load_state_dict({}, strict=False).missing_keys == list(state)


def test_a_state_dict_brings_its_own_groups():
    model, skeleton = (convert(tiny("llama"), quantize_to="int4") for _ in range(2))
    model.model.layers[0].mlp.down_proj = convert(nn.Linear(192, 64, False, dtype=torch.float16), quantize_to="int4")
    model.lm_head = convert(nn.Sequential(nn.Linear(64, 80, False), nn.Linear(32, 1)).half(), quantize_to="int4")[0]
    skeleton.load_state_dict(model.state_dict())
    assert torch.equal(logits(skeleton), logits(model))
    groups = skeleton.config.quantization_config["config_groups"].values()
    assert [each["weights"]["group_size"] for each in groups if each["targets"] == ["lm_head"]] == [32]


@pytest.mark.parametrize("format", FORMATS)
def test_memory(format):
    model = nn.Sequential(*(nn.Linear(256, 256, False, dtype=torch.bfloat16) for _ in range(3)))
    dense, alive = [weakref.ref(each) for each in model.parameters()], []
    handle = nn.modules.module.register_module_buffer_registration_hook(
        lambda *_: alive.append(sum(each() is not None for each in dense))
    )
    with handle:
        convert(model, quantize_to=format)
    assert sorted({*alive}) == [0, 1, 2]
    assert sum(each.nbytes for each in model.buffers()) <= 1.03 * sum(x.nbytes for x in model.state_dict().values())


@pytest.mark.parametrize(
    ("family", "format", "fused"),
    [
        *(("llama", format, 1) for format in WEIGHT_ONLY),
        ("phi3", "nvfp4", 1),
        ("phi3", "int8", 1),
        ("gpt_neox", "int4", 0),
        ("t5", "int8", 0),
        ("mamba", "int8", 0),
        ("qwen2_moe", "int4", 1),
        ("qwen3_moe", FP8, 0),
        ("granitemoe", "nvfp4", 0),
        ("gpt_oss", "int4", 0),
        ("nemotron_h", "mxfp4", 0),
    ],
)
def test_transformers_models(family, format, fused, device):
    more = {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 64} if family == "nemotron_h" else {}
    stock = tiny(family, tie_word_embeddings=False, use_cache=False, **more).to(device)
    skip = ["lm_head", *["self_attn"] * (format == FP8)]
    ours = convert(copy.deepcopy(stock), quantize_to=format, skip=skip)
    assert summary(ours).fused == fused
    expected = logits(with_decoded_weights(stock, ours, format))
    assert error(logits(ours), expected) < F16_ERROR
    for module in ours.modules():  # A hook makes each fused module run its parts one by one.
        module.register_forward_hook(lambda *_: None)
    assert error(logits(ours), expected) < F16_ERROR
    with torch.device("meta"):
        skeleton = convert(type(stock)(stock.config), quantize_to=format, skip=skip)
    skeleton.load_state_dict(ours.state_dict(), assign=True)
    assert not any(each.is_meta for each in skeleton.state_dict().values())


@torch.no_grad()
def test_gpt_oss_keeps_its_fused_gate_when_compiled(device):
    experts = convert(tiny("gpt_oss").to(device), quantize_to="mxfp4").model.layers[0].mlp.experts
    inputs = torch.randn(3, 64, device=device).half(), torch.tensor([[0, 2], [2, 1], [1, 0]], device=device)
    inputs = *inputs, torch.rand(3, 2, device=device).half()
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))


@pytest.mark.parametrize(("format", "adapts_first"), [("int4", True), ("int4", False), ("nvfp4", False), (FP8, True)])
def test_lora_trains(format, adapts_first, device):
    peft = pytest.importorskip("peft")
    stock, config = tiny("llama").to(device), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ours = convert(copy.deepcopy(stock), quantize_to=format, skip="lm_head")
    twin = peft.get_peft_model(with_decoded_weights(stock, ours, format), config)
    ours = peft.get_peft_model(stock if adapts_first else ours, config)
    if adapts_first:
        convert(ours, quantize_to=format, skip="lm_head")
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(twin))
    ids, found = torch.arange(2, 14, device=device)[None], []
    for model in (ours, twin):
        model.enable_input_require_grads()
        model(ids, labels=ids).loss.backward()
        found.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert error(*found) < 2 * F16_ERROR  # Both passes round.
    with pytest.raises(gm.ConfigError, match="cannot be changed in place"):
        ours.merge_and_unload()


@pytest.mark.parametrize("format", ["int4", FP8])
def test_the_weight_may_be_read_and_tied_again(format, device):
    layer, twin, (x,) = pair_of("linear", format, device)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == ((37, 64), torch.float16, x.device)
    assert torch.equal(layer.weight, twin.weight.half()) and torch.equal(layer.weight.T[0], twin.weight[:, 0].half())
    for write in (nn.init.zeros_, nn.init.normal_, lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(gm.ConfigError, match="in place"):
            write(layer.weight)
    embedding = nn.Embedding(37, 64, device=device, dtype=torch.float16)
    layer.weight = embedding.weight
    assert 0 < error(layer.weight, embedding.weight) < ROUNDING[format] and "weight" not in dict(
        layer.named_parameters()
    )
    embedding.weight = layer.weight
    torch.save(embedding, io.BytesIO())
    assert torch.equal(embedding.float()(torch.arange(37, device=device)), layer.weight.float())
    model = convert(tiny("t5").to(device), quantize_to=format)
    expected = logits(model)
    model.tie_weights()
    model.init_weights()
    assert torch.equal(logits(model), expected)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_what_is_not_a_plain_tensor(kind):
    ours, twin, (x,) = pair_of(kind, "int4", "cpu", torch.float32)
    if kind == "mlp":
        stock = tiny("llama", torch.float32).model.layers[0].mlp
        twin = with_decoded_weights(stock, ours := convert(copy.deepcopy(stock), quantize_to="int4"), "int4")
    found = ours(x.as_subclass(Tagged))
    assert type(found) is Tagged
    jagged = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    for each in (found.as_subclass(torch.Tensor), ours(jagged).values(), torch.fx.symbolic_trace(ours)(x)):
        torch.testing.assert_close(each, twin(x))
    assert ours.to("meta")(x.to("meta")).shape == found.shape


@pytest.mark.parametrize(
    ("kind", "format"), [("linear", "nvfp4"), ("mlp", "int8"), ("mlp", "int4"), ("experts", "int4")]
)
def test_transforms_and_compilers(kind, format, device):
    ours, twin, inputs = pair_of(kind, format, device)
    found = []
    for module, (x, *more) in ((ours, inputs), (twin, wide(inputs))):

        def run(x, module=module, more=more):
            return module(x, *more)

        (first,) = torch.autograd.grad(run(own := x.clone().requires_grad_()).square().sum(), own, create_graph=True)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            run(x)
        found.append(
            [
                torch.func.vmap(run)(torch.stack([x, -x])),
                torch.func.grad(lambda x: run(x).sum())(x),
                torch.func.jvp(run, (x,), (x,))[1],
                torch.autograd.grad(first.square().sum(), own)[0],
                torch.tensor(counter.get_total_flops()),
            ]
        )
    assert max(map(error, *found)) < F16_ERROR
    with torch.no_grad():
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), ours(*inputs))

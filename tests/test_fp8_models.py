"""fp8 in whole models: what `train_in` takes, how quantised layers treat their inputs, and who shares a copy."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from harness import wait_for_the_background

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from fp8_reference import rounded  # noqa: E402
from test_convert import tiny  # noqa: E402
from test_fp8_training import FP8, ONE_PRODUCT, SEVERAL, assert_equal, error  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from gemmery.torch import GatedMLP, convert, summary  # noqa: E402

MANY = 129
HOW = [{"quantize_to": FP8}, {"train_in": FP8}]


class Results(TorchDispatchMode):
    """Notes the first result of each of gemmery's calls."""

    def __init__(self):
        super().__init__()
        self.types, self.copies = [], []

    def __torch_dispatch__(self, function, types, args=(), keywords=None):
        found = function(*args, **keywords or {})
        if function.namespace == "gemmery":
            self.types.append(found[0].dtype)
            self.copies += [weakref.ref(found[0].untyped_storage())] * (found[0].dtype == torch.float8_e4m3fn)
        return found


def loss_and_gradient(model):
    ids = torch.randint(2, 64, (2, 80), generator=torch.Generator().manual_seed(0)).to(model.device)
    loss = model.train()(ids, labels=ids).loss
    loss.backward()
    gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return loss.detach(), gradient


def left_out(model):
    names = (name for name, each in model.named_modules() if isinstance(each, nn.Linear))
    return {name.rpartition(".")[2] for name in names if "train_in" not in repr(model.get_submodule(name))}


@pytest.mark.parametrize(
    ("family", "left"),
    [
        *((each, {"lm_head"}) for each in ("llama", "phi3", "gpt2", "qwen3_moe", "gpt_oss")),
        ("qwen2_moe", {"lm_head", "shared_expert_gate"}),
        ("bert", {"decoder"}),
    ],
)
def test_a_model_trains_in_fp8(family, left, device):
    stock = tiny(family, device).apply(lambda each: [nn.init.normal_(x, std=0.05) for x in each.parameters(False)])
    for each in stock.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0
    ours = convert(copy.deepcopy(stock), train_in=FP8)
    assert left_out(ours) == left and summary(ours).share == summary(convert(copy.deepcopy(stock))).share
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    (loss, gradient), expected = loss_and_gradient(ours), loss_and_gradient(stock)
    assert error(loss, expected[0]) < 1e-3 and 1e-4 < error(gradient, expected[1]) < 0.1
    ours = pickle.loads(pickle.dumps(ours))
    ours.gradient_checkpointing_enable()
    torch.testing.assert_close(loss_and_gradient(ours), (loss, gradient))


def test_with_the_fused_loss_in_either_order(device):
    expected = loss_and_gradient(convert(tiny("llama", device), train_in=FP8))
    models = [
        convert(tiny("llama", device), train_in=FP8, fuse_loss=True),
        convert(convert(tiny("llama", device), fuse_loss=True), train_in=FP8),
    ]
    for model in models:
        assert max(map(error, loss_and_gradient(model), expected)) < SEVERAL
    ids = torch.ones(1, 4, dtype=torch.long, device=device)
    assert all(model(ids, labels=ids).logits is None and summary(model).fused == 2 for model in models)


def test_routers_heads_and_adapters_keep_their_types():
    block = nn.ModuleDict({"experts": nn.ModuleList([GatedMLP(8, 8) for _ in range(3)]), "choose": nn.Linear(8, 3)})
    others = {name: nn.Linear(8, 8) for name in ("gate", "router", "head", "skipped")}
    model = convert(nn.ModuleDict({"block": block, **others}), train_in=FP8, skip="skipped")
    assert left_out(model) == {"choose", "router", "head", "skipped"}
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected = loss_and_gradient(adapted)[1]
    assert left_out(convert(adapted, train_in=FP8)) == {"lm_head", "default"}
    assert torch.cosine_similarity(loss_and_gradient(adapted)[1], expected, dim=0) > 0.8


@pytest.mark.parametrize("tokens", [1, MANY - 1, MANY])
@torch.no_grad()
def test_a_quantised_layer_rounds_only_many_tokens(tokens, device):
    like, is_many = {"device": device, "dtype": torch.bfloat16}, tokens == MANY
    mlp, x = convert(GatedMLP(144, 300, **like), quantize_to=FP8), torch.randn(1, tokens, 144, **like)
    states = [layer.state_dict() for layer in mlp.children()]
    gate, up, down = (each["weight"].double() * each["weight_scale"] for each in states)
    rows = rounded(x[0], columns=144) if is_many else x[0].double()
    hidden = nn.functional.silu(rows @ gate.T) * (rows @ up.T)
    with Results() as seen:
        assert error(mlp.up_proj(x)[0], rows @ up.T) < ONE_PRODUCT
        assert error(mlp(x)[0], (rounded(hidden) if is_many else hidden) @ down.T) < SEVERAL
    fp8, bf16 = torch.float8_e4m3fn, torch.bfloat16
    assert seen.types == ([fp8, bf16, fp8, fp8, bf16] if is_many else [bf16] * 3)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.act = nn.Linear(32, 16), nn.Linear(32, 16), nn.Linear(32, 8), nn.ReLU(True)

    def forward(self, x, other=None):
        q = self.q(x).view(x.shape[0], -1)
        if other is not None:
            self.act(other)
        return q, self.k(x), self.v(x)


class Writes(Projections):
    def forward(self, x):
        return self.q(x), x.data.mul_(2).sum(), self.k(x)


class Activates(Projections):
    def forward(self, x):
        return self.q(x), self.act(x).sum(), self.k(x)


class WritesAnAlias(Projections):
    def forward(self, x):
        return self.q(x), self.alias.mul_(2).sum(), self.k(x)


def projections(kind, how, device):
    """Converted whole, and layer by layer, which leaves nothing to share."""
    whole = kind().to(device)
    apart = copy.deepcopy(whole)
    for layer in apart.children():
        convert(layer, **how)
    return convert(whole, **how), apart, torch.randn(MANY, 32, device=device)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", HOW, ids=str)
def test_layers_quantise_a_shared_input_once(how, mode, device):
    whole, apart, x = projections(Projections, how, device)
    with mode():
        x = x.clone()
        for _ in range(4):
            x.data.normal_()
            assert_equal(whole(x), apart(x=x))
        counts = []
        for module in (whole, apart):
            with Results() as seen:
                module(x=x)
            counts.append(len(seen.copies))
            assert not any(each() for each in seen.copies)
    assert counts[1] - counts[0] == 2
    x, found = x.clone().requires_grad_(), []
    for module in (whole, apart):
        learning = [each for each in (x, *module.parameters()) if each.requires_grad]
        found.append(torch.autograd.grad(sum(y.square().sum() for y in module(x)), learning))
    assert_equal(*found)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [Writes, Activates, WritesAnAlias, "argument", "hook"])
@pytest.mark.parametrize("how", HOW, ids=str)
def test_a_copy_is_never_stale(how, change, mode, device):
    *modules, given = projections(Projections if isinstance(change, str) else change, how, device)
    found = []
    for module in modules:
        if change == "hook":
            module.k.register_forward_pre_hook(lambda _, args: args[0].data.mul_(2))
        with mode():
            module.alias = x = given.clone()
            found.append(module(x, x.data) if change == "argument" else module(x))
    assert_equal(*found)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "bert"])
@torch.no_grad()
def test_attention_shares_its_input(family):
    model = convert(tiny(family), quantize_to=FP8)
    attention = model.bert.encoder.layer[0].attention.self if family == "bert" else model.model.layers[0].self_attn
    marks, seen = [], Results()
    attention.register_forward_hook(lambda *_: marks.append(len(seen.copies)))
    with seen:
        model(torch.ones(1, MANY, dtype=torch.long))
    assert marks == [1 if family == "bert" else 2]  # The second is for the output projection.


@pytest.mark.parametrize("how", HOW, ids=str)
def test_layers_that_share_compile_as_one_graph(how, device):
    whole, apart, x = projections(Projections, how, device)
    assert_equal(torch.compile(whole, fullgraph=True, backend="eager")(x), apart(x))


@pytest.mark.parametrize("how", HOW, ids=str)
def test_layers_that_share_are_replayed(how, device, monkeypatch):
    whole, _, x = projections(Projections, how, device)
    whole(x)
    wait_for_the_background()
    expected, *_ = (whole(x) for _ in range(4))
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    assert_equal(whole(x), expected)


def test_threads_keep_their_own_copies(device):
    whole, apart, x = projections(Projections, HOW[0], device)
    inputs = [x * factor for factor in range(1, 25)]
    with ThreadPoolExecutor(3) as threads:
        for found, given in zip(threads.map(whole, inputs), inputs, strict=True):
            assert_equal(found, apart(given))


@pytest.mark.gpu
@pytest.mark.parametrize("how", HOW, ids=str)
@torch.no_grad()
def test_a_graph_follows_its_input_and_its_weights(how):
    (whole, apart, x), graph = projections(Projections, how, "cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        whole(x)
    with torch.cuda.graph(graph):
        found = whole(x)
    for each in (x, *whole.parameters(), *apart.parameters()):
        each.neg_()
    graph.replay()
    assert_equal(found, apart(x))

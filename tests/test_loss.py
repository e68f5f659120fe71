"""`linear_cross_entropy` and `convert(fuse_loss=True)`, against PyTorch's own loss."""

import copy
import pickle
from contextlib import nullcontext

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmery.torch import convert, linear_cross_entropy, loss_passes  # noqa: E402
from gemmery.torch.loss import scaled_cross_entropy  # noqa: E402


@pytest.fixture
def chunked(monkeypatch):
    """A few tokens at a time."""
    monkeypatch.setattr(loss_passes, "BUDGET", 40_000)


def arrays(device, dtype, tokens=(3, 50), width=24, classes=203, scale=1.0):
    shapes = (*tokens, width), (classes, width), (classes,)
    x, weight, bias = ((scale * torch.randn(shape, device=device)).to(dtype).requires_grad_() for shape in shapes)
    target = torch.randint(classes, tokens, device=device)
    target.view(-1)[::5] = -100
    return x, weight, target, bias


def stock(x, weight, target, bias=None, softcap=None, **options):
    logits = functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    loss = functional.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def errors(function, given, factor=0.7, **options):
    """Of the loss and of each gradient, as shares of their norms."""
    ours, theirs = function(*given, **options), stock(*given, **options)
    inputs, upstream = [each for each in given if each.requires_grad], factor * torch.rand_like(theirs)
    found, expected = ([each, *torch.autograd.grad(each, inputs, upstream.to(each.dtype))] for each in (ours, theirs))
    return [((a.double() - b.double()).norm() / b.double().norm()).item() for a, b in zip(found, expected, strict=True)]


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "softcap": 5.0}, {"reduction": "sum"}, {"reduction": "none"}], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 2e-6), ("bfloat16", 8e-3)])
def test_the_loss_and_its_gradients(device, chunked, dtype, tolerance, options):
    given = arrays(device, getattr(torch, dtype))
    assert max(errors(linear_cross_entropy, given, **options)) < tolerance
    with torch.no_grad():
        found, expected = (each(*given, **options).double() for each in (linear_cross_entropy, stock))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_on_the_emulator():
    given = arrays("cpu", torch.bfloat16)
    with gm.device("emulator"):
        assert max(errors(linear_cross_entropy, given, label_smoothing=0.1)) < 8e-3


def test_gradcheck_to_the_second_order(device):
    x, weight, target, bias = arrays(device, torch.float64, (6,), 4, 5)

    def loss(x, weight, bias):
        return linear_cross_entropy(x, weight, target, bias, softcap=3.0)

    assert torch.autograd.gradcheck(loss, (x, weight, bias))
    assert torch.autograd.gradgradcheck(loss, (x, weight, bias))
    torch.testing.assert_close(torch.func.grad(loss)(x, weight, bias), torch.autograd.grad(loss(x, weight, bias), x)[0])


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_the_products_that_it_takes(reduction, products):
    x, weight, target, _ = arrays("cpu", torch.float32)
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(x, weight, target, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == products * 2 * target.numel() * weight.numel()


def test_many_chunks_round_the_weights_gradient_no_more_than_one(device, monkeypatch):
    given = arrays(device, torch.bfloat16, (4000,), 8, 64)[:3]
    whole = errors(linear_cross_entropy, given)[2]
    monkeypatch.setattr(loss_passes, "BUDGET", 6000)
    assert errors(linear_cross_entropy, given)[2] < 1.2 * whole


def test_large_logits_stay_accurate(device):
    assert max(errors(linear_cross_entropy, arrays(device, torch.bfloat16, scale=4.0))) < 0.02


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device of the tensors. Those on the host may run on the emulator."""
    torch.manual_seed(0)
    with gm.device("emulator") if request.param == "emulator" else nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def in_bf16(x, weight, target, bias=None, **options):
    """As language models compute it."""
    return functional.cross_entropy(functional.linear(x, weight, bias).float(), target, **options)


@pytest.mark.parametrize(
    ("scale", "lead", "loss"), [(0.2, 0, 6), (0.2, 18, 1e-4), (0.6, 0, 10), (1.1, 0, 30), (2, 0, 100), (10, 0, 2500)]
)
def test_exponentials_are_as_accurate_as_pytorch_at_any_loss(place, scale, lead, loss):
    """`lead` is how far the target's logit stands out."""
    x, weight, target, _ = arrays(place, torch.bfloat16, (300,), 72, 523, scale)
    if lead:
        weight.data = functional.normalize(weight.data)
        x.data += lead * weight.data[target.clamp(min=0)]

    def results(function, *inputs):
        found = function(*inputs, target)
        return found, *torch.autograd.grad(found, inputs)

    exact = results(stock, x.double(), weight.double())
    assert loss / 3 < exact[0] < 3 * loss
    ours, theirs = (
        [((a - b).norm() / b.norm()).item() for a, b in zip(results(each, x, weight), exact, strict=True)]
        for each in (linear_cross_entropy, in_bf16)
    )
    assert ours[1] < theirs[1] and ours[2] < theirs[2], (ours, theirs)
    # A mean's errors may cancel by chance, so it has a bound of its own. A tiny loss comes from a sum in f32 near 1.
    assert ours[0] < 1e-4 + 4 * torch.finfo(torch.float32).eps / loss


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_exponentials_in_chunks_with_a_scale_a_fixed_bias_and_any_strides(place, chunked, reduction, frozen):
    x, weight, target, bias = arrays(place, torch.bfloat16, (150,))
    x, weight, bias = (
        x.detach().T.contiguous().T.requires_grad_(frozen != 0),
        weight.requires_grad_(frozen != 1),
        bias.detach(),
    )

    def halved(x, weight, target, bias, reduction):
        return scaled_cross_entropy(x, weight * 2, target, bias * 2, -100, reduction, 0.0, (0.5, 0.0))

    assert max(errors(halved, (x, weight, target, bias), factor=2.0**16, reduction=reduction)) < 8e-3


@pytest.mark.parametrize("masked", [-1e4, -1e9, -torch.inf])
def test_exponentials_with_classes_that_a_bias_masks(place, masked):
    """One of them is even a target, whose loss is then huge or infinite while its gradient is ordinary."""
    x, weight, target, bias = arrays(place, torch.bfloat16, (40,), scale=0.5)
    bias = bias.detach().index_fill(0, torch.arange(9, device=place), masked)
    target[1] = 3
    given = x, weight, target, bias
    torch.testing.assert_close(linear_cross_entropy(*given).double(), stock(*given), rtol=1e-4, atol=0)
    assert max(errors(linear_cross_entropy, given)[1:]) < 8e-3


@pytest.mark.parametrize("value", [1e3, 1e30, torch.inf, torch.nan])
def test_an_ignored_token_adds_exact_zeros_and_one_that_counts_spreads_nan(place, value):
    x, weight, target, _ = arrays(place, torch.bfloat16, (40,))

    def results():
        loss = linear_cross_entropy(x, weight, target)
        return loss, *torch.autograd.grad(loss, (x, weight))

    clean = results()
    x.data[5] *= value
    assert all(map(torch.equal, results(), clean)) and not clean[1][5].any()
    x.data[6] *= value
    loss, of_x, of_weight = results()
    assert torch.equal(of_x[7:], clean[1][7:])
    assert all((each.isfinite() == (value == 1e3)).all() for each in (loss, of_x[6], of_weight))


@pytest.mark.parametrize("autocast", [False, True])
def test_exponentials_compile_to_the_same_bits(device, chunked, autocast):
    x, weight, target, _ = arrays(device, torch.float32 if autocast else torch.bfloat16)
    found = []
    for function in (linear_cross_entropy, torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = function(x, weight, target)
        found.append((loss, *torch.autograd.grad(loss, (x, weight))))
    assert all(map(torch.equal, *found))


@pytest.mark.gpu
def test_a_graph_follows_logits_that_grow_huge():
    x, weight, target, _ = arrays("cuda", torch.bfloat16, (300,), 64, 20_003, scale=0.2)

    def results():
        loss = linear_cross_entropy(x, weight, target)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results()
    with torch.cuda.graph(graph, stream=stream):
        captured = results()
    x.data *= 500
    graph.replay()
    assert all(map(torch.equal, captured, results())) and 100 < captured[0] < torch.inf


def test_a_row_longer_than_a_block_is_rewritten_whole(place):
    given = arrays(place, torch.bfloat16, (6,), 16, 9003, scale=2.0)[:3]
    assert stock(*given) > 35 and max(errors(linear_cross_entropy, given)) < 0.02


def test_a_scaled_f16_loss_keeps_its_small_gradients(device):
    given = arrays(device, torch.float16, (2000,), 16, 3000, scale=0.1)
    assert max(errors(linear_cross_entropy, given, factor=2.0**16)) < 2e-3


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [0, 1])
def test_autocast_with_a_frozen_part(device, chunked, compiled, frozen):
    given = arrays(device, torch.float32)
    given[frozen].requires_grad_(False)
    function = (
        torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager") if compiled else linear_cross_entropy
    )
    assert 1e-4 < max(errors(torch.autocast(device, torch.bfloat16)(function), given)) < 0.02
    assert max(errors(function, given, reduction="none")) < 2e-6


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_with_no_target_to_count_it_does_as_pytorch(device, reduction, tokens, dtype):
    x, weight, target, _ = arrays(device, getattr(torch, dtype), (tokens,))
    losses = [
        each(x, weight, torch.full_like(target, -100), reduction=reduction) for each in (linear_cross_entropy, stock)
    ]
    torch.testing.assert_close(*losses, equal_nan=True, check_dtype=False)
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(each, (x, weight), retain_graph=True) for each in losses))


@pytest.mark.parametrize("stray", [-1, 203, 2**40])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_target_out_of_range(device, stray, dtype):
    x, weight, target, _ = arrays(device, getattr(torch, dtype))
    target[1, 1] = stray
    with pytest.raises(gm.ShapeError, match="classes are 0 to 202") if device == "cpu" else nullcontext():
        loss = linear_cross_entropy(x, weight, target)
        assert loss.isnan() and torch.autograd.grad(loss, weight)[0].isnan().all()


def test_bad_arguments_are_refused():
    x, weight, target, bias = arrays("cpu", torch.float32)
    for error, given, options in (
        (gm.ShapeError, (x, weight.T, target), {}),
        (gm.ShapeError, (x, weight, target[0]), {}),
        (gm.ShapeError, (x, weight, target, bias[1:]), {}),
        (gm.DTypeError, (x, weight, target.float()), {}),
        (gm.DTypeError, (x.half(), weight, target), {}),
        (gm.ConfigError, (x, weight, target), {"reduction": "average"}),
        (gm.ConfigError, (x, weight, target), {"label_smoothing": 2}),
        (gm.ConfigError, (x, weight, target), {"softcap": 0}),
    ):
        with pytest.raises(error):
            linear_cross_entropy(*given, **options)


@pytest.mark.gpu
def test_it_stays_within_a_gibibyte_never_syncs_and_gives_equal_bits():
    x, weight, target, _ = arrays("cuda", torch.bfloat16, (9000,), 256, 150_000, scale=0.2)
    first = torch.autograd.grad(linear_cross_entropy(x, weight, target), (x, weight))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = torch.autograd.grad(linear_cross_entropy(x, weight, target), (x, weight))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + weight.nbytes + 2**30
    assert all(map(torch.equal, first, second))


def twins(family, device, **config):
    pytest.importorskip("transformers", minversion="5")
    from test_convert import tiny

    plain = tiny(family, device, **({"experts_implementation": "eager"} if family == "mixtral" else {})).train()
    plain.config.update(config)
    for module in plain.modules():
        module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    return convert(copy.deepcopy(plain), fuse_loss=True), plain


def assert_same_step(ours, plain, device, **keywords):
    ids = torch.randint(2, 64, (2, 12), device=device)
    outputs = [model(ids, labels=ids.where(ids % 5 > 0, -100), **keywords) for model in (ours, plain)]
    torch.testing.assert_close(*(each.loss for each in outputs))
    found, expected = (
        torch.autograd.grad(each.loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)
        for each, model in zip(outputs, (ours, plain), strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    return outputs[0]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "cohere", "granitemoe", "mixtral", "phi", "bert"])
def test_a_model_keeps_its_own_loss(device, family):
    extra = {"gemma2": {"final_logit_softcapping": 2.0}, "granitemoe": {"logits_scaling": 3.0}}.get(family, {})
    ours, plain = twins(family, device, **extra)
    keywords = {"output_router_logits": True} if family == "mixtral" else {}
    assert assert_same_step(ours, plain, device, **keywords).logits is None
    if family != "bert":
        assert_same_step(ours, plain, device, num_items_in_batch=torch.tensor(57, device=device))
    ids = torch.randint(2, 64, (2, 12), device=device)
    torch.testing.assert_close(ours(ids).logits, plain(ids).logits)
    torch.testing.assert_close(ours.eval()(ids, labels=ids).logits, plain.eval()(ids, labels=ids).logits)


def test_a_fused_model_compiles_pickles_and_takes_adapters(device):
    ours, plain = twins("llama", device)
    assert list(ours.state_dict()) == list(plain.state_dict()) and type(ours).__name__ == type(plain).__name__
    assert assert_same_step(pickle.loads(pickle.dumps(convert(ours, fuse_loss=True))), plain, device).logits is None
    assert assert_same_step(torch.compile(ours, backend="aot_eager"), plain, device).logits is None
    peft = pytest.importorskip("peft")
    adapted = []
    for model in (ours, plain):
        torch.manual_seed(1)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)))
    assert assert_same_step(*adapted, device).logits is None


def test_a_loss_of_another_form_and_a_hooked_head_get_real_logits(device):
    def own_loss(logits, labels, **_):
        logits[..., :3] = -9.0
        return functional.cross_entropy(logits.view(-1, 64), labels.view(-1)) + (logits.logsumexp(-1) ** 2).mean()

    ours, plain = twins("llama", device)
    for model in (ours, plain):
        model.loss_function = own_loss
    assert_same_step(ours, plain, device)
    for model in (ours, plain):
        model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    assert assert_same_step(ours, plain, device).logits is not None


def test_a_model_with_no_head_to_fuse_is_refused_and_left():
    plain = twins("llama", "cpu")[1]
    for model, options in ((plain.model, {}), (plain, {"skip": "lm_head"}), (plain, {"quantize_to": "e4m3"})):
        with pytest.raises(gm.ConfigError, match="linear_cross_entropy"):
            convert(model, fuse_loss=True, **options)
    assert type(plain.model.layers[0].mlp.up_proj) is torch.nn.Linear

"""Quantised Bs in every product, and under each framework's compilers and gradients. All the data is exact."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from harness import Keeping, assert_exact, guarded, holding, integers, job_of, map_arrays, numpy_type, wide
from test_new_sizes import described

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.interop.numpy import ARRAYS
from gemmery.lowbit import array_ops
from gemmery.lowbit.packing import pack
from gemmery.problem.dtypes import BF16
from gemmery.runtime.hosts import running_on
from gemmery.runtime.memo import Memo
from gemmery.runtime.pipeline import look_up, prepare

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LOW_BIT = ("int4", "act-order", "mxfp4", "nvfp4", "nvfp4 by row")
EIGHT_BIT = ("int8", "int8 by number", "int8 by row", "int8 by group", "e4m3 by row", "e4m3 by block")


def weight_of(rng, kind, *shape):
    """A weight of (..., N, K), and its values."""
    *batch, n, k = shape

    def powers(*shape):
        return 2.0 ** rng.integers(-1, 2, shape)

    if kind in EIGHT_BIT:
        name, _, grain = kind.partition(" by ")
        values = rng.integers(-7, 8, shape).astype(numpy_type(name))
        if grain in ("", "number"):
            return (gm.Scaled(values, 0.5), wide(values) / 2) if grain else (values, wide(values))
        down, across = {"row": (1, k), "group": (1, 128), "block": (128, 128)}[grain]
        scale = powers(*batch, -(-n // down), -(-k // across)).astype(np.float32)
        return gm.Scaled(values, scale), wide(values) * scale.repeat(down, -2).repeat(across, -1)[..., :n, :k]
    format, group = ("nvfp4", 16) if "nvfp4" in kind else ("mxfp4" if kind == "mxfp4" else "int4", 32)
    codes, scales = rng.integers(0, 16, shape, np.uint8), powers(*batch, n, -(-k // group))
    zeros = rng.integers(0, 16, scales.shape, np.uint8) if format == "int4" else None
    dense = E2M1[codes] if zeros is None else wide(codes) - zeros.repeat(group, -1)[..., :k]
    dense, scale, order = dense * scales.repeat(group, -1)[..., :k], None, None
    if format == "nvfp4":
        scale = powers(*batch, n if "row" in kind else 1, 1).astype(np.float32)
        dense = dense * scale
    if kind == "act-order":
        order = rng.permuted(np.tile(np.arange(k, dtype=np.int32), (*batch, 1)), axis=-1)
        np.put_along_axis(dense, order[..., None, :], dense.copy(), -1)
    stored = (np.log2(scales) + 127).astype(np.uint8) if format == "mxfp4" else scales
    stored = stored.astype({"int4": np.float16, "mxfp4": np.uint8, "nvfp4": numpy_type("e4m3")}[format])
    return pack(codes, stored, zeros, format, group, scale=scale, order=order), dense


def by_groups(x, dense, ends):
    """Of NumPy's arrays or PyTorch's."""
    owners = np.searchsorted(ends, np.arange(len(x)), side="right")
    masks = [(owners == e)[:, None] for e in range(len(ends))]
    masks = masks if isinstance(x, np.ndarray) else [x.new_tensor(each) for each in masks]
    return sum(mask * (x @ each.mT) for mask, each in zip(masks, dense, strict=True))


@pytest.mark.parametrize("kind", LOW_BIT + EIGHT_BIT)
@pytest.mark.parametrize(("a", "batch"), [((5,), ()), ((), ()), ((2, 3), ()), ((5,), (2,)), ((2, 1, 3), (2,))], ids=str)
def test_matmul(backend, rng, kind, a, batch):
    (weight, dense), x = weight_of(rng, kind, *batch, 37, 150), integers(rng, (*a, 150), "bf16" if batch else "f16")
    y = backend.matmul(x, weight.mT)
    assert y.dtype == x.dtype
    assert_exact(y, wide(x) @ dense.mT)


@pytest.mark.parametrize("kind", LOW_BIT[:-1])
def test_the_sum_over_a_weights_rows(backend, rng, kind, monkeypatch):
    monkeypatch.setattr(array_ops.ArrayOps, "slab", 1)
    (weight, dense), dy = weight_of(rng, kind, 2, 150, 70), integers(rng, (5, 150), "f16")
    assert_exact(backend.matmul(dy, weight), wide(dy) @ dense)
    assert_exact(backend.matmul(dy[:, :70], weight.mT), wide(dy[:, :70]) @ dense.mT)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_weights_are_rounded_once_to_the_type_of_a(backend, rng, dtype):
    weight = gm.quantize(rng.standard_normal((20, 64)).astype(numpy_type(dtype)), "int4")
    found = backend.matmul(holding(np.eye(64), dtype), weight.T, out_dtype="float32")
    assert_exact(found, wide(gm.dequantize(weight.T, dtype)))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0), (1, 1, 1)])
def test_empty_and_tiny_products(backend, rng, m, n, k):
    (weight, dense), x = weight_of(rng, "act-order", n, k), integers(rng, (m, k), "f16")
    assert_exact(backend.matmul(x, weight.T, epilogue=lambda s: s + 1), wide(x) @ dense.T + 1)


def test_alpha_of_zero_reads_no_weight(backend, rng):
    weight, c = gm.quantize(np.full((20, 64), np.nan, np.float16), "nvfp4"), integers(rng, (3, 20), "f16")
    assert_exact(backend.matmul(guarded((3, 64), "f16"), weight.T, alpha=0.0, c=c), wide(c))


@pytest.mark.parametrize("kind", [*LOW_BIT, "int8 by row"])
def test_tuples_epilogues_and_reductions(backend, rng, kind):
    (gate, g), (up, u) = (weight_of(rng, kind, 37, 70) for _ in range(2))
    x, bias = integers(rng, (9, 70), "bf16"), integers(rng, (37,), "f32")
    y, largest = backend.matmul(
        x, (gate.mT, up.mT), epilogue=lambda g, u, bias: (g - u + bias, gm.reduce.max(u, axis=-1)), args=(bias,)
    )
    assert_exact(y, wide(x) @ (g - u).T + bias)
    assert_exact(largest, (wide(x) @ u.T).max(-1))


def test_bs_that_share_their_order(backend, rng):
    (one, dense), x = weight_of(rng, "act-order", 37, 70), integers(rng, (9, 70), "f16")
    for other, shares in ((one, True), (replace(one, order=one.order.copy()), False)):
        assert [b.coded.shares_order for b in job_of(gm.matmul, x, (one.T, other.T)).problems[0].bs] == [shares] * 2
        for y in backend.matmul(x, (one.T, other.T)):
            assert_exact(y, wide(x) @ dense.T)


@pytest.mark.parametrize("kind", [*LOW_BIT, "int8 by row", "int8 by group"])
@pytest.mark.parametrize("gathers", [False, True])
def test_ragged_rows(backend, rng, kind, gathers):
    (weight, dense), x, ends = weight_of(rng, kind, 3, 37, 150), integers(rng, (20, 150), "f16"), np.array([7, 7, 18])
    index = rng.integers(0, 20, 20) if gathers else np.arange(20)
    y = backend.ragged_matmul(gm.Gathered(x, index) if gathers else x, weight.mT, ends)
    assert_exact(y, by_groups(wide(x)[index], dense, ends))


def test_ragged_rows_with_no_groups(backend, rng):
    weight, x = weight_of(rng, "act-order", 0, 37, 70)[0], integers(rng, (4, 70), "f16")
    assert_exact(backend.ragged_matmul(x, weight.mT, np.zeros(0, np.int32)), np.zeros((4, 37)))


@pytest.mark.parametrize("kind", [*LOW_BIT, "int8 by row"])
def test_groups_of_unrelated_shapes(backend, rng, kind):
    sizes = (3, 37, 70), (20, 16, 200), (0, 5, 32)
    xs, weights = [integers(rng, (m, k), "f16") for m, _, k in sizes], [weight_of(rng, kind, n, k) for _, n, k in sizes]
    for y, x, (_, dense) in zip(backend.grouped_matmul(xs, [w.mT for w, _ in weights]), xs, weights, strict=True):
        assert_exact(y, wide(x) @ dense.T)


def test_out_may_overlap_the_weight(backend, rng):
    (weight, dense), x = weight_of(rng, "int4", 48, 64), integers(rng, (8, 64), "f16")
    out = weight.data.reshape(-1)[-768:].view(np.float16).reshape(8, 48)
    backend.matmul(x, weight.T, out=out)
    assert_exact(out, wide(x) @ dense.T)


def test_a_slice_of_a_weights_bands(backend, rng):
    (weight, dense), x = weight_of(rng, "mxfp4", 64, 70), integers(rng, (8, 70), "f16")
    rows = np.arange(64).reshape(4, 16)[1::2].ravel()
    assert_exact(backend.matmul(x, replace(weight, data=weight.data[1::2], rows=32).T), wide(x) @ dense[rows].T)


def test_a_16_bit_a_has_no_limit_of_int8():
    x, weight = np.ones((1, 140_000), np.float16), np.ones((140_000, 2), np.int8)
    assert (gm.matmul(x, weight, out_dtype="float32") == 140_000).all()


def test_plans(rng):
    (weight, dense), x = weight_of(rng, "act-order", 37, 70), integers(rng, (9, 70), "f16")
    plan = gm.plan(gm.matmul, x, weight.T)
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        assert_exact(each(x, weight.T), wide(x) @ dense.T)
    other = replace(weight, coding=weight.coding._replace(scale=BF16))
    with pytest.raises(gm.ShapeError, match="format"):
        plan(x, other.T)


@pytest.mark.parametrize("kind", ["int4", "act-order", "nvfp4 by row", "int8 by row"])
def test_a_new_m_skips_the_search(rng, kind):
    weight, x, memo = weight_of(rng, kind, 256, 512)[0], guarded((16, 512), "bf16"), Memo()
    with running_on(Keeping()):
        first, second = (look_up(ARRAYS, call_of("a test", gm.matmul, (x[:m], weight.T), {}), memo)[0] for m in (5, 6))
        assert described(second.executable) == described(prepare(second.request).executable)
    assert first.choices
    assert kind == "act-order" or not second.choices  # Act-order packs A.


def test_precompile(rng):
    weight, x = weight_of(rng, "nvfp4 by row", 37, 70)[0], integers(rng, (5, 70), "f16")
    with gm.device("emulator"):
        assert gm.precompile(gm.matmul, x, weight.T, rows=(3, 5)) > 0


def test_refusals(rng):
    weight, x = weight_of(rng, "int4", 32, 32)[0], integers(rng, (32, 32), "f16")
    mxfp4, by_row, ordered = (weight_of(rng, kind, 32, 32)[0] for kind in ("mxfp4", "nvfp4 by row", "act-order"))
    for call, error, words in (
        (lambda: gm.matmul(weight, x), gm.DTypeError, "only be b"),
        (lambda: gm.matmul(x.astype(np.float32), weight.T), gm.DTypeError, "float16 or bfloat16"),
        (lambda: gm.matmul(x.astype(np.int8), weight.T), gm.DTypeError, "float16 or bfloat16"),
        (lambda: gm.matmul(x[:, :31], weight.T), gm.ShapeError, "K is 31"),
        (lambda: gm.matmul(x, gm.Scaled(weight, 2.0)), gm.DTypeError, "plain array"),
        (lambda: gm.matmul(x, (weight, x)), gm.ConfigError, "all Bs"),
        (lambda: gm.matmul(x, (weight, mxfp4)), gm.ConfigError, "one format"),
        (lambda: gm.matmul(x, (weight, weight.T)), gm.ConfigError, "orientation"),
        (lambda: gm.matmul(x, (weight, ordered)), gm.ConfigError, "act-order"),
        (lambda: gm.matmul(x, by_row), gm.ShapeError, "sums over them"),
        (lambda: gm.grouped_matmul([x, x], [weight, mxfp4]), gm.DTypeError, "alike"),
        (lambda: gm.partitioned_matmul(x, weight, 2), gm.ConfigError, "cut along K"),
        (lambda: gm.ragged_matmul(x, weight, np.array([32])), gm.ConfigError, "cut along K"),
        (lambda: gm.matmul(x, replace(weight, data=weight.data[:, :-32])), gm.ShapeError, "the data of b"),
        (lambda: gm.matmul(x, replace(weight, data=weight.data.astype(np.float16))), gm.DTypeError, "never cast"),
        (lambda: gm.matmul(x, replace(weight, data=holding(weight.data, "int8", shift=4))), gm.ShapeError, "aligned"),
        (lambda: gm.matmul(x, replace(weight, data=holding(weight.data, "int8", "n"))), gm.ShapeError, "contiguous"),
        (lambda: gm.matmul(x, replace(weight, scale=np.ones((1, 32), np.float32))), gm.ShapeError, "the scale of b"),
        (lambda: gm.matmul(x, replace(weight, scale=np.ones((), np.float16))), gm.DTypeError, "the scale of b"),
        (lambda: gm.matmul(x, replace(weight, order=np.arange(31))), gm.ShapeError, "the order of b"),
        (lambda: gm.matmul(x, replace(weight, order=np.ones(32))), gm.DTypeError, "the order of b"),
    ):
        with pytest.raises(error, match=words):
            call()


def tensors(value, device):
    import torch

    def tensor(array):
        bits = torch.from_numpy(array.copy().view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    return map_arrays(tensor, value)


def assert_same_gradients(ours, plain, *inputs):
    """`plain` runs in f64. A gradient may be rounded once for each matrix of a batch that it is summed over."""
    import torch

    found = []
    for function, cast in ((ours, torch.clone), (plain, torch.Tensor.double)):
        own = [cast(each).requires_grad_() for each in inputs]
        y = function(*own)
        given = (torch.arange(y.numel(), device=y.device).reshape(y.shape) % 7 == 0).to(y.dtype)
        found.append([y, *torch.autograd.grad(y, own, given)])
    for result, expected in zip(*found, strict=True):
        torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("kind", LOW_BIT + EIGHT_BIT)
@pytest.mark.parametrize(("a", "dtype"), [((5,), "f16"), ((2, 3), "bf16"), ((), "f16")], ids=str)
def test_gradients(device, rng, kind, a, dtype):
    arrays = integers(rng, (*a, 150), dtype), integers(rng, (37,), "f32"), integers(rng, (*a, 37), "f32")
    (weight, dense), inputs = tensors((weight_of(rng, kind, 37, 150), arrays), device)
    for _ in range(3):  # The third is replayed.
        assert_same_gradients(
            lambda x, bias, c: gm.matmul(
                x, weight.mT, c=c, alpha=2.0, epilogue=lambda s, b: gm.ops.relu(s + b), args=(bias,)
            ),
            lambda x, bias, c: (2 * x @ dense.T + c + bias).relu(),
            *inputs,
        )


@pytest.mark.parametrize("kind", [*LOW_BIT, "int8 by row", "int8 by group"])
def test_gradients_of_experts_with_two_weights(device, rng, kind):
    pairs, ends = [weight_of(rng, kind, 3, 37, 150) for _ in range(2)], np.array([7, 7, 18])
    ((gate, g), (up, u)), x, index = tensors((pairs, integers(rng, (20, 150), "f16"), rng.permutation(20)), device)
    assert_same_gradients(
        lambda x: gm.ragged_matmul(
            gm.Gathered(x, index), (gate.mT, up.mT), tensors(ends, device), epilogue=lambda g, u: g - 2 * u
        ),
        lambda x: by_groups(x[index], g - 2 * u, ends),
        x,
    )


@pytest.mark.parametrize("kind", ["act-order", "nvfp4 by row", "int8 by row"])
def test_gradients_of_groups_batches_and_reductions(device, rng, kind):
    weights = [weight_of(rng, kind, *shape) for shape in ((37, 70), (16, 40), (2, 20, 70))]
    ((w, d), (v, e), (stack, of_stack)), x = tensors((weights, integers(rng, (5, 70), "f16")), device)
    assert_same_gradients(lambda x: gm.grouped_matmul([x, x[:, :40]], [w.mT, v.mT])[1], lambda x: x[:, :40] @ e.T, x)
    assert_same_gradients(lambda x: gm.matmul(x, stack.mT), lambda x: x @ of_stack.mT, x)
    assert_same_gradients(lambda x: gm.matmul(x[0], stack.mT), lambda x: x[0] @ of_stack.mT, x)
    assert_same_gradients(
        lambda x: gm.matmul(x, w.mT, epilogue=lambda s: gm.reduce.sum(s, axis=-2)), lambda x: (x @ d.T).sum(0), x
    )


def test_gradients_of_partitions_of_int8(device, rng):
    (weight, dense), x = tensors((weight_of(rng, "int8 by row", 37, 64), integers(rng, (5, 64), "f16")), device)
    assert_same_gradients(
        lambda x: gm.partitioned_matmul(x, weight.T, 2),
        lambda x: x.view(5, 2, 32).transpose(0, 1) @ dense.T.reshape(2, 32, 37),
        x,
    )


def test_small_scales_do_not_take_an_f16_gradient_out_of_range(device):
    import torch

    weight = gm.Scaled(torch.full((1024, 16), 64, dtype=torch.int8), torch.full((1024, 1), 2.0**-16))
    x = torch.ones(2, 16, dtype=torch.float16, device=device, requires_grad=True)
    y = gm.matmul(x, map_arrays(lambda each: each.to(device), weight).T)
    y.backward(torch.full_like(y, 2.0**-12))
    assert (x.grad == 2.0**-12).all()


def test_a_weights_scale_has_no_gradient(device, rng):
    weight, x = tensors((weight_of(rng, "nvfp4", 37, 70)[0], integers(rng, (5, 70), "f16")), device)
    weight.scale.requires_grad_()
    for call in (lambda: gm.matmul(x, weight.T), lambda: gm.dequantize(weight)):
        with pytest.raises(gm.ConfigError, match="no gradient"):
            call()


@pytest.mark.parametrize("kind", LOW_BIT)
def test_a_repeated_call_is_replayed(device, rng, kind, monkeypatch):
    pairs = [weight_of(rng, kind, 37, 70) for _ in range(4)]
    pairs, x = tensors((pairs, integers(rng, (5, 70), "f16")), device)
    for index, (weight, dense) in enumerate(pairs):
        if index == 3:
            monkeypatch.setattr("gemmery.interop.torch.framework.bind_matmul", None)
        assert (gm.matmul(x, weight.T) == (x.double() @ dense.T).half()).all()


@pytest.mark.parametrize("kind", ["nvfp4", "int8 by row"])
def test_autocast_casts_a_alone(device, rng, kind):
    import torch

    (weight, dense), x = tensors((weight_of(rng, kind, 37, 70), integers(rng, (5, 70), "f32")), device)
    with torch.autocast(device, torch.bfloat16):
        y = gm.matmul(x, weight.T)
    torch.testing.assert_close(y, (x.double() @ dense.T).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["act-order", "nvfp4 by row", "int8 by row", "int8 by group"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_compile(device, rng, kind, dynamic):
    import torch

    compiled = torch.compile(lambda x, w: gm.matmul(x, w.T), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for m, n, k in ((5, 37, 150), (9, 37, 150), (9, 20, 200)):
        (weight, dense), x = tensors((weight_of(rng, kind, n, k), integers(rng, (m, k), "f16")), device)
        assert_same_gradients(lambda x, w=weight: compiled(x, w), lambda x, w=dense: x @ w.T, x)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_quantising_compiles(device, format):
    import torch

    def round_trip(weight):
        return gm.dequantize(gm.quantize(weight, format), "bfloat16")

    weight = torch.randn(20, 70, device=device)
    assert torch.compile(round_trip, fullgraph=True, backend="aot_eager")(weight).equal(round_trip(weight))


@pytest.mark.parametrize("kind", ["act-order", "nvfp4 by row", "int8 by row"])
def test_transforms_and_flops(device, rng, kind):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    (weight, dense), x = tensors((weight_of(rng, kind, 37, 70), integers(rng, (2, 5, 70), "f16")), device)
    expected = (x.double() @ dense.T).half()

    def layer(x):
        return gm.matmul(x, weight.T)

    assert torch.vmap(layer)(x).equal(expected)
    assert torch.func.jvp(layer, (x[0],), (x[1],))[1].equal(expected[1])
    assert torch.func.jacrev(layer)(x[0, 0]).equal(dense.half())
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 10 * 37 * 70


@pytest.mark.parametrize(
    "kind", ["act-order", "mxfp4", "nvfp4 by row", "int8 by row", "int8 by group", "e4m3 by block"]
)
def test_jax(rng, kind):
    jax = pytest.importorskip("jax")
    (weight, dense), x = weight_of(rng, kind, 37, 150), jax.numpy.asarray(integers(rng, (2, 5, 150), "f16"))
    weight = map_arrays(jax.numpy.asarray, weight)

    def layer(x):
        return gm.matmul(x, weight.T)

    for function in (layer, jax.jit(layer), jax.vmap(layer), lambda x: jax.jvp(layer, (x,), (x,))[1]):
        assert_exact(np.asarray(function(x)), wide(x) @ dense.T)
    gradient = jax.jit(jax.grad(lambda x: layer(x).astype("float32").sum()))(x)
    assert_exact(np.asarray(gradient), np.broadcast_to(dense.sum(0), x.shape))


def test_jax_traces_a_weights_arrays(rng):
    jax = pytest.importorskip("jax")
    (weight, dense), x = weight_of(rng, "nvfp4", 37, 70), integers(rng, (5, 70), "f16")

    def layer(scale, data):
        return gm.matmul(x, replace(weight, data=data, scale=scale).T)

    assert_exact(np.asarray(jax.jit(layer)(weight.scale, weight.data)), wide(x) @ dense.T)
    for function in (layer, lambda scale, data: gm.dequantize(replace(weight, data=data, scale=scale))):
        with pytest.raises(gm.ConfigError, match="no gradient"):
            jax.grad(lambda *given, f=function: f(*given).sum())(weight.scale, jax.numpy.asarray(weight.data))
    rounded = jax.jit(lambda w: gm.dequantize(gm.quantize(w, "nvfp4"), "float16"))(x)
    assert_exact(np.asarray(rounded), wide(gm.dequantize(gm.quantize(x, "nvfp4"), "float16")))

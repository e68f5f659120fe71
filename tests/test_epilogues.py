"""Epilogues, tuples of Bs and Mapped operands."""

import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_exact, assert_guards_intact, guarded, holding, integers, wide

import gemmery as gm

erf = np.vectorize(math.erf)

# Each op, and its definition in f64.
UNARY = {
    gm.ops.relu: lambda x: np.maximum(x, 0),
    gm.ops.gelu: lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    gm.ops.gelu_tanh: lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    gm.ops.silu: lambda x: x / (1 + np.exp(-x)),
    gm.ops.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    gm.ops.tanh: np.tanh,
    gm.ops.erf: erf,
    gm.ops.abs: np.abs,
    operator.neg: np.negative,
    gm.ops.exp: np.exp,
    gm.ops.log: np.log,
    gm.ops.sqrt: np.sqrt,
}
BINARY = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    gm.ops.minimum: np.minimum,
    gm.ops.maximum: np.maximum,
    operator.truediv: np.divide,
    operator.pow: np.power,
    operator.mod: np.remainder,
    operator.floordiv: np.floor_divide,
}
MAINLOOPS = {
    "wgmma": ("bf16", gm.Config(tile=(128, 64, 64), cluster=(1, 1), pingpong=False, split_k=1)),
    "pingpong": ("f16", gm.Config(tile=(64, 64, 64), cluster=(2, 1), pingpong=True, split_k=1)),
    "split": ("f16", gm.Config(tile=(64, 64, 64), cluster=(1, 1), pingpong=False, split_k=2)),
    "mma": ("f16", gm.Config(mainloop="mma", tile=(64, 64, 32), split_k=1)),
    "simt": ("f32", gm.Config(tile=(32, 32, 16), split_k=1)),
}


def on_values(backend, dtype, function, *columns):
    """Runs `function` as an epilogue, element by element."""
    first, *others = (holding(np.asarray(column)[:, None], dtype) for column in columns)
    return backend.matmul(first, holding([[1]], dtype), epilogue=function, args=others)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 4e-6), ("f64", 1e-14)])
def test_each_op_matches_its_definition_and_keeps_nan(backend, dtype, tolerance):
    x = np.concatenate([np.arange(-96, 97) / 8, [np.nan, 2, 80, -80]])
    y = np.concatenate([np.resize([2, -1.5, 0.5, 3], 193), [2, np.nan, 2, 2]])

    def everything(x, y):
        return *(op(x) for op in UNARY), *(op(x, y) for op in BINARY), gm.ops.clamp(x, -1, y), gm.ops.where(y > 1, x, y)

    with np.errstate(all="ignore"):
        expected = [
            *(f(x) for f in UNARY.values()),
            *(f(x, y) for f in BINARY.values()),
            np.minimum(np.maximum(x, -1), y),
            np.where(y > 1, x, y),
        ]
    for result, exact in zip(on_values(backend, dtype, everything, x, y), expected, strict=True):
        assert np.isnan(result[193])
        np.testing.assert_allclose(result.ravel(), exact, rtol=tolerance, atol=tolerance)


def test_comparisons_and_logic(backend):
    x, y = np.array([0.0, 1, 2, 2]), np.array([0.0, 2, 1, 2])

    def function(x, y):
        return (
            x < y,
            x <= y,
            x > y,
            x <= 2,
            x == y,
            x != y,
            (x > 0) & (y > 1),
            (x > 1) | (y > 1),
            (x > 1) ^ (y > 1),
            ~(x > 1),
        )

    assert_exact(np.hstack(on_values(backend, "f32", function, x, y)), np.stack(function(x, y), axis=1).astype(float))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_agree_with_f64(backend, seed):
    rng = np.random.default_rng(seed)
    smooth = list(UNARY.items())[:9] + list(BINARY.items())[:5]  # Well conditioned, so that one tolerance serves.
    steps = [(smooth[rng.integers(len(smooth))], rng.integers(max(0, i - 2), 5 + i, 2)) for i in range(10)]

    def graph(which, *values):
        values = list(values)
        for pair, (i, j) in steps:
            values.append(pair[which](*(values[i], values[j])[: 1 if pair[0] in UNARY else 2]))
        return sum(values[-4:], values[0])

    dtype, config = list(MAINLOOPS.values())[seed % len(MAINLOOPS)]
    a, b = integers(rng, (2, 70, 96), dtype), integers(rng, (96, 72), dtype)
    args = [holding(rng.uniform(-1, 1, shape), "f32") for shape in ((72,), (2, 70, 1), (70, 72))]
    keywords = {} if backend.name == "cpu" else {"config": config}
    result = backend.matmul(
        a, b, alpha=1 / 64, epilogue=lambda *v: graph(0, *v), args=(*args, 0.75), out_dtype="f32", **keywords
    )
    np.testing.assert_allclose(result, graph(1, wide(a) @ wide(b) / 64, *map(wide, args), 0.75), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("order", "tn")
@pytest.mark.parametrize("name", MAINLOOPS)
def test_every_kind_of_argument_and_several_outputs(kernels, rng, name, order):
    dtype, config = MAINLOOPS[name]
    a, b = integers(rng, (2, 144, 96), dtype), integers(rng, (2, 96, 144), dtype)
    args = [
        integers(rng, shape, kind)
        for shape, kind in (((144,), "bf16"), ((144, 1), "f32"), ((2, 144, 144), "f16"), ((2, 1, 1), "i32"))
    ]
    mask = holding(rng.random((144, 144)) < 0.5, "bool")
    outs = tuple(guarded((2, 144, 144), kind, order) for kind in ("bf16", "f32", "e5m2"))

    def epilogue(acc, row, column, full, each, mask):
        return acc + row, acc * column + full * each, gm.ops.where(mask, acc, 1)

    kernels.matmul(a, b, epilogue=epilogue, args=(*args, mask), out=outs, config=config)
    for out, expected in zip(outs, epilogue(wide(a) @ wide(b), *map(wide, args), mask), strict=True):
        assert_exact(out, expected)
        assert_guards_intact(out)


@pytest.mark.parametrize("layouts", ["nn", "tt", "tn"])
@pytest.mark.parametrize("name", MAINLOOPS)
def test_a_tuple_of_bs(kernels, rng, name, layouts):
    dtype, config = MAINLOOPS[name]
    a, (gate, up) = integers(rng, (150, 136), dtype), (integers(rng, (136, 200), dtype, order) for order in layouts)
    result = kernels.matmul(a, (gate, up), epilogue=lambda g, u: gm.ops.relu(g) * u, out_dtype="f32", config=config)
    assert_exact(result, np.maximum(wide(a) @ wide(gate), 0) * (wide(a) @ wide(up)))


def test_tuples_of_bs_in_every_product(backend, rng):
    x, w, ends = integers(rng, (90, 64), "bf16"), integers(rng, (2, 64, 160), "bf16", "n"), holding([30, 90], "i32")
    exact = np.concatenate([wide(x[:30]) @ wide(w[0]), wide(x[30:]) @ wide(w[1])])
    keywords = {"epilogue": lambda gate, up: gate - 2 * up, "out_dtype": "f32"}
    assert_exact(
        backend.ragged_matmul(x, (w[..., :80], w[..., 80:]), ends, **keywords), exact[:, :80] - 2 * exact[:, 80:]
    )
    grouped = backend.grouped_matmul([x[:30], x[30:]], [(each[:, :80], each[:, 80:]) for each in w], **keywords)
    assert_exact(np.concatenate(grouped), exact[:, :80] - 2 * exact[:, 80:])
    assert_exact(np.hstack(backend.matmul(x[:30], (w[0, :, :80], w[0, :, 80:]))), exact[:30])


@pytest.mark.parametrize("dtype", ["f16", "f64"])
def test_mapped_operands(backend, rng, dtype):
    a, b = integers(rng, (70, 50), dtype), integers(rng, (40, 50), dtype)
    mapped = gm.Mapped(a, gm.ops.relu), gm.Mapped(b, lambda x: 2 * x + 1).T  # The second would not leave padding at 0.
    expected = np.maximum(wide(a), 0) @ (2 * wide(b).T + 1)
    assert_exact(backend.matmul(*mapped), expected)
    assert_exact(backend.grouped_matmul(*([operand] for operand in mapped))[0], expected)
    assert_exact(backend.partitioned_matmul(*mapped, 3).sum(axis=0), expected)


def test_changed_numbers_are_followed_and_compile_nothing(backend, rng):
    a, settings = integers(rng, (16, 16), "f32"), SimpleNamespace()
    compiles = []
    for settings.gain, shift in ((2, 1), (np.float32(-3), 0), (0.5, 7)):
        result = backend.matmul(a, a, alpha=shift, epilogue=lambda acc, x: acc * settings.gain + x, args=(shift,))
        assert_exact(result, shift * wide(a) @ wide(a) * settings.gain + shift)
        compiles.append(gm.cache_info().compiles)
    assert len(set(compiles)) == 1


GAIN = 1


def test_a_changed_global_or_branch_is_followed_by_calls_and_plans(backend, rng, monkeypatch):
    a = integers(rng, (16, 16), "f32")

    def function(x):
        return x * GAIN if GAIN > 0 else x - GAIN

    def called_and_planned(a):
        plan, results = gm.plan(gm.matmul, gm.Mapped(a, function), a, epilogue=function), []
        for gain in (2, 3, -1):
            monkeypatch.setitem(globals(), "GAIN", gain)
            results += [gm.matmul(gm.Mapped(a, function), a, epilogue=function), plan(gm.Mapped(a, function), a)]
        return results

    square = wide(a) @ wide(a)
    expected = np.repeat([4 * square, 9 * square, (wide(a) + 1) @ wide(a) + 1], 2, axis=0)
    assert_exact(np.stack(backend.run(called_and_planned, a)), expected)


@pytest.mark.parametrize("order", "tn")
def test_a_bias_runs_along_n_even_if_m_equals_n(backend, rng, order):
    a, bias, out = integers(rng, (48, 48), "f16"), integers(rng, (48,), "f16"), guarded((48, 48), "f16", order)
    backend.matmul(a, a, epilogue=operator.add, args=(bias,), out=out)
    assert_exact(out, wide(a) @ wide(a) + wide(bias))


def test_unusual_constants_and_names(backend):
    größe = gm.ops.define('größe */ "', cuda="x * y + T(1)", numpy=lambda x, y: x * y + 1)
    results = on_values(
        backend, "f32", lambda x: (x + math.inf, x + math.nan, x * 1e-50, x * 1e300, größe(x, 2), 5), [3]
    )
    assert_exact(np.hstack(results), np.array([[np.inf, np.nan, 0, np.inf, 7, 5]]))


@pytest.mark.parametrize(
    ("epilogue", "args", "error", "message"),
    [
        (lambda x: x if x > 0 else 0, (), gm.ConfigError, "gm.ops.where"),
        (lambda x: max(x, 0), (), gm.ConfigError, "gm.ops.minimum"),
        (lambda x: np.tanh(x), (), gm.ConfigError, "gm.ops"),
        (lambda x: np.clip(x, 0, 1), (), gm.ConfigError, "gm.ops"),
        (lambda x: math.exp(x), (), gm.ConfigError, "gm.ops"),
        (lambda x: x.relu(), (), gm.ConfigError, "gm.ops"),
        (lambda x: x + np.ones(4), (), gm.ConfigError, "captures an array.*args="),
        (lambda x: np.ones(4) * x, (), gm.ConfigError, "captures an array"),
        (lambda x, y: x + y, (), gm.ConfigError, "must take 1 parameter"),
        (lambda x: x, (1,), gm.ConfigError, "must take 2 parameter"),
        (lambda x: None, (), gm.ConfigError, "returns nothing"),
        (lambda x: sum([x] * 2000), (), gm.ConfigError, "1000 steps"),
        ("relu", (), gm.ConfigError, "gm.ops.relu"),
        (None, (1,), gm.ConfigError, "there is none"),
        (operator.add, np.ones(4), gm.ConfigError, r"args=\(bias,\)"),
        (operator.add, (np.ones(3),), gm.ShapeError, r"args has shape \(3,\), which does not broadcast to \(4, 4\)"),
        (operator.add, (np.ones(4, np.uint16),), gm.DTypeError, "uint16"),
    ],
)
def test_refusals_say_what_to_write(epilogue, args, error, message):
    with pytest.raises(error, match=message):
        gm.matmul(np.ones((4, 4)), np.ones((4, 4)), epilogue=epilogue, args=args)


def test_ops_on_plain_numbers_inside_an_epilogue(backend):
    result = on_values(backend, "f32", lambda x: x * gm.ops.erf(0.5) + gm.ops.gelu(0) + gm.ops.where(1, 2, 3), [4])
    assert result.item() == pytest.approx(4 * math.erf(0.5) + 2)


def test_an_op_may_use_cudas_own_math(kernels):
    forms = {
        "rsqrt(x)": 2,
        "rsqrtf(x) + rcbrt(x / 2)": 4,
        "__expf(x)": math.exp(0.25),
        "__fdividef(__logf(x), __powf(x, 2))": 16 * math.log(0.25),
        "erf(erfinv(x)) + normcdf(normcdfinv(x))": 0.5,
        "sinpi(2 * x) + __saturatef(8 * x) + max(x, T(1))": 3,
    }
    ops = [gm.ops.define("of CUDA", cuda=cuda, numpy=lambda x: x) for cuda in forms]
    results = on_values(kernels, "f32", lambda x: tuple(op(x) for op in ops), [0.25])
    np.testing.assert_allclose(np.ravel(results), list(forms.values()), rtol=1e-5)


def test_an_op_that_the_emulator_cannot_build_is_a_device_error():
    op = gm.ops.define("missing", cuda="__erff(x)", numpy=lambda x: x)
    with gm.device("emulator"), pytest.raises(gm.DeviceError, match="__erff"):
        gm.matmul(np.ones((2, 2)), np.ones((2, 2)), epilogue=op)

"""precision="emulated": the error bound for any values, against long double, and which way the GPU takes."""

import math
import re

import numpy as np
import pytest
from harness import (
    Backend,
    assert_exact,
    assert_guards_intact,
    guarded,
    holding,
    integers,
    job_of,
    launches_of,
    needs_nvrtc,
    numpy_type,
)
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import gemmery as gm
from gemmery.algorithms.induced import recipe, residues
from gemmery.kernels import gate
from gemmery.kernels.operands.pack import Pack
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler
from gemmery.runtime.memo import MEMO
from gemmery.selection import induced
from gemmery.selection.select import emit, select

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a wide long double")

PAIRS = [("f32", "f32"), ("bf16", "f32"), ("f32", "f16"), ("f64", "f64"), ("c64", "c64"), ("c128", "c128")]
M, N, K = 35, 33, 520
EMULATED = {"precision": "emulated"}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(induced, "GAIN", math.inf)
    MEMO.forget()
    yield
    MEMO.forget()


def wide(array):
    return array.astype(np.complex128).astype(np.clongdouble)


def normal(rng, shape, dtype, *layout, **options):
    values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return holding(values if dtype[0] == "c" else values.real, dtype, *layout, **options)


def pair(rng, types, m=M, n=N, k=K):
    return normal(rng, (m, k), types[0]), normal(rng, (k, n), types[1])


def share_of_bound(result, a, b):
    """The largest over all elements. Products that underflow are outside the bound, and get the smallest step each."""
    info, k, exact = np.finfo(result.dtype), a.shape[-1], wide(a) @ wide(b)
    x, y = (np.where(each == 0, 0, np.maximum(np.abs(wide(each)), info.tiny)) for each in (a, b))
    factor = k * info.eps * (3 if result.dtype.kind == "c" else 1)
    bound = info.eps / 2 * np.abs(exact) + factor * (x @ y) + 4 * k * np.longdouble(info.smallest_subnormal)
    return float((np.abs(result - exact) / bound).max())


def both_ways(backend, a, b):
    """The emulated result, and whether that has the default's bits."""
    found, default = backend.matmul(a, b, **EMULATED), backend.matmul(a, b)
    return found, np.array_equal(found, default, equal_nan=True)


@pytest.mark.parametrize("types", PAIRS, ids="-".join)
def test_normal_data_is_emulated_with_less_error_than_a_plain_sum(kernels, at_any_size, rng, types):
    a, b = pair(rng, types)
    a[3], b[:, 5] = 0, 0
    (found, ran_natively), exact = both_ways(kernels, a, b), wide(a) @ wide(b)
    plain = np.zeros_like(found)
    for k in range(K):  # With one rounding for each step, as by a fused multiply-add.
        plain = _rounded(plain + wide(a[:, k, None]) * wide(b[k]), found.dtype)
    assert not ran_natively and share_of_bound(found, a, b) <= 1
    assert np.linalg.norm(found - exact) <= np.linalg.norm(plain - exact)


def _rounded(values, dtype):
    return (values if dtype.kind == "c" else values.real).astype(dtype)


def exponents(rng, kind, reach):
    """For A and for B. -inf makes a zero."""
    of_a, of_b, along = np.zeros((M, K)), np.zeros((K, N)), np.linspace(0, reach, K)
    picked, depth = rng.random(K) < 0.5, rng.uniform(0, 1)
    match kind:
        case "spread":
            return rng.uniform(-reach, 0, (M, K)), rng.uniform(-reach, 0, (K, N)) * depth
        case "rows":
            return of_a + rng.uniform(-reach, reach, (M, 1)), of_b + rng.uniform(-reach, reach, N)
        case "graded":
            return of_a - along, of_b + along[:, None] - reach
        case "apart":  # The large elements of each meet only small ones.
            return of_a - reach * picked, of_b - reach * ~picked[:, None]
        case "spike":  # One large element meets a zero, in one row alone.
            of_a[M - 1], of_b[7] = -reach, -np.inf
            of_a[M - 1, 7] = 0
        case "triangular":
            of_a[np.tri(M, K, -1, bool)], of_b[np.tri(K, N, -1, bool)] = -np.inf, -np.inf
            of_a[M - 1, M - 1], of_b[N - 1] = 0, of_b[N - 1] - reach
            of_a[:, N - 1] -= reach
        case "sparse":  # Only the small elements meet any.
            of_a[:, picked], of_b[~picked] = -reach, -np.inf
            of_a[rng.random((M, K)) < depth] = -np.inf
        case "few tiny":
            of_a[rng.random((M, K)) < 0.01], of_b[rng.random((K, N)) < 0.01] = -8 * reach, -8 * reach
        case "small":
            return of_a - 4 * reach, of_b + reach * depth
    return of_a, of_b


KINDS = ("spread", "rows", "graded", "apart", "spike", "triangular", "sparse", "few tiny", "small")


def hostile(seed, types, kind, reach, one_sign):
    """With one sign and one mantissa, all roundings go the same way."""
    rng, found = np.random.default_rng(seed), []
    for powers, dtype in zip(exponents(rng, kind, reach), types, strict=True):
        values = np.full(powers.shape, rng.uniform(1, 2)) if one_sign else wide(normal(rng, powers.shape, dtype))
        values = values * np.exp2(np.minimum(np.floor(powers), 12 if dtype == "f16" else 50).astype(np.longdouble))
        found.append(holding(values.astype(np.complex128) if dtype[0] == "c" else values.real.astype(float), dtype))
    return found


@pytest.mark.parametrize("types", PAIRS, ids="-".join)
def test_hostile_exponents_keep_the_bound(kernels, at_any_size, types):
    reaches = st.one_of(st.integers(0, 14), st.integers(14, 48), st.integers(48, 300))

    @settings(phases=[Phase.generate], max_examples=16 if kernels.name == "emulator" else 40)
    @given(st.integers(0, 999), st.sampled_from(KINDS), reaches, st.booleans())
    def check(seed, kind, reach, one_sign):
        a, b = hostile(seed, types, kind, reach, one_sign)
        assert share_of_bound(kernels.matmul(a, b, **EMULATED), a, b) <= 1

    check()


@pytest.mark.parametrize("types", [("f32", "f32"), ("f64", "f64"), ("c64", "c64")], ids="-".join)
def test_the_bound_holds_up_to_where_the_guard_refuses(kernels, at_any_size, types):
    for kind in ("apart", "spike"):
        taken, refused = 0, 64
        while refused - taken > 1:
            reach = (taken + refused) // 2
            a, b = hostile(0, types, kind, reach, False)
            found, ran_natively = both_ways(kernels, a, b)
            assert share_of_bound(found, a, b) <= 1
            taken, refused = (taken, reach) if ran_natively else (reach, refused)
        assert taken > 0 and refused < 64


@pytest.mark.parametrize("types", PAIRS, ids="-".join)
def test_special_values_give_what_the_default_gives(kernels, at_any_size, rng, types):
    for side, value in ((0, np.inf), (1, np.nan), (1, -np.inf), (0, np.nan)):
        operands = pair(rng, types)
        operands[side][-1, -1] = value
        found, ran_natively = both_ways(kernels, *operands)
        assert ran_natively and not np.isfinite(found[-1, -1]) and np.isfinite(found[:-1, :-1]).all()
    a, b = pair(rng, types)
    assert not kernels.matmul(holding(np.zeros(a.shape), types[0]), b, **EMULATED).any()
    if types[0] == types[1]:
        info = np.finfo(a.dtype)
        a[0] *= info.tiny / 4
        assert both_ways(kernels, a, b)[1]
        a, b = (each * np.sqrt(info.max) / 4 for each in pair(rng, types))
        found, ran_natively = both_ways(kernels, a, b)
        assert ran_natively and not np.isfinite(found).all()


@pytest.mark.parametrize("dtype", ["f64", "c128"])
def test_whole_numbers_come_out_exactly(kernels, at_any_size, rng, dtype):
    """Most sums are tiny beside the moduli's product, and some are powers of two or zeros."""
    for limit in (1, 2**20):
        a, b = (holding(np.round(each * limit / 4), dtype) for each in pair(rng, (dtype, dtype)))
        a[a == 0], b[b == 0] = 1, -1
        np.testing.assert_array_equal(kernels.matmul(a, b, **EMULATED), wide(a) @ wide(b))


def sampled(backend, cases, on_emulator):
    """Each new kernel costs the emulator a compile."""
    return [cases[index] for index in on_emulator] if backend.name == "emulator" else cases


def assert_emulated(found, expected):
    """Far closer than a result of fewer pieces, or of the wrong scales, could be."""
    error = np.linalg.norm((found - expected).ravel()) / np.linalg.norm(expected.ravel())
    assert found.shape == expected.shape and error < 16 * np.finfo(found.dtype).eps


def test_layouts_batches_and_epilogues(kernels, at_any_size, rng):
    for types in sampled(kernels, PAIRS[1::2] + PAIRS[4:5], (0,)):
        a, b = normal(rng, (2, 1, M, K + 1), types[0], "n", pad=1), normal(rng, (3, K + 1, N), types[1], "n", shift=1)
        dtype = "f32" if "f32" in types else types[0]
        c, bias = normal(rng, (2, 3, M, N), dtype, "n", pad=2), normal(rng, (N,), dtype)
        expected = (2 * wide(a) @ wide(b).conj() - wide(c)) * wide(bias)
        keywords = {"c": c, "out": c, "alpha": 2.0, "beta": -1.0, "epilogue": lambda s, x: s * x, "args": (bias,)}
        kernels.matmul(a, gm.Mapped(b, gm.ops.conj), **keywords, **EMULATED)
        assert_emulated(c, expected)
        assert_guards_intact(c)


def test_several_bs_reductions_and_gathers(kernels, at_any_size, rng):
    for types in sampled(kernels, [("c64", "c64"), ("f32", "f32"), ("f64", "f64")], (0,)):
        (a, b), other, index = pair(rng, types), normal(rng, (K, N), types[1]), rng.permutation(M + 1)
        rows = np.concatenate([wide(a), np.zeros((1, K))])[index]
        whole, sums = kernels.matmul(
            gm.Gathered(a, index), (b, other), epilogue=lambda s, t: (s - t, gm.reduce.sum(s * t)), **EMULATED
        )
        assert_emulated(whole, rows @ wide(b) - rows @ wide(other))
        assert_emulated(sums, (rows @ wide(b) * (rows @ wide(other))).sum(axis=-1))


def test_symmetric_and_hermitian_results(kernels, at_any_size, rng):
    for dtype in sampled(kernels, ["f32", "c64", "f64", "c128"], (1,)):
        a, out = normal(rng, (70, K), dtype), guarded((70, 70), dtype, pad=1)
        kernels.matmul(a, gm.Mapped(a.T, gm.ops.conj), out=out, **EMULATED)
        assert_emulated(out, wide(a) @ wide(a).conj().T)
        assert (out == out.conj().T).all()
        assert_guards_intact(out)


def test_a_pack_behind_the_guard_has_few_blocks_that_loop(kernels, rng, monkeypatch):
    large = np.empty((8192, 8192), numpy_type("bf16")), np.empty((8192, 1024), np.float32)
    looping = [launch.blocks for launch in launches_of(gm.matmul, *large, **EMULATED) if launch.loops]
    assert looping == [gate.MAX_LOOPING_BLOCKS]
    whole = Pack.launch
    monkeypatch.setattr(Pack, "launch", lambda *given: whole(*given)._replace(blocks=2))
    a, b = integers(rng, (83, 301), "f16", shift=1), integers(rng, (301, 75), "f16", shift=1)
    assert_exact(kernels.matmul(a, b, config=gm.Config(mainloop="wgmma")), a.astype("f8") @ b.astype("f8"))


def test_on_mma(kernels, at_any_size, rng):
    for types in sampled(kernels, PAIRS[:2] + PAIRS[3:5], (2,)):
        (a, b), config = pair(rng, types), gm.Config(mainloop="mma")
        names = [each.source.name for each in launches_of(gm.matmul, a, b, config=config, **EMULATED)]
        assert any(re.match("gemmery_mma_(i8|f16|bf16)", name) for name in names)
        assert_emulated(kernels.matmul(a, b, config=config, **EMULATED), wide(a) @ wide(b))


def test_panels_and_a_long_k(kernels, at_any_size, rng, monkeypatch):
    """A smaller limit for each stands in for the real ones."""
    monkeypatch.setattr(residues, "MAX_K", 256)
    cases = [(PAIRS[3], 1.6e6), (PAIRS[0], 1.5e6), (PAIRS[2], 1.5e6), (PAIRS[5], 3.4e6)]
    for types, limit in sampled(kernels, cases, (0,)):
        a, b = pair(rng, types, 600, N)
        unlimited = kernels.run(gm.plan, gm.matmul, a, b, **EMULATED).workspace_bytes
        with monkeypatch.context() as patch:
            patch.setattr(recipe, "MAX_WORKSPACE", int(limit))
            assert kernels.run(gm.plan, gm.matmul, a, b, **EMULATED).workspace_bytes <= limit < unlimited
            found, ran_natively = both_ways(kernels, a, b)
        assert not ran_natively
        assert_emulated(found, wide(a) @ wide(b))


def planned(m, n, k, dtype, arch="sm_90", **keywords):
    """On row-major arrays that have no memory behind them."""
    start = np.empty(2, numpy_type(dtype))
    a, b = (as_strided(start, shape, (shape[1] * start.itemsize, start.itemsize)) for shape in ((m, k), (k, n)))
    job = job_of(gm.matmul, a, b, **keywords)
    return emit(job, select(job, None, Target.named(arch)))


def is_guarded(launches):
    return any(each.source.name == "gemmery_decide" for each in launches)


@pytest.mark.parametrize("dtype", ["f32", "f64", "c64", "c128"])
def test_large_products_stay_under_four_gibibytes(dtype):
    for size in ((32768, 32768, 32768), (2**20, 4096, 4096), (4096, 4096, 2**19)):
        emulated = planned(*size, dtype, **EMULATED)
        assert is_guarded(emulated) and emulated.workspace_bytes <= 4 << 30
        assert planned(*size, dtype).workspace_bytes <= 4 << 30


def test_what_does_not_pay_runs_as_by_default():
    for *size, dtype in (
        (512, 512, 512, "f64"),
        (8192, 8192, 256, "f32"),
        (16, 8192, 8192, "f32"),
        (64, 64, 512, "c64"),
    ):
        ours, default = ([each.source for each in planned(*size, dtype, **more)] for more in (EMULATED, {}))
        assert ours == default
    assert not is_guarded(planned(4096, 4096, 4096, "f32", batch_invariant=True, **EMULATED))
    assert not is_guarded(planned(4096, 4096, 4096, "f64", "sm_75", **EMULATED))
    assert is_guarded(planned(1024, 1024, 1024, "f64", "sm_89", **EMULATED))


def test_the_host_and_the_other_products_take_it(rng):
    a, b = pair(rng, ("f64", "f64"))
    np.testing.assert_array_equal(gm.matmul(a, b, **EMULATED), gm.matmul(a, b))
    assert_emulated(gm.partitioned_matmul(a, b, 2, **EMULATED).sum(axis=0), wide(a) @ wide(b))
    with pytest.raises(gm.ConfigError, match="not float16"):
        gm.matmul(a.astype("f2"), b.astype("f2"), **EMULATED)


@needs_nvrtc
@pytest.mark.parametrize(("dtype", "arch"), [("f32", "sm_90"), ("c128", "sm_80")])
def test_the_helper_kernels_compile_without_spills(dtype, arch):
    sources = {each.source for each in planned(4096, 4096, 4096, dtype, arch, **EMULATED)}
    for source in [each for each in sources if not re.search("_(simt|mma|reduce)", each.name)]:
        _, log = compiler.compile_text(source.text(), Target.named(arch), "--ptxas-options=-v")
        assert " 0 bytes stack frame, 0 bytes spill stores" in log and "C75" not in log, source.name


def test_the_accuracy_table_and_its_plot(tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    from gemmery.cli import accuracy

    rows = list(accuracy.rows_of(24, "cpu"))
    assert all(row.norm["emulated"] > 0 and 0 < row.worst["emulated"] < row.bound for row in rows)
    accuracy.print_rows(rows)
    accuracy.draw(rows, "on the host", tmp_path / "errors.svg")
    assert capsys.readouterr().out.count("native") == len(rows) and (tmp_path / "errors.svg").exists()


def test_the_benchmarks_operands_have_their_layouts():
    torch = pytest.importorskip("torch")
    from gemmery.cli.benchmark import wide as suites

    for case in [case for cases in suites.CASES.values() for case in cases]:
        a, b = case._replace(size=type(case.size)(8, 8, 16)).operands("cpu")
        assert (a.stride(1) == 1, b.stride(1) == 1) == (case.layout[0] == "t", case.layout[1] == "t")
        torch.testing.assert_close(gm.matmul(a, b, precision=case.precision), suites.cublas(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_one_graph_follows_the_values(dtype):
    """At a size that is emulated unforced. Each replay decides anew."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    a, b = torch.randn(2, 4096, 4096, dtype=getattr(torch, dtype), device="cuda")
    gm.matmul(a, b, **EMULATED)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gm.matmul(a, b, **EMULATED)
    exact, kept = wide(a[::256].cpu().numpy()) @ wide(b[:, ::256].cpu().numpy()), a[5, 5].clone()
    for value in (kept, math.inf, kept):
        a[5, 5] = value
        graph.replay()
        default = gm.matmul(a, b)
        assert torch.equal(found[6:], default[6:]) == (value is not kept)
    ours, theirs = (np.linalg.norm(each[::256, ::256].cpu().numpy() - exact) for each in (found, a @ b))
    assert ours <= theirs


@pytest.mark.gpu
@pytest.mark.parametrize("types", [("f32", "f32"), ("f64", "f64"), ("c64", "c64")], ids="-".join)
def test_k_past_two_to_the_seventeenth(at_any_size, rng, types):
    a, b = (np.tile(each, (1, 257)) for each in (normal(rng, (32, K), dtype) for dtype in types))
    found, ran_natively = both_ways(Backend("cuda"), a, b.T)
    assert not ran_natively and share_of_bound(found[::16, ::16], a[::16], b[::16].T) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_gradients_are_emulated_too(device, at_any_size, dtype):
    import torch

    a, b, given = torch.randn(3, 512, 512, dtype=getattr(torch, dtype), device=device)
    found = torch.autograd.grad(gm.matmul(a.requires_grad_(), b.requires_grad_(), **EMULATED), (a, b), given)
    x, y, z = (each.detach().to(torch.complex128) for each in (a, b, given))
    for ours, exact in zip(found, (z @ y.mH, x.mH @ z), strict=True):
        assert_emulated(ours.cpu().numpy(), exact.cpu().numpy())
    assert torch.equal(found[0], torch.autograd.grad(gm.matmul(a, b), a, given)[0]) == (device == "cpu")

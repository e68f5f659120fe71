"""Outputs that share memory with inputs, with each other or with themselves."""

import itertools

import numpy as np
import pytest
from harness import assert_exact, guarded, holding, integers, wide
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from test_emulated import EMULATED, at_any_size  # noqa: F401
from test_epilogues import MAINLOOPS
from test_matmul import fixed
from test_split import in_cluster

import gemmery as gm


def test_a_square_into_itself(backend):
    a = holding(np.ones((2048, 2048)), "f16")
    backend.matmul(a, a, out=a)
    assert (a == 2048).all()


def test_out_may_overlap_an_operand_or_c(backend, rng):
    a, b, c = (integers(rng, (201, 200), "f16", limit=1) for _ in range(3))
    expected = wide(a[:200]) @ wide(a[:200])
    backend.matmul(a[:200], a[:200], out=a[:200], **fixed(backend))
    assert_exact(a[:200], expected)
    for source, target in ((c[:200], c[:200]), (c[:200], c[1:]), (c[:200].T, c[:200]), (c[7], c[:200])):
        expected = wide(b[:200]) @ wide(b[1:]) + wide(source)
        backend.matmul(b[:200], b[1:], c=source, out=target, **fixed(backend))
        assert_exact(target, expected)


FAMILIES = {
    "complex": ("c64", lambda a: (a, a), {}),
    "emulated": ("f32", lambda a: (a, a), EMULATED),
    "symmetric": ("f16", lambda a: (a, a.T), {"symmetric": True}),
    "gathered": ("f16", lambda a: (gm.Gathered(a, np.arange(len(a))[::-1].copy()), a), {}),
    "streaming": ("f16", lambda a: (a, a), {"config": gm.Config(mainloop="streaming", tile=(32, 32, 16), split_k=1)}),
    "cluster": ("f16", lambda a: (a, a), {"config": in_cluster(2, tile=(128, 128, 64))}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_may_write_over_its_operand(kernels, at_any_size, rng, family):  # noqa: F811
    dtype, operands, keywords = FAMILIES[family]
    a = integers(rng, (520, 520) if family == "emulated" else (136, 136), dtype, limit=1)
    expected = gm.matmul(*operands(a))
    kernels.matmul(*operands(a), out=a, **keywords)
    assert np.array_equal(a, expected)


def test_a_reduction_may_write_over_its_operand(kernels, rng):
    a = integers(rng, (200, 200), "f32", limit=1)
    expected = (wide(a) @ wide(a)).sum(axis=1)
    kernels.matmul(a, a, out=a[0], epilogue=gm.reduce.sum)
    assert_exact(a[0], expected)


def test_out_may_hold_a_scale_an_argument_or_ends(backend, rng):
    a, out = integers(rng, (200, 200), "f16"), integers(rng, (200, 200), "f32")
    expected = wide(a) @ wide(a) * wide(out[:, :1]) - wide(out[0])
    keywords = {"epilogue": lambda acc, x: acc - x, "args": (out[0],), **fixed(backend)}
    backend.matmul(gm.Scaled(a, out[:, :1]), a, out=out, **keywords)
    assert_exact(out, expected)
    out = holding(np.full((200, 200), 150), "i32")
    backend.ragged_matmul(a, a[None], out[0, :1], out=out, **fixed(backend))
    assert_exact(out, wide(a) @ wide(a) * (np.arange(200) < 150)[:, None])


@pytest.mark.parametrize("name", MAINLOOPS)
def test_several_outputs_may_replace_the_arguments_that_they_read(backend, rng, name):
    dtype, config = MAINLOOPS[name]
    a, x, y = (integers(rng, (144, 144), dtype, limit=1) for _ in range(3))
    expected = wide(y), wide(a) @ wide(a) + wide(x)
    keywords = {} if backend.name == "cpu" else {"config": config}
    backend.matmul(a, a, epilogue=lambda acc, x, y: (y, acc + x), args=(x, y), out=(x, y), **keywords)
    assert_exact(np.stack([x, y]), np.stack(expected))


def test_outputs_may_interleave_or_replace_other_members_inputs(backend, rng):
    a, out = [integers(rng, (32, 32), "f32") for _ in range(2)], guarded((32, 64), "f32")
    expected = [wide(x) @ wide(x) for x in a]
    backend.grouped_matmul(a, a, out=[out[:, :32], out[:, 32:]])
    assert_exact(out, np.hstack(expected))
    backend.grouped_matmul(a, a, out=a[::-1])
    assert_exact(np.stack(a[::-1]), np.stack(expected))


def test_an_output_that_overlaps_itself_is_refused(backend):
    a, memory = holding(np.ones((8, 8)), "f16"), guarded((200,), "f16")
    for strides in ((14, 2), (0, 2)):
        with pytest.raises(gm.ShapeError, match="overlaps itself"):
            backend.matmul(a, a, out=as_strided(memory, (8, 8), strides))
    assert np.isnan(memory).all()
    assert (backend.matmul(a, a, out=as_strided(memory, (8, 8), (16, 18))) == 8).all()


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_read_only_output_is_refused(device):
    a, out = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
    with gm.device(device):
        gm.matmul(a, a, out=out)
        out.flags.writeable = False
        with pytest.raises(gm.ShapeError, match="read-only"):
            gm.matmul(a, a, out=out)


def test_strides_too_tangled_to_check_are_refused(rng):
    out = as_strided(guarded((1,), "f32"), (*[2] * 30, 1, 1), (*4 * rng.integers(2**40, 2**41, 30), 4, 4))
    with pytest.raises(gm.ShapeError, match="tangled"):
        gm.matmul(np.broadcast_to(np.float32(1), out.shape), np.ones((1, 1), np.float32), out=out)


blocks = st.tuples(*[st.builds(slice, st.integers(0, 11), st.integers(0, 12), st.sampled_from([1, 1, 2, 3, -1]))] * 2)


@settings(max_examples=400)
@given(st.lists(st.tuples(blocks, st.booleans(), st.sampled_from([0, 0, 5])), min_size=2, max_size=4))
def test_outputs_are_refused_exactly_when_they_share_an_element(views):
    memory, outs, places = np.zeros(160, np.float32), [], []
    for block, transposed, start in views:
        for flat, found in ((memory, outs), (np.arange(160), places)):
            view = flat[start : start + 144].reshape(12, 12)[block]
            found.append(view.T if transposed else view)
    a = [np.ones((len(out), 1), np.float32) for out in outs]
    b = [np.ones((1, out.shape[1]), np.float32) for out in outs]
    if any(np.intersect1d(*pair).size for pair in itertools.combinations(places, 2)):
        with pytest.raises(gm.ShapeError, match="outputs overlap"):
            gm.grouped_matmul(a, b, out=outs)
    else:
        gm.grouped_matmul(a, b, out=outs)
        assert memory.sum() == sum(out.size for out in outs)

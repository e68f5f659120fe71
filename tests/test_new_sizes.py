"""New sizes are planned from what earlier ones left, which must never change a plan or a refusal."""

import random

import numpy as np
import pytest
from harness import Keeping, guarded, job_of, launches_of

import gemmery as gm
from gemmery.api.products import call_of
from gemmery.interop.numpy import ARRAYS
from gemmery.problem import group
from gemmery.runtime.hosts import running_on
from gemmery.runtime.memo import Memo
from gemmery.runtime.pipeline import look_up, prepare
from gemmery.selection import approaches

SIZES = (1, 2, 7, 8, 20, 24, 63, 64, 72, 255, 256, 264, 1000)


def described(launches):
    return [
        (
            x.source.text(),
            x.params.data,
            x.params.addresses,
            x.params.maps,
            x.blocks,
            np.asarray(x.params.address_table).tolist(),
        )
        for x in launches
    ]


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_does_not_depend_on_the_sizes_before_it(seed):
    draw, types = random.Random(seed), [("bf16", "bf16"), ("f32", "f32"), ("f16", "e4m3")][seed % 3]
    a, b, c = (guarded((1000, 1000), dtype, draw.choice("tn")) for dtype in (*types, "f32"))
    sizes = [(draw.choice(SIZES), draw.choice((20, 64)), draw.choice((63, 64))) for _ in range(30)]
    calls = [(a[:m, :k], b[:k, :n], c[:m, :n]) for m, n, k in sizes]
    found = [described(launches_of(gm.matmul, x, y, c=z, out=z)) for x, y, z in calls]
    for (x, y, z), launches in zip(calls, found, strict=True):
        approaches._known.clear()
        assert described(launches_of(gm.matmul, x, y, c=z, out=z)) == launches


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_new_m_gets_the_launches_that_a_first_call_would(dtype):
    x, w, bias = guarded((6000, 520), dtype), guarded((520, 1032), dtype, "n"), guarded((1032,), "f32")
    inputs = [x[:m] for m in (*SIZES, *random.Random(0).sample(range(6000), 40))]
    inputs += [x[: b * s].reshape(b, s, 520) for b, s in ((2, 70), (3, 50), (150, 1), (1, 99))]
    inputs += [x[:400].reshape(2, 200, 520)[:, :70], x[:300:2], x[:280:2]]
    memo, resized = Memo(), 0
    with running_on(Keeping()):
        for a in inputs:
            for keywords in ({}, {"c": bias}, {"c": np.broadcast_to(bias, (*a.shape[:-1], 1032)).copy()}):
                launcher = look_up(ARRAYS, call_of("a test", gm.matmul, (a, w), keywords), memo)[0]
                anew, resized = prepare(launcher.request), resized + (not launcher.choices)
                assert (described(launcher.executable), [*launcher.outs]) == (described(anew.executable), [*anew.outs])
    assert resized > 80


def member(draw, dtype):
    def array(*shape):
        return guarded(shape, dtype, draw.choice("ttn"), draw.choice((0, 0, 3)), draw.choice((0, 0, 0, 1)))

    m, n, k = (draw.choice((0, *SIZES[:6])) for _ in range(3))
    return array(m, k), array(k, n), array(*draw.choice([(m, n), (n,), (m, 1), ()])), array(m, n)


def as_group(members):
    a, b, c, out = map(list, zip(*members, strict=True))
    return (gm.grouped_matmul, a, b), {"c": c, "out": out}


@pytest.mark.parametrize("dtype", ["f64", "bf16"])
def test_a_group_does_not_depend_on_the_groups_before_it(dtype):
    draw = random.Random(0)
    calls = [as_group([member(draw, dtype) for _ in range(100)]) for _ in range(3)]
    found = [described(launches_of(*operands, **keywords)) for operands, keywords in calls]
    for (operands, keywords), launches in zip(calls, found, strict=True):
        group._examples.clear()
        assert described(launches_of(*operands, **keywords)) == launches


def overlapping(out):
    return np.lib.stride_tricks.as_strided(out, strides=(out.strides[0] // 2, out.strides[1]))


FAULTS = {
    "K": lambda a, b, c, out: (a, b[:-16], c, out),
    "c": lambda a, b, c, out: (a, b, c[:-16], out),
    "out": lambda a, b, c, out: (a, b, c, out[:-16]),
    "overlap": lambda a, b, c, out: (a, b, c, overlapping(out)),
    "type": lambda a, b, c, out: (a, b, c.astype(np.float32), out),
    "rank": lambda a, b, c, out: (a[None], b, c, out),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_member_among_its_like_is_refused_by_its_number(fault):
    members = [tuple(guarded((size, size), "f64") for _ in range(4)) for size in (32, 48, 64, 48, 32)]
    job_of(*as_group(members)[0], **as_group(members)[1])
    members[3], members[4] = FAULTS[fault](*members[3]), FAULTS[fault](*members[4])
    operands, keywords = as_group(members)
    with pytest.raises(gm.GemmError, match="problem 3"):
        job_of(*operands, **keywords)

"""Thread maps and tile orders. CUTLASS's own header computed the values in data/thread_maps.json."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmery as gm
from gemmery.kernels.parameters import divisor_values


def cases(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def covers_once(thread_map):
    visits = np.zeros((thread_map.tile_rows, thread_map.shape.column), int)
    for thread in range(thread_map.threads):
        for row, column in thread_map.accesses(thread):
            visits[row, np.arange(column, column + thread_map.elements_per_access)] += 1
    return (visits == 1).all()


@pytest.mark.parametrize("case", cases("thread_maps"), ids=lambda case: case["name"])
def test_known_maps(case):
    sizes = {name: case[name] for name in ("threads", "elements_per_access", "element_bits")}
    thread_map = gm.ThreadMap(shape=gm.TileShape(**case["shape"]), count=gm.TileShape(**case["count"]), **sizes)
    assert (thread_map.access_width, thread_map.access_rows, thread_map.tile_rows) == (
        case["access_width"],
        case["access_rows"],
        case["tile_rows"],
    )
    for ours, expected in ((thread_map, case), (thread_map.compacted, case["compacted"])):
        assert (ours.iterations._asdict(), ours.delta._asdict()) == (expected["iterations"], expected["delta"])
        assert [list(ours.initial_offset(thread)) for thread in range(case["threads"])] == expected["initial_offset"]
        assert covers_once(ours)


def mostly_powers_of_two(*others):
    return st.sampled_from([1, 1, 2, 2, 4, 4, 8, *others])


def test_every_accepted_map_covers_its_tile_once():
    accepted = []

    @settings(max_examples=1500)
    @given(
        shape=st.tuples(
            st.sampled_from([8, 24, 32, 64, 96, 128, 256]),
            mostly_powers_of_two(3, 8, 12),
            mostly_powers_of_two(3),
            st.sampled_from([1, 1, 2, 3]),
            st.just(1),
        ),
        count=st.tuples(st.just(1), st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.just(1)),
        warps=mostly_powers_of_two(3, 6),
        vector=mostly_powers_of_two(3),
        bits=st.sampled_from([4, 8, 16, 32, 64]),
    )
    def check(shape, count, warps, vector, bits):
        try:
            thread_map = gm.ThreadMap(
                shape=gm.TileShape(*shape),
                count=gm.TileShape(*count),
                threads=32 * warps,
                elements_per_access=vector,
                element_bits=bits,
            )
        except gm.ConfigError:
            return
        accepted.append(thread_map)
        assert covers_once(thread_map)
        assert covers_once(thread_map.compacted)

    check()
    assert len(accepted) > 100


@pytest.mark.parametrize(
    ("shape", "threads", "message"),
    [
        ((64, 8, 1, 4, 1), 64, "shape.cluster"),
        ((256, 2, 1, 1, 1), 128, "shape.row"),
        ((60, 8, 1, 1, 1), 32, "shape.column"),
        ((64, 8, 1, 1, 1), 48, "threads"),
        ((64, 0, 1, 1, 1), 32, "at least 1"),
        ((64, 1, 1, 1, 1), 32, "access width"),
    ],
)
def test_maps_that_would_not_cover_are_refused(shape, threads, message):
    with pytest.raises(gm.ConfigError, match=message):
        gm.ThreadMap(
            shape=gm.TileShape(*shape),
            count=gm.TileShape(1, 1, 1, 1, 1),
            threads=threads,
            elements_per_access=8,
            element_bits=16,
        )


@pytest.mark.parametrize("case", cases("tile_order"))
def test_known_tile_orders(case):
    assert gm.tile_order(case["tiles_m"], case["tiles_n"], case["m01"]) == list(map(tuple, case["order"]))


@pytest.mark.parametrize("band", [1, 2, 8])
def test_kernels_take_tiles_in_that_order(band):
    """Tiles go to one block in turn, and the kernel's own op counts how many elements came before."""
    count = gm.ops.define("count", cuda="[] { static int seen = 0; return T(seen++); }()", numpy=lambda x: x)
    a, b = np.ones((5 * 64, 64), np.float16), np.ones((64, 3 * 64), np.float16)
    config = gm.Config(tile=(64, 64, 64), cluster=(1, 1), pingpong=False, split_k=1, band=band)
    with gm.device("emulator", sms=1):
        seen = gm.matmul(a, b, epilogue=count, out_dtype="f32", config=config)[::64, ::64]
    assert sorted(np.ndindex(5, 3), key=seen.__getitem__) == gm.tile_order(5, 3, band)


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 300))
def test_prepared_divisors(number, divisor):
    prepared = divisor_values(divisor)
    assert prepared["multiplier"] < 2**32
    for n in (number, number // divisor * divisor, max(0, number // divisor * divisor - 1), 2**31 - 1):
        assert n * prepared["multiplier"] >> prepared["shift"] == n // divisor

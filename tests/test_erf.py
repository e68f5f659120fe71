"""The host's error function, against the C library's."""

import math

import numpy as np
import pytest

import gemmery as gm


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_within_two_units_in_the_last_place(rng, dtype):
    tiny = np.geomspace(np.finfo(dtype).tiny, 1, 5000)
    x = np.concatenate([rng.uniform(-7, 7, 40_000), rng.uniform(0, 0.02, 10_000), tiny, -tiny]).astype(dtype)
    found, expected = gm.ops.erf(x), np.array([math.erf(each) for each in x.tolist()])
    assert found.dtype == dtype
    assert (np.abs(found - expected) <= 2 * np.finfo(dtype).eps * np.abs(expected)).all()


def test_special_values_and_shapes():
    found = gm.ops.erf(np.array([[np.nan, np.inf], [-1e300, -0.0]]).T)
    np.testing.assert_array_equal(found, [[np.nan, -1], [1, 0]])
    assert np.signbit(found[1, 1]) and gm.ops.erf(np.empty((0, 3))).shape == (0, 3)
    assert gm.ops.erf(0.5) == pytest.approx(math.erf(0.5), rel=1e-7)

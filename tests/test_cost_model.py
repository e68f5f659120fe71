"""The cost model's regret on the timings that it was fitted to: its choice's time over the best one's."""

import numpy as np
import pytest
import timings

from gemmery.cli.benchmark.suites import SUITES
from gemmery.selection.estimate import CYCLES_PER_MICROSECOND


@pytest.fixture(scope="module")
def cases():
    return timings.load()


def test_the_timings_still_describe_todays_kernels(cases):
    _, stored = timings.read(timings.FILE)
    assert [case.name for case in cases if len(case.timed) < 0.9 * len(stored[case.name])] == []
    assert len(cases) == len(stored) > 400


def test_regret(cases):
    regrets = {case.name: case.timed[0][1] / min(time for _, time in case.timed) for case in cases}
    assert np.mean(list(regrets.values())) < 1.02
    assert np.quantile(list(regrets.values()), 0.95) < 1.1
    assert max(regrets.values()) < 1.45
    for name, suite in SUITES.items():
        if found := [regrets[workload.name] for workload in suite if workload.name in regrets]:
            assert np.mean(found) < 1.04, name


def test_regret_where_cublas_won():
    regrets = [case.timed[0][1] / min(time for _, time in case.timed) for case in timings.load(timings.LOSERS)]
    assert len(regrets) > 50 and np.mean(regrets) < 1.05 and max(regrets) < 1.45


def test_estimates_are_near_the_times(cases):
    errors = [np.log(case.timed[0][0].cycles / CYCLES_PER_MICROSECOND / case.timed[0][1]) for case in cases]
    assert np.median(np.abs(errors)) < 0.08

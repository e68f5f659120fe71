"""The fuzzer: that it passes right kernels, catches wrong ones, and draws what it claims to."""

import ctypes
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from harness import NO_GPU

import gemmery as gm
from gemmery.cli.fuzz import Array, Device, check, reference
from gemmery.cli.fuzz.case import arrays_in
from gemmery.cli.fuzz.variations import trials
from gemmery.problem.dtypes import OPERAND_TYPES, OUTPUT_TYPES
from gemmery.problem.rounding import round_to
from gemmery.runtime.emulator.backend import EmulatedExecutable


def verified(gemmery, options):
    status, printed = gemmery("verify", "--json", *options.split())
    return status, json.loads(printed)


def test_a_seeded_run_on_the_emulator(gemmery):
    status, report = verified(gemmery, "--device Emulator --cases 80 --kernels 8 --jobs 2")
    assert (status, report["cases"], report["failures"]) == (0, 80, [])
    assert 8 <= report["kernels"] <= 16  # A group of mixed layouts takes two.


def test_an_older_architecture(gemmery):
    status, printed = gemmery(*["verify", "--arch", "7.5", "--mainloop", " MMA ", "--cases", "6", "--kernels", "1"])
    assert (status, "6 cases on the emulator as sm_75, seed 0: all passed" in printed) == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_seeded_run_on_the_gpu(gemmery, jobs):
    status, report = verified(gemmery, f"--cases 200 --kernels 10 --seed {jobs} --jobs {jobs}")
    assert (status, report["cases"], report["failures"]) == (0, 200, [])
    assert report["device"].startswith("NVIDIA")


@pytest.fixture
def sabotage(monkeypatch):
    """After every emulated call, inverts the byte at the address that `place` gives."""

    def install(place):
        run = EmulatedExecutable.run

        def faulty(self, addresses, *rest):
            run(self, addresses, *rest)
            ctypes.c_uint8.from_address(place(addresses, self.workspace_bytes)).value ^= 0xFF

        monkeypatch.setattr(EmulatedExecutable, "run", faulty)

    return install


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda addresses, _: addresses[2] + 12 * 4 + 3, r"1 of 72 elements of output 0 are wrong.*\[1, 0\] is"),
        (lambda addresses, _: addresses[2] + 8 * 4, r"1 byte\(s\) outside the outputs.* \+32 bytes from"),
        (lambda addresses, _: addresses[2] - 1, "outside the outputs.* -1 bytes from"),
        (lambda addresses, _: addresses[0], "outside the outputs.*'f16'"),
        (lambda addresses, _: addresses[-1] - 1, "beside the workspace"),
        (lambda addresses, size: addresses[-1] + size, "beside the workspace"),
    ],
)
def test_one_wrong_byte_is_caught(sabotage, place, message):
    a, b = Array("f16", (9, 40), (41, 1), 1, fill=3, seed=1), Array("f16", (40, 8), (1, 40), fill=3, seed=2)
    out = Array("f32", (9, 8), (12, 1))
    check(Device("emulator"), gm.matmul, a, b, out=out)
    sabotage(place)
    with pytest.raises(AssertionError, match=message):
        check(Device("emulator"), gm.matmul, a, b, out=out)


def test_an_output_that_is_never_written_is_caught(monkeypatch):
    monkeypatch.setattr(EmulatedExecutable, "run", lambda *_: None)
    a, b = Array("f16", (9, 0), (1, 1)), Array("f16", (0, 8), (8, 1))
    with pytest.raises(AssertionError, match=r"72 of 72 .* is nan, not 0\.0"):
        check(Device("emulator"), gm.matmul, a, b, out=Array("f32", (9, 8), (8, 1)))


def test_a_failure_prints_a_call_that_runs(gemmery, sabotage):
    sabotage(lambda addresses, _: addresses[-1] - 1)
    status, report = verified(gemmery, "--device emulator --cases 9 --kernels 3 --jobs 1")
    assert (status, report["cases"], len(report["failures"])) == (1, 3, 3)
    for failure in report["failures"]:
        with pytest.raises(AssertionError, match=failure["fault"]):
            exec(failure["call"], {})
    status, printed = gemmery(*["verify", "--device", "emulator", "--cases", "1"])
    assert (status, "1 FAILED" in printed, report["failures"][0]["call"] in printed) == (1, True, True)
    assert subprocess.run([sys.executable, "-c", report["failures"][0]["call"]], check=False).returncode == 0


def test_the_cases_are_seeded_and_cover_the_features():
    def drawn(recipe):
        return list(itertools.islice(trials(f"0 {recipe}", Device("emulator", "sm_90"), None), 6))

    def scripts(found):
        return [trial.case.script(trial.device) for trial in found]

    recipes = [drawn(recipe) for recipe in range(120)]
    assert scripts(drawn(0)) == scripts(recipes[0]) != scripts(recipes[1])
    assert all(trial.planned and trial.products <= found[0].products for found in recipes for trial in found)
    everything = list(itertools.chain(*recipes))
    text = "".join(scripts(everything))
    features = "grouped_ ragged_ partitioned_ Scaled( Mapped( tf32 bf16x6 gelu alpha=0.0 beta=0.0 nans=1 sms= 'stream'"
    assert [word for word in (*features.split(), "'wgmma'", "'mma'", "'simt'") if word not in text] == []
    arrays = [array for trial in everything for array in arrays_in(trial.case.operands[:2])]
    assert {array.dtype for array in arrays} == {dtype.short for dtype in OPERAND_TYPES}
    assert any(0 in array.shape for array in arrays)
    assert any(min(array.strides, default=0) < 0 for array in arrays)
    assert sum(not trial.products for trial in everything) < len(everything) / 8


@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
def test_the_references_rounding_agrees_with_the_librarys(rng, dtype):
    values = np.append(np.ldexp(rng.integers(-5000, 5000, 20000), rng.integers(-36, 24, 20000)), np.nan)
    np.testing.assert_array_equal(reference.rounded(values, dtype.numpy), round_to(values, dtype).astype(np.float64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cpu", "cuda or emulator"),
        ("--device cuda --arch sm_80", "--arch describes the emulator"),
        ("--arch sm_52", "sm_70"),
        ("--arch sm_80 --mainloop tensor", "'wgmma' or 'mma'"),
        ("--arch sm_80 --mainloop wgmma --cases 1", "needs a Hopper GPU"),
        ("--cases 0", "Invalid value"),
        pytest.param("", "--device emulator", marks=pytest.mark.skipif(not NO_GPU, reason="there is a GPU")),
    ],
)
def test_errors_are_messages(gemmery, options, message):
    status, printed = gemmery("verify", *options.split())
    assert (status != 0, message in printed) == (True, True), printed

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
from gemmery.cli.fuzz import Array, Device, check, machine
from gemmery.cli.fuzz.case import arrays_in, leaves_in
from gemmery.cli.fuzz.expected import rounded, wide
from gemmery.cli.fuzz.families.registry import FAMILIES
from gemmery.cli.fuzz.variations import Draw, trials
from gemmery.problem.dtypes import OPERAND_TYPES, OUTPUT_TYPES
from gemmery.problem.rounding import round_to
from gemmery.runtime.cuda import driver
from gemmery.runtime.emulator.backend import EmulatedExecutable


def verified(gemmery, options):
    status, printed = gemmery("verify", "--json", *options.split())
    return status, json.loads(printed)


def drawn(family, turn, count):
    return list(itertools.islice(trials(Draw(f"0 {turn}", Device("cpu"), family, turn)), count))


def scripts(found):
    return "".join(trial.case.script(trial.device) for trial in found)


def test_a_seeded_run_on_the_emulator(gemmery):
    status, report = verified(gemmery, "--device Emulator --family plain --cases 60 --kernels 6 --jobs 2")
    assert (status, report["cases"], report["failures"]) == (0, 60, [])
    assert 6 <= report["kernels"] <= 12  # A group of mixed layouts takes two.


def test_every_family_runs_unless_some_are_named(gemmery):
    options = f"--device cpu --seed 1 --cases {4 * len(FAMILIES)} --kernels {len(FAMILIES)} --jobs 1"
    status, report = verified(gemmery, options)
    assert (status, report["families"]) == (0, dict.fromkeys(FAMILIES, 4))
    status, report = verified(gemmery, "--device cpu --family Reduce,gather --family cluster --cases 9 --jobs 1")
    assert (status, report["cases"], list(report["families"])) == (0, 9, ["gather", "reduce", "cluster"])


def test_a_short_run_still_meets_every_family_that_is_named(gemmery):
    status, report = verified(gemmery, "--device cpu --family plain,gather,quantize,reduce --cases 4 --jobs 1")
    assert (status, list(report["families"].values())) == (0, [1] * 4)


def test_an_older_architecture(gemmery):
    status, printed = gemmery(*["verify", "--arch", "7.5", "--mainloop", " MMA ", "--cases", "6", "--kernels", "1"])
    assert (status, "6 cases on the emulator as sm_75, seed 0: all passed" in printed) == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_seeded_run_on_the_gpu(gemmery, jobs):
    status, report = verified(gemmery, f"--cases 200 --kernels 13 --seed {jobs} --jobs {jobs}")
    assert (status, report["cases"], report["failures"]) == (0, 200, [])
    assert report["device"].startswith("NVIDIA")


def test_planning_for_few_multiprocessors_leaves_the_gpu_as_it_is(monkeypatch):
    card = object.__new__(driver.Gpu)
    card.index, card.target = 0, Device("cpu").target
    monkeypatch.setattr(driver, "gpu", lambda _: card)
    monkeypatch.setattr(machine, "gpu", driver.gpu)
    monkeypatch.setattr(machine, "_backend", machine._backend.__wrapped__)
    assert [Device("cuda", sms=sms).target.sms for sms in (3, None)] == [3, 132]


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


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_catches_one_wrong_element_of_any_output(family, monkeypatch):
    run, outputs, spoiled = Device.run, [], []

    def faulty(self, arena):
        aftermath = run(self, arena)
        outputs[:] = leaves_in(aftermath.returned)
        for output in (outputs[index] for index in spoiled):
            at = np.unravel_index(np.abs(np.nan_to_num(wide(output), posinf=0, neginf=0)).argmax(), output.shape)
            output[at] = wide(output[at]) / 2 if 0.01 < abs(wide(output[at])) < np.inf else 1
        return aftermath

    monkeypatch.setattr(Device, "run", faulty)
    for turn in range(4):
        (trial,) = drawn(family, turn, 1)
        spoiled.clear()
        exec(script := scripts([trial]), {})
        for index in [index for index, output in enumerate(outputs) if isinstance(output, np.ndarray) and output.size]:
            spoiled[:] = [index]
            with pytest.raises(AssertionError, match=f"1 of .* elements of output {index} are wrong"):
                exec(script, {})
        assert spoiled


def test_a_failure_prints_a_call_that_runs(gemmery, sabotage):
    sabotage(lambda addresses, _: addresses[-1] - 1)
    status, report = verified(gemmery, "--device emulator --family plain --cases 9 --kernels 3 --jobs 1")
    assert (status, report["cases"], len(report["failures"])) == (1, 3, 3)
    for failure in report["failures"]:
        with pytest.raises(AssertionError, match=failure["fault"]):
            exec(failure["call"], {})
    status, printed = gemmery(*["verify", "--device", "emulator", "--family", "plain", "--cases", "1"])
    assert (status, "1 FAILED" in printed, report["failures"][0]["call"] in printed) == (1, True, True)
    assert subprocess.run([sys.executable, "-c", report["failures"][0]["call"]], check=False).returncode == 0


def test_the_cases_are_seeded_and_cover_the_features():
    recipes = [drawn("plain", turn, 6) for turn in range(120)]
    assert scripts(drawn("plain", 0, 6)) == scripts(recipes[0]) != scripts(recipes[1])
    assert all(trial.planned and trial.products <= found[0].products for found in recipes for trial in found)
    everything = list(itertools.chain(*recipes))
    text = scripts(everything)
    features = "grouped_ ragged_ partitioned_ Scaled( Mapped( tf32 bf16x6 gelu alpha=0.0 beta=0.0 nans=1 sms= 'stream'"
    assert [word for word in (*features.split(), "'wgmma'", "'mma'", "'simt'") if word not in text] == []
    assert "instruction=(16, 8, 4)" in text  # No default kernel has it.
    arrays = [array for trial in everything for array in arrays_in(trial.case.operands[:2])]
    assert {array.dtype for array in arrays} == {dtype.short for dtype in OPERAND_TYPES}
    assert any(0 in array.shape for array in arrays)
    assert any(min(array.strides, default=0) < 0 for array in arrays)
    assert sum(not trial.products for trial in everything) < len(everything) / 8


@pytest.mark.parametrize(
    ("family", "features"),
    [
        ("complex", "'c64' 'c128' ops.conj"),
        ("lowbit", "'int4' 'mxfp4' 'nvfp4' 'i8' 'e4m3' 'mixed'"),
        ("emulated", "'emulated' 'f32' 'f64' 'c64' 'c128' ramp="),
        ("gather", "axis=-1 axis=-2"),
        ("symmetric", "symmetric=True Transposed("),
        ("reduce", "reduce.sum reduce.max reduce.min reduce.argmax reduce.argmin reduce.logsumexp"),
        ("quantized-result", "block=(1, block=(128, quantize( scale="),
        ("streaming", "'streaming'"),
        ("cluster", "combiner='cluster'"),
    ],
)
def test_a_familys_first_recipes_cover_its_features(family, features):
    text = scripts(trial for turn in range(12) for trial in drawn(family, turn, 1))
    assert [word for word in features.split() if word not in text] == []


@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
def test_the_references_rounding_agrees_with_the_librarys(rng, dtype):
    values = np.append(np.ldexp(rng.integers(-5000, 5000, 20000), rng.integers(-36, 24, 20000)), np.nan)
    np.testing.assert_array_equal(rounded(values, dtype.numpy), round_to(values, dtype).astype(np.float64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device tpu", "cuda, emulator or cpu"),
        ("--device cpu --family gathers", "use one of plain, "),
        ("--device cpu --arch sm_80 --family cluster", "no case of cluster can run on sm_80"),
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

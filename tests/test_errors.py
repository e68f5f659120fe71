"""Bad input gets the matching error, which names the cause, before anything is written."""

import subprocess
import sys

import numpy as np
import pytest
from harness import NO_GPU, Backend, guarded

import gemmery as gm

SQUARE = np.ones((8, 8), np.float16)


def test_the_error_classes():
    for ours, theirs in (
        (gm.ShapeError, ValueError),
        (gm.ConfigError, ValueError),
        (gm.DTypeError, TypeError),
        (gm.DeviceError, RuntimeError),
    ):
        assert issubclass(ours, gm.GemmError)
        assert issubclass(ours, theirs)


@pytest.mark.parametrize(
    ("b", "keywords", "error", "message"),
    [
        (SQUARE[:7], {}, gm.ShapeError, "K is 8 in a but 7 in b"),
        (SQUARE[0, 0, ...], {}, gm.ShapeError, "b is a scalar"),
        (SQUARE[:, :7], {}, gm.ShapeError, r"out has shape \(8, 8\), but the result has \(8, 7\)"),
        ((SQUARE, SQUARE.astype(np.float32)), {"epilogue": lambda x, y: x}, gm.DTypeError, "all Bs must have one type"),
        (SQUARE.astype(np.complex64), {}, gm.DTypeError, "the result is complex, but out is float16"),
        (SQUARE.astype(np.int32), {}, gm.DTypeError, "b cannot be int32"),
        (SQUARE, {"c": np.ones((3, 8))}, gm.ShapeError, "c has shape"),
        (SQUARE, {"beta": 1}, gm.ConfigError, "no c"),
        (SQUARE, {"alpha": "2"}, gm.DTypeError, "must be numbers"),
        (SQUARE, {"out_dtype": "float32"}, gm.DTypeError, "out is float16, but out_dtype is float32"),
        (SQUARE, {"out_dtype": "float17"}, gm.DTypeError, "float17"),
        (SQUARE, {"out_dtype": {}}, gm.DTypeError, "out_dtype"),
        (SQUARE, {"precision": "tf32"}, gm.ConfigError, "for float32 inputs"),
        (SQUARE, {"precision": "high"}, gm.ConfigError, "tf32, bf16x6"),
        (SQUARE, {"precision": ["tf32"]}, gm.DTypeError, "precision"),
        (SQUARE, {"config": {"stages": 3}}, gm.ConfigError, "gm.Config"),
        ((SQUARE, SQUARE), {"c": SQUARE}, gm.ConfigError, "single B"),
    ],
)
def test_bad_calls(backend, b, keywords, error, message):
    out = guarded((8, 8), "f16")
    with pytest.raises(error, match=message):
        backend.matmul(SQUARE.copy(), b, out=out, **keywords)
    assert np.isnan(out).all()


def test_things_that_are_not_plain_arrays():
    for bad in ("text", None, np.ma.masked_array(SQUARE), [[1.0], [2.0, 3.0]]):
        for operands in ((bad, SQUARE), (SQUARE, bad)):
            with pytest.raises(gm.DTypeError):
                gm.matmul(*operands)
    assert gm.matmul([[1.0, 2.0]], [3.0, 4.0]).tolist() == [11]
    assert gm.matmul(np.array([[1, 2]], ">f4"), np.array([3, 4], "<f4")).tolist() == [11]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": (256, 256, 64)}, "wgmma: a 256x256 tile needs 256 registers"),
        ({"mainloop": "wgmma", "tile": (100, 128, 64)}, "M must be a multiple"),
        ({"mainloop": "wgmma", "tile": (128, 100, 64)}, "N must be a multiple of 8"),
        ({"mainloop": "wgmma", "tile": (128, 128, 32)}, "K must be a multiple of 64"),
        ({"mainloop": "wgmma", "tile": (128, 256, 64), "stages": 5}, "shared memory"),
        ({"cluster": (4, 4)}, "8 blocks at most"),
        ({"mainloop": "mma", "cluster": (2, 1)}, "only the wgmma mainloop"),
        ({"mainloop": "mma", "tile": (128, 128, 32), "warps": (3, 2, 1)}, "do not divide"),
        ({"instruction": (16, 8, 16), "tile": (48, 64, 32), "warps": (2, 2, 1)}, r"multiple of \(16, 8, 16\)"),
        ({"instruction": (16, 8, 32)}, "its instructions for float16"),
        ({"accumulator": "int32"}, "accumulates float16 in"),
        ({"scheduler": "host"}, "grouped_matmul only"),
    ],
)
def test_impossible_configs_are_explained(fields, message):
    with pytest.raises(gm.ConfigError, match=message):
        Backend("emulator").matmul(SQUARE, SQUARE, config=gm.Config(**fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (128, 128)},
        {"tile": (128, 0, 64)},
        {"warps": "2x2x1"},
        {"stages": 1},
        {"band": 1.5},
        {"mainloop": "fast"},
        {"split_k": "all"},
        {"accumulator": "bf16"},
        {"sort_by_k": "yes"},
    ],
)
def test_malformed_configs(fields):
    with pytest.raises(gm.ConfigError, match=next(iter(fields))):
        gm.Config(**fields)


def test_configs_and_types_as_people_write_them():
    assert gm.Config(mainloop=" MMA", tile=[64, np.int64(64), 32], accumulator=np.float16) == gm.Config(
        mainloop="mma", tile=(64, 64, 32), accumulator="FP16"
    )
    for name in ("Float32", " f32", "FP32", np.float32, np.dtype("f4")):
        assert gm.matmul(SQUARE, SQUARE, out_dtype=name).dtype == np.float32


def test_hardware_that_cannot_obey():
    with pytest.raises(gm.ConfigError, match="needs a Hopper GPU"):
        Backend("emulator", "sm_80").matmul(SQUARE, SQUARE, config=gm.Config(mainloop="wgmma"))
    for keywords in ({"config": gm.Config()}, {"batch_invariant": True}):
        with pytest.raises(gm.ConfigError, match=r"gm\.device"):
            gm.matmul(SQUARE, SQUARE, **keywords)
    for name, keywords in (
        ("tpu", {}),
        ("emulator", {"arch": "sm_52"}),
        ("emulator", {"sms": 0}),
        ("cpu", {"seed": 1}),
    ):
        with pytest.raises(gm.GemmError):
            gm.device(name, **keywords)


@pytest.mark.skipif(not NO_GPU, reason="there is a GPU")
def test_without_a_gpu_nothing_falls_back():
    for call in (lambda: gm.device("cuda"), gm.memory_pool):
        with pytest.raises(gm.DeviceError, match=r"install|no GPU"):
            call()


def test_importing_loads_no_framework_and_missing_bindings_are_explained():
    program = """
import sys
for name in [name for name in sys.modules if name.split(".")[0] == "cuda"]:
    del sys.modules[name]  # cuda-bindings 12 imports itself when Python starts.
import gemmery as gm
assert not {"torch", "cupy", "jax", "cuda", "typer", "rich"} & set(sys.modules)
sys.modules["cuda"] = None
from gemmery.runtime.cuda import compiler
for call in (compiler.version, lambda: gm.device("cuda")):
    try:
        call()
    except gm.DeviceError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.count('pip install ".[cu13]"') == 2

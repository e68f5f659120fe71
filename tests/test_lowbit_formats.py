"""4-bit weights: their packed layout, quantising and dequantising, in every array library."""

import copy
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from harness import numpy_type, wide
from libraries import E2M1, Library, nibble, parts_of, random_scales, random_words
from numpy.testing import assert_array_equal

import gemmery as gm
from gemmery.lowbit.packing import pack, unpack
from gemmery.problem import coding
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.rounding import round_to

FORMATS = ("int4", "mxfp4", "nvfp4")


CODINGS = [
    ("int4", 32, "f16", True),
    ("int4", 96, "bf16", False),
    ("int4", 256, "f32", True),
    ("mxfp4", 32, None, False),
    ("nvfp4", 16, None, False),
]


@pytest.mark.parametrize(("format", "group", "scale", "zeros"), CODINGS)
def test_the_layout_is_the_one_that_the_kernels_read(rng, format, group, scale, zeros):
    rows, columns = 19, 101
    codes, scales, points = parts_of(rng, format, (rows, columns), group, scale, zeros)
    weight = pack(codes, scales, points, format, group)
    data, own = weight.data.view(np.uint8), weight.coding
    assert (weight.data.dtype, data.shape) == (np.int8, (2, own.band_bytes(columns)))
    for band, block, g, t, w, p, h in np.ndindex(2, 2, 8, 4, 4, 4, 2):
        half = int(data[band].view(np.uint32)[128 * block + 4 * (4 * g + t) + w]) >> 16 * h
        if format == "int4":
            code = half >> coding.INT4_BITS[p] & 15
        else:
            code = half >> coding.FP4_MAGNITUDE_BITS[p] & 7 | (half >> coding.FP4_SIGN_BITS[p] & 1) << 3
        row, column = 16 * band + 2 * g + p % 2, 64 * block + 16 * w + 8 * (p // 2) + 2 * t + h
        nothing = 0 if format != "int4" else points[row, -1] if zeros and row < rows else 8
        assert code == (codes[row, column] if row < rows and column < columns else nothing)
    for row, index in np.ndindex(32, scales.shape[1]):
        record = data[row // 16, own.codes_bytes(columns) + index * own.record_bytes :]
        stored = record[row % 16 * scales.itemsize :][: scales.itemsize].tobytes()
        assert stored == (scales[row, index].tobytes() if row < rows else bytes(scales.itemsize))
        if zeros:
            point = nibble(record[16 * scales.itemsize + row % 16 // 2], row % 2)
            assert point == (points[row, index] if row < rows else 8)


@pytest.mark.parametrize("shape", [(2, 19, 101), (1, 1), (0, 40), (5, 0), (0, 3, 32)], ids=str)
@pytest.mark.parametrize(("format", "group", "scale", "zeros"), CODINGS[::2])
def test_packing_round_trips_with_equal_bytes_in_every_library(rng, library, shape, format, group, scale, zeros):
    parts = parts_of(rng, format, shape, group, scale, zeros)
    weight = pack(*map(library, parts), format, group)
    assert_array_equal(library.back(weight.data), pack(*parts, format, group).data)
    assert library.dense(weight.T).shape == (*shape[:-2], shape[-1], shape[-2])
    for found, given in zip(unpack(weight), parts, strict=True):
        if given is not None:
            found = library.back(found)
            assert (found.dtype, found.shape, found.tobytes()) == (given.dtype, given.shape, given.tobytes())


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_every_int4_code_with_every_zero_point(rng, library, dtype):
    codes, zeros = np.tile(np.arange(16, dtype=np.uint8), (16, 2)), np.arange(16, dtype=np.uint8)[:, None]
    scales = random_scales(rng, 16, 1, dtype=dtype)
    for points, middle in ((zeros, wide(zeros)), (None, 8)):
        weight, exact = pack(*map(library, (codes, scales, points)), "int4"), (wide(codes) - middle) * wide(scales)
        for name in ("f16", "bf16", "f32"):
            rounded = round_to(exact, dtype_of(name, "a type"))
            assert_array_equal(library.dense(weight, name), wide(rounded))


def test_every_fp4_code_with_every_scale(library):
    codes, bits = np.tile(np.arange(16, dtype=np.uint8), (256, 1)), np.arange(256, dtype=np.uint8)[:, None]
    powers = np.where(bits == 255, np.nan, 2.0 ** (wide(bits) - 127))
    for format, scales in (("mxfp4", powers), ("nvfp4", wide(bits.view(numpy_type("e4m3"))))):
        weight = pack(library(codes), library(bits), None, format)
        assert_array_equal(library.dense(weight, "float64"), E2M1 * scales)
        rows = slice(2 if library.name in ("jax", "cupy") else 0, None)  # They flush subnormal numbers.
        with np.errstate(over="ignore"):
            assert_array_equal(library.dense(weight)[rows], (E2M1 * scales).astype(np.float32)[rows])


def test_dequantize_rounds_once(library):
    """Three times this scale is just past a tie of bf16, and in f32 it is the tie."""
    tie = 1 + 9 / 256
    scale = np.float32(tie / 3)
    assert np.float32(3) * scale == tie < 3 * float(scale)
    scales, ones = np.full((1, 1), scale), np.ones((1, 1), np.float32)
    for operand in (
        pack(library(np.full((1, 1), 11, np.uint8)), library(scales), None, "int4"),
        pack(library(np.full((1, 1), 11, np.uint8)), library(ones), None, "int4", scale=library(scales)),
        gm.Scaled(library(np.full((1, 1), 3, np.int8)), library(scales)),
        gm.Scaled(library(np.full((1, 1), 3, np.int8)), float(scale)),
    ):
        assert library.dense(operand, "bfloat16") == 1 + 10 / 256


@pytest.mark.parametrize("dtype", ["int8", "e4m3"])
@pytest.mark.parametrize("grain", [(), (1, 1), (300, 1), (1, 130), (300, 2), (3, 130), (3, 2)], ids=str)
def test_dequantize_takes_every_grain_of_a_scaled(rng, library, small_slabs, dtype, grain):
    values, scale = rng.integers(-9, 10, (2, 300, 130)).astype(numpy_type(dtype)), random_scales(rng, *grain)
    full = wide(scale)
    if grain:
        down, across = (
            np.arange(n) * (count == n) + np.arange(n) // 128 * (1 < count < n)
            for count, n in zip(grain, (300, 130), strict=True)
        )
        scale, full = scale[None], full[down][:, across]
    operand = gm.Scaled(library(values), library(np.asarray(scale)))
    assert_array_equal(library.dense(operand), wide(values) * full)
    assert_array_equal(library.dense(operand.T), (wide(values) * full).mT)


def grid_of(weight):
    """The 16 values that each element could have had."""
    _, scales, zeros = unpack(weight)
    levels = E2M1 if zeros is None else np.arange(16.0) - zeros[..., None]
    scales = 2.0 ** (wide(scales) - 127) if weight.coding.format == "mxfp4" else wide(scales)
    scales = scales * (1 if weight.scale is None else wide(weight.scale))
    return (levels * scales[..., None]).repeat(weight.coding.group, -2)[..., : weight.columns, :]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    ("format", "block", "error"),
    [
        ("int4", None, 0.11),
        (" INT4", (1, 32), 0.09),
        ("int4", (1, None), 0.12),
        ("MXFP4", (1, 32), 0.12),
        ("nvfp4", None, 0.1),
    ],
)
def test_quantize_takes_the_nearest_code(rng, library, dtype, format, block, error):
    given = (rng.standard_normal((2, 37, 201)) * (rng.random((2, 37, 201)) < 0.9)).astype(numpy_type(dtype))
    found = gm.quantize(library(given), format, block=block)
    weight = replace(
        found, data=library.back(found.data), scale=None if found.scale is None else library.back(found.scale)
    )
    dense, exact = gm.dequantize(weight, "float64"), wide(given)
    nearest = np.abs(grid_of(weight) - exact[..., None]).min(-1)
    assert (np.abs(dense - exact) <= nearest + 2.0**-21 * np.abs(exact)).all()  # The quotient is an f32.
    assert (dense[exact == 0] == 0).all()
    assert np.linalg.norm(dense - exact) < error * np.linalg.norm(exact)
    assert weight.coding.format != "int4" or weight.coding.scale.numpy == given.dtype


def test_fp4_ties_go_to_even_codes_and_scales_to_the_nearest(rng, library):
    ties = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]], np.float32)
    assert library.dense(gm.quantize(library(-ties), "mxfp4")).tolist() == [[0, -1, -1, -2, -2, -4, -4, -6]]
    wanted = np.concatenate([[448], np.arange(1, 600) / 1024, rng.uniform(0, 448, 400)]).astype(np.float32)[:, None]
    scales = unpack(gm.quantize(library(wanted * 6), "nvfp4")).scales
    assert_array_equal(wide(library.back(scales)), wide(np.maximum(wanted, 2.0**-9).astype(numpy_type("e4m3"))))


def test_mxfp4_scales_are_those_of_compressed_tensors(rng):
    owner, torch = pytest.importorskip("compressed_tensors.quantization.utils.mxfp_utils"), Library("torch-cpu")
    weight = torch(rng.standard_normal((500, 32), np.float32))
    expected = owner.generate_mx_scales(weight.abs().amax(-1, keepdim=True))
    assert_array_equal(unpack(gm.quantize(weight, "mxfp4")).scales, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_special_blocks(rng, library, format):
    given = rng.standard_normal((6, 64), np.float32)
    given[0, :32], given[1, 3], given[2, 5], given[3, 7], given[4] = 0, np.nan, np.inf, -np.inf, np.abs(given[4]) + 1
    weight = gm.quantize(library(given), format, block=(1, 32) if format == "int4" else None)
    dense, spoilt = library.dense(weight), np.zeros((6, 64), bool)
    spoilt[1:4, : weight.coding.group] = True
    assert_array_equal(np.isnan(dense), spoilt)
    assert (dense[0, :32] == 0).all()
    assert np.abs(dense - given)[~spoilt].max() <= 0.5
    assert (library.dense(gm.quantize(library(np.zeros((3, 40), np.float16)), format)) == 0).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "size"), [("f32", 1e38), ("f32", 1e-30), ("f16", 1e-5), ("bf16", 1e30)])
def test_extreme_weights(rng, format, dtype, size):
    given = (rng.uniform(-2, 2, (4, 128)) * size).astype(numpy_type(dtype))
    dense = gm.dequantize(gm.quantize(given, format), "float64")
    assert np.linalg.norm(dense - wide(given)) < 0.15 * np.linalg.norm(wide(given))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 5, 64)], ids=str)
def test_empty_weights(library, format, shape):
    assert library.dense(gm.quantize(library(np.zeros(shape, np.float16)), format)).shape == shape


@pytest.mark.parametrize("format", FORMATS)
def test_slabs_and_strides_change_nothing(rng, format, request):
    given = rng.standard_normal((2, 70, 257), np.float32).mT
    whole = gm.quantize(given.copy(), format)
    dense = gm.dequantize(whole)
    request.getfixturevalue("small_slabs")
    assert_array_equal(gm.quantize(given, format).data, whole.data)
    assert_array_equal(gm.dequantize(whole), dense)
    assert_array_equal(pack(*unpack(whole), format, whole.coding.group).data, whole.data)


@pytest.mark.parametrize("format", FORMATS)
def test_no_step_holds_a_dense_copy(format):
    given, x = np.ones((4096, 4096), np.float16), np.ones((2, 4096), np.float16)
    tracemalloc.start()
    try:
        gm.matmul(x, gm.quantize(given, format).T)
        assert tracemalloc.get_traced_memory()[1] < given.nbytes
    finally:
        tracemalloc.stop()


def test_a_weight_takes_no_more_memory_than_its_checkpoint(rng):
    tensors = random_words(rng, 512, 8), random_words(rng, 4, 8), random_scales(rng, 4, 64)
    assert gm.formats.awq(*tensors).nbytes == sum(each.nbytes for each in tensors)


def test_meta_tensors():
    torch = pytest.importorskip("torch")

    def meta(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = [gm.quantize(meta(24, 128, dtype=torch.bfloat16), format) for format in FORMATS]
    weights += [gm.formats.gptq(meta(16, 24), meta(2, 3), meta(2, 24, dtype=torch.float16), meta(128))]
    for weight in weights:
        assert weight.data.is_meta
        assert gm.dequantize(weight).shape == unpack(weight).codes.shape == weight.shape == (24, 128)


def test_the_weight_as_an_object(rng):
    weight = gm.quantize(rng.standard_normal((2, 20, 64), np.float32), "nvfp4")
    assert (weight.T.shape, weight.mT.T.shape, weight.ndim) == ((2, 64, 20), (2, 20, 64), 3)
    assert weight.nbytes == weight.data.nbytes + 8
    assert repr(weight.T) == "<LowBit nvfp4 of shape (2, 64, 20), in groups of 16, transposed>"
    for other in (copy.deepcopy(weight.T), pickle.loads(pickle.dumps(weight.T))):
        assert other.coding == weight.coding
        assert_array_equal(gm.dequantize(other), gm.dequantize(weight).mT)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


W, S, BYTES = zeros(16, 64, dtype=np.float16), zeros(2, 16, dtype=np.float16), zeros(16, 32, dtype=np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gm.quantize(W, "int3"), gm.DTypeError, "int4, mxfp4, nvfp4"),
        (lambda: gm.quantize(W, "int4", block=(1, 48)), gm.ShapeError, "multiple of 32"),
        (lambda: gm.quantize(W, "int4", block=(1, 0)), gm.ShapeError, "at least 1"),
        (lambda: gm.quantize(W, "int4", block=(128, 128)), gm.ShapeError, "block of int4"),
        (lambda: gm.quantize(W, "mxfp4", block=(1, 16)), gm.ShapeError, r"\(1, 32\)"),
        (lambda: gm.quantize(W, "nvfp4", block=(1, None)), gm.ShapeError, r"\(1, 16\)"),
        (lambda: gm.quantize(W, "int4", scale=1.0), gm.ConfigError, "own scales"),
        (lambda: gm.quantize(W[0], "int4"), gm.ShapeError, "N, K"),
        (lambda: gm.quantize(zeros(4, 32), "int4"), gm.DTypeError, "x is int32"),
        (lambda: gm.quantize([[1.0]], "int4"), gm.DTypeError, "not list"),
        (lambda: gm.dequantize(W), gm.DTypeError, "LowBit or a gm.Scaled"),
        (lambda: gm.dequantize(gm.quantize(W, "int4"), "int8"), gm.DTypeError, "dtype"),
        (lambda: gm.dequantize(gm.Scaled(W, S)), gm.ShapeError, "does not fit"),
        (lambda: gm.dequantize(replace(gm.quantize(W, "int4"), rows=17)), gm.ShapeError, "the data"),
        (lambda: gm.formats.gptq(zeros(8, 16, dtype=np.int8), zeros(2, 2), S), gm.DTypeError, "qweight is int8"),
        (lambda: gm.formats.gptq(zeros(8), zeros(2, 2), S), gm.ShapeError, "qweight has shape"),
        (lambda: gm.formats.gptq(zeros(16, 16), zeros(2, 4), S), gm.ShapeError, "qzeros.*4-bit"),
        (lambda: gm.formats.gptq(zeros(8, 24), zeros(2, 3), S), gm.ShapeError, "scales has shape"),
        (lambda: gm.formats.gptq(zeros(4, 16), zeros(2, 2), S), gm.ShapeError, "scales has groups of 16"),
        (lambda: gm.formats.gptq(zeros(8, 16), zeros(2, 2), S, version=3), gm.ConfigError, "version"),
        (lambda: gm.formats.gptq(zeros(8, 16), zeros(2, 2), S, zeros(63)), gm.ShapeError, "g_idx has shape"),
        (lambda: gm.formats.gptq(zeros(8, 16), zeros(2, 2), S, zeros(64) + 2), gm.ShapeError, "g_idx runs"),
        (
            lambda: gm.formats.gptq(zeros(8, 16), zeros(2, 2), S, np.arange(64) // 10 % 2 ^ 1),
            gm.ShapeError,
            "g_idx has unequal",
        ),
        (lambda: gm.formats.gptq(zeros(8, 16), zeros(2, 2), S, zeros(64)), gm.ShapeError, "scales has 2 groups"),
        (lambda: gm.formats.awq(zeros(64, 2), None, S), gm.DTypeError, "qzeros"),
        (lambda: gm.formats.awq(zeros(64, 2), zeros(2, 2), zeros(2, 16)), gm.DTypeError, "scales is int32"),
        (lambda: gm.formats.compressed_tensors(zeros(16, 8), S), gm.ShapeError, "weight_scale has shape"),
        (lambda: gm.formats.compressed_tensors(zeros(16, 8), S.T, zeros(16, 2)), gm.ShapeError, "weight_zero_point"),
        (lambda: gm.formats.compressed_tensors(zeros(16, 8), None), gm.DTypeError, "weight_scale"),
        (lambda: gm.formats.mxfp4(BYTES[None], BYTES), gm.ShapeError, "blocks has shape"),
        (lambda: gm.formats.mxfp4(BYTES.reshape(16, 2, 16), BYTES), gm.ShapeError, "scales has shape"),
        (lambda: gm.formats.nvfp4(BYTES, W[:, :4], 1.0), gm.DTypeError, "weight_scale is float16"),
        (lambda: gm.formats.nvfp4(BYTES, BYTES[:, :4], S), gm.ShapeError, "weight_scale_2"),
        (lambda: gm.formats.nvfp4(BYTES, BYTES[:, :4], None), gm.DTypeError, "weight_scale_2"),
        (lambda: pack(BYTES, BYTES[:, :1], BYTES[:, :1], "mxfp4"), gm.ConfigError, "no zero points"),
        (lambda: pack(BYTES, W[:, :1], None, "int2"), gm.ConfigError, "format"),
        (lambda: pack(BYTES, W[:, :1], None, "int4", order=zeros(5)), gm.ShapeError, "order"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_libraries_do_not_mix():
    with pytest.raises(gm.DeviceError, match="scales is of PyTorch"):
        gm.formats.awq(zeros(64, 2), zeros(2, 2), Library("torch-cpu")(S))

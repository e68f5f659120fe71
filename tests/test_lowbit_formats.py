"""4-bit weights against loops over each layout on disk, and against their owners' packers and readers."""

import copy
import pickle
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from harness import numpy_type, wide
from numpy.testing import assert_array_equal

import gemmery as gm
from gemmery.lowbit import array_ops, checkpoints
from gemmery.lowbit.packing import pack, unpack
from gemmery.problem import coding
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.rounding import round_to

FORMATS = ("int4", "mxfp4", "nvfp4")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)


class Library:
    """Moves NumPy arrays to another library, and back."""

    def __init__(self, name):
        self.name, _, self.device = name.partition("-")
        self.module = pytest.importorskip(self.name)

    def __call__(self, array):
        if array is None or self.name == "numpy":
            return array
        if self.name != "torch":
            return (self.module.numpy if self.name == "jax" else self.module).asarray(array)
        bits = self.module.from_numpy(array.copy().view(f"i{array.itemsize}"))
        return bits.view(getattr(self.module, array.dtype.name)).to(self.device)

    def back(self, array):
        if self.name != "torch":
            return array.get() if self.name == "cupy" else np.asarray(array)
        name = str(array.dtype).removeprefix("torch.")
        bits = array.view(getattr(self.module, f"int{8 * array.dtype.itemsize}"))
        return bits.cpu().numpy().view(getattr(ml_dtypes, name, name))

    def dense(self, weight, dtype="float32"):
        return wide(self.back(gm.dequantize(weight, dtype)))


@pytest.fixture(
    params=["numpy", "torch-cpu", "jax", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("torch-cuda", "cupy"))]
)
def library(request):
    return Library(request.param)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(array_ops.ArrayOps, "slab", 1)
    monkeypatch.setattr(array_ops, "HOST_SLAB", 1)


def nibble(word, index):
    return int(word) >> 4 * index & 15


def words_of(nibbles):
    """Along the last axis, the first lowest."""
    padded = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, -nibbles.shape[-1] % 8)]).astype(np.uint32)
    return sum(padded[..., i::8] << 4 * i for i in range(8)).view(np.int32)


def random_words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, np.int32)


def random_scales(rng, *shape, dtype="f16"):
    return rng.uniform(-2, 2, shape).astype(numpy_type(dtype))


def parts_of(rng, format, shape, group, scale="f16", zeros=False):
    of_groups = *shape[:-1], -(-shape[-1] // group)
    if format == "int4":
        scales = random_scales(rng, *of_groups, dtype=scale)
    else:
        scales = rng.integers(0, 256, of_groups, np.uint8).view(np.uint8 if format == "mxfp4" else numpy_type("e4m3"))
    return rng.integers(0, 16, shape, np.uint8), scales, rng.integers(0, 16, of_groups, np.uint8) if zeros else None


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
        rows = slice(2 if library.name == "jax" else 0, None)  # XLA flushes subnormal numbers.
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


def read_gptq(qweight, qzeros, scales, g_idx, version):
    dense = np.zeros((qweight.shape[1], 8 * len(qweight)))
    for n, k in np.ndindex(dense.shape):
        zero = nibble(int(qzeros[g_idx[k], n // 8]) + 0x11111111 * (version == 1), n % 8)
        dense[n, k] = (nibble(qweight[k // 8, n], k % 8) - zero) * float(scales[g_idx[k], n])
    return dense


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("order", ["none", "sorted", "shuffled"])
@pytest.mark.parametrize(("columns", "group"), [(96, 32), (200, 128), (40, 40)])
def test_gptq(rng, library, version, order, columns, group):
    groups, g_idx = -(-columns // group), np.tile(np.arange(columns, dtype=np.int32) // group, (2, 1))
    g_idx = rng.permuted(g_idx, axis=1) if order == "shuffled" else g_idx
    tensors = random_words(rng, 2, columns // 8, 21), random_words(rng, 2, groups, 3), random_scales(rng, 2, groups, 21)
    if order == "none" and (columns, group) == (200, 128):
        with pytest.raises(gm.ShapeError, match="groups of 100"):
            gm.formats.gptq(*map(library, tensors))
        weight = checkpoints.gptq(*map(library, tensors), version=version, group=group)
    else:
        weight = gm.formats.gptq(*map(library, tensors), None if order == "none" else library(g_idx), version=version)
    assert (weight.order is not None) == (order == "shuffled" and groups > 1)
    assert_array_equal(library.dense(weight), [read_gptq(*each, version) for each in zip(*tensors, g_idx, strict=True)])


def test_gptq_version_1_borrows_for_a_zero_point_of_0():
    zeros = np.array([[0, 5, 0, 0, 15, 1, 8, 0]])
    qweight, scales = np.zeros((4, 8), np.int32), np.ones((1, 8), np.float16)
    weight = gm.formats.gptq(qweight, words_of(zeros) - np.int32(0x11111111), scales)
    assert_array_equal(unpack(weight).zeros, zeros.T)
    assert not gm.formats.gptq(qweight, np.full((1, 1), 0x77777777, np.int32), scales).coding.zeros


def test_awq(rng, library, small_slabs):
    qweight, qzeros, scales = random_words(rng, 2, 64, 17), random_words(rng, 2, 2, 17), random_scales(rng, 2, 2, 136)
    dense = np.zeros((2, 136, 64))
    for e, k, c, i in np.ndindex(2, 64, 17, 8):
        n, step = 8 * c + AWQ_COLUMNS[i], nibble(qweight[e, k, c], i) - nibble(qzeros[e, k // 32, c], i)
        dense[e, n, k] = step * float(scales[e, k // 32, n])
    assert_array_equal(library.dense(gm.formats.awq(*map(library, (qweight, qzeros, scales)))), dense)


def test_awq_as_compressed_tensors_reads_it(rng):
    converter = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq").AutoAWQConverter
    tensors = random_words(rng, 64, 3), random_words(rng, 2, 3), random_scales(rng, 2, 24)
    qweight, qzeros, scales = map(Library("torch-cpu"), tensors)
    codes, zeros = converter.reverse_awq_order(*converter.unpack_awq(qweight, qzeros, 4), 4)
    found = unpack(gm.formats.awq(qweight, qzeros, scales))
    assert_array_equal(found.codes, codes.T & 15)
    assert_array_equal(found.zeros, zeros.T & 15)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("columns", "group"), [(128, 64), (72, 72), (576, 128)])
def test_compressed_tensors_as_it_packs(rng, symmetric, columns, group):
    helpers, torch = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers"), Library("torch-cpu")
    of_groups = 21, -(-columns // group)
    values, zeros = (rng.integers(-8, 8, shape, np.int8) for shape in ((21, columns), of_groups))
    scales, packed = random_scales(rng, *of_groups, dtype="bf16"), helpers.pack_to_int32(torch(values), 4)
    points = None if symmetric else helpers.pack_to_int32(torch(zeros), 4, packed_dim=0)
    weight, spread = gm.formats.compressed_tensors(packed, torch(scales), points), np.arange(columns) // group
    assert_array_equal(
        torch.dense(weight), (wide(values) - zeros[:, spread] * (not symmetric)) * wide(scales)[:, spread]
    )
    assert_array_equal(wide(unpack(weight).codes) - 8, helpers.unpack_from_int32(packed, 4, values.shape))


def test_compressed_tensors_with_an_order_and_a_partial_word(rng, library):
    codes, scales, zeros = parts_of(rng, "int4", (21, 75), 32, zeros=True)
    g_idx = rng.permutation(np.arange(75, dtype=np.int32) // 32)
    tensors = map(library, (words_of(codes), scales, words_of(zeros.T).T))
    weight = checkpoints.compressed_tensors(*tensors, weight_g_idx=library(g_idx), columns=75)
    assert_array_equal(library.dense(weight), (wide(codes) - zeros[:, g_idx]) * scales[:, g_idx])


def fp4_values(pairs):
    return np.stack([E2M1[pairs % 16], E2M1[pairs // 16]], -1).reshape(*pairs.shape[:-1], -1)


def test_mxfp4(rng, library):
    blocks, scales = rng.integers(0, 256, (2, 21, 3, 16), np.uint8), rng.integers(100, 150, (2, 21, 3), np.uint8)
    dense = (fp4_values(blocks) * 2.0 ** (wide(scales)[..., None] - 127)).reshape(2, 21, 96)
    assert_array_equal(library.dense(gm.formats.mxfp4(library(blocks), library(scales))), dense)


def test_mxfp4_as_transformers_reads_it(rng):
    reader, torch = pytest.importorskip("transformers.integrations.mxfp4"), Library("torch-cpu")
    blocks, scales = (
        torch(rng.integers(0, 256, (2, 21, 3, 16), np.uint8)),
        torch(rng.integers(100, 150, (2, 21, 3), np.uint8)),
    )
    expected = reader.convert_moe_packed_tensors(blocks, scales).float().cpu()
    assert_array_equal(torch.dense(gm.formats.mxfp4(blocks, scales).mT, "bfloat16"), expected)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1, 1), (2, 21, 1)], ids=str)
def test_nvfp4(rng, library, shape):
    pairs, scales = rng.integers(0, 256, (2, 21, 24), np.uint8), random_scales(rng, 2, 21, 3, dtype="e4m3")
    overall = np.asarray(random_scales(rng, *shape, dtype="f32"))
    dense = fp4_values(pairs) * wide(scales).repeat(16, -1) * wide(overall).reshape((*shape, 1, 1, 1)[:3])
    weight = gm.formats.nvfp4(*map(library, (pairs, scales, overall)))
    assert_array_equal(library.dense(weight), dense.astype(np.float32))


def test_nvfp4_as_compressed_tensors_packs(rng):
    helpers, torch = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers"), Library("torch-cpu")
    values, scales = E2M1[rng.integers(0, 16, (21, 48))], random_scales(rng, 21, 3, dtype="e4m3")
    weight = gm.formats.nvfp4(helpers.pack_fp4_to_uint8(torch(values.astype(np.float32))), torch(scales), 0.25)
    assert_array_equal(torch.dense(weight), values * wide(scales).repeat(16, -1) / 4)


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

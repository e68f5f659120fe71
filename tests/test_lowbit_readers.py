"""gm.formats against loops over each layout on disk, and against their owners' packers and readers."""

import numpy as np
import pytest
from harness import wide
from libraries import E2M1, Library, nibble, parts_of, random_scales, random_words
from numpy.testing import assert_array_equal

import gemmery as gm
from gemmery.lowbit import checkpoints
from gemmery.lowbit.packing import unpack

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)


def words_of(nibbles):
    """Along the last axis, the first lowest."""
    padded = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, -nibbles.shape[-1] % 8)]).astype(np.uint32)
    return sum(padded[..., i::8] << 4 * i for i in range(8)).view(np.int32)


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

"""Each family of kernels beside other work on a GPU, which `gemmery verify` cannot draw.

That command checks their values. Here a call must give the bits that it gives alone, on data whose sums round.
"""

import itertools

import pytest
from harness import map_arrays
from test_emulated import EMULATED, at_any_size  # noqa: F401
from test_gpu import captured, whole
from test_split import in_cluster

import gemmery as gm
from gemmery.problem.arithmetic import ceil_div

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("at_any_size")]

LINE = 4096
"""Bytes, of the matrix that holds a call's inputs."""
FEW_BLOCKS = gm.Config(mainloop="mma", tile=(128, 128, 128), split_k=1)
"""They take long, and leave room for the next kernel's."""


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def pair(m, n, k, dtype=torch.bfloat16, b_dtype=None):
    return lambda _: (normal(m, k, dtype=dtype), normal(n, k, dtype=b_dtype or dtype))


def weights(m, format):
    return lambda _: (normal(m, 2048), gm.quantize(normal(256, 2048), format))


def routed(version):
    ends = torch.tensor([(100, 100, 300), (7, 250, 290)][version], device="cuda")
    return normal(200, 256), torch.randint(-5, 205, (300,), device="cuda"), normal(3, 256, 136), ends


def guarded_either_way(dtype):
    """The second version fails emulation's guard."""

    def inputs(version):
        a, b = pair(96, 80, 520, dtype)(version)
        a[5, 5] = torch.inf if version else 1
        return a, b

    return inputs


def linear(**keywords):
    return lambda a, b: gm.matmul(a, b.T, **keywords)


def reductions(acc):
    return gm.reduce.sum(acc, axis=-2), gm.reduce.logsumexp(acc), gm.reduce.argmax(acc), gm.reduce.sum(acc, (-2, -1))


FAMILIES = {
    "reduce": (pair(520, 1000, 256), linear(epilogue=reductions)),
    "gather": (routed, lambda a, index, b, ends: gm.ragged_matmul(gm.Gathered(a, index), b, ends)),
    "symmetric": (pair(520, 520, 512), linear(symmetric=True)),
    "hermitian": (pair(200, 1, 512, torch.complex64), lambda a, _: gm.matmul(a, gm.Mapped(a.T, gm.ops.conj))),
    "complex": (pair(136, 72, 512, torch.complex128), linear()),
    "promoted": (pair(136, 72, 512, torch.bfloat16, torch.float32), linear()),
    "int4": (weights(48, "int4"), linear(config=gm.Config(mainloop="mixed"))),
    "nvfp4": (weights(2, "nvfp4"), linear()),
    "mxfp4": (weights(1, "mxfp4"), linear(config=gm.Config(mainloop="streaming"))),
    "quantize": (pair(520, 1024, 1024), lambda a, _: gm.quantize(a, with_transpose=True)),
    "quantized-result": (pair(520, 512, 256), linear(epilogue=lambda acc: gm.quantize(acc, block=(1, 128)))),
    "emulated-f32": (guarded_either_way(torch.float32), linear(**EMULATED)),
    "emulated-f64": (guarded_either_way(torch.float64), linear(**EMULATED)),
    "streaming": (pair(4, 16, 32768), linear(out_dtype="f32", config=gm.Config(mainloop="streaming", split_k=5))),
    "cluster": (pair(72, 136, 4096), linear(out_dtype="f32", config=in_cluster(4))),
}
"""What makes version 0 or 1 of its contiguous inputs, and the call."""


def bytes_of(arrays, multiple=1):
    """Each array's are padded to the multiple."""
    found = []
    map_arrays(lambda array: found.append(array.reshape(-1).contiguous().view(torch.int8)), arrays)
    return torch.cat([torch.nn.functional.pad(each, (0, -len(each) % multiple)) for each in found])


class Rig:
    """A call on one matrix of bytes, so that one kernel can replace all of its inputs."""

    def __init__(self, make, call):
        self._inputs, self._call = make(0), call
        self.versions = torch.stack([bytes_of(each, LINE) for each in (self._inputs, make(1))]).view(2, -1, LINE)
        self._alone = []
        for memory in self.versions:
            torch.cuda.synchronize()
            self._alone.append(bytes_of(self.on(memory)()))
        torch.cuda.synchronize()
        assert not torch.equal(*self._alone)

    def on(self, memory):
        used = 0

        def placed(array):
            nonlocal used
            lines, used = memory[used:], used + ceil_div(array.nbytes, LINE)
            return lines.view(-1)[: array.nbytes].view(array.dtype).view(array.shape)

        inputs = map_arrays(placed, self._inputs)
        return lambda: self._call(*inputs)

    def assert_as_alone(self, results, versions):
        torch.cuda.synchronize()
        pairs = zip(results, itertools.cycle(versions))
        wrong = [run for run, (result, i) in enumerate(pairs) if not torch.equal(bytes_of(result), self._alone[i])]
        assert not wrong


@pytest.fixture(params=FAMILIES)
def rig(request):
    if request.param == "cluster" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper GPU")
    torch.manual_seed(0)
    return Rig(*FAMILIES[request.param])


def hold_back():
    """The current stream, so that the next launches queue up and then run with no gaps."""
    torch.cuda._sleep(40_000_000)


def test_runs_beside_a_busy_stream_give_equal_bits(rig):
    call, large, busy, results = rig.on(rig.versions[0]), whole(2048, 2048), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    for run in range(200):
        with torch.cuda.stream(busy):
            for _ in range(1 + run % 4):
                large @ large
        results.append(call())
    rig.assert_as_alone(results, [0])


def test_the_kernel_just_before_may_write_every_input(rig):
    """That is an int8 product which picks a version's lines, since ours let the next kernel start early."""
    memory, lines = rig.versions[1].clone(), rig.versions.view(-1, LINE)
    picks = torch.eye(len(lines), device="cuda").to(torch.int8).chunk(2)
    call, results = rig.on(memory), []
    for _ in range(3):  # The first round loads kernels and takes memory, and both may wait for the GPU.
        results.clear()
        hold_back()
        for pick in picks * 20:
            gm.matmul(pick, lines, out=memory, config=FEW_BLOCKS)
            results.append(call())
        rig.assert_as_alone(results, [0, 1])


def test_a_graph_follows_every_input(rig):
    memory = rig.versions[0].clone()
    graph, result = captured(rig.on(memory))
    for version in (1, 0, 0, 1):
        rig.on(rig.versions[1 - version])()  # Whatever it keeps between calls is now the other version's.
        memory.copy_(rig.versions[version])
        graph.replay()
        rig.assert_as_alone([result], [version])


def test_two_streams_at_once(rig):
    lanes, results = [(torch.cuda.Stream(), rig.on(memory)) for memory in rig.versions], []
    for run in range(200):
        for stream, call in lanes:
            with torch.cuda.stream(stream):
                if run % 50 == 1:
                    hold_back()
                results.append(call())
    rig.assert_as_alone(results, [0, 1])

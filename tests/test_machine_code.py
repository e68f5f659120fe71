"""Guards against what the emulator cannot see: an f64 mma whose result is used too early, and stores taken apart."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import Backend, assert_exact, integers, launches_of, needs_nvrtc, wide

import gemmery as gm
from gemmery.kernels.mainloops.multistage.mma import Mma
from gemmery.kernels.mainloops.streaming.teams import BY_MMA, TALL
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler

NVDISASM = next((path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm")), None)
NO_BARRIER = 7


def disassemble(cubin, folder):
    """Each instruction with the scoreboard that it signals and the mask of those it waits for, and the labels."""
    (folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.run(
        [NVDISASM, "-c", "-hex", folder / "kernel.cubin"], capture_output=True, text=True, check=True
    ).stdout
    instructions, labels = [], {}
    for label, text, high in re.findall(
        r"(\.L_x_\d+):|/\*\w{4,5}\*/\s+(.*?);.*?\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/", listing
    ):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append((text.strip(), int(high, 16) >> 46 & 7, int(high, 16) >> 52 & 63))
    return instructions, labels


def is_used_early(instructions, labels, start):
    """Follows every path from an mma. They finish in order, so a wait for a later one covers it too."""
    rows, first = map(int, re.match(r"DMMA\.(\d+)x\S+ R(\d+)", instructions[start][0]).groups())
    results, seen, paths = set(range(first, first + rows // 2)), set(), [(start + 1, ((instructions[start][1], 0),))]
    while paths:
        at, signals = path = paths.pop()
        if path in seen:
            continue
        seen.add(path)
        (text, signal, waits), later = instructions[at], dict(signals)
        counted = re.match(r"DEPBAR.LE SB(\d), 0x(\w+)", text)
        if any(waits >> barrier & 1 for barrier in later) or (
            counted and later.get(int(counted[1]), -1) >= int(counted[2], 16)
        ):
            continue
        if results & set(map(int, re.findall(r"\bR(\d+)", text))):
            return True
        if text.startswith("DMMA") and signal != NO_BARRIER:
            later[signal] = min(64, later.get(signal, -1) + 1)
        targets = [labels[label] for label in re.findall(r"BRA.*(\.L_x_\d+)", text)] + [at + 1] * (
            not re.match("BRA `|EXIT", text)
        )
        paths += [(target, tuple(sorted(later.items()))) for target in targets]
    return False


def assert_mmas_are_waited_for(a, config, folder):
    launch, *_ = launches_of(gm.matmul, a, a.copy().T, config=config)
    instructions, labels = disassemble(compiler.compile_text(launch.source.text(), Target.named("sm_90"))[0], folder)
    mmas = [at for at, (text, _, _) in enumerate(instructions) if text.startswith("DMMA")]
    assert mmas
    assert not any(is_used_early(instructions, labels, at) for at in mmas)


@needs_nvrtc
@pytest.mark.skipif(not NVDISASM, reason="needs the package nvidia-cuda-nvdisasm")
@pytest.mark.parametrize(("dtype", "split_k"), [("f8", 1), ("f8", 2), ("f4", 1)])
@pytest.mark.parametrize(
    ("tile", "warps"), [(tile, warps) for tile, warps in Mma.tiles if tile[0] * tile[1] <= 2048 * warps[0] * warps[1]]
)
def test_every_f64_mma_is_waited_for(tile, warps, dtype, split_k, tmp_path):
    a = np.ones((256, 256), dtype)
    config = gm.Config(mainloop="mma", tile=(*tile[:2], tile[2] // a.itemsize), warps=warps, split_k=split_k)
    assert_mmas_are_waited_for(a, config, tmp_path)


@needs_nvrtc
@pytest.mark.skipif(not NVDISASM, reason="needs the package nvidia-cuda-nvdisasm")
@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(("tile", "warps", "count"), [row for row in BY_MMA if row[0][0] >= 16 and row[0] != TALL])
def test_every_f64_mma_of_a_team_is_waited_for(tile, warps, count, dtype, tmp_path):
    config = gm.Config(mainloop="streaming", tile=(*tile, 8 * warps * count), instruction=(16, 8, 8), split_k=1)
    assert_mmas_are_waited_for(np.ones((256, 256), dtype), config, tmp_path)


@needs_nvrtc
@pytest.mark.skipif(not NVDISASM, reason="needs the package nvidia-cuda-nvdisasm")
@pytest.mark.parametrize("mainloop", ["simt", "streaming"])
def test_aligned_floats_are_stored_as_vectors(mainloop, tmp_path):
    a, b = np.ones((2, 512, 512), np.float32)
    config = gm.Config(mainloop=mainloop, tile=(64, 16, 4) if mainloop == "streaming" else (64, 64, 16), split_k=2)
    for launch in launches_of(gm.matmul, a, b, config=config):
        instructions, _ = disassemble(compiler.compile_text(launch.source.text(), Target.named("sm_90"))[0], tmp_path)
        assert set(re.findall(r"STG\S*", " ".join(text for text, _, _ in instructions))) == {"STG.E.128"}


@pytest.mark.gpu
@pytest.mark.parametrize("instruction", [(16, 8, 4), (16, 8, 8), (16, 8, 16)])
@pytest.mark.parametrize("columns", [32, 64, 128])
@pytest.mark.parametrize("dtype", ["f64", "f32"])
def test_short_f64_loops_on_a_full_gpu(rng, instruction, columns, dtype):
    a, b = integers(rng, (16, 32768), dtype), integers(rng, (32768, columns), dtype, "n")
    config = gm.Config(tile=(16, columns, 32), warps=(1, 4, 1), instruction=instruction, split_k=512)
    for _ in range(5):
        assert_exact(Backend("cuda").matmul(a, b, config=config), wide(a) @ wide(b))

"""A converted model trains for many steps of changing lengths, in flat memory and with no late compile."""

import random
import time

import pytest
from harness import wait_for_the_background
from test_endurance import live_objects, resident_bytes

import gemmery as gm

MODELS = {"llama": {}, "qwen3_moe": {"train_in": "float8_e4m3fn"}}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 128}
MOE = {"moe_intermediate_size": 128, "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
BATCH = 4
WARM_UP_ROUNDS = 4
"""A shortcut is recorded when its work comes again, and that of a backward pass after its forward one."""


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    ("device", "steps", "lengths"),
    [
        pytest.param("cpu", 14, range(3, 5), id="cpu"),
        pytest.param("cuda", 2000, range(33, 65), id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_memory_stays_flat_and_nothing_compiles_late(family, device, steps, lengths):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from checkpoint_files import tiny

    from gemmery.torch import convert

    start, shuffler = time.perf_counter(), random.Random(0)
    # PyTorch may otherwise choose cuDNN's attention, which builds a plan for each length.
    settings = SIZES | (MOE if "moe" in family else {}) | {"attn_implementation": "eager"}
    model = convert(tiny(family, torch.bfloat16, **settings).to(device).train(), fuse_loss=True, **MODELS[family])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    text = torch.arange(BATCH * max(lengths), device=device).view(BATCH, -1) % 31 + 2

    def step(length):
        ids = text[:, :length].contiguous()
        output = model(ids, labels=ids, use_cache=False)
        assert output.logits is None
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.loss.detach()

    def state():
        loss = step(max(lengths)).item()
        wait_for_the_background()
        info, on_gpu = gm.cache_info(), device == "cuda"
        return {
            "loss": loss,
            "kernels": info.compiles + info.disk_hits,
            "objects": live_objects(),
            "resident": resident_bytes(),
            "allocated": torch.cuda.memory_allocated() if on_gpu else 0,
            "reserved": torch.cuda.memory_reserved() if on_gpu else 0,
            "seconds": round(time.perf_counter() - start, 1),
        }

    warm_up = [*lengths] * WARM_UP_ROUNDS
    first_loss = step(max(lengths)).item()
    for length in warm_up:
        step(length)
    before = state()
    for length in shuffler.choices(lengths, k=steps - len(warm_up)):
        step(length)
    after = state()
    print(f"\n{family} after {len(warm_up)} steps: {before}\n{family} after {steps} steps: {after}")
    grown = {name: after[name] - before[name] for name in before}
    assert after["loss"] < first_loss / 2
    assert grown["kernels"] == grown["allocated"] == 0
    assert grown["reserved"] <= 4 << 20
    assert grown["resident"] < 8 << 20
    assert grown["objects"] < 1000

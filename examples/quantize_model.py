"""Quantises a language model, saves it, loads it again, and compares it with the original.

    python examples/quantize_model.py [model or folder] [int4, int8, mxfp4, nvfp4 or float8_e4m3fn]

Needs PyTorch, transformers and accelerate, and downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). It runs on a GPU
if there is one. The quantiser rounds to nearest, without calibration, which a model as small as this one bears badly.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

import gemmery.torch
import gemmery.transformers

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT = sys.argv[2] if len(sys.argv) > 2 else "int4"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = "The capital of France is"
TEXT = """
The village stands where the river leaves the hills and slows down. For two hundred years its people lived by the mill,
which ground the wheat of every farm in the valley. When the railway came, flour could be bought more cheaply from the
city, and the mill closed within ten years. The building stood empty until a teacher bought it and turned it into a
school. Today the children learn to read in the room where the sacks were once stored, and on quiet days they can hear
the water running under the floor. Every spring the river rises after the snow has melted in the mountains. The farmers
move their animals to higher ground, and the bridge is closed for a few days. Nobody complains, because the flood leaves
behind a layer of dark soil, and the fields along the bank give the best harvest in the county.
"""

tokenizer = AutoTokenizer.from_pretrained(NAME)


@torch.inference_mode()
def report(label: str, model: PreTrainedModel) -> None:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    ids = tokenizer(" ".join(TEXT.split()), return_tensors="pt").input_ids.to(DEVICE)
    perplexity = model(ids, labels=ids).loss.exp().item()
    prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)
    generated = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    print(f"{label}: {size / 1e6:.1f} MB, perplexity {perplexity:.2f}, {generated!r}")


model = gemmery.transformers.from_pretrained(NAME, dtype=torch.bfloat16, device_map=DEVICE)
report("bfloat16", model)

# The head shares the embedding's matrix, so a quantised copy of it would only add to the size.
gemmery.torch.convert(model, quantize_to=FORMAT, skip="lm_head")
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    print(f"saved: {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.1f} MB")
    loaded = gemmery.transformers.from_pretrained(folder, device_map=DEVICE)
report(FORMAT, loaded)

ids = tokenizer(PROMPT, return_tensors="pt").input_ids.to(DEVICE)
with torch.inference_mode():
    assert torch.equal(loaded(ids).logits, model(ids).logits)

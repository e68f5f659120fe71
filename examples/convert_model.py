"""Runs a Hugging Face model on gemmery, and compares it with the original.

Needs PyTorch and transformers, and downloads google/flan-t5-small (300 MB). It runs on the CPU.
"""

import copy

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import gemmery.torch

NAME = "google/flan-t5-small"

tokenizer, original = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME).eval()
converted = gemmery.torch.convert(copy.deepcopy(original))
print(sum(isinstance(module, gemmery.torch.Linear) for module in converted.modules()), "layers converted")

prompt = tokenizer("Translate to German: The house is small, but the garden is large.", return_tensors="pt")
with torch.inference_mode():
    expected, generated = (
        model.generate(**prompt, max_new_tokens=20, do_sample=False) for model in (original, converted)
    )
    logits = [model(**prompt, decoder_input_ids=expected).logits for model in (original, converted)]

print(tokenizer.decode(generated[0], skip_special_tokens=True))
print(f"largest difference of logits: {(logits[0] - logits[1]).abs().max():.1e}")
assert torch.equal(generated, expected)
torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)

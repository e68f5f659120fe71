"""fp8 models on disk: the compressed-tensors layout, and the earlier one with `weight_bits`."""

import copy
from importlib.util import find_spec
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from gemmery.torch import convert  # noqa: E402

FORMATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
EARLIER = Path(__file__).parent / "data" / "fp8-weight-bits"
"""Written at commit 4b787d4, from `small()` with one row of zeros. Each has a state dict, an input and its output."""


def small(quantize_to=None):
    return convert(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8, bias=False)), quantize_to=quantize_to)


def assert_refused(model, state, message):
    before = copy.deepcopy(model[2].state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=False)
    assert all(torch.equal(value.float(), before[key].float()) for key, value in model[2].state_dict().items())


@pytest.mark.parametrize("saved", FORMATS)
@torch.no_grad()
def test_a_state_dict_has_true_types_and_loads_only_into_its_own_format(saved):
    plain, x = small(), torch.randn(3, 32)
    model = convert(copy.deepcopy(plain), quantize_to=saved)
    state = model.state_dict()
    assert sorted(state) == ["0.bias", "0.weight", "0.weight_scale", "2.weight", "2.weight_scale"]
    assert (state["0.weight"].dtype, state["0.weight_scale"].shape) == (getattr(torch, saved), (16, 1))
    torch.testing.assert_close(
        state["0.weight"].float() * state["0.weight_scale"], plain[0].weight, rtol=0.13, atol=1e-4
    )
    for assign in (False, True):
        (again := small(saved)).load_state_dict(state, assign=assign)
        assert torch.equal(again(x), model(x))
    for other in set(FORMATS) - {saved}:
        assert_refused(small(other), state, f"saved in torch.{saved}, but")
    assert_refused(small(saved), plain.state_dict(), "saved in torch.float32")
    assert_refused(small(saved), {"2.weight": state["2.weight"]}, "together")
    assert small(saved).load_state_dict({}, strict=False).missing_keys[-2:] == ["2.weight", "2.weight_scale"]
    with pytest.raises(RuntimeError, match="weight_scale"):
        plain.load_state_dict(state)


@pytest.mark.parametrize("saved", FORMATS)
@torch.no_grad()
def test_the_earlier_layout_still_loads(saved):
    stored, model = torch.load(EARLIER / f"{saved}.pt"), small(saved)
    model.load_state_dict(stored["state_dict"])
    assert torch.equal(model.state_dict()["0.weight"].view(torch.uint8), stored["state_dict"]["0.weight_bits"])
    torch.testing.assert_close(model(stored["input"]), stored["output"])
    # The two fnuz formats have the same largest code, so those files cannot be told apart.
    for other in set(FORMATS) - {saved, *FORMATS[2:] * saved.endswith("fnuz")}:
        assert_refused(small(other), stored["state_dict"], saved)


def tiny(family, tied):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if family == "t5":
        config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=tied, **sizes)
    ).eval()


@pytest.mark.parametrize("saved", FORMATS[:3])
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("t5", True)])
@torch.no_grad()
def test_a_saved_model_reloads_rightly_or_not_at_all(family, tied, saved, tmp_path):
    model, ids = convert(tiny(family, tied), quantize_to=saved), torch.arange(12)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    if saved == "float8_e4m3fn" and family != "t5" and find_spec("compressed_tensors"):
        # The format's owner reads it. It rounds the scaled values once more, so a few codes may differ by one.
        found = type(model).from_pretrained(tmp_path)(**inputs).logits
        assert (found - expected).norm() < 0.01 * expected.norm()
    else:
        with pytest.raises((ImportError, ValueError), match=rf"compressed.tensors|{saved}"):
            type(model).from_pretrained(tmp_path)
    again = convert(
        tiny(family, tied).apply(lambda module: [p.zero_() for p in module.parameters()]), quantize_to=saved
    )
    again.load_state_dict(model.state_dict())
    assert torch.equal(again(**inputs).logits, expected)

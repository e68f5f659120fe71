"""Converting and loading ten times the usual layers or experts costs the host at most about ten times as much."""

from functools import cache, partial

import pytest
from test_limits import assert_linear

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import checkpoint_files as files  # noqa: E402

from gemmery.torch import convert  # noqa: E402
from gemmery.transformers import from_pretrained  # noqa: E402

# The settings that count them, and the usual count.
PARTS = {"layers": (["num_hidden_layers"], 32), "experts": (["num_experts", "num_local_experts"], 128)}


@pytest.fixture(autouse=True)
def on_request(request):
    if not request.config.getoption("--large-models"):
        pytest.skip("needs --large-models")


def model_with(count, parts):
    return files.tiny("qwen3_moe", **dict.fromkeys(PARTS[parts][0], count))


@pytest.mark.parametrize(
    ("parts", "keywords"),
    [
        ("layers", {"train_in": "float8_e4m3fn", "fuse_loss": True}),
        ("layers", {"quantize_to": "int4"}),
        ("experts", {"quantize_to": "int4"}),
    ],
)
def test_convert(parts, keywords):
    def job(count, _):
        return partial(convert, model_with(count, parts), **keywords)

    assert_linear(f"{parts}, converted with {keywords}", job, PARTS[parts][1])


@pytest.mark.parametrize("parts", PARTS)
def test_from_pretrained(tmp_path, parts):
    @cache
    def saved(count):
        tensors, _ = files.quantized(model_with(count, parts), folder := tmp_path / str(count), files.gptq)
        files.write(folder, tensors, {"quant_method": "gptq", "bits": 4, "group_size": 32}, shards=count // 8)
        return folder

    assert_linear(f"{parts}, loaded", lambda count, _: partial(from_pretrained, saved(count)), PARTS[parts][1])

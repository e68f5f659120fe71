"""The benchmarks of whole programs, at small sizes. Nothing here judges a time."""

import pytest

torch = pytest.importorskip("torch")

from gemmery.cli.bench import print_programs  # noqa: E402
from gemmery.cli.benchmark import interfaces, programs  # noqa: E402


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(programs, "ROUNDS", 1)
    monkeypatch.setattr(programs, "WARM_UP", 1)
    monkeypatch.setattr(interfaces, "CALLS", 2)


def assert_all_pass(comparisons, count, capsys):
    print_programs("suite", comparisons)
    assert capsys.readouterr().out.count("pass") == count and all(each.ratio > 0 for each in comparisons)


def test_pytorchs_interfaces(device, capsys):
    found = [*interfaces.linear_layers(device, 64), *interfaces.products(device, 64)]
    assert_all_pass([*found, *interfaces.new_shapes(device, 16, 5)], 10, capsys)


def test_compiled_layers(device, capsys):
    assert_all_pass(list(interfaces.compiled_layers(device, 32, [2])), 2, capsys)


def test_symmetric_products_and_frozen_layers(device, capsys):
    found = [*interfaces.symmetric_products(device, [(40, 24)]), *interfaces.frozen_layers(device, 32, 128)]
    assert_all_pass(found, 6, capsys)


def test_host_arrays_and_jax(capsys):
    pytest.importorskip("jax")
    assert_all_pass([*interfaces.host_arrays(64), *interfaces.jax_programs({32: 1.0})], 4, capsys)


@pytest.mark.parametrize("name", ["Llama-3-8B, 4 layers", "Qwen3-30B-A3B, 2 layers", "BERT-base"])
def test_models(device, name, capsys):
    pytest.importorskip("transformers")
    from test_convert import SIZES

    from gemmery.cli.benchmark import models

    model = models.MODELS[name]
    small = model._replace(sizes=SIZES | {"initializer_range": 0.02}, jobs=dict.fromkeys(model.jobs, ((2, 8), 1.0)))
    assert_all_pass(
        list(models.comparisons(name, small, device)), len(model.jobs) + len(model.training_targets), capsys
    )


def test_a_quantised_model_is_compared_with_one_of_the_same_values(device, monkeypatch):
    pytest.importorskip("transformers")
    from gemmery.cli.benchmark import models, programs

    monkeypatch.setattr(programs, "ROUNDS", 1)
    monkeypatch.setattr(programs, "WARM_UP", 1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
    jobs = {"decode in a graph": ((1, 1), 1.3), "generate": ((1, 4), 1.0)}
    found = list(models.quantized_comparisons("tiny", models.Model("llama", sizes, jobs), device))
    assert [each.right and each.ratio > 0 for each in found] == [True, True]


@pytest.mark.parametrize("name", ["Llama-3-8B, 4 layers, fp8", "BERT-base, fp8"])
def test_models_in_fp8(device, name, capsys):
    pytest.importorskip("transformers")
    from gemmery.cli.benchmark import models

    model = models.QUANTIZED_MODELS[name]
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, "num_hidden_layers": 1}
    jobs = {job: ((1, 4 if job == "generate" else 130), 1.0) for job in model.jobs}
    small = model._replace(sizes=sizes | {"vocab_size": 96}, jobs=jobs)
    assert_all_pass(list(models.quantized_comparisons(name, small, device)), len(jobs), capsys)


def test_layers_in_fp8(device, monkeypatch):
    """Only a GPU can time them."""
    from gemmery.cli.benchmark import layers

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    cases = [layers.quantized_layer_steps(tokens, 64, device) for tokens in (1, 130)]
    for steps in (*cases, layers.gated_mlp_steps(130, 128, 256, layers.FP8, device)):
        assert 0.01 < layers.error_of(steps) <= layers.FP8_TOLERANCE
    assert device == "cpu" or layers.quantized_layer(1, 256).ratio > 0

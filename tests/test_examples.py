"""Runs the examples, and the Python in the manual. Each asserts its own results."""

import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import NO_GPU

ROOT = Path(__file__).parent.parent
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def run(needs, *words, **environment):
    for module in needs.split():
        if not find_spec(module):
            pytest.skip(f"needs {module}")
    done = subprocess.run(
        [sys.executable, *words],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("needs", "words", "printed"),
    [
        ("", "custom_op.py", "differ by"),
        ("", "many_small_problems.py", "3000 stiffness matrices"),
        pytest.param("cupy", "many_small_problems.py cupy", "with cupy", marks=pytest.mark.gpu),
        pytest.param("torch", "train_experts.py", "loss on", marks=[] if NO_GPU else pytest.mark.gpu),
        pytest.param("torch", "muon.py", "singular values", marks=[] if NO_GPU else pytest.mark.gpu),
        ("", "phase_estimation.py", "phase 0.31830"),
        pytest.param("cupy", "phase_estimation.py cupy", "on cupy", marks=pytest.mark.gpu),
        ("", "kmeans.py", "distance with numpy"),
        pytest.param("cupy", "kmeans.py cupy", "distance with cupy", marks=pytest.mark.gpu),
        pytest.param(
            "torch transformers", "train_language_model.py", "loss on", marks=[] if NO_GPU else pytest.mark.gpu
        ),
        ("torch transformers", "convert_model.py", "Haus"),
    ],
)
def test_example(needs, words, printed):
    assert printed in run(needs, *f"examples/{words}".split())


@pytest.mark.parametrize("device", ["cpu" if NO_GPU else pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_quantising_example_on_a_tiny_model(device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    from checkpoint_files import tiny

    tiny("llama").save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 2, "of": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["quantize_model.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "quantize_model.py"))
    assert re.search(r"^int4: .* MB, perplexity \d", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("device", ["cpu" if NO_GPU else pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fp8_example_for_a_few_steps(device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    plot, curves = tmp_path / "loss.png", tmp_path / "loss.json"
    monkeypatch.setattr(sys, "argv", ["train_in_fp8.py", "--steps=3", f"--plot={plot}", f"--json={curves}"])
    runpy.run_path(str(ROOT / "examples" / "train_in_fp8.py"))
    bf16, fp8 = json.loads(curves.read_text()).values()
    assert fp8 != bf16 and fp8[-1] < fp8[0] and plot.stat().st_size and f"on {device}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("needs", "script", "printed"),
    [
        ("torch", "examples/expert_parallel.py", "match"),
        ("torch", "tests/sharded_cases.py", "all shardings agree"),
        ("torch transformers", "tests/parallel_cases.py", "all match stock"),
    ],
)
def test_two_gloo_ranks(needs, script, printed):
    assert (
        run(
            needs,
            *TWO_RANKS,
            script,
            CUDA_VISIBLE_DEVICES="",
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        ).count(printed)
        == 2
    )


def test_a_first_call_may_be_a_compiled_one():
    program = """
import torch, gemmery as gm
print(torch.compile(gm.matmul, fullgraph=True, backend="eager")(torch.ones(3), torch.ones(3)))
"""
    assert "3." in run("torch", "-c", program)


def test_compiling_never_walks_the_loaded_modules():
    """Another thread may import one meanwhile."""
    program = """
import torch, gemmery as gm
def product(a):
    return gm.matmul(a, a) + gm.matmul(a, a, epilogue=lambda s: s * gm.ops.sqrt(4.0))
guards = torch._dynamo.explain(product)(torch.ones(3)).out_guards
print(len(guards) > 0, any(".modules" in guard.name for guard in guards))
"""
    assert run("torch", "-c", program).split() == ["True", "False"]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks_of(page)],
    ids=lambda page: page.name,
)
def test_the_manuals_code(page, on_gpu, monkeypatch, tmp_path):
    """A page's blocks run in order, as one program. Those that name "cuda" run only on a GPU."""
    program = "\n".join(block for block in blocks_of(page) if on_gpu or '"cuda"' not in block)
    if "gm.tune(" in program:  # Its result must not join the user's own.
        monkeypatch.setenv("GEMMERY_CACHE_DIR", str(tmp_path))
    needs = " ".join(
        module for module in ("torch", "jax", "cupy") if re.search(rf"^(import|from) {module}", program, re.MULTILINE)
    )
    assert run(needs, "-c", f"{program}\nprint('ran')", XLA_PYTHON_CLIENT_PREALLOCATE="false").endswith("ran\n")

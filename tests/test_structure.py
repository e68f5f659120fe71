"""The seams between the parts, and what an editor sees of the API."""

import inspect

import pytest
from check_names import faults

import gemmery as gm

KEYWORDS = {
    "c",
    "alpha",
    "beta",
    "out",
    "out_dtype",
    "epilogue",
    "args",
    "precision",
    "batch_invariant",
    "symmetric",
    "config",
}


@pytest.mark.parametrize("product", [gm.matmul, gm.grouped_matmul, gm.ragged_matmul, gm.partitioned_matmul])
def test_a_product_shows_its_keywords(product):
    signature = inspect.signature(product)
    assert {name for name, each in signature.parameters.items() if each.kind is each.KEYWORD_ONLY} >= KEYWORDS
    assert "Array" in signature.return_annotation


@pytest.mark.parametrize(
    "line",
    [
        'x = config.mainloop == "wgmma"',
        'x = spec.scheduler.name in ("dense", "split")',
        'x = {"simt": 1, "mma": 2}[name]',
        'match name:\n    case "ragged_rows":\n        pass',
        'x = name.startswith("mma")',
        "from gemmery.kernels.mainloops.wgmma.spec import WgmmaSpec",
        "from gemmery.kernels.schedulers import split",
    ],
)
def test_lint_finds_a_part_that_is_tested_by_name(line):
    assert list(faults(line, "gemmery.selection.choice"))
    assert not list(faults(line, "gemmery.kernels.mainloops.registry"))


def test_a_folder_may_name_only_its_own_parts():
    module = "gemmery.kernels.mainloops.wgmma.spec"
    assert list(faults('x = name in ("wgmma", "mma", "sliced")', module)) == [(1, "mma"), (1, "sliced")]

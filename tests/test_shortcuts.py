"""A repeated call takes a shortcut, and anything unlike that call does not."""

import pytest

import gemmery as gm

torch = pytest.importorskip("torch")


@pytest.fixture
def a(device):
    return torch.randint(-3, 4, (32, 32), device=device).float()


@pytest.fixture(params=["matmul", "plan", "plan with out"])
def product(request, a):
    """Has seen (a, a) before."""
    out = torch.empty_like(a)
    plan = gm.plan(gm.matmul, a, a, out=out if request.param == "plan with out" else None)
    run = {"matmul": gm.matmul, "plan": plan, "plan with out": lambda x, y: plan(x, y, out=out)}[request.param]
    run(a, a)
    return run


def test_a_repeated_call_is_not_looked_up(a, product, monkeypatch):
    monkeypatch.setattr("gemmery.runtime.pipeline.request_of", None)
    assert torch.equal(product(a + 1, a - 1), (a + 1) @ (a - 1))


def test_other_addresses_and_lazy_negation(a, product):
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    assert torch.equal(product(shifted, a), a @ a)
    assert torch.equal(product(a, shifted), a @ a)
    assert torch.equal(product(a._neg_view(), a), -a @ a)
    assert torch.equal(product(a, a), a @ a)


def test_freed_storage_is_refused(a, product):
    freed = a.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(gm.DTypeError, match="no memory"):
        product(a, freed)


def test_other_layouts_types_and_modes(a):
    weight = torch.nn.Parameter(a.clone())
    for _ in range(2):
        assert torch.equal(gm.matmul(a, a), a @ a)
        assert torch.equal(gm.matmul(a, a.T), a @ a.T)
        assert torch.equal(gm.matmul(a.double(), a.double()), a.double() @ a.double())
        with torch.autocast(a.device.type, torch.bfloat16):
            assert gm.matmul(a, a).dtype == torch.bfloat16
        with torch.no_grad():
            assert not gm.matmul(a, weight).requires_grad
        assert gm.matmul(a, weight).requires_grad
        with torch.autograd.forward_ad.dual_level(), pytest.raises(gm.ConfigError, match="forward-mode"):
            gm.matmul(torch.autograd.forward_ad.make_dual(a, a), a)


def test_a_plan_follows_overlap_versions_and_numbers(a):
    out, expected = torch.empty_like(a), 2 * a @ a
    plan, version = gm.plan(gm.matmul, a, a, out=out, alpha=2), out._version
    assert plan(a, a, out=out) is out
    assert out._version > version
    assert torch.equal(plan(a, a, out=out, alpha=3), 3 * a @ a)
    assert torch.equal(plan(a, a, out=out), expected)
    assert torch.equal(plan(a, a), expected)
    assert torch.equal(plan(a, a, out=a), expected)

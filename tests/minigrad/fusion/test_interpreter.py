"""On the CPU, `sapply` interprets all items at once. Its results equal the loop's."""

import pytest
import torch

import minigrad as mg
from minigrad.fusion import items
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.minigrad.fusion.checks import check_sapply
from tests.minigrad.fusion.test_sapply import DST, END, EXACT, INDEXED, PTR, RAGGED, REDUCED, SRC, A, B, V

pytestmark = pytest.mark.skipif(INTERPRETED, reason="with TRITON_INTERPRET=1, CPU tensors run on the kernels")

CASES = {
    f"{kind} {name}": (fn, *args)
    for kind, table, args in [
        ("exact", EXACT, (range(5), A, B)),
        ("reduced", REDUCED, (range(5), A, B)),
        ("ragged", RAGGED, (range(5), A, B, V, END, PTR)),
        ("indexed", INDEXED, (range(7), A, SRC, DST)),
    ]
    for name, fn in table.items()
}


@pytest.fixture
def loop_calls(monkeypatch):
    """The calls that ran as a Python loop."""
    calls, run_loop = [], items._run_loop
    monkeypatch.setattr(items, "_run_loop", lambda *args: (calls.append(args), run_loop(*args))[1])
    return calls


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, loop_calls, monkeypatch):
    monkeypatch.setattr(items, "MIN_CPU_ITEM_COUNT", 0)
    monkeypatch.setattr(items.PurityGuard, "_check_pure", lambda *_: True)
    check_sapply(*CASES[name], device="cpu")
    assert bool(loop_calls) == (name in ("exact integer powers", "exact python arithmetic"))  # these use int ** int


def test_second_derivatives_and_out_of_bounds_index(loop_calls):
    x, (src, dst) = A.clone().requires_grad_(), torch.randint(6, (2, 100))
    assert torch.autograd.gradgradcheck(lambda x: mg.sapply(INDEXED["edge dot"], range(100), x, src, dst), x)
    src[50] = 6
    with pytest.raises(IndexError, match="sapply: index 6 is out of bounds for dimension 0 with size 6"):
        mg.sapply(INDEXED["edge dot"], range(100), x, src, dst)
    assert not loop_calls


def test_untraceable_functions_fall_back_to_the_loop():
    x, visited_items = torch.arange(100.0), []
    assert torch.equal(mg.sapply(lambda i, x: x[i] if i % 2 else -x[i], range(100), x)[:3], torch.tensor([0.0, 1, -2]))
    assert mg.sapply(lambda i, x: x[i] * {7: 2}.get(i, 0), range(100), x).sum() == 14
    assert mg.sapply(lambda i, x: x[i] + torch.rand(()), range(100), x).frac().unique().numel() > 50
    mg.sapply(lambda i, x: (visited_items.append(i), x[i])[1], range(100), x)
    assert visited_items == list(range(100))

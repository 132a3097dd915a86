"""The CPU route calls PyTorch's own ops. On several threads they must still keep the guarantees of `composite.py`."""

import pytest
import torch

import minigrad as mg
from minigrad.embeddings import embedding_bag
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.oracles import REDUCTIONS, run_with_gradients

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter runs the kernels")

ROW_COUNT, INDEX_COUNT = 24, 20_000


def expand_index(index, like):
    return index[:, None].expand_as(like)


def split_into_pairs(index):
    return torch.stack([index // 4, index % 4], 1)


CALLS = {
    "gather_rows": lambda x, i, u: mg.gather_rows(x, i),
    "index_select": lambda x, i, u: mg.index_select(x.T, 1, i),
    "embedding": lambda x, i, u: mg.embedding(i.view(-1, 4), x),
    "gather": lambda x, i, u: mg.gather(x, 0, expand_index(i, u).contiguous()),
    "gather_nd": lambda x, i, u: mg.gather_nd(x.unflatten(0, (-1, 4)), split_into_pairs(i)),
    "index_add": lambda x, i, u: mg.index_add(x, 0, i, u),
    "scatter_add": lambda x, i, u: mg.scatter_add(x, 0, expand_index(i, u).contiguous(), u),
    "scatter_add, expanded": lambda x, i, u: mg.scatter_add(x, 0, expand_index(i, u), u),
    "scatter_nd": lambda x, i, u: mg.scatter_nd(x.unflatten(0, (-1, 4)), split_into_pairs(i), u, "add"),
    **{f"scatter_rows {r}": lambda x, i, u, r=r: mg.scatter_rows(x, i, u, r) for r in REDUCTIONS if r != "mul"},
    **{
        f"gather_reduce {r}": lambda x, i, u, r=r: mg.gather_reduce(x, i, i.flip(0), ROW_COUNT, u[:, 0], r)
        for r in ("add", "mean", "max")
    },
    **{f"bag {m}": lambda x, i, u, m=m: embedding_bag(i.view(8, -1), x, mode=m) for m in ("sum", "mean", "max")},
}


@pytest.fixture(autouse=True)
def _three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_deterministic_and_rounded_once(name, width, dtype):
    x, updates = ((torch.rand(n, width) + 1).to(dtype) for n in (ROW_COUNT, INDEX_COUNT))
    inputs = x, torch.randint(ROW_COUNT, (INDEX_COUNT,)), updates
    first, *others = (run_with_gradients(CALLS[name], *inputs) for _ in range(3))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
    with torch.autograd.forward_ad.dual_level():  # which routes to `composite.py`
        composite_results = run_with_gradients(CALLS[name], *inputs)
    for actual, expected in zip(first, composite_results, strict=True):
        tolerance = max(torch.finfo(dtype).eps, 1e-5) * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import minigrad as mg
from tests.oracles import REDUCTIONS, assert_equal, assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels

CALLS = {
    "gather_rows": lambda ops, x, i, u: ops.gather_rows(x, i) * u,
    "index_select": lambda ops, x, i, u: ops.index_select(x.T, 1, i).T * u,
    "index_add": lambda ops, x, i, u: ops.index_add(x, 0, i, u),
    "embedding": lambda ops, x, i, u: ops.embedding(i, x, padding_idx=0) * u,
    "gather_reduce": lambda ops, x, i, u: ops.gather_reduce(x, i, i, 6, u[:, 0]),
    **{r: lambda ops, x, i, u, r=r: ops.scatter_rows(x, i, u, r) for r in REDUCTIONS},
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_is_equivalent_to_its_index(ops, device, name):
    index = torch.tensor([5, 0, -1, 2, 2, 0], device=device)
    plan, wrapped_index = mg.IndexPlan(index, 6), index.cpu() % 6
    index.fill_(99)  # the plan must hold its own copy
    assert_matches_torch(
        lambda x, u: CALLS[name](ops, x, plan, u),
        lambda x, u: CALLS[name](mg.reference, x, wrapped_index, u),
        create_sample((6, 4), torch.float32, device),
        create_sample((6, 4), torch.float32, device),
        rtol=1e-6,
        atol=0,
    )


def test_a_plan_of_any_shape_copies_and_moves(device):
    index, x = torch.tensor([[1, 1], [0, 2]], device=device).T, create_sample((3, 4), torch.float32, device)
    plan = mg.IndexPlan(index, 3)
    assert (plan.shape, plan.size, plan.device) == ((2, 2), 3, device)
    for equivalent in (plan, copy.deepcopy(plan), pickle.loads(pickle.dumps(plan)), plan.to("cpu").to(device)):
        assert_matches_torch(
            lambda x, equivalent=equivalent: mg.gather_rows(x, equivalent), lambda x: x[index.cpu()], x
        )


def test_a_plan_from_a_list_and_numpy_numbers_loads_as_weights(device):
    x, file = create_sample((3, 4), torch.float32, device), io.BytesIO()
    torch.save({"plan": mg.IndexPlan([2, -3], np.int64(3)).to(device)}, file)
    file.seek(0)
    plan = torch.load(file, weights_only=True)["plan"]
    assert type(plan.size) is int
    assert_equal(mg.index_select(x, np.int64(0), plan), x[[2, 0]])
    assert_equal(mg.gather_reduce(x, plan, [1, 0], np.int32(2)), x[[0, 2]])
    with pytest.raises(TypeError, match=r"^IndexPlan: the index must be"):
        mg.IndexPlan([[0], [1, 2]], 3)


def test_an_empty_plan(device):
    x = torch.ones(3, 2, device=device)
    assert_equal(mg.scatter_rows(x, mg.IndexPlan(torch.zeros(0, dtype=torch.int32, device=device), 3), x[:0], "add"), x)


def test_invalid_arguments(device):
    index, x = torch.tensor([0, 1], device=device), torch.ones(3, 2, device=device)
    with pytest.raises(ValueError, match="made for 2 rows, but the data has 3"):
        mg.gather_rows(x, mg.IndexPlan(index, 2))
    with pytest.raises(TypeError, match="IndexPlan"):
        mg.gather_nd(x, mg.IndexPlan(index, 3))
    with pytest.raises(ValueError, match="size"):
        mg.IndexPlan(index, -1)
    with pytest.raises(TypeError, match="int32 or int64"):
        mg.IndexPlan(index.float(), 3)

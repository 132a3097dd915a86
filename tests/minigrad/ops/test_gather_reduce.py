import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.oracles import FLOATS, LAYOUTS, apply_layout, assert_equal, assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels
REDUCERS = {"add": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def reduce_row_by_row(x, src, dst, size, weight, reduce):
    messages = x.double()[src]
    if weight is not None:
        messages = messages * weight.double().view(-1, *[1] * (x.ndim - 1))
    groups = [messages[dst % size == row] for row in range(size)]
    return torch.stack([REDUCERS[reduce if len(group) else "add"](group, 0) for group in groups]).to(x.dtype)


def assert_matches_oracle(ops, x, src, dst, size, weight, reduce):
    eps = torch.finfo(x.dtype).eps
    assert_matches_torch(
        lambda x, src, dst, w: ops.gather_reduce(x, src, dst, size, w, reduce),
        lambda x, src, dst, w: reduce_row_by_row(x, src, dst, size, w, reduce),
        *(x, src, dst, weight),
        rtol=eps,
        atol=16 * min(eps, torch.finfo(torch.float32).eps),  # means and shared ties are not exact, and may cancel
    )


@pytest.mark.parametrize("reduce", REDUCERS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_weighted_messages(ops, device, dtype, reduce):
    src, dst = torch.randint(-5, 5, (30,), device=device), torch.randint(-3, 3, (30,), device=device)
    assert_matches_oracle(
        ops, create_sample((5, 8), dtype, device), src, dst, 7, create_sample((30,), dtype, device), reduce
    )


@given(st.sampled_from([[], [3], [2, 4], [0]]), st.integers(0, 12), st.sampled_from(LAYOUTS), st.data())
def test_any_shape_and_layout(ops, device, features, edges, layout, data):
    x = apply_layout(create_sample([4, *features], torch.float32, device), layout)
    src, dst = (apply_layout(torch.randint(0, 4, (edges,), device=device), layout) for _ in range(2))
    weight = apply_layout(create_sample((edges,), torch.float32, device), layout) if data.draw(st.booleans()) else None
    assert_matches_oracle(ops, x, src, dst, 5, weight, data.draw(st.sampled_from(list(REDUCERS))))


def test_long_segments_and_wide_rows(ops, device):
    src, dst = torch.randint(0, 9, (2100,), device=device), (torch.rand(2100, device=device) ** 3 * 4).long()
    assert_matches_oracle(
        ops,
        create_sample((9, 4), torch.float32, device),
        src,
        dst,
        5,
        create_sample((2100,), torch.float32, device),
        "add",
    )
    x, weight = create_sample((9, 136), torch.float32, device), create_sample((6,), torch.float32, device)
    assert_matches_oracle(ops, x, src[:6], dst[:6], 5, weight, "add")


def test_an_embedding_bag(ops, device):
    table, ids = torch.randn(9, 4, device=device), torch.randint(0, 9, (3, 5), device=device)
    bags = torch.arange(3, device=device)[:, None].expand(3, 5)
    torch.testing.assert_close(ops.gather_reduce(table, ids, bags, 3, reduce="mean"), table[ids].mean(1))


def test_infinities_and_nan_stay_in_their_rows(ops, device):
    x = torch.tensor([-math.inf, math.nan, -2], device=device)
    assert_equal(ops.gather_reduce(x, [0, 1, 2, 2], [0, 1, 1, 2], 4, reduce="max"), [-math.inf, math.nan, -2, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mg.gather_reduce(x, [0], [0, 1], 2), ValueError, "src has shape"),
        (lambda x: mg.gather_reduce(x, [0], [0], 2, x), ValueError, "weight must be"),
        (lambda x: mg.gather_reduce(x, [0], [0], 2, x[:1].double()), TypeError, "float64"),
        (lambda x: mg.gather_reduce(x, [0], [0], 2, reduce="mul"), ValueError, "reduce"),
        (lambda x: mg.gather_reduce(x.long(), [0], [0], 2), TypeError, "floating-point"),
        (lambda x: mg.gather_reduce(x, [0], [0], 2.0), TypeError, "size"),
    ],
)
def test_invalid_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, device=device))

"""The four scatter strategies that do not sort the whole index. `segment/` tests the one that does."""

import pytest
import torch

import minigrad as mg
from minigrad.kernels.indexing import scatter, scatter_atomic, scatter_overwrite, scatter_privatized, scatter_strategy
from tests import oracles
from tests.kernels.helpers import draw_index, use_small_atomic_blocks
from tests.oracles import assert_equal, create_sample

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("distribution", "width"), [("uniform", 1), ("skewed", 12), ("sorted", 3), ("equal", 4)])
def test_overwrite_selects_the_last_writer(kernel_device, patch_planner, distribution, width):
    patch_planner(scatter_strategy, "OVERWRITE_INDEX_THRESHOLD", 0)
    patch_planner(scatter_overwrite, "FIRST_LAUNCH_BLOCKS", 1)
    coordinates = [draw_index(distribution, 1300, 40), draw_index(distribution, 1300, 30) - 30]
    indices = torch.stack(coordinates, 1).to(kernel_device)
    x, updates = torch.randn(width, 30, 40, device=kernel_device).permute(2, 1, 0), torch.randn(1300, width)
    assert_equal(mg.scatter_nd(x, indices, updates.to(kernel_device)), oracles.scatter_nd(x, indices, updates, "none"))
    indices[77, 1] = 30
    with mg.checked(), pytest.raises(IndexError, match="index 30"):
        mg.scatter_nd(x, indices, updates.to(kernel_device))


@pytest.mark.parametrize(
    ("distribution", "width", "dtype"),
    [
        ("uniform", 1, torch.float32),
        ("skewed", 6, torch.bfloat16),
        ("sorted", 3, torch.float64),
        ("equal", 4, torch.float16),
    ],
)
def test_privatized_sums(kernel_device, patch_planner, distribution, width, dtype):
    patch_planner(scatter_strategy, "BLOCK_REDUCTION_INDEX_THRESHOLD", 0)
    for name, value in {
        "BLOCK_BITS": 6,
        "NUM_WARPS": 1,
        "MAX_TILE_COLUMNS": 4,
        "MAX_PROGRAMS": 5,
        "SMALL_TILE_COPIES": 2,
        "LARGE_TILE_COPIES": 4,
    }.items():
        patch_planner(scatter_privatized, name, value)
    coordinates = [draw_index(distribution, 700, 9), draw_index(distribution, 700, 10) - 11]
    indices = torch.stack(coordinates, 1).to(kernel_device)
    x = create_sample((width, 11, 9), dtype, kernel_device).permute(2, 1, 0)
    updates = create_sample((700, width), dtype, kernel_device)
    x[0, -1] = -0.0
    actual = mg.scatter_nd(x, indices, updates, "add")
    assert_equal(actual, oracles.scatter_nd(x, indices, updates, "add"))
    assert actual[0, -1].signbit().all()
    indices[77, 1] = 11
    with mg.checked(), pytest.raises(IndexError, match="index 11"):
        mg.scatter_nd(x, indices, updates, "add")


@pytest.mark.parametrize("row_count", [1301, 20_000], ids=["privatized", "fixed point"])
@pytest.mark.parametrize(
    "index_count", [1500, *(pytest.param(count, marks=pytest.mark.gpu) for count in (19_999, 3_000_001))]
)
def test_float_sums_are_accurate_per_row_and_deterministic(kernel_device, index_count, row_count):
    index = (torch.arange(index_count, device=kernel_device) * 7919) % 1300
    scales = torch.tensor([1e30, 1e-30, 1, 1e-42], device=kernel_device)[index % 4]
    grad_output = (torch.rand(index_count, 2, device=kernel_device) + 1) * scales[:, None]
    grad_output[5, 0], grad_output[6, 1] = torch.inf, torch.nan
    table = torch.zeros(row_count, 2, device=kernel_device, requires_grad=True)
    first, second = (torch.autograd.grad(mg.gather_rows(table, index), table, grad_output)[0] for _ in range(2))
    expected = table.detach().double().index_add(0, index, grad_output.double())
    torch.testing.assert_close(first.double(), expected, rtol=1e-6, atol=0, equal_nan=True)
    assert torch.equal(first.view(torch.int32), second.view(torch.int32))
    assert not first[-1].signbit().any()


@pytest.mark.parametrize(
    ("reduce", "dtype", "distribution", "width"),
    [
        ("max", torch.float32, "uniform", 1),
        ("min", torch.float32, "skewed", 3),
        ("max", torch.float64, "sorted", 2),
        ("min", torch.float64, "uniform", 1),
        ("min", torch.int32, "equal", 1),
        ("max", torch.int64, "uniform", 1),
        ("add", torch.int64, "skewed", 6),
    ],
)
def test_atomic_reductions(kernel_device, patch_planner, reduce, dtype, distribution, width):
    use_small_atomic_blocks(patch_planner)
    index = draw_index(distribution, 300, 150).to(kernel_device)
    x, updates = ((torch.randn(length, width, device=kernel_device) * 99).to(dtype) for length in (151, 300))
    if dtype.is_floating_point:
        non_finite = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf], device=kernel_device, dtype=dtype)
        updates[10:290:70, 0], x[index[5:285:70], -1] = non_finite, non_finite
    actual = mg.scatter_rows(x, index, updates, reduce)
    expected = oracles.scatter_nd(x, index[:, None], updates, reduce)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    index[77] = 151
    with mg.checked(), pytest.raises(IndexError, match="index 151"):
        mg.scatter_rows(x, index, updates, reduce)


def test_atomic_sums_separate_rows_with_equal_low_bits(kernel_device, patch_planner):
    patch_planner(scatter_strategy, "BLOCK_REDUCTION_INDEX_THRESHOLD", 0)
    patch_planner(scatter_atomic, "FILL_BLOCK_BYTES", 2**14 if kernel_device.type == "cuda" else 2**20)
    index = torch.tensor([5, 2**23 + 5, 2**23 - 1], device=kernel_device).repeat(70)
    x, ones = torch.zeros(2**23 + 6, dtype=torch.int32, device=kernel_device), torch.ones_like(index).int()
    output = mg.index_add(x, 0, index, ones)
    assert output[index[:3]].tolist() == [70] * 3
    assert output.count_nonzero() == 3


@pytest.mark.parametrize(
    ("distribution", "row_count", "width", "dtype"),
    [
        ("uniform", 90, 1, torch.float32),
        ("skewed", 900, 6, torch.bfloat16),
        ("sorted", 301, 3, torch.float32),
        ("equal", 300, 4, torch.float16),
    ],
)
def test_fixed_point_sums(kernel_device, patch_planner, distribution, row_count, width, dtype):
    use_small_atomic_blocks(patch_planner)
    index = draw_index(distribution, 300, row_count - 1).to(kernel_device)
    x = create_sample((row_count, width), dtype, kernel_device)
    updates = create_sample((width, 300), dtype, kernel_device).T
    x[-1] = -0.0
    expected = oracles.scatter_nd(x, index[:, None], updates, "add")
    actual = mg.scatter_rows(x, index, updates, "add")
    assert_equal(actual, expected)
    assert actual[-1].signbit().all()
    scatter.launch_scatter_in_place(x, updates, index, "index_add", 0, "add", include_self=True)
    assert_equal(x, expected)
    index[77] = row_count
    with mg.checked(), pytest.raises(IndexError, match=f"index {row_count}"):
        mg.scatter_rows(x, index, updates, "add")


@pytest.mark.parametrize("row_count", [6, 5000])
def test_fixed_point_sums_of_non_finite_values(kernel_device, patch_planner, row_count):
    use_small_atomic_blocks(patch_planner)
    inf, nan, index = torch.inf, torch.nan, torch.arange(300, device=kernel_device) % 6
    updates = torch.ones(300, device=kernel_device)
    updates[:6] = torch.tensor([inf, -inf, inf, nan, 3e38, inf])
    updates[-6:] = torch.tensor([inf, -inf, -inf, inf, 3e38, 1])
    actual = mg.index_add(updates.new_zeros(row_count), 0, index, updates)[:6].cpu()
    torch.testing.assert_close(actual, torch.tensor([inf, -inf, nan, nan, inf, inf]), equal_nan=True)

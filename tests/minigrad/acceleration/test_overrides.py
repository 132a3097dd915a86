"""Each variant of each overridden op matches PyTorch. Values are small, so every sum is exact in any order."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.acceleration import eligibility
from tests.oracles import LAYOUTS, apply_layout, assert_equal, compute_row_sums, create_sample, run_with_gradients

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.usefixtures("no_size_thresholds"),
    pytest.mark.filterwarnings("ignore:index_reduce"),
]


def assert_matches_pytorch(call):
    """Run `call` without and with acceleration, and compare the results and their strides."""
    torch.manual_seed(1)
    expected = call()
    torch.manual_seed(1)
    with mg.accelerate() as run:
        actual = call()
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_equal(actual_tensor, expected_tensor)
        assert actual_tensor.stride() == expected_tensor.stride()
    return run


@st.composite
def draw_subscript_shapes(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    axes = draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    index_shapes = {axis: draw(st.sampled_from([(3,), (2, 1), (2, 3), (1,)])) for axis in axes}
    return shape, index_shapes


@given(
    draw_subscript_shapes(),
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_any_subscript(device, case, layout, index_layout, index_dtype):
    shape, index_shapes = case

    def call():
        x = apply_layout(create_sample(shape, torch.float32, device), layout)
        subscript = tuple(
            apply_layout(torch.randint(-size, size, index_shapes[dim], dtype=index_dtype).to(device), index_layout)
            if dim in index_shapes
            else slice(None)
            for dim, size in enumerate(shape)
        )
        entries = [entry if torch.is_tensor(entry) else None for entry in subscript]
        values = create_sample(x[subscript].shape[1:], torch.float32, device)
        return [*run_with_gradients(lambda x: x[subscript], x), torch.ops.aten.index_put_(x, entries, values, True)]

    assert assert_matches_pytorch(call).taken["_index_put_impl_"] == 2


@pytest.mark.parametrize("pattern", ["i", ":i", "ij", ":ij", "i:j", ":i:j"])
def test_subscript_patterns(device, pattern):
    indices = {"i": torch.tensor([[1], [-2]], device=device), "j": torch.tensor([0, -1, 0], device=device)}
    subscript = tuple(indices.get(letter, slice(None)) for letter in pattern)
    run = assert_matches_pytorch(
        lambda: run_with_gradients(lambda x: x[subscript], create_sample((2, 3, 4, 2), torch.float32, device))
    )
    assert run.taken == {"index": 1, "_index_put_impl_": 1}


IN_PLACE_OPS = {
    "index_add_": lambda x, index, values: x.index_add_(0, index, values, alpha=-2),
    "scatter_add_": lambda x, index, values: x.scatter_add_(0, index[:, None].expand_as(values), values),
    "scatter_reduce_": lambda x, index, values: x.scatter_reduce_(
        0, index[:, None].expand_as(values), values, "sum", include_self=False
    ),
    "_index_put_impl_": lambda x, index, values: x.index_put_((index,), values, accumulate=True),
}
parametrize_in_place_ops = pytest.mark.parametrize("op", IN_PLACE_OPS)


@parametrize_in_place_ops
@pytest.mark.parametrize("view", [lambda x: x[1:6, 1:5], lambda x: x.T[:5, ::2]], ids=["window", "transposed"])
def test_in_place_on_a_view_with_gradients(device, op, view):
    def step(x, values):
        base = x.clone()
        target = view(base)
        assert IN_PLACE_OPS[op](target, torch.tensor([4, 0, 4], device=device), values) is target
        assert base._version == 1
        return base

    run = assert_matches_pytorch(
        lambda: run_with_gradients(
            step, create_sample((8, 8), torch.float32, device), create_sample((3, 4), torch.float32, device)
        )
    )
    assert run.taken[op] == 1


@pytest.mark.parametrize(
    ("index_count", "row_count", "width"),
    [
        (1100, 7, 2),
        (70, 9, 40),
        *(
            pytest.param(*sizes, marks=pytest.mark.gpu)
            for sizes in [(20_000, 5000, 33), (300_000, 70_000, 1), (300_000, 20_000, 128), (5000, 3, 256)]
        ),
    ],
)
def test_in_place_with_every_scatter_strategy(device, index_count, row_count, width):
    index = (torch.rand(index_count, device=device) ** 4 * (row_count - 1)).long()
    x = create_sample((row_count, width), torch.float32, device)
    values = create_sample((index_count, width), torch.float32, device)
    expected = x.cpu() + compute_row_sums(index, values, row_count).float()
    with mg.accelerate():
        assert_equal(x.index_add_(0, index, values), expected)


@parametrize_in_place_ops
def test_disjoint_views_of_one_storage_are_overridden(device, op):
    def call():
        x, index = create_sample((6, 8), torch.float32, device), torch.tensor([0, 2, 0], device=device)
        IN_PLACE_OPS[op](x[:3], index, x[3:])
        IN_PLACE_OPS[op](x[:3, :4], index, x[:3, 4:])
        return [x]

    assert assert_matches_pytorch(call).taken[op] == 2


def get_result_and_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call().tolist()
        except (RuntimeError, IndexError) as error:
            result = type(error), str(error)
    return result, [str(warning.message) for warning in caught]


INVALID_CALLS = {
    "self as source": lambda x, index: x.index_add_(0, index, x),
    "part of self as source": lambda x, index: x.scatter_add_(0, index[:2, None].expand(2, 2), x[1:]),
    "self as values": lambda x, index: x.index_put_((index,), x[0], accumulate=True),
    "expanded self": lambda x, index: x[:1].expand(3, 2).index_add_(0, index, x.clone()),
    "out is the source": lambda x, index: torch.index_add(x.clone(), 0, index, x, out=x),
    "out of another dtype": lambda x, index: torch.index_add(x, 0, index, x, out=x.double()),
    "out of another shape": lambda x, index: torch.scatter_add(x, 0, index[:, None], x, out=x.new_ones(1)),
    "source dtype": lambda x, index: x.index_add(0, index, x.double()),
    "source shape": lambda x, index: x.index_add(0, index, x[:2]),
    "source rank": lambda x, index: x.scatter_add(0, index[:, None], x[:, 0]),
    "dim": lambda x, index: x.index_add(2, index, x),
    "float index": lambda x, index: x.index_select(0, index.float()),
    "matrix index": lambda x, index: x.index_add(0, index[None], x),
    "wide index": lambda x, index: x.gather(0, index[None]),
    "complex alpha": lambda x, index: x.index_add(0, index, x, alpha=1j),
    "reduction": lambda x, index: x.scatter_reduce(0, index[:, None], x, "median"),
    "broadcast": lambda x, index: x[index, index[:2]],
    "values shape": lambda x, index: x.index_put((index,), x.T.clone(), accumulate=True),
    "too many": lambda x, index: x.index_put((index, index, index), x[0, 0], accumulate=True),
    "empty table": lambda x, index: x[:0][index],
}


@pytest.mark.parametrize("call", INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_errors_and_warnings_are_pytorchs(device, call):
    def call_with_inputs():
        return call(torch.ones(3, 2, device=device), torch.tensor([1, 0, 1], device=device))

    expected = get_result_and_warnings(call_with_inputs)
    assert expected[1] or isinstance(expected[0], tuple)
    with mg.accelerate() as run:
        assert get_result_and_warnings(call_with_inputs) == expected
    assert not run.taken


FALLBACK_CALLS = {
    "complex": (eligibility.UNSUPPORTED_DTYPE, lambda x, index: (x * 1j).index_add(0, index, x * 1j)),
    "bool": (eligibility.UNSUPPORTED_DTYPE, lambda x, index: x.bool().index_put((index,), x.bool(), accumulate=True)),
    "mask": (eligibility.MASK_INDEX, lambda x, index: x[index > 0]),
    "integers": (eligibility.ORDER_INDEPENDENT, lambda x, index: x.long().index_add(0, index, x.long())),
    "maximum": (eligibility.ORDER_INDEPENDENT, lambda x, index: x.index_reduce(0, index, x, "amax")),
    "assignment": (eligibility.NO_ACCUMULATION, lambda x, index: x.index_put((index[:2],), x[1:])),
    "empty": (eligibility.EMPTY_INPUT, lambda x, index: x.index_add(0, index[:0], x[:0])),
    "windows": (
        eligibility.MEMORY_OVERLAP,
        lambda x, index: x.view(-1).unfold(0, 4, 1).index_add_(0, index[:1], x.new_ones(1, 4)),
    ),
}


@pytest.mark.parametrize(("reason", "call"), FALLBACK_CALLS.values(), ids=FALLBACK_CALLS)
def test_a_fallback_reports_its_reason(device, reason, call):
    run = assert_matches_pytorch(
        lambda: [call(create_sample((3, 2), torch.float32, device), torch.tensor([1, 0, 1], device=device))]
    )
    assert not run.taken
    assert {actual_reason for _, actual_reason in run.left} == {reason}


@pytest.mark.filterwarnings("ignore")
def test_sparse_quantized_and_negated_tensors(device):
    def call():
        x, index = create_sample((3, 2), torch.float32, device), torch.tensor([1, 0, 1], device=device)
        quantized = torch.quantize_per_tensor(x, 0.5, 0, torch.qint8)
        negated = torch.complex(x, x).conj().imag
        sparse = x.to_sparse().index_select(0, index).to_dense()
        return sparse, quantized.index_select(0, index).dequantize(), x.index_add(0, index, negated), negated[index]

    assert_matches_pytorch(call)


def test_out_variants(device):
    def call():
        x, index = create_sample((3, 2), torch.float32, device), torch.tensor([1, 0, 1], device=device)
        transposed_out, aliased_out = x.new_empty(2, 3).T, x.clone()
        torch.scatter_add(x, 0, index[:, None], x, out=transposed_out)
        torch.index_add(aliased_out, 0, index, x, out=aliased_out)
        assert transposed_out._version == aliased_out._version == 1
        return transposed_out, aliased_out

    assert assert_matches_pytorch(call).taken == {"scatter_add": 1, "index_add": 1}


def test_cpu_indices_numbers_and_integer_counts(device):
    def call():
        x, counts = create_sample((3, 2), torch.float32, device), torch.zeros(4, dtype=torch.int32, device=device)
        counts.index_put_((torch.tensor([3, 3, 0]),), torch.tensor(2, dtype=torch.int32), accumulate=True)
        return [counts, *run_with_gradients(lambda x: x[torch.tensor([2, 2]), [0, 0]], x)]

    assert assert_matches_pytorch(call).taken["_index_put_impl_"] == 2


@pytest.mark.parametrize(
    ("dtype", "index_count"), [(torch.bfloat16, 260), pytest.param(torch.float16, 4096, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    "gather",
    [
        lambda x, index: x[index],
        lambda x, index: F.embedding(index, x),
        lambda x, index: x.gather(0, index[:, None].expand(-1, 2)),
    ],
    ids=["subscript", "embedding", "gather"],
)
def test_16_bit_gradients_accumulate_in_float32(device, dtype, index_count, gather):
    table = torch.zeros(3, 2, dtype=dtype, device=device, requires_grad=True)
    with mg.accelerate():
        gather(table, torch.ones(index_count, dtype=torch.int64, device=device)).sum().backward()
    assert_equal(table.grad[:, 0], [0, index_count, 0])


@parametrize_in_place_ops
def test_an_out_of_bounds_index_changes_nothing(device, op):
    x, index = torch.ones(3, 2, device=device), torch.zeros(1100, dtype=torch.int64, device=device)
    index[-1] = 3
    with mg.accelerate(), mg.checked(), pytest.raises(IndexError, match="index 3 is out of bounds"):
        IN_PLACE_OPS[op](x, index, x.new_ones(1100, 2))
    assert_equal(x, torch.ones(3, 2))


@pytest.mark.gpu
@parametrize_in_place_ops
def test_sums_are_deterministic(device, op):
    index = (torch.rand(200_000, device=device) ** 4 * 999).long()
    values = torch.randn(200_000, 8, device=device) * 1e4
    with mg.accelerate():
        first, *others = (IN_PLACE_OPS[op](values.new_zeros(1000, 8), index, values) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)

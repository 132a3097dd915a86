import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.oracles import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    apply_layout,
    assert_equal,
    assert_matches_torch,
    create_sample,
    run_with_gradients,
)

pytestmark = pytest.mark.kernels
SPECIAL_VALUES = [-math.inf, -1.5, -0.0, 0.0, 2.0, math.inf, math.nan]


def torch_clamp(*operands):
    """Broadcast first, since PyTorch's backward pass fails for some shapes."""
    dtype = torch.clamp(*operands).dtype
    return torch.clamp(*torch.broadcast_tensors(*(x.to(dtype) for x in operands)))


# Each op with its number of operands and its PyTorch equivalent.
OPS = {
    "relu": (1, lambda ops, x: ops.relu(x), torch.relu),
    "abs": (1, lambda ops, x: ops.abs(x), torch.abs),
    "sign": (1, lambda ops, x: ops.sign(x), lambda x: x.detach().sign()),
    "minimum": (2, lambda ops, *a: ops.minimum(*a), torch.minimum),
    "maximum": (2, lambda ops, *a: ops.maximum(*a), torch.maximum),
    "clamp_min": (2, lambda ops, x, low: ops.clamp(x, low), torch.clamp),
    "clamp_max": (2, lambda ops, x, high: ops.clamp(x, max=high), lambda x, high: x.clamp(max=high)),
    "clamp": (3, lambda ops, *a: ops.clamp(*a), torch_clamp),
    "where": (3, lambda ops, c, *a: ops.where(c > 0, *a), lambda c, *a: torch.where(c > 0, *a)),
    "select_argmax": (4, lambda ops, *a: ops.select_argmax(*a), lambda v0, v1, *a: torch.where(v0 >= v1, *a)),
}


def assert_op_matches_torch(ops, name, *operands):
    _, minigrad_op, torch_op = OPS[name]
    assert_matches_torch(lambda *a: minigrad_op(ops, *a), torch_op, *operands)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OPS)
def test_every_combination_of_special_values(ops, device, name, dtype):
    values = torch.tensor(SPECIAL_VALUES, dtype=dtype, device=device)
    assert_op_matches_torch(ops, name, *(x.flatten() for x in torch.meshgrid([values] * OPS[name][0], indexing="ij")))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in FLOATS])
def test_integers_and_bools(ops, device, dtype):
    names = ["sign", "minimum", "maximum", "where", "select_argmax"] if dtype == torch.bool else OPS
    for name in names:
        assert_op_matches_torch(ops, name, *(create_sample((37,), dtype, device) for _ in range(OPS[name][0])))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_full_blocks(device, dtype):
    """Full blocks have their own code path, apart from a partial last block, and process pairs of 16-bit values."""
    for name in ["sign", "minimum", "maximum", "where", "select_argmax"] if dtype == torch.bool else OPS:
        assert_op_matches_torch(mg, name, *(create_sample((2100,), dtype, device) for _ in range(OPS[name][0])))


@pytest.mark.parametrize("name", ["relu", "minimum", "clamp", "where", "select_argmax"])
@given(st.lists(st.sampled_from([0, 1, 3, 4, 8]), max_size=3), st.data())
def test_broadcasting_layouts_and_promotion(ops, device, name, shape, data):
    operands = []
    for _ in range(OPS[name][0]):
        operand_shape = [data.draw(st.sampled_from([size, 1])) for size in shape][
            data.draw(st.integers(0, len(shape))) :
        ]
        dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int32]))
        operands.append(apply_layout(create_sample(operand_shape, dtype, device), data.draw(st.sampled_from(LAYOUTS))))
    assert_op_matches_torch(ops, name, *operands)


@pytest.mark.parametrize("other", [(64,), (), (3,), (5, 1), (300, 1, 1)])
def test_the_gradient_of_a_heavily_broadcast_input(ops, device, other):
    shape = (17000, 3) if other == (3,) else (300, 5, 64)
    assert_op_matches_torch(
        ops, "maximum", create_sample(shape, torch.float32, device), create_sample(other, torch.float32, device)
    )


def test_a_broadcast_bfloat16_gradient_accumulates_in_float32(ops, device):
    row = torch.ones(4, dtype=torch.bfloat16, device=device, requires_grad=True)
    ops.maximum(torch.zeros(8192, 4, dtype=torch.bfloat16, device=device), row).sum().backward()
    assert_equal(row.grad, [8192] * 4)


def test_channels_last_is_preserved(ops, device):
    x = create_sample((20, 8, 11, 10), torch.float32, device).contiguous(memory_format=torch.channels_last)
    assert ops.relu(x).stride() == x.stride()
    assert_op_matches_torch(ops, "maximum", x, create_sample((8, 1, 1), torch.float32, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16])
def test_numbers_as_operands(ops, device, dtype):
    x = create_sample((9,), dtype, device)
    assert_matches_torch(lambda x: ops.clamp(x, -0.3, 1), lambda x: x.clamp(-0.3, 1), x)
    assert_matches_torch(lambda x: ops.clamp(x, max=np.int64(1)), lambda x: x.clamp(max=1), x)
    assert_matches_torch(lambda x: ops.where(x > 0, 0.1, x), lambda x: torch.where(x > 0, 0.1, x), x)
    assert_matches_torch(lambda x: ops.minimum(1, x), lambda x: torch.minimum(torch.tensor(1), x), x)
    assert_matches_torch(ops.maximum, torch.maximum, x, torch.tensor(0.5))  # 0-d, and on the CPU wherever x is
    assert_equal(ops.where(x > 0, 2**40 + 1, -(2**40)), torch.where(x > 0, 2**40 + 1, -(2**40)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("low", [None, -math.inf, 0, 2.0, math.nan])
@pytest.mark.parametrize("high", [None, 0.0, 2, math.inf, math.nan])
def test_clamp_with_number_bounds_has_the_installed_derivative(ops, device, dtype, low, high):
    high = 2 if low is None and high is None else high
    x = torch.tensor(SPECIAL_VALUES, dtype=dtype, device=device)

    def torch_op(x):  # in PyTorch 2.11, `clamp` ignores a sole NaN bound
        return x.clamp_max(high) if low is None else x.clamp_min(low) if high is None else x.clamp(low, high)

    for module in (ops, mg.reference):
        assert_matches_torch(partial(module.clamp, min=low, max=high), torch_op, x)


@pytest.mark.parametrize("tensor_position", [0, 1])
def test_clamp_treats_a_0d_bound_beside_a_number_as_a_number(ops, device, tensor_position):
    x, bounds = torch.tensor([-1, 0, 0.5, 1, 2], device=device), [0.0, 1.0]
    bounds[tensor_position] = torch.tensor(bounds[tensor_position])
    expected = run_with_gradients(lambda x: torch.clamp(x, *bounds), x.cpu())
    bounds[tensor_position] = bounds[tensor_position].to(device)

    def clamp(x):
        return ops.clamp(x, *bounds)

    for function in (clamp, torch.compile(clamp, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run_with_gradients(function, x), expected, check_device=False)
    output, compute_vjp = torch.func.vjp(clamp, x)
    torch.testing.assert_close(
        [output, *compute_vjp(torch.arange(-2.0, 3, device=device))], expected, check_device=False
    )


@pytest.mark.parametrize(("shape", "requires_grad"), [((), True), ((1,), False)])
def test_clamp_treats_a_number_beside_any_other_tensor_as_a_tensor(ops, device, shape, requires_grad):
    x, low = torch.tensor([-1, 0, 0.5, 1, 2], device=device), torch.zeros(shape, requires_grad=requires_grad)
    assert_matches_torch(lambda x: ops.clamp(x, low.to(device), 1.0), lambda x: x.clamp(low, torch.tensor(1.0)), x)


@pytest.mark.parametrize("tensor_bounds", [False, True])
def test_compiled_clamp_has_the_installed_derivative(device, tensor_bounds):
    x = torch.tensor(SPECIAL_VALUES, device=device)
    bounds = x.new_tensor([0, 2]).unbind() if tensor_bounds else (0.0, 2.0)
    compiled = torch.compile(lambda x: mg.clamp(x, *bounds), backend="aot_eager", fullgraph=True)
    assert_matches_torch(compiled, lambda x: x.clamp(*bounds), x)


def test_clamp_rounds_a_bound_that_float16_cannot_hold(ops, device):
    x = torch.tensor([-math.inf, 1, math.inf], dtype=torch.float16, device=device)
    assert_equal(ops.clamp(x, -1e5, 65510.0), [-math.inf, 1, 65504])


def test_scalar_examples(ops, device):
    def run_with_backward(fn, *values, output_grad=1.0):
        leaves = [torch.tensor(float(v), device=device, requires_grad=True) for v in values]
        output = fn(*leaves)
        output.backward(torch.tensor(output_grad, device=device))
        assert fn(*(torch.tensor(v, device=device) for v in values)).item() == output.item()
        return output.item(), [None if x.grad is None else x.grad.item() for x in leaves]

    assert run_with_backward(ops.minimum, 1, 2) == (1, [1, 0])
    assert run_with_backward(ops.maximum, 1, 2) == (2, [0, 1])
    assert [run_with_backward(ops.abs, v, output_grad=3.0) for v in (-1, 2)] == [(1, [-3]), (2, [3])]
    assert [run_with_backward(ops.relu, v, output_grad=3.0) for v in (-1, 2)] == [(0, [0]), (2, [3])]
    assert run_with_backward(ops.select_argmax, 1, 2, 3, 4) == (4, [None, None, 0, 1])
    assert not ops.sign(torch.ones(1, device=device, requires_grad=True)).requires_grad


def test_select_argmax_treats_none_as_zeros(ops, device):
    v, r = torch.tensor([-1.0, 1], device=device), torch.tensor([5, 6], device=device)
    assert_equal(ops.select_argmax(v, None, r, None), torch.tensor([0, 6]))
    assert_equal(ops.select_argmax(v, -v, None, r), torch.tensor([5, 0]))
    assert_equal(ops.select_argmax(v, -v, None, None), torch.zeros(2))


def test_an_in_place_write_to_the_output_keeps_the_gradient_correct(device):
    _, grad = run_with_gradients(lambda x: mg.abs(x).mul_(2), torch.tensor([-1.0, 1], device=device))
    assert_equal(grad, [4, -2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mg.relu(1.0), TypeError, "must be a tensor"),
        (lambda x: mg.minimum(x, "1"), TypeError, "got str"),
        (lambda x: mg.minimum(x, x[:2]), ValueError, r"^minimum: shapes \[3\] and \[2\] do not broadcast$"),
        (lambda x: mg.where(x > 0, x, x[:2]), ValueError, "^where: shapes"),
        (lambda x: mg.clamp(x, x[:2], 1), ValueError, "^clamp: shapes"),
        (lambda x: mg.select_argmax(x, x[:2], x, x), ValueError, "^select_argmax: shapes"),
        (lambda x: mg.abs(x > 0), RuntimeError, "^abs: "),
        (lambda x: mg.clamp(x), ValueError, "min and max"),
        (lambda x: mg.where(x, x, x), TypeError, "bool tensor"),
        (lambda x: mg.clamp(x.to(torch.int8), max=1000), OverflowError, "^clamp.*1000 does not fit torch.int8"),
    ],
)
def test_invalid_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, device=device))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.where lacks these types")
def test_where_on_wide_unsigned_integers(device):
    a, b = (torch.tensor(values, dtype=torch.uint16, device=device) for values in ([1, 65535], [3, 4]))
    assert mg.where(torch.tensor([False, True], device=device), a, b).tolist() == [3, 65535]

"""Every elementwise function in the table, at non-differentiable points and large values, in each of its overloads."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import minigrad as mg
from minigrad.fusion import operations
from tests.minigrad.fusion.checks import check_fuse, create_normal

pytestmark = pytest.mark.kernels

X = torch.cat([create_normal(20), torch.tensor([0, 1, -1, 0.5, 3, -3, 6, 30, -30, 800, -800])])
RENAMED_FUNCTIONS = {"log_sigmoid": F.logsigmoid, "_threshold": F.threshold}
OPERATORS = {"truediv", "floordiv", "mod", "and_", "or_", "xor", "invert"}
ARGUMENT_BUILDERS = [
    lambda x, y: [x],
    lambda x, y: [x, y],
    lambda x, y: [x, 0.3],
    lambda x, y: [x, y, x],
    lambda x, y: [x > 0, y > 0],
    lambda x, y: [x > 0, x, y],
    lambda x, y: [x, y > 0, 0.7],
    lambda x, y: [x > 0],
    lambda x, y: [x.long(), -3],
]


def get_function(name):
    module = torch.special if name.startswith("special_") else F if hasattr(F, name) else torch
    return RENAMED_FUNCTIONS.get(name) or getattr(module, name.removeprefix("special_"))


@pytest.mark.filterwarnings("error::UserWarning")  # excludes deprecated overloads
@pytest.mark.parametrize("name", sorted({*operations.NUMERIC_OP_NAMES, *operations.ELEMENTWISE_OP_NAMES} - OPERATORS))
def test_values_and_gradients(name, kernel_device):
    function, accepted = get_function(name), []
    for build_arguments in [
        *ARGUMENT_BUILDERS,
        *[lambda x, y: [x, 0.1, 0.7]] * ("threshold" in name or name in ("clamp", "hardtanh")),
    ]:
        with contextlib.suppress(AttributeError, TypeError, RuntimeError, UserWarning):
            result = function(*build_arguments(X.clone().requires_grad_(), X.flip(0).requires_grad_()))
            if result.requires_grad:
                result.sum().backward()
            if result.dtype != torch.float32:
                accepted.append(build_arguments)
    assert accepted
    check_fuse(lambda x, y: [function(*f(x, y)) for f in accepted], X, X.flip(0), device=kernel_device)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_as_accurate_as_pytorch(kernel_device, approximate):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-3e38, -1e9, 1e9, 3e38, 1e-30, torch.nan, torch.inf])])
    expected = torch.nn.functional.gelu(x.double(), approximate=approximate)
    expected[-1] = torch.inf
    fused = mg.fuse(lambda x: torch.nn.functional.gelu(x, approximate=approximate))(x.to(kernel_device))
    torch.testing.assert_close(fused.cpu().double(), expected, rtol=3e-7, atol=2e-7, equal_nan=True)


MINUS_ONE_FUNCTIONS = [
    torch.sign,
    lambda x: (-(x < 0).long()).to(x.dtype),
    lambda x: (x > 0).to(x.dtype) - 1,
    lambda x: (-(x > 0).int()).float().to(x.dtype),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_minus_one_converts_to_16_bit_floats_in_full_blocks(kernel_device, dtype):
    check_fuse(
        lambda x: [fn(x) for fn in MINUS_ONE_FUNCTIONS],
        create_normal(2100, dtype=dtype),
        device=kernel_device,
        rtol=0,
        atol=0,
    )

"""First and second derivatives at ties and other non-differentiable points equal those of the installed PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import minigrad as mg
from tests.minigrad.fusion.checks import assert_matches_eager, check_sapply, fuse_or_interpret

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, in the interpreter

POINTS = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 20], dtype=torch.float64)
TRIPLES = torch.cartesian_prod(POINTS, POINTS[1:6:2], POINTS[1:6:2]).T.contiguous()

UNARY = """abs sign sgn relu relu6 leaky_relu elu selu celu silu mish softplus softsign logsigmoid hardtanh hardsigmoid
    hardswish floor ceil trunc round frac sqrt rsqrt reciprocal log log1p asin acos acosh atanh erfinv logit
    nan_to_num"""
BINARY = "minimum maximum min max clamp_min clamp_max fmod remainder pow atan2 xlogy logaddexp"
LOSSES = "l1_loss huber_loss smooth_l1_loss"


def get_function(name):
    return getattr(F, name, None) or getattr(torch, name)


FUNCTIONS = {
    **{name: lambda x, y, z, name=name: get_function(name)(x) for name in UNARY.split()},
    **{name: lambda x, y, z, name=name: get_function(name)(x, y) for name in BINARY.split()},
    **{name: lambda x, y, z, name=name: get_function(name)(x, y, reduction="none") for name in LOSSES.split()},
    "clamp with numbers": lambda x, y, z: torch.clamp(x, 0.0, 1.0),
    "clamp with equal numbers": lambda x, y, z: x.clamp(1, 1),
    "clamp with reversed numbers": lambda x, y, z: x.clamp(1, 0),
    "clamp with keywords": lambda x, y, z: x.clamp(min=0) + 2 * torch.clamp(input=x, max=1) + 4 * x.clamp(None, 2),
    "clamp with tensors": lambda x, y, z: x.clamp(y, z),
    "clamp with one tensor": lambda x, y, z: x.clamp(min=y) + 2 * x.clamp(max=z),
    "clamp with a 0-d tensor and a number": lambda x, y, z: x.clamp(y.detach()[0], 1.0),
    "clip": lambda x, y, z: x.clip(0, 1) + 2 * torch.clip(x, y, z),
    "one-sided clamps with numbers": lambda x, y, z: x.clamp_min(0) + 2 * torch.clamp_max(x, 1.0),
    "squared clamp": lambda x, y, z: x.clamp(0.5, 2).square(),
    "threshold": lambda x, y, z: F.threshold(x, 0.5, 2.0),
    "logit with eps": lambda x, y, z: torch.logit(x / 2, 0.25),
    "number exponents": lambda x, y, z: torch.where(y > 0, x**4, x**0 + x**1),
    "fractional exponent": lambda x, y, z: x**1.5,
    "number base": lambda x, y, z: 0.0**x,
    "number divisor": lambda x, y, z: x % 0.5 + 2 * x.fmod(1.0),
    "lerp": lambda x, y, z: x.lerp(y, 0.5) + x.lerp(y, z),
    "extrema": lambda x, y, z: x.max() + 2 * y.min() + 4 * z.amax(0) + 8 * x.amin(0),
    "1-norm": lambda x, y, z: x[:, None].norm(1, 1),
    "2-norm": lambda x, y, z: (x[:, None] * y[:4]).norm(2, 1),
    "std": lambda x, y, z: (x[:, None] * y[:4]).std(1),
    "normalize": lambda x, y, z: F.normalize(x[:, None], eps=0.5),
}
# Each takes the module that provides the ops.
MINIGRAD_OPS = {
    "numbers": lambda ops, x, y, z: ops.clamp(x, 0.0, 1.0) + 2 * ops.clamp(x, min=0.5) + 4 * ops.clamp(x, max=2),
    "tensors": lambda ops, x, y, z: ops.clamp(x, y, z) + 2 * ops.clamp(x, min=y) + 4 * ops.clamp(x, max=z),
    "mixed": lambda ops, x, y, z: ops.clamp(x, y, 1.0 if ops is mg else torch.ones_like(x)),
    "others": lambda ops, x, y, z: ops.relu(x) + 2 * ops.abs(x) + 4 * ops.minimum(x, y) + 8 * ops.maximum(x, z),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_derivatives(name, device):
    assert_matches_eager(fuse_or_interpret(device, FUNCTIONS[name]), FUNCTIONS[name], TRIPLES, device)


# PyTorch has no second derivative of hardsigmoid, and that of its 2-norm is NaN at 0.
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("hardsigmoid", "2-norm", "normalize")])
def test_second_derivatives(name, device):
    def differentiate(fn):
        return lambda x, y, z: torch.autograd.grad(fn(x, y, z).sum() + x.square().sum(), x, create_graph=True)

    assert_matches_eager(
        differentiate(fuse_or_interpret(device, FUNCTIONS[name])), differentiate(FUNCTIONS[name]), TRIPLES, device
    )


@pytest.mark.parametrize("name", MINIGRAD_OPS)
def test_minigrad_ops(name, device):
    fn = MINIGRAD_OPS[name]
    assert_matches_eager(
        fuse_or_interpret(device, lambda *args: fn(mg, *args)), lambda *args: fn(torch, *args), TRIPLES, device
    )


@pytest.mark.parametrize("items", [range(40), list(range(40)), torch.arange(40)], ids=["range", "list", "tensor"])
def test_item_as_a_clamp_bound(items, device):
    x = torch.arange(40.0, dtype=torch.float64)
    check_sapply(
        lambda i, x: x[i].clamp(min=i) + 2 * x[i].clamp(3, 7) + 4 * mg.clamp(x[i], max=i), items, x, device=device
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, bound: mg.clamp(x, bound, 1.0),
        lambda x, bound: mg.clamp(x, -1.0, bound * 2),
        lambda x, bound: mg.clamp(x, bound.detach(), 1.0),
    ],
)
def test_clamp_with_a_number_and_a_0d_tensor_matches_the_eager_op(fn, device):
    x, fused = POINTS.to(device, copy=True).requires_grad_(), fuse_or_interpret(device, fn)
    for requires_grad in (False, True, False):
        bound = torch.zeros((), dtype=torch.float64, device=device, requires_grad=requires_grad)
        actual, expected = (torch.autograd.grad(f(x, bound).sum(), x) for f in (fused, fn))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

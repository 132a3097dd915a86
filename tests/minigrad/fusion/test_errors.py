import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import minigrad as mg

pytestmark = pytest.mark.kernels


class DoubleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def mutate_argument(x):
    x += 1


def mutate_viewed_value(x):
    y = x * 2
    first = y[0]
    y += 1
    return first


@pytest.mark.parametrize(
    ("fn", "line", "advice"),
    [
        (lambda x: x.cumsum(0), "x.cumsum(0)", "sum, mean, amax and amin"),
        (lambda x: x if x.sum() > 0 else -x, "x if x.sum()", "torch.where"),
        (lambda x: x * x.sum().item(), ".item()", "Keep it a tensor"),
        (lambda x: x @ x, "x @ x", "with PyTorch"),
        (lambda x: x[x > 0], "x[x > 0]", "torch.where"),
        (lambda x: x.max(-1), "x.max(-1)", "amax"),
        (lambda x: x.view(-1), "x.view(-1)", "Reshape the arguments outside"),
        (lambda x: F.dropout(x), "F.dropout(x)", "outside"),
        (lambda x: x.relu_(), "x.relu_()", "new value"),
        (lambda x: DoubleFunction.apply(x), "return x * 2", "detach"),
        (lambda x: F.softmax(x), "F.softmax(x)", "which dimension"),
        (lambda x: F.leaky_relu(x, x.sum()), "F.leaky_relu", "simpler ops"),
        (lambda x: x if isinstance(x, torch.Tensor) else 0, "isinstance", "outside"),
        (lambda x: x * torch.is_tensor(x), "is_tensor", "outside"),
        (lambda x: x.long() >> 1, ">> 1", "//"),
        (mutate_argument, "x += 1", "new value"),
        (mutate_viewed_value, "y += 1", "new value"),
    ],
)
def test_fuse_error_quotes_the_line_and_gives_advice(fn, line, advice, kernel_device):
    with pytest.raises(mg.FusionError) as error:
        mg.fuse(fn)(torch.ones(2, 2, device=kernel_device))
    _, location, code, actual_advice = str(error.value).splitlines()
    assert (__file__ in location, line in code, advice in actual_advice) == (True, True, True)


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda i, x: x[:i], "Reduce it"),
        (lambda i, x: x[i] if i else x[0], "torch.where"),
        (lambda i, x: sum(x[k] for k in range(i)), "slice and reduce"),
        (lambda i, x: x[i] / len(x[:i]), r"\.shape\[0\]"),
        (lambda i, x: x[i] + torch.rand((), device=x.device), "for all items outside"),
        (lambda i, x: x[torch.arange(i)].sum(), "as a slice"),
        (lambda i, x: sum(x[i] for _ in range(3000)), "more than 2,000 ops"),
    ],
)
def test_sapply_error_gives_advice(fn, advice, kernel_device):
    with pytest.raises(mg.FusionError, match=advice):
        mg.sapply(fn, range(3), torch.ones(3, device=kernel_device))


def test_proxy_retained_from_another_call_raises(kernel_device):
    retained = []
    fused = mg.fuse(lambda x: retained.append(x * 2) or x + retained[0])
    x = torch.ones(2, device=kernel_device)
    assert fused(x).tolist() == [3, 3]
    with pytest.raises(mg.FusionError, match="another call"):
        fused(x)


def test_unsupported_result_container_raises(kernel_device):
    with pytest.raises(mg.FusionError, match="SimpleNamespace"):
        mg.fuse(lambda x: SimpleNamespace(y=x * 2))(torch.ones(2, device=kernel_device))


def test_shape_errors_have_pytorch_exception_types(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        mg.fuse(lambda x: x + x.T)(x)
    with pytest.raises(IndexError, match="out of range"):
        mg.fuse(lambda x: x.sum(2))(x)


def test_source_is_available_on_any_device(device):
    def swish(x):
        return x * x.sigmoid()

    fused, x = mg.fuse(swish), torch.ones(8, device=device, requires_grad=True)
    forward, backward = fused.source(x).split("# backward")
    assert (forward.count("def "), backward.count("def "), "libdevice.exp" in forward) == (1, 1, True)
    assert (fused.__name__, inspect.signature(fused)) == ("swish", inspect.signature(swish))
    assert "while" in mg.sapply.source(lambda i, x: x[:i].sum(), range(8), x)


def test_op_limit_applies_to_every_call(device):
    def add_repeatedly(x, op_count):
        for _ in range(op_count):
            x = x + x
        return x

    x, fused = torch.ones(2, device=device), mg.fuse(add_repeatedly)
    for op_count in (5000, 5000, 5000, 2001):
        with pytest.raises(mg.FusionError, match="more than 2,000 ops"):
            fused.source(x, op_count)

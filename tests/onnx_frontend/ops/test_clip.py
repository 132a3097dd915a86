"""The derivative of Clip at its bounds."""

import math

import pytest
import torch

import minigrad as mg
from minigrad.kernels.codegen.formulas import SCALAR_BOUNDS_ARE_STRICT
from tests.onnx_frontend.graphs import parse_model, to_f32

pytestmark = pytest.mark.kernels

INPUT_VALUES = [-math.inf, -1.0, 0.0, 3.0, 6.0, 7.0, math.inf]
parametrize_bounds = pytest.mark.parametrize(("low", "high"), [(0, 6), (0, None), (None, 6), (3, 3), (6, 0)])


def compute_output_and_gradients(function, *inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output.sum(), [x for x in inputs if x.requires_grad])


def make_input(device, dtype=torch.float32):
    return torch.tensor(INPUT_VALUES, device=device, dtype=dtype, requires_grad=True)


def load_clip(low, high, device, dtype=None, negate=False):
    """Load a Clip with constant bounds. None omits a bound. `negate` appends a Neg, which forms a fusion group."""
    bounds = {"low": low, "high": high}
    names = ", ".join('""' if value is None else name for name, value in bounds.items())
    constants = {name: to_f32(value) for name, value in bounds.items() if value is not None}
    body = f"c = Clip(x, {names}) y = Neg(c)" if negate else f"y = Clip(x, {names})"
    proto = parse_model(f"(float[N] x) => (y) {{ {body} }}", **constants)
    return mg.load_onnx(proto, device, dtype)


@pytest.mark.skipif(not SCALAR_BOUNDS_ARE_STRICT, reason="this PyTorch's clamp and ReLU6 differ at the bounds")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_exported_relu6_has_the_gradient_of_the_original(device):
    pytest.importorskip("onnxscript")
    original, x = torch.nn.ReLU6().eval(), make_input(device)
    proto = torch.onnx.export(original, (x.detach().cpu(),), dynamo=True, verbose=False).model_proto
    assert "Clip" in [node.op_type for node in proto.graph.node]
    actual = compute_output_and_gradients(mg.load_onnx(proto, device), x)
    torch.testing.assert_close(actual, compute_output_and_gradients(original, x), rtol=0, atol=0)


@parametrize_bounds
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_constant_bounds_have_the_derivative_of_number_bounds(low, high, dtype, device):
    x = make_input(device, dtype)
    actual = compute_output_and_gradients(load_clip(low, high, device, dtype), x)
    torch.testing.assert_close(actual, compute_output_and_gradients(lambda x: x.clamp(low, high), x), rtol=0, atol=0)


@pytest.mark.parametrize("bounds_require_grad", [False, True])
def test_input_bounds_share_the_gradient_only_if_they_require_one(bounds_require_grad, device):
    module = mg.load_onnx(parse_model("(float[N] x, float low, float high) => (y) { y = Clip(x, low, high) }"), device)
    x = make_input(device)
    bounds = [torch.tensor(value, device=device, requires_grad=bounds_require_grad) for value in (0.0, 6.0)]
    reference = torch.clamp if bounds_require_grad else lambda x, *_: x.clamp(0, 6)
    actual, expected = (compute_output_and_gradients(function, x, *bounds) for function in (module, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_derivative_is_the_same_under_compile_and_jvp(device):
    module, x = load_clip(0, 6, device), make_input(device)
    expected = compute_output_and_gradients(lambda x: x.clamp(0, 6), x)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compute_output_and_gradients(compiled, x), expected, rtol=0, atol=0)
    _, tangent = torch.func.jvp(module, (x.detach(),), (torch.ones_like(x),))
    torch.testing.assert_close(tangent, expected[1][0], rtol=0, atol=0)


@pytest.mark.gpu
def test_gradient_does_not_synchronize(device):
    module, x = load_clip(0, 6, device), make_input(device)
    compute_output_and_gradients(module, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute_output_and_gradients(module, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@parametrize_bounds
def test_fusion_group_has_the_derivative_of_number_bounds(low, high, device):
    x, module = make_input(device), load_clip(low, high, device, negate=True)
    actual = compute_output_and_gradients(module, x)
    torch.testing.assert_close(actual, compute_output_and_gradients(lambda x: -x.clamp(low, high), x), rtol=0, atol=0)


def test_fusion_group_follows_requires_grad_of_computed_bounds(device):
    text = "(float[N] x, float a, float high) => (y) { low = Neg(a) c = Clip(x, low, high) y = Neg(c) }"
    module, x = mg.load_onnx(parse_model(text), device), make_input(device)
    a, high = torch.tensor(1.0, device=device), torch.tensor(6.0, device=device)
    for requires_grad in (False, True, False):
        reference = (lambda x, a, high: -x.clamp(-a, high)) if requires_grad else lambda x, *_: -x.clamp(-1, 6)
        inputs = x, a.requires_grad_(requires_grad), high
        actual, expected = (compute_output_and_gradients(function, *inputs) for function in (module, reference))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

"""The module's documented guarantees also hold for the optimized program."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.onnx_frontend.runtime import optimized_program
from tests.onnx_frontend.graphs import (
    assert_matches_ort,
    make_tiny_transformer,
    make_tokens,
    parse_model,
    randn,
    to_f32,
    to_i64,
)
from tests.onnx_frontend.rewrites.checks import check_model, count_calls

pytestmark = pytest.mark.kernels

SCALED_ATTENTION = (
    "t = Transpose<perm = [1, 0]>(x) r = MatMul(q, t) s = Mul(r, temperature) p = Softmax(s) y = MatMul(p, x)"
)


def assert_matches_original_graph(module, *inputs):
    with force_reference():
        expected = module(*inputs)
    for _ in range(2):
        torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-5)


def to_tensors(device, *arrays):
    return [torch.tensor(array, device=device) for array in arrays]


def test_constants_that_only_the_optimized_program_reads(device):
    text = """(float[3, 3] x) => (y) { r = MatMul(x, x) a = Add(r, one) b = Add(a, two) p = Softmax(b)
        y = MatMul(p, x) }"""
    assert count_calls(check_model(parse_model(text, one=to_f32(1), two=to_f32(2)), device, randn(3, 3))) == {
        "Attention": 1
    }


@pytest.mark.parametrize("node", ["Expand(n, sizes)", "ReduceSum(n, sizes)"])
def test_sizes_and_axes_that_depend_on_data(device, node):
    text = f"(float[2, 2] x, int64[1] raw) => (y) {{ sizes = Abs(raw) n = Neg(x) e = {node} y = Tanh(e) }}"
    check_model(parse_model(text), device, randn(2, 2), to_i64([-1]))


def test_an_op_with_hundreds_of_inputs_or_outputs(device):
    parts = ", ".join(f"p{n}" for n in range(300))
    text = f"(float[300] x) => (y) {{ {parts} = Split<num_outputs = 300>(x) s = Max({parts}) y = Neg(s) }}"
    assert count_calls(assert_matches_ort(parse_model(text), device, {"x": randn(300)})) == {
        "Split": 1,
        "Max": 1,
        "Neg": 1,
    }


def test_a_temperature_with_a_single_query(device):
    text = f"(float[4] q, float[2, 3, 4] x) => (y) {{ {SCALED_ATTENTION.replace('[1, 0]', '[0, 2, 1]')} }}"
    check_model(parse_model(text, temperature=randn(2, 1, 1)), device, randn(4), randn(2, 3, 4, seed=1))


def test_integer_scores(device):
    text = """(int64[3, 3] q, float[3, 2] v) => (y) { r = MatMul(q, q) s = Cast<to = 1>(r) p = Softmax(s)
        y = MatMul(p, v) }"""
    check_model(parse_model(text), device, np.arange(9).reshape(3, 3) % 2, randn(3, 2))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"), [("temperature", (3, 3), None), ("w", (2, 4, 4), None), ("b", (4,), torch.float64)]
)
def test_a_weight_replaced_with_another_shape_or_dtype(device, name, shape, dtype):
    text = f"(float[3, 4] x) => (y, z) {{ q = MatMul(x, w) {SCALED_ATTENTION} m = MatMul(x, w2) z = Add(m, b) }}"
    module = mg.load_onnx(parse_model(text, temperature=randn(1, 1), w=randn(4, 4), w2=randn(4, 4), b=randn(4)), device)
    module(*(inputs := to_tensors(device, randn(3, 4))))
    setattr(module, name, torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device)))
    assert_matches_original_graph(module, *inputs)


def test_a_parametrized_weight(device):
    module = mg.load_onnx(make_tiny_transformer(), device)
    parametrizations.weight_norm(words := module.get_submodule("embed.words"))
    for _ in range(2):
        assert_matches_original_graph(module, *to_tensors(device, *make_tokens(2, 5)))
        words.parametrizations.weight.original0.data.mul_(2)


def test_an_output_is_not_a_view_of_larger_storage(device):
    proto = parse_model("(float[1, 9, 4] x) => (y) { t = Tanh(x) y = Gather<axis = 1>(t, first) }", first=to_i64(0))
    assert mg.load_onnx(proto, device)(*to_tensors(device, randn(1, 9, 4))).untyped_storage().nbytes() == 16


def test_an_unused_input_may_have_the_modules_dtype(device):
    module = mg.load_onnx(parse_model("(float[2] x, float[2] unused) => (y) { y = Neg(x) }"), device).half()
    (x,) = to_tensors(device, np.float16([1, 2]))
    assert module(x, x).tolist() == module(x, x.float()).tolist() == [-1, -2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_the_first_call_on(device, reentrant):
    module, inputs = mg.load_onnx(make_tiny_transformer(), device), to_tensors(device, *make_tokens(2, 5))
    gain = torch.ones((), device=device, requires_grad=True)
    checkpoint(lambda gain: (module(*inputs) * gain).square().sum(), gain, use_reentrant=reentrant).backward()
    with force_reference():
        expected = torch.autograd.grad(module(*inputs).square().sum(), list(module.parameters()))
    torch.testing.assert_close([weight.grad for weight in module.parameters()], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "node",
    [
        "ScatterND(x, rows, h)",
        "ScatterElements(x, indices, h)",
        "TensorScatter<axis = 1>(x, h)",
        "LayerNormalization(h, b, b)",
        "Clip(h, low)",
        "Concat<axis = 0>(x, h)",
        "PRelu(h, b)",
    ],
)
def test_a_bias_that_autocast_downcasts_with_its_matmul(device, node):
    text = f"(float[2, 8] x) => (y) {{ m = MatMul(x, w) h = Add(m, b) y = {node} }}"
    initializers = {
        "w": randn(8, 8),
        "b": randn(8),
        "rows": to_i64([[1], [0]]),
        "indices": np.arange(16).reshape(2, 8) // 8,
    }
    module, inputs = (
        mg.load_onnx(parse_model(text, 24, low=to_f32(0), **initializers), device),
        to_tensors(device, randn(2, 8)),
    )
    with torch.autocast(device.type, torch.bfloat16):
        y = module(*inputs)
    torch.testing.assert_close(y.float(), module(*inputs), rtol=0, atol=0.1)


@pytest.mark.skipif(mg.kernels.runtime.index_errors.INTERPRETED, reason="the interpreter runs one kernel at a time")
def test_threads_share_a_module(device, monkeypatch):
    monkeypatch.setattr(optimized_program, "MAX_SIGNATURE_COUNT", 3)
    module = mg.load_onnx(make_tiny_transformer(), device)
    batches = [to_tensors(device, *make_tokens(2, 2 + n % 7)) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda inputs: module(*inputs), batches))
    with force_reference():
        torch.testing.assert_close(outputs, [module(*inputs) for inputs in batches], rtol=1e-4, atol=1e-5)

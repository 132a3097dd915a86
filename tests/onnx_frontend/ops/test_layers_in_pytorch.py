"""Each family of layers as a PyTorch module: gradients, 16-bit floats, export, and device placement."""

import numpy as np
import pytest
import torch

import minigrad as mg
from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import make_node_case, make_random_integers

IMAGE, CHANNEL_VECTORS = randn(2, 2, 4, 5), [randn(2, seed=1), randn(2, seed=2)]
QKV = [randn(1, 2, 3, 8, seed=seed) for seed in range(3)]
UINT8_IMAGE = make_random_integers(np.uint8, 2, 2, 3, 3)


def make_recurrent_case(op_type, gate_count, lengths=None, **attributes):
    inputs = (
        randn(3, 2, 2),
        randn(2, 2 * gate_count, 2, seed=1),
        randn(2, 2 * gate_count, 2, seed=2),
        randn(2, 4 * gate_count),
        lengths,
    )
    return make_node_case(op_type, *inputs, outputs=2, direction="bidirectional", hidden_size=2, **attributes)


DIFFERENTIABLE_CASES = [
    make_node_case("ConvTranspose", IMAGE, randn(2, 2, 2, 2), CHANNEL_VECTORS[0], strides=[2, 2], pads=[0, 1, 1, 0]),
    make_node_case("DeformConv", IMAGE[:1], randn(1, 2, 3, 3), randn(1, 18, 2, 3, seed=1)),
    make_node_case("Col2Im", randn(1, 4, 4), to_i64([3, 3]), to_i64([2, 2]), initializer_indices=[1, 2]),
    make_node_case("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2], pads=[1, 0, 0, 0]),
    make_node_case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    make_node_case("LpPool", IMAGE, kernel_shape=[2, 2], dilations=[1, 2]),
    make_node_case("Resize", IMAGE, None, to_f32([1, 1, 0.6, 1.5]), initializer_indices=[2], mode="cubic", antialias=1),
    make_node_case("Resize", IMAGE, None, None, to_i64([2, 2, 3, 7]), initializer_indices=[3]),
    make_node_case("GridSample", IMAGE, randn(2, 2, 2, 2) / 2),
    make_node_case("AffineGrid", randn(1, 2, 3), to_i64([1, 1, 2, 3]), initializer_indices=[1]),
    make_node_case(
        "RoiAlign",
        IMAGE,
        to_f32([[0.25, 0.5, 3, 2.5]]),
        to_i64([1]),
        initializer_indices=[1],
        output_width=2,
        sampling_ratio=2,
    ),
    make_node_case(
        "BatchNormalization",
        IMAGE,
        *CHANNEL_VECTORS,
        CHANNEL_VECTORS[0],
        CHANNEL_VECTORS[1] ** 2,
        initializer_indices=[3, 4],
        outputs=3,
        training_mode=1,
    ),
    make_node_case("InstanceNormalization", IMAGE, *CHANNEL_VECTORS),
    make_node_case("LayerNormalization", IMAGE, randn(5), outputs=3),
    make_node_case("RMSNormalization", IMAGE, randn(5), opset=23),
    make_node_case("MeanVarianceNormalization", IMAGE),
    make_node_case("LpNormalization", IMAGE),
    make_node_case("LRN", IMAGE, size=2, alpha=0.5),
    make_node_case("SoftmaxCrossEntropyLoss", 3 * randn(3, 4), to_i64([0, 3, 1]), outputs=2, ignore_index=1),
    make_node_case("Attention", *QKV, opset=23, is_causal=1),
    make_node_case("Attention", *QKV, randn(3, 3) > -0.5, None, None, to_i64([2]), opset=24, is_causal=1),
    make_node_case("Attention", *QKV, randn(3, 3), opset=23, softcap=2.0, outputs=4),
    make_node_case("RotaryEmbedding", QKV[0], randn(5, 4), randn(5, 4, seed=1), to_i64([[4, 0, 2]]), opset=23),
    make_recurrent_case("LSTM", 4),
    make_recurrent_case("GRU", 3, linear_before_reset=1),
    make_recurrent_case("LSTM", 4, np.int32([3, 1])),
    make_node_case("STFT", randn(1, 9, 1), to_i64(2), randn(4), initializer_indices=[1]),
    make_node_case("Det", randn(2, 3, 3)),
]
QUANTIZED_CASES = [
    make_node_case("DynamicQuantizeLinear", IMAGE, outputs=3),
    make_node_case("DequantizeLinear", UINT8_IMAGE, to_f32([0.1, 0.2]), np.uint8([3, 4])),
    make_node_case("MatMulInteger", UINT8_IMAGE, UINT8_IMAGE, np.uint8(3)),
    make_node_case(
        "QLinearConv",
        UINT8_IMAGE,
        to_f32(0.1),
        np.uint8(3),
        UINT8_IMAGE,
        to_f32(0.1),
        np.uint8(3),
        to_f32(19),
        np.uint8(3),
    ),
]


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.proto.graph.node[0].op_type)


def to_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def load_case(case, device, dtype):
    inputs = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in case.make_input_tensors(device)]
    return mg.load_onnx(case.proto, device, dtype), inputs


@parametrize_cases(DIFFERENTIABLE_CASES)
def test_gradients_agree_with_finite_differences(case, device):
    module, inputs = load_case(case, device, torch.float64)
    # Some of PyTorch's backward kernels add atomically.
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True, nondet_tol=1e-12)


@parametrize_cases(DIFFERENTIABLE_CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats(case, dtype, device):
    module, inputs = load_case(case, device, dtype)
    actual, expected = to_tuple(module(*inputs))[0], case.compute_outputs(device)[0]
    assert actual.dtype == dtype
    np.testing.assert_allclose(
        actual.float().numpy(force=True), expected, rtol=0, atol=8 * torch.finfo(dtype).eps * np.abs(expected).max()
    )


@parametrize_cases(DIFFERENTIABLE_CASES)
def test_autocast(case, device):
    module, inputs = load_case(case, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual = to_tuple(module(*inputs))[0].float()
    expected = case.compute_outputs(device)[0]
    np.testing.assert_allclose(actual.numpy(force=True), expected, rtol=0, atol=np.abs(expected).max() / 16)


@parametrize_cases(DIFFERENTIABLE_CASES + QUANTIZED_CASES)
def test_exports_as_one_graph(case, device):
    """Tracing fails if a value is read on the host."""
    module, inputs = mg.load_onnx(case.proto, device), tuple(case.make_input_tensors(device))
    torch.testing.assert_close(torch.export.export(module, inputs, strict=True).module()(*inputs), module(*inputs))


@parametrize_cases(DIFFERENTIABLE_CASES + QUANTIZED_CASES)
def test_no_tensor_is_created_on_the_default_device(case, device):
    module, inputs = mg.load_onnx(case.proto, device), case.make_input_tensors(device)
    with torch.device("meta"):
        actual = module(*inputs)
    torch.testing.assert_close(actual, module(*inputs))


@pytest.mark.gpu
@parametrize_cases(DIFFERENTIABLE_CASES + QUANTIZED_CASES)
def test_does_not_synchronize(case, device):
    module, inputs = mg.load_onnx(case.proto, device), case.make_input_tensors(device)
    expected = module(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = module(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)

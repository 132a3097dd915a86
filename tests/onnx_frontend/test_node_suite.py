"""ONNX's own node tests, through the backend API. Each case passes, or is skipped as unsupported.

One family: `pytest tests/onnx_frontend/test_node_suite.py -k resize -rs`, where `-rs` prints each skip reason.
"""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests

from minigrad.onnx_frontend import UnsupportedOnnxError, backend
from tests.onnx_frontend.graphs import run_ort

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # The generators overflow and divide by zero intentionally.
    CASES = {case.name: case for case in load_model_tests(kind="node")}

SUPPORTED_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}


def is_tensor_case(case):
    graph = case.model.graph
    return all(node.domain in ("", "ai.onnx") for node in graph.node) and all(
        value.type.tensor_type.elem_type in SUPPORTED_TYPES for value in [*graph.input, *graph.output]
    )


TENSOR_CASES = [name for name, case in CASES.items() if is_tensor_case(case)]

IMAGE_FORMATS = "jpeg_rgb jpeg_grayscale jpeg_bgr jpeg2k_rgb bmp_rgb png_rgb tiff_rgb webp_rgb pnm_rgb".split()
UNSUPPORTED = {f"test_image_decoder_decode_{name}" for name in IMAGE_FORMATS} | {"test_dequantizepacked_empty"}

ATTENTION_CASE = "test_attention_4d_causal_fp16_expanded"
POOL_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
INVERSE_DFT_CASES = ["test_dft_inverse", "test_dft_inverse_opset19"]

# These load, but their outputs differ from the expected values. Tests below compare them with other references.
EXPECTED_FAILURES = {
    ATTENTION_CASE: "it expects the rounding errors inside NumPy's float16 softmax",
    **dict.fromkeys(INVERSE_DFT_CASES, "it expects a rounding error of NumPy's float32 FFT, 1.9e-7 instead of 0"),
}
FLASH_ATTENTION_CASES = ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"]
if torch.cuda.is_available():
    EXPECTED_FAILURES |= dict.fromkeys(
        FLASH_ATTENTION_CASES, "the GPU's fused kernel rounds its probabilities at different steps than NumPy"
    )
if onnx.__version__.startswith("1.23."):
    CORRECTED_CASES = [
        "test_maxunpool_export_with_output_shape",
        "test_resize_downsample_scales_linear_align_corners",
        "test_resize_downsample_scales_cubic_align_corners",
    ]
    EXPECTED_FAILURES |= dict.fromkeys(CORRECTED_CASES, "onnx 1.24 corrected this case, and the corrected one passes")
else:
    EXPECTED_FAILURES[POOL_CASE] = "it counts ceil_mode's overhang as padding, which onnx 1.23 and ONNX Runtime do not"


def make_case_param(name):
    is_strict = not torch.cuda.is_available()  # On a GPU, rounding depends on the kernels that PyTorch selects.
    mark = pytest.mark.xfail(
        name in EXPECTED_FAILURES, reason=EXPECTED_FAILURES.get(name, ""), raises=AssertionError, strict=is_strict
    )
    return pytest.param(name, marks=mark)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def get_first_data_set(case):
    return [list(map(as_array, arrays)) for arrays in case.data_sets[0]]


def prepare_model(model, device):
    return backend.prepare(model, str(device).upper())


def assert_expected_outputs(prepared, case):
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(prepared.run(list(map(as_array, inputs))), map(as_array, outputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                # ONNX's runner allows bfloat16 two units in the last place.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def sample_outputs(case, device, count=4000):
    """Return the case's inputs, and its outputs for `count` copies of the first input stacked along a new axis 0."""
    model = copy.deepcopy(case.model)
    for value in [*model.graph.input, *model.graph.output]:
        value.type.tensor_type.ClearField("shape")
    (x, *others), expected = get_first_data_set(case)
    outputs = prepare_model(model, device).run([np.broadcast_to(x, (count, *x.shape)), *others])
    assert [(y.shape[1:], y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected]
    return (x, *others), outputs


def assert_frequencies(events, probability):
    deviation = np.sqrt(probability * (1 - probability) / len(events))
    assert (np.abs(events.mean(0) - probability) <= 5 * deviation).all()


def assert_bernoulli(case, device):
    (probability,), (samples,) = sample_outputs(case, device)
    assert set(np.unique(samples)) == {0, 1}
    # ONNX's expansion of Bernoulli is `uniform > p`, which is true with probability 1 - p.
    inverted = any(node.op_type == "Greater" for node in case.model.graph.node)
    assert_frequencies(samples, 1 - probability if inverted else probability)


def assert_dropout(case, device):
    (x, ratio, _), (y, *mask) = sample_outputs(case, device)
    keep_mask = mask[0] if mask else y != 0
    np.testing.assert_allclose(y, keep_mask * x / (1 - ratio), case.rtol, case.atol)
    assert_frequencies(keep_mask, 1 - ratio)


@pytest.mark.parametrize("name", list(map(make_case_param, CASES)))
def test_case(name, device):
    case = CASES[name]
    try:
        prepared = prepare_model(case.model, device)
    except UnsupportedOnnxError as error:
        pytest.skip(str(error))
    if name.startswith("test_bernoulli"):
        assert_bernoulli(case, device)
    elif name.startswith("test_training_dropout"):
        assert_dropout(case, device)
    else:
        assert_expected_outputs(prepared, case)


def test_exactly_the_known_tensor_cases_are_unsupported(device):
    """`test_case` fails for any case that loads and is wrong, so those that load are the ones that pass."""
    assert len(TENSOR_CASES) >= (1643 if onnx.__version__.startswith("1.23.") else 1987)
    unsupported = {name for name in TENSOR_CASES if not backend.is_compatible(CASES[name].model, str(device).upper())}
    assert unsupported == UNSUPPORTED & CASES.keys()


def run_case(name, device):
    inputs, (expected,) = get_first_data_set(CASES[name])
    return inputs, prepare_model(CASES[name].model, device).run(inputs)[0], expected


@pytest.mark.parametrize("name", [ATTENTION_CASE, *FLASH_ATTENTION_CASES])
def test_float16_attention_is_closer_to_float64_than_the_expected_values(name, device):
    inputs, actual, expected = run_case(name, device)
    q, k, v = (torch.tensor(array).double() for array in inputs)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal="causal" in name).numpy()
    assert np.abs(actual - exact).mean() <= np.abs(expected - exact).mean()


def test_ceil_mode_pool_matches_onnx_runtime(device):
    (x,), actual, _ = run_case(POOL_CASE, device)
    case = CASES[POOL_CASE]
    np.testing.assert_allclose(actual, run_ort(case.model, {"x": x})["y"], case.rtol, case.atol)


@pytest.mark.parametrize("name", INVERSE_DFT_CASES)
def test_inverse_dft_matches_float64(name, device):
    (x, *_), actual, _ = run_case(name, device)
    exact = np.fft.ifft(x.astype(np.float64).view(np.complex128), axis=1).view(np.float64)
    np.testing.assert_allclose(actual, exact, CASES[name].rtol, CASES[name].atol)


def test_run_node_and_devices():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1)
    zeros = np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(node, [zeros]).y.flat[0] == 0.5
    assert backend.run_node(node, [zeros], opset_version=11)[0].flat[0] == 0.25
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:99")
    assert not backend.is_compatible(CASES["test_string_concat"].model)

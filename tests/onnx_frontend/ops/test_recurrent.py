"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.onnx_frontend import UnsupportedOnnxError
from tests.onnx_frontend.graphs import randn, run_ort
from tests.onnx_frontend.nodes import draw_choice, draw_optional, make_node_case

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
SEQUENCE_LENGTH, BATCH_SIZE, INPUT_SIZE, HIDDEN_SIZE = 4, 3, 2, 5
op_types = st.sampled_from(list(GATE_COUNTS))
directions = st.sampled_from(["forward", "reverse", "bidirectional"])


def make_inputs(op_type, direction):
    """Return X, W, R, B, None for `sequence_lens`, and the initial states."""
    direction_count, row_count = 1 + (direction == "bidirectional"), GATE_COUNTS[op_type] * HIDDEN_SIZE
    shapes = [
        (SEQUENCE_LENGTH, BATCH_SIZE, INPUT_SIZE),
        (direction_count, row_count, INPUT_SIZE),
        (direction_count, row_count, HIDDEN_SIZE),
        (direction_count, 2 * row_count),
        None,
    ]
    shapes += [(direction_count, BATCH_SIZE, HIDDEN_SIZE)] * (1 + (op_type == "LSTM"))
    return [shape and randn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]


def make_layer_case(op_type, direction, inputs, **attributes):
    return make_node_case(
        op_type, *inputs, outputs=2 + (op_type == "LSTM"), direction=direction, hidden_size=HIDDEN_SIZE, **attributes
    )


@given(st.data(), op_types, directions, st.sampled_from([7, 14]))
def test_fused_layers(device, data, op_type, direction, opset):
    inputs = make_inputs(op_type, direction)
    inputs[3:] = [draw_optional(data, optional) for optional in inputs[3:]]
    linear_before_reset = 1 if op_type == "GRU" else None
    make_layer_case(
        op_type, direction, inputs, opset=opset, linear_before_reset=linear_before_reset
    ).assert_matches_ort(device)


@given(st.data(), op_types, directions)
def test_lengths_clipping_and_variants(device, data, op_type, direction):
    inputs, attributes = make_inputs(op_type, direction), {"clip": draw_optional(data, 0.6)}
    inputs[4] = draw_optional(data, np.int32([2, 4, 1]))
    if op_type == "LSTM":
        inputs.append(draw_optional(data, randn(len(inputs[1]), 3 * HIDDEN_SIZE)))
        attributes["input_forget"] = draw_choice(data, 0, 1)
    if op_type == "GRU":
        attributes["linear_before_reset"] = draw_choice(data, 0, 1)
    make_layer_case(op_type, direction, inputs, **attributes).assert_matches_ort(device)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "Relu", "LeakyRelu"], [0.3, 0.2], [0.4]),
        (["Sigmoid", "ScaledTanh", "Affine"], [0.5, 0.7], [1.5, 0.1]),
        (["Softsign", "Elu", "ThresholdedRelu"], [0.5, 0.1], None),
        (["HardSigmoid", "Softplus", "Tanh"], None, None),
    ],
)
def test_activations(names, alphas, betas, device):
    inputs = make_inputs("LSTM", "forward")
    make_layer_case(
        "LSTM", "forward", inputs, activations=names, activation_alpha=alphas, activation_beta=betas
    ).assert_matches_ort(device)


@pytest.mark.parametrize("names", [["Relu", "Relu"], ["Relu", "Tanh"]])
def test_each_direction_has_its_own_activation(names, device):
    make_layer_case("RNN", "bidirectional", make_inputs("RNN", "bidirectional"), activations=names).assert_matches_ort(
        device
    )


@pytest.mark.parametrize("op_type", GATE_COUNTS)
def test_batch_first_layout(op_type, device):
    inputs = make_inputs(op_type, "bidirectional")
    y, *states = run_ort(*make_layer_case(op_type, "bidirectional", inputs)).values()
    swapped = [inputs[0].swapaxes(0, 1), *inputs[1:5], *(state.swapaxes(0, 1) for state in inputs[5:])]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    make_layer_case(op_type, "bidirectional", swapped, layout=1).assert_outputs_match(device, expected)


def test_unknown_activation_raises_at_load(device):
    with pytest.raises(UnsupportedOnnxError, match="Gelu"):
        make_layer_case("RNN", "forward", make_inputs("RNN", "forward"), activations=["Gelu"]).compute_outputs(device)


def test_weights_with_the_wrong_direction_count_raise(device):
    with pytest.raises(ValueError, match=r"W must have shape \[2, 15, 2\]"):
        make_layer_case("GRU", "bidirectional", make_inputs("GRU", "forward")).compute_outputs(device)

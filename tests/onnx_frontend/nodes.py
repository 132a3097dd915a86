"""Single-node models with any number of outputs, and comparison with ONNX Runtime and ONNX's NumPy reference."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx.reference
import torch
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import IR_VERSION, run_ort


class NodeCase(NamedTuple):
    proto: onnx.ModelProto
    feeds: dict

    def compute_outputs(self, device):
        return list(mg.load_onnx(self.proto, device).run(self.feeds).values())

    def make_input_tensors(self, device):
        return [torch.tensor(array, device=device) for array in self.feeds.values()]

    def assert_outputs_match(self, device, expected_outputs):
        for actual, expected in zip(self.compute_outputs(device), expected_outputs, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)

    def assert_matches_ort(self, device):
        self.assert_outputs_match(device, run_ort(self.proto, self.feeds).values())

    def assert_matches_reference(self, device):
        self.assert_outputs_match(device, onnx.reference.ReferenceEvaluator(self.proto).run(None, self.feeds))


def make_node_case(op_type, *inputs, opset=22, outputs=1, domain="", initializer_indices=(), **attributes):
    """Build a one-node model. None omits an input or an attribute.

    `outputs` is a count or a list of names. The inputs at `initializer_indices` become initializers.
    """
    arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(inputs) if array is not None}
    input_names = [f"x{index}" if array is not None else "" for index, array in enumerate(inputs)]
    output_names = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    initializers = [
        onnx.numpy_helper.from_array(arrays.pop(input_names[index]), input_names[index])
        for index in initializer_indices
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, input_names, output_names, domain=domain, **attributes)],
        "graph",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in output_names if name],
        initializers,
    )
    opsets = [onnx.helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return NodeCase(onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets), arrays)


def make_random_integers(dtype, *shape, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def draw_ints(data, count, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


def draw_choice(data, *choices):
    return data.draw(st.sampled_from(choices))


def draw_optional(data, value):
    return value if data.draw(st.booleans()) else None

"""The private or undocumented PyTorch and onnx names in `onnx_frontend/private.py` behave as the frontend assumes."""

import onnx
import pytest
import torch

from minigrad.onnx_frontend import private


@pytest.mark.parametrize("convert_parent", [False, True])
def test_conversion_hook_runs_before_parameters_are_converted(convert_parent):
    dtypes = []

    class RecordingModule(private.ConversionHookModule):
        def _on_conversion(self, convert):
            dtypes.append((self.weight.dtype, convert(torch.empty(0)).dtype))

    module = RecordingModule()
    module.weight = torch.nn.Parameter(torch.ones(1))
    target = torch.nn.Sequential(module) if convert_parent else module
    assert target.half() is target
    assert dtypes == [(torch.float32, torch.float16)]
    assert module.weight.dtype == torch.float16


def test_check_node_uses_the_given_opset():
    node = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    private.check_node(node, 11)
    with pytest.raises(onnx.checker.ValidationError):
        private.check_node(node, 13)  # From opset 13, `axes` is an input.


@pytest.mark.parametrize(("op_type", "expected"), [("Neg", False), ("HardSwish", True), ("CenterCropPad", True)])
def test_has_function_body(op_type, expected):
    assert private.has_function_body(onnx.defs.get_schema(op_type, 18)) == expected


@pytest.mark.parametrize("opset", [14, 18])
def test_build_context_independent_function_body(opset):
    node = onnx.helper.make_node("HardSwish", ["x"], ["y"])
    function = private.build_function_body(onnx.defs.get_schema("HardSwish", opset), node, [], opset)
    assert [inner.op_type for inner in function.node] == ["HardSigmoid", "Mul"]


@pytest.mark.parametrize("target_type", [onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32])
def test_build_function_body_that_depends_on_input_types(target_type):
    node = onnx.helper.make_node("CastLike", ["x", "target"], ["y"])
    input_types = [onnx.helper.make_tensor_type_proto(code, None) for code in (onnx.TensorProto.FLOAT, target_type)]
    (cast,) = private.build_function_body(onnx.defs.get_schema("CastLike", 18), node, input_types, 18).node
    assert (cast.op_type, onnx.helper.get_node_attr_value(cast, "to")) == ("Cast", target_type)

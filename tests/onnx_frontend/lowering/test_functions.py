"""Ops that are not built in: model-local functions, ONNX's function bodies, and custom lowerings."""

import functools
import pickle
from typing import Literal

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend import Ints, OnnxImportError, UnsupportedOnnxError, Weight, op
from minigrad.onnx_frontend.registry import LOWERINGS, find_lowering
from tests.onnx_frontend.graphs import assert_matches_ort, parse_model, randn, run_model, run_ort, to_f32, to_i64


def parse_model_with_functions(text, *functions, opset=18, **initializers):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    proto = parse_model(" ".join([text, *(f"{header} {function}" for function in functions)]), **initializers)
    proto.opset_import.add(domain="local", version=1)
    return proto


def test_nested_functions_with_attributes_and_branches(device, tmp_path):
    proto = parse_model_with_functions(
        """(float[3] x, bool c) => (float[3] y, float[3] z) {
            t = local.Leak<slope = 0.5>(x) u = local.Leak(t) y, z = local.Choose(c, u) }""",
        "Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }",
        """Choose (c, a) => (b, n) { n = Neg(a) b = If(c) <
            then_branch = yes () => (float[3] p) { p = local.Leak<slope = 2.0>(n) },
            else_branch = no () => (float[3] q) { q = Abs(a) }> }""",
    )
    feeds = [{"x": to_f32([-8, 0, 3]), "c": np.array(c)} for c in (True, False)]
    assert_matches_ort(proto, device, *feeds).save_onnx(tmp_path / "flat.onnx")
    onnx.checker.check_model(tmp_path / "flat.onnx", full_check=True)
    assert run_ort(tmp_path / "flat.onnx", feeds[0])["y"].tolist() == [1, 0, -6]


def test_function_weight_is_shared_between_calls(device):
    proto = parse_model_with_functions(
        "(float[1, 2] x) => (y) { t = local.Layer(x) y = local.Layer(t) }",
        "Layer (a) => (b) { w = Constant<value = float[2, 2] {1, 2, 3, 4}>() b = MatMul(a, w) }",
    )
    assert list(assert_matches_ort(proto, device, {"x": randn(1, 2)}).state_dict()) == ["Layer/w"]


def test_function_may_import_another_opset_with_the_same_schemas():
    text = "(float[1, 1] x) => (y) { y = local.F(x) }"
    assert run_model(parse_model_with_functions(text, "F (a) => (b) { b = Neg(a) }", opset=14), "cpu", x=[[1]]) == -1
    with pytest.raises(UnsupportedOnnxError, match="define Softmax differently"):
        mg.load_onnx(parse_model_with_functions(text, "F (a) => (b) { b = Softmax(a) }", opset=11))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = local.F1(a) }", "F1 (a) => (b) { b = local.F0(a) }"], "recursive"),
        ([f"F{i} (a) => (b) {{ t = local.F{i + 1}(a) b = local.F{i + 1}(t) }}" for i in range(22)], "500,000 nodes"),
        (["F0 (a) => (b) { b = Neg(missing) }"], "'missing'"),
        (["F0 () => (b) { b = Constant<value_int = 1>() }"], "more inputs"),
    ],
)
def test_invalid_functions(functions, message):
    with pytest.raises(OnnxImportError, match=message):
        mg.load_onnx(parse_model_with_functions("(float x) => (y) { y = local.F0(x) }", *functions))


def test_schema_body_trains_compiles_pickles_and_is_saved_as_the_op(device, tmp_path):
    text = "(float[5, 3] x) => (float[3, 4] y) { t = Mul(x, w) y = CenterCropPad(t, size) }"
    proto, x = parse_model(text, w=randn(3), size=to_i64([3, 4])), torch.tensor(randn(5, 3, seed=1), device=device)
    assert ("", "CenterCropPad") not in LOWERINGS
    module = pickle.loads(pickle.dumps(assert_matches_ort(proto, device, {"x": randn(5, 3, seed=1)})))
    torch.compiler.reset()
    torch.compile(module, fullgraph=True, backend="eager")(x).sum().backward()
    torch.testing.assert_close(module.w.grad, x[1:4].sum(0))
    assert "to_host(" not in module.source
    module.save_onnx(tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node] == ["Mul", "CenterCropPad"]


def test_node_that_violates_its_schema_is_not_expanded():
    with pytest.raises(OnnxImportError, match="CenterCropPad node"):
        mg.load_onnx(parse_model("(float[2] x) => (y) { y = CenterCropPad(x) }"))


@pytest.fixture
def roll_graph():
    @op("Roll", domain="local")
    def roll(x: Tensor, gain: Weight, shifts: Ints, *, axis: Literal[0, 1] = 0) -> Tensor:
        return gain * x.roll(shifts[0], axis)

    yield "(float[3] x) => (y) {{ g = Constant<value_floats = [1.0, 2.0, 3.0]>() y = local.Roll{}(x, g, one) }}"
    del LOWERINGS["local", "Roll"]


def test_custom_lowering_takes_precedence_over_a_function(roll_graph, device):
    module = mg.load_onnx(
        parse_model_with_functions(roll_graph.format(""), "Roll (a, b, c) => (d) { d = Neg(a) }", one=to_i64([1])),
        device,
    )
    assert module.run({"x": [1, 2, 3]})["y"].tolist() == [3, 2, 6]
    assert [name for name, _ in module.named_parameters()] == ["g"]


@pytest.mark.parametrize(("attribute", "message"), [("<axis = 2>", "axis=2"), ("<wrap = 1>", "attribute 'wrap'")])
def test_custom_lowering_rejects_undeclared_attributes(attribute, message, roll_graph):
    with pytest.raises(UnsupportedOnnxError, match=message):
        mg.load_onnx(parse_model_with_functions(roll_graph.format(attribute), one=to_i64([1])))


def test_custom_lowering_is_not_builtin_even_if_it_wraps_one(monkeypatch):
    """Rewrites replace built-in ops by name, which would bypass the custom function."""
    builtin = find_lowering("", "Neg", 18)
    monkeypatch.setitem(LOWERINGS, ("", "Neg"), [builtin])
    inputs = []

    @op("Neg")
    @functools.wraps(builtin.function)
    def record_neg(x):
        inputs.append(x.tolist())
        return builtin.function(x)

    assert builtin.is_builtin and not find_lowering("", "Neg", 18).is_builtin
    proto = parse_model("(float[1] x) => (y) { a = Neg(x) b = Neg(x) y = Add(a, b) }")
    assert run_model(proto, "cpu", x=[1]) == -2
    assert inputs == [[1], [1]]  # Common subexpression elimination would merge the calls of a built-in op.

import sys

import pytest

import minigrad as mg
from minigrad.onnx_frontend import OnnxImportError, UnsupportedOnnxError
from tests.onnx_frontend.graphs import make_tiny_transformer, parse_model, randn, run_model, to_f32


@pytest.mark.parametrize("output", ["y", "float[] y", "float y"], ids=["no type", "no shape", "wrong rank"])
def test_output_declarations_may_be_missing_or_wrong(output):
    assert run_model(parse_model(f"(float[2] x) => ({output}) {{ y = Neg(x) }}"), "cpu", x=[1, 2]).tolist() == [-1, -2]


def test_initializers_listed_as_inputs():
    module = mg.load_onnx(parse_model("(float[2] w, float[2] x) => (y) { y = Mul(x, w) }", w=to_f32([2, 3])))
    assert module.input_names == ["x"]
    assert module.run({"x": [1, 1]})["y"].tolist() == [2, 3]


def test_unsorted_nodes():
    assert run_model(parse_model("(float x) => (y) { y = Neg(t) t = Add(x, x) }"), "cpu", x=1) == -2


def test_local_functions():
    proto = parse_model("""(float x) => (y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    proto.opset_import.add(domain="local", version=1)
    assert run_model(proto, "cpu", x=3) == 6


def test_one_error_lists_every_unsupported_feature():
    proto = parse_model("""(float[2, 2] x, bool c) => (y) {
        a = Mystery(x)
        b = Relu<slope = 2.0>(a)
        d = Gelu<approximate = "cubic">(b)
        e = Cast<to = 8>(d)
        y = If(c) <then_branch = yes () => (p) { p = acme.Hidden(e) }, else_branch = no () => (q) { q = Mystery(e) }>
    }""", opset=20)  # fmt: skip
    with pytest.raises(UnsupportedOnnxError) as error_info:
        mg.load_onnx(proto)
    for part in ["Mystery", "Relu attribute 'slope'", "approximate='cubic'", "Cast of type STRING", "acme.Hidden"]:
        assert str(error_info.value).count(part) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, missing)", "reads the undefined value 'missing'"),
        ("z = Neg(x)", "the output 'y' is undefined"),
        ("a = Neg(y) y = Neg(a)", "cycle"),
        ("y = Add(x)", "is missing the required input or attribute 'b'"),
        ("y = Concat(x, x)", "is missing the required input or attribute 'axis'"),
        ("y = Unsqueeze<axes = [0]>(x)", "its opset defines no INTS attribute 'axes'"),
        ('y = Softmax<axis = "last">(x)', "no STRING attribute 'axis'"),
        ("y = Gelu(x)", "not defined in opset 18"),
        ("y = If(x) <then_branch = a () => (p, q) { p = Neg(x) q = Neg(x) }>", "'then_branch' has"),
    ],
)
def test_malformed_graphs(body, message):
    with pytest.raises(OnnxImportError, match=message):
        mg.load_onnx(parse_model(f"(float[2] x) => (y) {{ {body} }}"))


def test_opset_newer_than_onnx_is_unsupported():
    with pytest.raises(UnsupportedOnnxError, match="opset 999"):
        mg.load_onnx(parse_model("(float x) => (y) { y = Neg(x) }", opset=999))


def test_truncated_initializer_data():
    proto = parse_model("(float[4] x) => (y) { y = Mul(x, w) }", w=randn(4))
    proto.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(OnnxImportError, match="'w'"):
        mg.load_onnx(proto)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_files(fraction, tmp_path):
    serialized = make_tiny_transformer().SerializeToString()
    (tmp_path / "truncated.onnx").write_bytes(serialized[: int(fraction * len(serialized))])
    with pytest.raises(OnnxImportError, match=r"truncated\.onnx"):
        mg.load_onnx(tmp_path / "truncated.onnx")


def test_subgraph_nesting_limit():
    def make_nested_model(depth):
        body = "y0 = Neg(x)"
        for level in range(depth):
            other = f"else_branch = no () => (z{level}) {{ z{level} = Abs(x) }}"
            body = f"y{level + 1} = If(c) <then_branch = yes () => (y{level}) {{ {body} }}, {other}>"
        return parse_model(f"(bool c, float x) => (y{depth}) {{ {body} }}")

    assert run_model(make_nested_model(24), "cpu", c=True, x=2) == -2
    with pytest.raises(OnnxImportError, match="limit of 24"):
        mg.load_onnx(make_nested_model(25))


def test_large_constants_are_not_folded():
    doubling = " ".join(f"t{i + 1} = Concat<axis = 0>(t{i}, t{i})" for i in range(50))
    text = (
        f"() => (t50, y) <int64[1] t0 = {{1}}, int64[1] size = {{{2**50}}}> {{ {doubling} y = ConstantOfShape(size) }}"
    )
    assert sum(constant.numel() for constant in mg.load_onnx(parse_model(text))._constants) <= 16


def test_loading_cost_is_linear_in_node_count():
    def count_load_calls(node_count):
        body = " ".join(f"t{i + 1} = Add(t{i}, w{i})" for i in range(node_count))
        proto = parse_model(
            f"(float[1] t0) => (t{node_count}) {{ {body} }}", **{f"w{i}": to_f32([1]) for i in range(node_count)}
        )
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            module = mg.load_onnx(proto)
        finally:
            sys.setprofile(None)
        assert module.run({"t0": [0]})[f"t{node_count}"] == node_count
        return len(calls)

    count_load_calls(1)
    assert count_load_calls(1200) < 4.2 * count_load_calls(300)

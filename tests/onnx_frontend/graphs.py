"""Small ONNX models from ONNX's text syntax, and comparison with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import minigrad as mg

IR_VERSION = 10


def parse_model(text, opset=18, **initializers):
    """`text` is a graph without its name, as in `(float[N] x) => (y) { y = Relu(x) }`."""
    proto = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}]> graph {text}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()
    )
    return proto


def make_node_model(op_type, inputs, constants=None, opset=18, **attributes):
    """Build a one-node model. `inputs` maps names to arrays, and "" omits an input. `constants` are initializers."""
    constants = constants or ()
    input_infos = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
        if name and name not in constants
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, list(inputs), ["y"], **attributes)],
        "graph",
        input_infos,
        [onnx.helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(inputs[name], name) for name in constants],
    )
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", opset)])


def to_f32(values):
    return np.array(values, np.float32)


def to_i64(values):
    return np.array(values, np.int64)


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run_model(proto, device, **feeds):
    """Load and run a model, and return its only output."""
    (output,) = mg.load_onnx(proto, device).run(feeds).values()
    return output


def run_ort(proto_or_path, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto_or_path.SerializeToString() if isinstance(proto_or_path, onnx.ModelProto) else str(proto_or_path)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_matches_ort(proto, device, *all_feeds):
    """Load `proto` once, compare its outputs with ONNX Runtime's for each of `all_feeds`, and return the module."""
    module = mg.load_onnx(proto, device)
    for feeds in all_feeds:
        outputs = module.run(feeds)
        for name, expected in run_ort(proto, feeds).items():
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)
            else:
                np.testing.assert_array_equal(outputs[name], expected, strict=True, err_msg=name)
    return module


def make_tiny_transformer():
    """Build an embedding and one masked attention block with dynamic shapes, as PyTorch's exporter writes them."""
    proto = parse_model(
        """(int64[B, T] ids, int64[B, T] mask) => (float[B, T, 8] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] axis0 = {0}, int64[2] heads = {2, 4},
         int64[2] middle_axes = {1, 2}, float float_one = {1}, float lowest = {-3.4028234e38}, float two = {2}> {
            sizes = Shape(ids)
            length = Gather(sizes, one)
            positions = Range(zero, length, one)
            token_rows = Gather(table, ids)
            position_rows = Gather(position_table, positions)
            x = Add(token_rows, position_rows)
            target = Concat<axis = 0>(sizes, heads)
            projected = MatMul(x, query)
            split = Reshape(projected, target)
            q = Transpose<perm = [0, 2, 1, 3]>(split)
            k = Transpose<perm = [0, 2, 3, 1]>(split)
            products = MatMul(q, k)
            scores = Div(products, two)
            float_mask = Cast<to = 1>(mask)
            inverted_mask = Sub(float_one, float_mask)
            penalty = Mul(inverted_mask, lowest)
            broadcast_penalty = Unsqueeze(penalty, middle_axes)
            masked = Add(scores, broadcast_penalty)
            attention = Softmax(masked)
            attended = MatMul(attention, q)
            merged = Transpose<perm = [0, 2, 1, 3]>(attended)
            input_shape = Shape(x)
            reshaped = Reshape(merged, input_shape)
            y = Relu(reshaped)
        }""",
        table=randn(10, 8, seed=1),
        position_table=randn(16, 8, seed=2),
        query=randn(8, 8, seed=3) / 4,
    )
    return rename_values(proto, table="embed.words.weight", position_table="embed.0.weight", query="onnx::MatMul_7")


def make_tokens(batch, length, vocabulary=10):
    """Return token ids and an attention mask that excludes the end of the first row."""
    mask = np.ones((batch, length), np.int64)
    mask[0, length // 2 + 1 :] = 0
    return np.random.default_rng(length).integers(0, vocabulary, (batch, length)), mask


def rename_values(proto, **names):
    """Rename values of the main graph, for names that the text syntax cannot express."""
    graph = proto.graph
    for item in [*graph.initializer, *graph.input, *graph.output]:
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return proto

"""Classify the stored tensors as parameters, buffers or constants, and move the first two out of the graph."""

from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir
from torch import Tensor, nn

from minigrad.onnx_frontend.lowering.binding import Calls
from minigrad.onnx_frontend.registry import Role
from minigrad.onnx_frontend.serialization.initializers import (
    collect_stored_values,
    get_required_inputs,
    get_stored_tensor,
    set_stored_tensor,
)
from minigrad.onnx_frontend.serialization.reader import read_array
from minigrad.onnx_frontend.tensors import as_tensor

Trainable = bool | Collection[str] | Callable[[str], bool] | None

_LINEAR_OPS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}


def extract_weights(model: ir.Model, calls: Calls, trainable: Trainable) -> dict[str, Tensor]:
    """Return the parameters and buffers by `state_dict` key, and leave placeholders for them in `model`."""
    stored_values = collect_stored_values(model)
    data_values = _find_data_values(model.graph, calls)
    explicit_names = _get_explicit_names(trainable, stored_values)
    state: dict[str, Tensor] = {}
    for key, value in stored_values.items():
        tensor = get_stored_tensor(value)
        array = read_array(tensor, key)
        is_frozen = any(
            role is Role.FROZEN or _combines_quantization_scales(node) for node, role in _find_uses(value, calls)
        )
        is_weight = value in data_values and not is_frozen and _is_weight(value, tensor, calls)
        if is_weight or key in explicit_names:
            state[key] = nn.Parameter(as_tensor(array), requires_grad=_requires_grad(trainable, key, explicit_names))
        elif is_frozen:
            state[key] = as_tensor(array)
        # Constants and attributes are replaced too: a view of the protobuf message would keep the whole file in memory.
        set_stored_tensor(value, _make_placeholder(tensor, key) if key in state else ir.Tensor(array, tensor.dtype))
    for node in filter(lambda node: node.attributes, calls):
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                copy = ir.Tensor(read_array(attribute.value, attribute.name))
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, copy)
    return state


def _make_placeholder(tensor: ir.TensorProtocol, key: str) -> ir.ExternalTensor:
    """Return a serializable tensor with the dtype and shape of `tensor`, and no data."""
    return ir.ExternalTensor("state_dict", None, None, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=key)


def _get_explicit_names(trainable: Trainable, stored_values: dict[str, ir.Value]) -> set[str]:
    """Return the validated names in `trainable`, or an empty set if it is not a name or a collection of names."""
    if trainable is None or isinstance(trainable, bool) or callable(trainable):
        return set()
    names = {trainable} if isinstance(trainable, str) else set(trainable)
    for name in sorted(names):
        if name not in stored_values or not get_stored_tensor(stored_values[name]).dtype.is_floating_point():
            raise ValueError(f"load_onnx: trainable names {name!r}, which is not a float tensor stored in the model")
    return names


def _requires_grad(trainable: Trainable, key: str, explicit_names: set[str]) -> bool:
    if trainable is None or isinstance(trainable, bool):
        return trainable is not False
    return bool(trainable(key)) if callable(trainable) else key in explicit_names


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol, calls: Calls) -> bool:
    if not tensor.dtype.is_floating_point() or tensor.size == 0:
        return False
    if value.is_initializer():
        return len(tensor.shape) > 0
    is_vector = tensor.size in tensor.shape.dims
    return tensor.size > 1 and any(
        role is Role.WEIGHT or (is_vector and (_is_bias_add(node) or _is_normalization_scale(node)))
        for node, role in _find_uses(value, calls)
    )


def _find_uses(value: ir.Value, calls: Calls) -> Iterator[tuple[ir.Node, Role]]:
    """Yield each node that reads `value`, directly or through Identity nodes, with the role of that input."""
    aliases = [value]
    while aliases:
        for node, index in aliases.pop().uses():
            if node.op_type == "Identity":
                aliases.append(node.outputs[0])
            elif node in calls and calls[node].inputs:
                yield node, calls[node].inputs[index][1]


def _get_producers(node: ir.Node) -> list[ir.Node]:
    """Return the producers of `node`'s inputs, with each Cast replaced by its own producers."""
    direct = [producer for value in node.inputs if value is not None and (producer := value.producer()) is not None]
    return [
        source
        for producer in direct
        for source in (producer.predecessors() if producer.op_type == "Cast" else [producer])
    ]


def _combines_quantization_scales(node: ir.Node) -> bool:
    """Match the Mul of a dynamically quantized matmul that multiplies the weight's scale by the input's scale."""
    return node.op_type == "Mul" and any(source.op_type == "DynamicQuantizeLinear" for source in node.predecessors())


def _is_bias_add(node: ir.Node) -> bool:
    return node.op_type == "Add" and any(
        producer.op_type in _LINEAR_OPS or _is_normalization_scale(producer) for producer in _get_producers(node)
    )


def _is_normalization_scale(node: ir.Node) -> bool:
    """Match a Mul of a normalized value: the output of a normalization op, or a decomposition of x / sqrt(...)."""
    return node.op_type == "Mul" and any(
        producer.op_type.endswith("Normalization")
        or _divides_by_sqrt(producer)
        or (producer.op_type == "Mul" and any(map(_divides_by_sqrt, _get_producers(producer))))
        for producer in _get_producers(node)
    )


def _divides_by_sqrt(node: ir.Node) -> bool:
    return node.op_type in ("Div", "Reciprocal") and any(source.op_type == "Sqrt" for source in _get_producers(node))


def _find_data_values(graph: ir.Graph, calls: Calls) -> set[ir.Value]:
    """Return the values that flow, as tensors, into an output or into a computation on the model's inputs.

    That excludes values that are unused or only feed host arguments, such as shapes and Resize scales.
    """
    input_dependent = set(get_required_inputs(graph))
    data_values = set(graph.outputs)
    for node, call in calls.items():
        for subgraph, _ in call.subgraphs.values():
            input_dependent.update(subgraph.inputs)
            data_values.update(subgraph.outputs)
        if call.subgraphs or any(value in input_dependent for value, _ in call.get_operands()):
            input_dependent.update(node.outputs)
    for node, call in reversed(calls.items()):
        if any(value in input_dependent or value in data_values for value in node.outputs):
            data_values.update(value for value, role in call.get_operands() if not role.on_host)
    return data_values

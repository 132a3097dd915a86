"""Instantiation of function bodies at a call site: model-local functions, and the bodies of ONNX's schemas."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from minigrad.onnx_frontend import private
from minigrad.onnx_frontend.errors import OnnxImportError, describe_node, escape_unprintable
from minigrad.onnx_frontend.schemas import Schema
from minigrad.onnx_frontend.serialization.initializers import get_required_inputs

_ValueMap = dict[ir.Value, ir.Value | None]


def instantiate_function(
    function: ir.Function,
    call: ir.Node,
    rename: Callable[[str], str],
    shared_values: Mapping[ir.Value, ir.Value],
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Clone the body of `function`, substituting the inputs and attributes of `call`.

    Args:
        function: The function that is called.
        call: The calling node, which is not modified.
        rename: Maps the name of a node or value in the body to the name of its clone.
        shared_values: Maps values in the body to existing values that replace them. Their producers are not cloned.

    Returns:
        The new nodes, and a distinct new value for each named output of `call`.
    """
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise OnnxImportError(f"{describe_node(call)} has more inputs or outputs than its function")
    defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
    value_map: _ValueMap = {**dict.fromkeys(function.inputs), **dict(zip(function.inputs, call.inputs, strict=False))}
    value_map.update(shared_values)
    cloner = _Cloner(value_map, {**defaults, **call.attributes}, rename)
    nodes = cloner.clone_nodes(node for node in function if not (node.outputs and node.outputs[0] in shared_values))
    new_values = {value for node in nodes for value in node.outputs}
    results = []
    for formal in [formal for formal, actual in zip(function.outputs, call.outputs, strict=False) if actual.name]:
        result = cloner.map_value(formal)
        if result is None or result not in new_values or result in results:
            nodes.append(ir.Node("", "Identity", [result], outputs=[result := ir.Value(name=rename("result"))]))
        results.append(result)
    return nodes, results


class _Cloner:
    def __init__(self, value_map: _ValueMap, attributes: Mapping[str, ir.Attr], rename: Callable[[str], str]) -> None:
        self._value_map, self._attributes, self._rename = value_map, attributes, rename

    def map_value(self, original: ir.Value | None) -> ir.Value | None:
        if original is not None and original not in self._value_map:
            raise OnnxImportError(f"a function reads {original.name!r} before it is defined")
        return None if original is None else self._value_map[original]

    def clone_nodes(self, originals: Iterable[ir.Node]) -> list[ir.Node]:
        return [self._clone_node(node) for node in originals]

    def _clone_value(self, original: ir.Value) -> ir.Value:
        name = self._rename(original.name) if original.name else ""
        clone = ir.Value(name=name, type=original.type, shape=original.shape, const_value=original.const_value)
        self._value_map[original] = clone
        return clone

    def _clone_node(self, node: ir.Node) -> ir.Node:
        inputs = [self.map_value(value) for value in node.inputs]
        attributes = [clone for attribute in node.attributes.values() if (clone := self._clone_attribute(attribute))]
        outputs = [self._clone_value(value) for value in node.outputs]
        name = self._rename(node.name or node.op_type)
        return ir.Node(
            node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs, name=name
        )

    def _clone_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        """Return None for a reference to an attribute that the call omits and that has no default."""
        if attribute.ref_attr_name is not None:
            argument = self._attributes.get(attribute.ref_attr_name)
            if argument is not None and argument.type == ir.AttributeType.GRAPH:
                raise OnnxImportError(f"the attribute {argument.name!r} of a function call must not be a graph")
            return None if argument is None else ir.Attr(attribute.name, argument.type, argument.value)
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        graph = attribute.as_graph()
        inputs = [self._clone_value(value) for value in get_required_inputs(graph)]
        initializers = [self._clone_value(value) for value in graph.initializers.values()]
        nodes = self.clone_nodes(graph)
        outputs: list[Any] = [self.map_value(value) for value in graph.outputs]
        clone = ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)
        return ir.AttrGraph(attribute.name, clone)


def build_schema_function(node: ir.Node, schema: Schema, opset: int) -> ir.Function | None:
    """Return ONNX's decomposition of `node` into other ops, or None if it has none for these attributes and types."""
    try:
        proto = ir.serde.serialize_node(node)
        private.check_node(proto, opset)
        input_types = [onnx.TypeProto() if x is None else ir.serde.serialize_value(x).type for x in node.inputs]
        function = private.build_function_body(schema.op_schema, proto, input_types, opset)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
        raise OnnxImportError(f"{describe_node(node)} violates its op's schema: {escape_unprintable(error)}") from error
    if not function.node:
        return None
    # The body may not compute the outputs that the node omits, so those are replaced with a defined name.
    function.output[:] = [
        name if value.name else function.input[0] for name, value in zip(function.output, node.outputs, strict=False)
    ]
    function.ClearField("attribute")
    defaults = [attribute.default_value for attribute in schema.op_schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.name)
    return ir.serde.deserialize_function(function)

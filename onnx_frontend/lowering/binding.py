"""Bind each node to its lowering, or raise one error that lists every unsupported feature of the model."""

import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass

from minigrad.onnx_frontend.errors import (
    OnnxImportError,
    UnsupportedOnnxError,
    describe_node,
    escape_unprintable,
    format_op_name,
)
from minigrad.onnx_frontend.host import to_host
from minigrad.onnx_frontend.lowering.function_bodies import build_schema_function, instantiate_function
from minigrad.onnx_frontend.lowering.unsigned import EMULATED_UNSIGNED_DTYPES, add_unsigned_support
from minigrad.onnx_frontend.ops.control_flow import run_function_body
from minigrad.onnx_frontend.private import has_function_body
from minigrad.onnx_frontend.registry import HostValueCounts, Lowering, Role, find_lowering
from minigrad.onnx_frontend.schemas import NEWEST_OPSET, Schema, find_schema
from minigrad.onnx_frontend.serialization.initializers import (
    CONSTANT_ATTRIBUTE_TYPES,
    get_stored_tensor,
    get_subgraphs,
    is_constant_node,
)
from minigrad.onnx_frontend.serialization.reader import read_array
from minigrad.onnx_frontend.tensors import TORCH_DTYPES, as_tensor

GraphLike = ir.Graph | ir.GraphView
"""A rewritten graph is a view, whose edges are those of each `Call`. The original stays unmodified for saving."""

_NON_TENSOR_OUTPUT_OPS = {
    "Optional",
    "SplitToSequence",
    *(f"Sequence{verb}" for verb in ("Construct", "Empty", "Erase", "Insert", "Map")),
}
_FUNCTION_BODY_LOWERING = Lowering.from_function(
    run_function_body, since=1, outputs=None, kernels=False, hostable=False
)


@dataclass
class Call:
    """A node's lowering, with the node's inputs and attributes bound to its parameters."""

    lowering: Lowering
    inputs: list[tuple[ir.Value | None, Role]] = field(default_factory=list)
    """The positional arguments. An omitted optional input is None."""
    attributes: dict[str, Any] = field(default_factory=dict)
    subgraphs: dict[str, tuple[GraphLike, HostValueCounts]] = field(default_factory=dict)
    outputs: list[ir.Value] = field(default_factory=list)
    schema: Schema | None = None

    def get_operands(self) -> list[tuple[ir.Value, Role]]:
        """Return the inputs that are present and whose elements, not only shapes, are read."""
        return [(value, role) for value, role in self.inputs if value is not None and role is not Role.SHAPE]


Calls = dict[ir.Node, Call]


class _UnsupportedFeature(Exception):
    """One item of an `UnsupportedOnnxError`. The message is the text that follows the op's name."""


def bind_model(model: ir.Model) -> Calls:
    """Return the call of every node except Constants, including the nodes of subgraphs.

    Raises:
        OnnxImportError: A node violates its op's schema.
        UnsupportedOnnxError: An op, attribute or dtype has no lowering.
    """
    binder = _Binder(model)
    binder.bind_graph(model.graph, model.opset_imports)
    if binder.unsupported:
        features = "; ".join(sorted(binder.unsupported))
        raise UnsupportedOnnxError(f"the model uses features that minigrad does not support: {features}")
    if not binder.dtypes.isdisjoint(EMULATED_UNSIGNED_DTYPES):
        for node, call in binder.calls.items():
            if call.schema is not None and not call.subgraphs:
                call.lowering = add_unsigned_support(call.lowering, node.op_type, call.schema)
    return binder.calls


class _Binder:
    """Accumulates the calls, the unsupported features and the dtypes of a model."""

    def __init__(self, model: ir.Model) -> None:
        self.calls: Calls = {}
        self.unsupported = set(_find_unsupported_declarations(model))
        input_types = [value.dtype for value in model.graph.inputs]
        self.dtypes: set[torch.dtype | None] = {TORCH_DTYPES.get(dtype) for dtype in input_types if dtype is not None}
        self._model = model
        self._has_inferred_types = False

    def bind_graph(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        for value in graph.initializers.values():
            try:
                self._record_dtype(get_stored_tensor(value).dtype)
            except _UnsupportedFeature as feature:
                self.unsupported.add(f"initializers{feature}")
        for node in graph:
            try:
                if is_constant_node(node):
                    self._check_constant(node)
                else:
                    self._bind_node(node, opsets.get(node.domain))
            except _UnsupportedFeature as feature:
                self.unsupported.add(f"{format_op_name(node)}{feature}")
            for subgraph in get_subgraphs(node):
                self.bind_graph(subgraph, opsets)

    def _check_constant(self, node: ir.Node) -> None:
        if node.inputs or len(node.outputs) != 1:
            raise OnnxImportError(f"{describe_node(node)} must have no inputs and exactly one output")
        _check_attribute_names(node, CONSTANT_ATTRIBUTE_TYPES)
        self._record_dtype(get_stored_tensor(node.outputs[0]).dtype)

    def _bind_node(self, node: ir.Node, opset: int | None) -> None:
        if opset is None:
            raise _UnsupportedFeature(" (the model imports no opset for its domain)")
        lowering = find_lowering(node.domain, node.op_type, opset)
        if lowering is None:
            return self._bind_function_body(node, opset)
        call = Call(lowering, outputs=list(node.outputs))
        while call.outputs and not call.outputs[-1].name:  # An empty name omits an optional output.
            call.outputs.pop()
        if not call.outputs:
            raise OnnxImportError(f"{describe_node(node)} has no outputs")
        if lowering.outputs is not None and len(call.outputs) > lowering.outputs:
            raise _UnsupportedFeature(f" with {len(call.outputs)} outputs")
        unbound_parameters = _bind_inputs(node, call)
        _check_attribute_names(node, unbound_parameters)
        if node.domain == "" and onnx.defs.has(node.op_type):
            call.schema = find_schema(node.op_type, opset)
            if call.schema is None:
                raise _UnsupportedFeature(f" (not defined in opset {opset})")
            if call.schema.since > NEWEST_OPSET:
                raise _UnsupportedFeature(f" (as redefined in opset {call.schema.since})")
            call.schema.check_node(node)
        for name, attribute in node.attributes.items():
            hints = lowering.hints[name]
            if attribute.type == ir.AttributeType.GRAPH:
                host_counts = next((hint for hint in hints if isinstance(hint, HostValueCounts)), HostValueCounts())
                call.subgraphs[name] = attribute.as_graph(), host_counts
            else:
                call.attributes[name] = self._convert_attribute(attribute, hints)
        for name, parameter in unbound_parameters.items():
            if parameter.default is parameter.empty and name not in node.attributes:
                raise OnnxImportError(f"{describe_node(node)} is missing the required input or attribute {name!r}")
        if "output_count" in lowering.parameters:
            call.attributes["output_count"] = len(call.outputs)
        self.calls[node] = call

    def _bind_function_body(self, node: ir.Node, opset: int) -> None:
        """Bind an op without a lowering to its schema's function body. The node stays in the graph for saving."""
        schema = find_schema(node.op_type, opset) if node.domain == "" else None
        if schema is None or not has_function_body(schema.op_schema):
            raise _UnsupportedFeature(f" (opset {opset})")
        schema.check_node(node)
        # A function body may depend on the input types.
        if not self._has_inferred_types and any(value is not None and value.type is None for value in node.inputs):
            self._has_inferred_types = True
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(self._model)
        function = build_schema_function(node, schema, opset)
        if function is None:
            raise _UnsupportedFeature(
                " (ONNX defines no body for these attributes, or the inputs' types cannot be inferred)"
            )
        nodes, results = instantiate_function(function, node, lambda name: name, {})
        body = ir.Graph([], results, nodes=nodes)
        outputs = [value for value in node.outputs if value.name]
        self.calls[node] = Call(_FUNCTION_BODY_LOWERING, subgraphs={"body": (body, HostValueCounts())}, outputs=outputs)
        self.bind_graph(body, function.opset_imports or {"": opset})

    def _convert_attribute(self, attribute: ir.Attr, hints: list[Any]) -> Any:
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            self._record_dtype(value.dtype)
            return to_host(as_tensor(read_array(value, attribute.name)))
        if torch.dtype in hints:
            return self._record_dtype(value)
        for hint in hints:
            if not _is_allowed_value(hint, value):
                raise _UnsupportedFeature(f" with {attribute.name}={escape_unprintable(repr(value))}")
        return tuple(value) if isinstance(value, list) else value

    def _record_dtype(self, type_code: int) -> torch.dtype:
        """Convert an ONNX type code to a supported dtype, and add that to `dtypes`."""
        if type_code not in TORCH_DTYPES:
            type_name = next((member.name for member in ir.DataType if member == type_code), type_code)
            raise _UnsupportedFeature(f" of type {type_name}")
        self.dtypes.add(dtype := TORCH_DTYPES[ir.DataType(type_code)])
        return dtype


def _find_unsupported_declarations(model: ir.Model) -> Iterator[str]:
    """Check the model's opset and the types of its inputs and outputs."""
    if model.opset_imports.get("", 0) > onnx.defs.onnx_opset_version():
        yield f"opset {model.opset_imports['']} (the installed onnx supports up to {onnx.defs.onnx_opset_version()})"
    for value in [*model.graph.inputs, *model.graph.outputs]:
        producer = value.producer()
        if producer is not None and producer.domain == "" and producer.op_type in _NON_TENSOR_OUTPUT_OPS:
            yield f"outputs that are not tensors, from {producer.op_type}"
        elif value.type is not None and not isinstance(value.type, ir.TensorType):
            yield f"inputs or outputs of {type(value.type).__name__}"
        elif value.dtype is not None and value.dtype not in TORCH_DTYPES:
            yield f"{value.dtype.name} tensors"


def _bind_inputs(node: ir.Node, call: Call) -> dict[str, inspect.Parameter]:
    """Fill `call.inputs`, and return the lowering's remaining parameters, which attributes may bind."""
    inputs, unbound_parameters = list(node.inputs), {}
    while inputs and inputs[-1] is None:
        inputs.pop()
    for name, parameter in call.lowering.parameters.items():
        role = call.lowering.roles[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            if None in inputs:
                raise OnnxImportError(f"{describe_node(node)} is missing one of the variadic inputs {name!r}")
            call.inputs += [(value, role) for value in inputs]
            inputs = []
        elif parameter.kind is not parameter.KEYWORD_ONLY and inputs:
            if inputs[0] is None and parameter.default is parameter.empty:
                raise OnnxImportError(f"{describe_node(node)} is missing the required input {name!r}")
            call.inputs.append((inputs.pop(0), role))
        elif name not in ("ctx", "output_count", "known"):
            unbound_parameters[name] = parameter
    if inputs:
        raise _UnsupportedFeature(f" with {len(node.inputs)} inputs")
    return unbound_parameters


def _is_allowed_value(hint: Any, value: Any) -> bool:
    """Return False for a value outside a `Literal`, or a list with an item outside a `Sequence[Literal]`."""
    if typing.get_origin(hint) is Sequence and isinstance(value, list | tuple):
        return all(_is_allowed_value(typing.get_args(hint)[0], item) for item in value)
    return typing.get_origin(hint) is not Literal or value in typing.get_args(hint)


def _check_attribute_names(node: ir.Node, supported: Mapping[str, Any]) -> None:
    if names := [name for name in node.attributes if name not in supported]:
        raise _UnsupportedFeature(f" attribute {', '.join(map(repr, names))}")

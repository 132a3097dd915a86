"""Inline the calls of model-local functions, except those with a lowering registered under the same name.

onnx-ir's `InlinePass` cannot replace this pass. It copies a function's Constants for each call, which unties shared
weights and changes their `state_dict` keys. It rejects a function that imports another opset version than the model,
and a call that omits trailing outputs. It renames a graph input that a function returns, and has no size limit.
"""

import functools
from collections import Counter

import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError, UnsupportedOnnxError, format_op_name
from minigrad.onnx_frontend.limits import MAX_INLINED_NODES, MAX_NESTING_DEPTH
from minigrad.onnx_frontend.lowering.function_bodies import instantiate_function
from minigrad.onnx_frontend.registry import find_lowering
from minigrad.onnx_frontend.schemas import find_schema
from minigrad.onnx_frontend.serialization.initializers import collect_graphs, get_subgraphs, is_constant_node


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        _Inliner(model).inline_model()


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._functions = {
            key: function
            for key, function in model.functions.items()
            if find_lowering(function.domain, function.name, model.opset_imports.get(function.domain, 0)) is None
        }
        self._inlined_sizes: dict[ir.Function, int] = {}
        self._hoisted_constants: dict[ir.Function, dict[ir.Value, ir.Value]] = {}
        self._suffix_counters = Counter[str]()
        self._used_names: set[str | None] = set()
        for graph in collect_graphs(model.graph):
            self._used_names.update(graph.initializers, (value.name for value in graph.inputs))
            self._used_names.update(name for node in graph for name in (node.name, *(y.name for y in node.outputs)))

    def inline_model(self) -> None:
        if self._count_inlined_nodes(self._model.graph, 0) > MAX_INLINED_NODES:
            raise OnnxImportError(f"the model's functions expand to more than the limit of {MAX_INLINED_NODES:,} nodes")
        self._inline_graph(self._model.graph, 0)
        if len(self._functions) == len(self._model.functions):  # A function that is not inlined may call the others.
            self._model.functions.clear()

    def _count_inlined_nodes(self, graph: ir.Graph, depth: int) -> int:
        """Return the number of nodes that the calls in `graph` expand to."""
        if depth > MAX_NESTING_DEPTH:
            raise OnnxImportError(
                f"the model's functions are recursive, or their nesting depth exceeds the limit of {MAX_NESTING_DEPTH}"
            )
        callees = [self._functions.get(node.op_identifier()) for subgraph in collect_graphs(graph) for node in subgraph]
        for function in filter(None, callees):
            if function not in self._inlined_sizes:
                body_size = sum(map(len, collect_graphs(function.graph))) + len(function.outputs)
                self._inlined_sizes[function] = body_size + self._count_inlined_nodes(function.graph, depth + 1)
        return sum(self._inlined_sizes[function] for function in filter(None, callees))

    def _inline_graph(self, graph: ir.Graph, depth: int) -> None:
        if depth > MAX_NESTING_DEPTH:
            raise OnnxImportError(f"the nesting depth of subgraphs exceeds the limit of {MAX_NESTING_DEPTH}")
        for node in graph:  # Also visits the inlined nodes, which are inserted after the current one.
            if (function := self._functions.get(node.op_identifier())) is not None:
                self._inline_call(node, function, graph)
            else:
                for subgraph in get_subgraphs(node):
                    self._inline_graph(subgraph, depth + 1)

    def _inline_call(self, call: ir.Node, function: ir.Function, graph: ir.Graph) -> None:
        if function not in self._hoisted_constants:
            self._merge_opset_imports(function)
            self._hoisted_constants[function] = self._hoist_constants(function)
        rename = functools.partial(self._make_unique_name, function)
        nodes, results = instantiate_function(function, call, rename, self._hoisted_constants[function])
        for old, new in zip([value for value in call.outputs if value.name], results, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_after(call, nodes)
        graph.remove(call, safe=True)

    def _hoist_constants(self, function: ir.Function) -> dict[ir.Value, ir.Value]:
        """Copy the body's Constants to the main graph once, so that a weight among them is shared by all calls."""
        copies = {}
        for node in function:
            attributes = list(node.attributes.values())
            has_reference = any(attribute.is_ref() for attribute in attributes)
            if is_constant_node(node) and len(node.outputs) == 1 and not has_reference:
                value_name = self._make_unique_name(function, node.outputs[0].name or "")
                node_name = self._make_unique_name(function, "Constant")
                copy = copies[node.outputs[0]] = ir.Value(name=value_name)
                constant = ir.Node("", "Constant", [], attributes, outputs=[copy], name=node_name)
                self._model.graph.insert_before(self._model.graph[0], constant)
        return copies

    def _merge_opset_imports(self, function: ir.Function) -> None:
        """Add `function`'s opset imports to the model. Versions may differ if its ops have the same schema in both."""
        opsets = self._model.opset_imports
        for domain, version in function.opset_imports.items():
            opsets.setdefault(domain, version)
        for node in [node for graph in collect_graphs(function.graph) for node in graph]:
            versions = function.opset_imports.get(node.domain), opsets.get(node.domain)
            if node.domain == "" and len({_get_schema_version(node, version) for version in versions if version}) > 1:
                raise UnsupportedOnnxError(
                    f"the function {function.name!r} imports opset {versions[0]} and the model {versions[1]}, "
                    f"which define {format_op_name(node)} differently"
                )

    def _make_unique_name(self, function: ir.Function, name: str) -> str:
        candidate = base = f"{function.name}/{name}"
        while candidate in self._used_names:
            self._suffix_counters[base] += 1
            candidate = f"{base}_{self._suffix_counters[base]}"
        self._used_names.add(candidate)
        return candidate


def _get_schema_version(node: ir.Node, opset: int) -> int | None:
    schema = find_schema(node.op_type, opset)
    return schema and schema.since

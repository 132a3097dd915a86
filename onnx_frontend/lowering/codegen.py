"""Generate straight-line Python from a placed graph: one function for each graph, one statement for each node.

In the source, `w` holds the weights and `c` the device constants; `t<n>` is a tensor, `h<n>` a host value, and `k<n>` a
global that holds an attribute or a host constant. No string from the model is ever written into the source.

If shape constants are given, `main` also returns those that its other statements read, and a second function, `again`,
takes them as an argument instead of computing them.
"""

import functools
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from torch import Tensor

from minigrad.onnx_frontend.errors import describe_node
from minigrad.onnx_frontend.host import CPU_CONTEXT, run_on_host, to_host
from minigrad.onnx_frontend.limits import MAX_FOLDED_ELEMENTS
from minigrad.onnx_frontend.lowering.binding import Call, GraphLike
from minigrad.onnx_frontend.lowering.constant_indices import (
    compute_constant_bounds,
    compute_range_bounds,
    find_index_source,
)
from minigrad.onnx_frontend.lowering.placement import Placement
from minigrad.onnx_frontend.registry import HOST_IMPLEMENTATIONS, Role, Subgraph
from minigrad.onnx_frontend.serialization.initializers import get_required_inputs
from minigrad.onnx_frontend.tensors import TORCH_DTYPES


@dataclass
class _Statement:
    """`targets = expression`, where the expression reads the local variables `reads`."""

    targets: list[str]
    expression: str
    reads: list[str]
    node: ir.Node | None = None
    is_shape_constant: bool = False


@dataclass
class GeneratedCode:
    """Source code whose function `main(ctx, w, c, *inputs)` returns the graph's outputs."""

    lines: list[str] = field(default_factory=list)
    namespace: dict[str, Any] = field(default_factory=dict)
    """The globals of the code, including its functions."""
    constants: list[Tensor] = field(default_factory=list)
    """The elements of `c`, on the CPU and in the file's dtypes."""
    constant_expressions: dict[ir.Value, str] = field(default_factory=dict)
    nodes_by_line: dict[int, ir.Node] = field(default_factory=dict)
    """The node that each line implements. Line numbers start at 1."""

    @property
    def source(self) -> str:
        return "\n".join(self.lines) + "\n"

    def add_node_note(self, error: BaseException) -> None:
        """Add a note to `error` for each node in its traceback, innermost first."""
        for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals is self.namespace and line_number in self.nodes_by_line:
                error.add_note(f"in the {describe_node(self.nodes_by_line[line_number])}")


def generate_code(
    graph: GraphLike,
    inputs: list[ir.Value],
    weights: list[ir.Value],
    placement: Placement,
    base_code: GeneratedCode | None = None,
    shape_constants: set[ir.Value] | None = None,
) -> GeneratedCode:
    """Generate and compile the code for `graph`.

    Args:
        graph: The main graph.
        inputs: The values that `main` takes after `c`.
        weights: The values in `w`.
        placement: The placement of `graph`.
        base_code: If given, `c` holds the constants of this code, and any others are uploaded from the host.
        shape_constants: If given, `again` is generated too, and `main` returns `(outputs, shape_constants)`.
    """
    emitter = _CodeEmitter(weights, placement, shape_constants, base_code)
    emitter.emit_function("main", graph, inputs, [False] * len(graph.outputs))
    exec(compile(emitter.code.source, "<onnx graph>", "exec"), emitter.code.namespace)
    return emitter.code


def _format_tuple(items: Sequence[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


def _clone_output(value: Any) -> Any:
    """Clone a tensor, a sequence of tensors or an optional."""
    if isinstance(value, list):
        return [tensor.clone() for tensor in value]
    return None if value is None else value.clone()


class _CodeEmitter:
    """The `_format_*` methods return an expression, and append the local variables that it reads to `reads`."""

    def __init__(
        self,
        weights: list[ir.Value],
        placement: Placement,
        shape_constants: set[ir.Value] | None,
        base_code: GeneratedCode | None,
    ) -> None:
        self.placement, self._shape_constants, self._base_code = placement, shape_constants, base_code
        self.code = GeneratedCode(namespace={"partial": functools.partial, "Subgraph": Subgraph, "CPU": CPU_CONTEXT})
        self.code.namespace.update(run_on_host=run_on_host, to_host=to_host, clone_output=_clone_output)
        self._weight_expressions = {value: f"w[{index}]" for index, value in enumerate(weights)}
        self._variable_names: dict[tuple[ir.Value, bool], str] = {}
        self._function_names: dict[Any, str] = {}
        # Values that cannot alias a weight, a constant or a cached shape constant. Other outputs are cloned.
        self._unaliased_values: set[ir.Value] = set()
        self._name_counter = itertools.count()

    def emit_function(
        self, name: str, graph: GraphLike, inputs: Sequence[ir.Value], outputs_on_host: list[bool]
    ) -> list[str]:
        """Emit a graph's function, and return its free variables, which it takes as parameters before `inputs`."""
        placement = self.placement
        self._unaliased_values.update(inputs)
        parameters = [self._get_variable_name(value, value in placement.host_resident) for value in inputs]
        statements = [statement for value in inputs for statement in self._build_transfer(value, None)]
        for node in graph:
            start = len(statements)
            if node in placement.host_nodes:
                statements.append(self._build_call(node, on_host=True))
            if node in placement.device_nodes:
                statements.append(self._build_call(node, on_host=False))
            if (node in placement.host_nodes) != (node in placement.device_nodes):
                for value in placement.calls[node].outputs:
                    statements += self._build_transfer(value, node)
            for statement in statements[start:]:
                statement.is_shape_constant = self._is_shape_constant(placement.calls[node])
        reads: list[str] = []
        outputs = [
            self._format_output(value, on_host, reads)
            for value, on_host in zip(graph.outputs, outputs_on_host, strict=True)
        ]
        statements.append(_Statement([], f"return {_format_tuple(outputs)}", reads))
        if name == "main" and self._shape_constants is not None:
            self._emit_cached_function(statements, parameters)

        local_names = {*parameters, *(target for statement in statements for target in statement.targets)}
        free_variables = list(
            dict.fromkeys(read for statement in statements for read in statement.reads if read not in local_names)
        )
        self.code.lines.append(f"def {name}({', '.join(['ctx', 'w', 'c', *free_variables, *parameters])}):")
        self._emit_statements(statements)
        return free_variables

    def _is_shape_constant(self, call: Call) -> bool:
        return self._shape_constants is not None and call.outputs[0] in self._shape_constants

    def _emit_cached_function(self, statements: list[_Statement], parameters: list[str]) -> None:
        """Emit `again`, and extend the return statement of `main`, `statements[-1]`, with the values that it takes."""
        per_call = [statement for statement in statements if not statement.is_shape_constant]
        cacheable = {target for statement in statements if statement.is_shape_constant for target in statement.targets}
        cached = list(dict.fromkeys(read for statement in per_call for read in statement.reads if read in cacheable))
        self.code.lines.append(f"def again({', '.join(['ctx', 'w', 'c', 'shape_constants', *parameters])}):")
        self.code.lines.append(f"    {_format_tuple(cached)} = shape_constants")
        self._emit_statements(per_call)
        last = statements[-1]
        statements[-1] = _Statement([], f"{last.expression}, {_format_tuple(cached)}", [*last.reads, *cached])

    def _emit_statements(self, statements: list[_Statement]) -> None:
        """Emit `statements`, and delete each tensor variable after its last use to free its memory."""
        last_use = {
            name: index for index, statement in enumerate(statements) for name in (*statement.targets, *statement.reads)
        }
        for index, statement in enumerate(statements):
            assignment = f"{', '.join(statement.targets)} = " if statement.targets else ""
            self.code.lines.append(f"    {assignment}{statement.expression}")
            if statement.node is not None:
                self.code.nodes_by_line[len(self.code.lines)] = statement.node
            names = dict.fromkeys((*statement.reads, *statement.targets))
            dead_tensors = [name for name in names if last_use[name] == index and name.startswith("t")]
            if dead_tensors and statement.targets:
                self.code.lines.append(f"    del {', '.join(dead_tensors)}")

    def _build_call(self, node: ir.Node, on_host: bool) -> _Statement:
        call = self.placement.calls[node]
        reads: list[str] = []
        arguments = [self._format_argument(value, role, on_host, reads) for value, role in call.inputs]
        # Attribute names are safe to emit: binding accepts only the names of the lowering's parameters.
        arguments += [f"{name}={self._format_literal(value)}" for name, value in call.attributes.items()]
        arguments += [f"{name}={self._format_subgraph(node, name, reads)}" for name in call.subgraphs]
        if "ctx" in call.lowering.parameters:
            arguments.append("ctx=CPU" if on_host else "ctx=ctx")
        if not on_host and "known" in call.lowering.parameters:
            arguments.append(f"known={self._format_known_indices(node, reads)}")
        if not on_host and self._has_unaliased_outputs(call) and not self._is_shape_constant(call):
            self._unaliased_values.update(call.outputs)
        function = self._get_function_name(call.lowering.function)
        if on_host:
            implementation = HOST_IMPLEMENTATIONS.get(call.lowering.function)
            host_function = self._get_function_name(implementation.function) if implementation else "None"
            function, arguments = "run_on_host", [host_function, function, *arguments]
        targets = [
            self._get_variable_name(value, on_host or value in self.placement.host_resident) for value in call.outputs
        ]
        subscript = "" if call.lowering.outputs == 1 else "[0]" if len(targets) == 1 else f"[:{len(targets)}]"
        return _Statement(targets, f"{function}({', '.join(arguments)}){subscript}", reads, node)

    def _has_unaliased_outputs(self, call: Call) -> bool:
        """Return False if an output may be a view of a weight or a constant, which must not reach the caller."""
        unaliased = [value in self._unaliased_values for value, role in call.get_operands() if not role.on_host]
        return all(unaliased) or (any(unaliased) and call.lowering.hostable and not call.subgraphs)

    def _format_known_indices(self, node: ir.Node, reads: list[str]) -> str:
        source = find_index_source(node, self.placement)
        if source is None:
            return "()"
        if self.placement.is_constant(source):
            return self._format_literal(compute_constant_bounds(node, source, self.placement))
        if source in self.placement.host_resident:
            return self._format_argument(source, Role.LIST, True, reads)
        range_inputs = self.placement.calls[self.placement.producers[source]].inputs
        arguments = [self._format_argument(value, Role.NUMBER, True, reads) for value, _ in range_inputs]
        return f"{self._get_function_name(compute_range_bounds)}({', '.join(arguments)})"

    def _build_transfer(self, value: ir.Value, node: ir.Node | None) -> list[_Statement]:
        """Return the statement, if one is required, that copies a new `value` between the host and the device."""
        if value in self.placement.host_resident:
            if value in self.placement.required_on_device:
                source = self._get_variable_name(value, True)
                return [_Statement([self._get_variable_name(value, False)], f"ctx.upload({source})", [source], node)]
        elif value in self.placement.required_on_host and node not in self.placement.host_nodes:
            source = self._get_variable_name(value, False)
            return [_Statement([self._get_variable_name(value, True)], f"to_host({source})", [source], node)]
        return []

    def _format_argument(self, value: ir.Value | None, role: Role, on_host: bool, reads: list[str]) -> str:
        if value is None:
            return "None"
        if not on_host and not self.placement.is_passed_from_host(value, role):
            return self._format_value(value, False, reads)
        as_number = role is Role.NUMBER or (role is Role.OPERAND and not on_host)
        if self.placement.is_constant(value):
            constant = self.placement.get_host_constant(value)
            if role is Role.LIST or (as_number and len(constant.values) == 1):
                return self._format_literal(constant.item() if as_number else constant.values)
        accessor = ".item()" if as_number else ".values" if role is Role.LIST else ""
        return self._format_value(value, True, reads) + accessor

    def _format_output(self, value: ir.Value, on_host: bool, reads: list[str]) -> str:
        expression = self._format_value(value, on_host, reads)
        return expression if on_host or value in self._unaliased_values else f"clone_output({expression})"

    def _format_value(self, value: ir.Value, on_host: bool, reads: list[str]) -> str:
        if value in self._weight_expressions:
            return f"to_host({self._weight_expressions[value]})" if on_host else self._weight_expressions[value]
        if not self.placement.is_constant(value):
            reads.append(self._get_variable_name(value, on_host))
            return reads[-1]
        if on_host:
            return self._format_literal(self.placement.get_host_constant(value))
        if self._base_code is not None:
            expression = self._base_code.constant_expressions.get(value)
            return expression or f"ctx.upload({self._format_value(value, True, reads)})"
        if value not in self.code.constant_expressions:
            self.code.constant_expressions[value] = f"c[{len(self.code.constants)}]"
            self.code.constants.append(self.placement.get_tensor_constant(value))
        return self.code.constant_expressions[value]

    def _format_subgraph(self, node: ir.Node, attribute_name: str, reads: list[str]) -> str:
        graph, _ = self.placement.calls[node].subgraphs[attribute_name]
        name = f"graph{next(self._name_counter)}"
        inputs = get_required_inputs(graph)
        outputs_on_host = self.placement.get_host_output_mask(node, attribute_name)
        free_variables = self.emit_function(name, graph, inputs, outputs_on_host)
        reads += free_variables
        output_types = tuple(
            (
                None if value.dtype is None else TORCH_DTYPES.get(value.dtype),
                tuple(size if isinstance(size, int) else 0 for size in value.shape or ()),
            )
            for value in graph.outputs
        )
        arguments = ", ".join([name, "ctx", "w", "c", *free_variables])
        return f"Subgraph(partial({arguments}), {self._format_literal(output_types)})"

    def _format_literal(self, value: Any) -> str:
        """Write an integer or a short tuple of integers inline. Store anything else in a global."""
        is_short_tuple = type(value) is tuple and len(value) <= MAX_FOLDED_ELEMENTS
        if type(value) is int or (is_short_tuple and all(type(item) is int for item in value)):
            return repr(value)
        name = f"k{next(self._name_counter)}"
        self.code.namespace[name] = value
        return name

    def _get_variable_name(self, value: ir.Value, on_host: bool) -> str:
        if (value, on_host) not in self._variable_names:
            self._variable_names[value, on_host] = f"{'h' if on_host else 't'}{next(self._name_counter)}"
        return self._variable_names[value, on_host]

    def _get_function_name(self, function: Any) -> str:
        if function not in self._function_names:
            prefix = function.__name__ if function.__name__.isidentifier() else "op"
            self._function_names[function] = f"{prefix}_{len(self._function_names)}"
            self.code.namespace[self._function_names[function]] = function
        return self._function_names[function]

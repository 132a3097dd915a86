"""Assign each node to the host, the device, both or neither.

A forward pass finds the values that the host can compute: shapes, constants and whatever depends only on those. A
backward pass finds where each value is required. Small host-computable values are computed on the host, at load time if
they are constant. Other host-computable values are computed wherever they are required, possibly twice, so a call
synchronizes with the device only where a shape or a branch depends on data. Dead nodes are assigned to neither.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from minigrad.onnx_frontend.host import CPU_CONTEXT, Host, run_on_host, to_host
from minigrad.onnx_frontend.limits import MAX_FOLDED_ELEMENTS
from minigrad.onnx_frontend.lowering.binding import Call, Calls, GraphLike
from minigrad.onnx_frontend.registry import HOST_IMPLEMENTATIONS, Role


class Placement:
    """The placement of the nodes and values of `graph` and its subgraphs.

    Attributes:
        calls: The call of each node.
        constants: The tensors stored in the file that are not weights.
        producers: The node whose call outputs each value.
        host_nodes: The nodes that run on host values.
        device_nodes: The nodes that run on device tensors.
        host_computable: The values that the host can compute without reading the device.
        host_resident: The host-computable values that are always produced as a `Host`, and uploaded if required.
        required_on_host: The values that something reads as a `Host`.
        required_on_device: The values that something reads as a tensor.
    """

    def __init__(self, graph: GraphLike, calls: Calls, constants: dict[ir.Value, Tensor]) -> None:
        self.calls, self.constants = calls, constants
        self.producers = {value: node for node, call in calls.items() for value in call.outputs}
        self.host_nodes: set[ir.Node] = set()
        self.device_nodes: set[ir.Node] = set()
        self.required_on_host: set[ir.Value] = set()
        self.required_on_device: set[ir.Value] = set()
        self._small_constants = {  # Constant folding adds its results.
            value: to_host(tensor) for value, tensor in constants.items() if tensor.numel() <= MAX_FOLDED_ELEMENTS
        }
        self._large_constant_cache: dict[ir.Value, Host] = {}
        self.host_resident = set(self._small_constants)
        self.host_computable = set(constants)
        self._find_host_values(graph)
        self._place_nodes(graph, [False] * len(graph.outputs))

    def is_constant(self, value: ir.Value) -> bool:
        """Return whether `value` is a stored constant or a result of constant folding."""
        return value in self._small_constants or value in self.constants

    def get_host_constant(self, value: ir.Value) -> Host:
        if value in self._small_constants:
            return self._small_constants[value]
        if value not in self._large_constant_cache:
            self._large_constant_cache[value] = to_host(self.constants[value])
        return self._large_constant_cache[value]

    def get_tensor_constant(self, value: ir.Value) -> Tensor:
        return self.constants[value] if value in self.constants else self._small_constants[value].to_tensor()

    def is_passed_from_host(self, value: ir.Value, role: Role) -> bool:
        """Return whether an op that runs on the device receives this input as a host value."""
        if role is Role.OPERAND:
            return value in self._small_constants and self._small_constants[value].shape == ()
        return role.on_host or (role is Role.SHAPE and value in self.host_resident)

    def get_host_output_mask(self, node: ir.Node, attribute_name: str) -> list[bool]:
        """Return, for each output of the subgraph `attribute_name`, whether it is returned as a host value."""
        graph, host_counts = self.calls[node].subgraphs[attribute_name]
        if node.op_type == "If":
            return [value in self.host_resident for value in node.outputs]
        return [index < host_counts.output_count for index in range(len(graph.outputs))]

    def _find_host_values(self, graph: GraphLike) -> None:
        """The forward pass, which fills `host_computable` and `host_resident`."""
        for node in graph:
            call = self.calls.get(node)
            if call is None:
                continue
            for subgraph, host_counts in call.subgraphs.values():
                self._mark_host_resident(subgraph.inputs[: host_counts.input_count])
                self._find_host_values(subgraph)
            if node.op_type == "If":
                branch_outputs = [branch.outputs for branch, _ in call.subgraphs.values()]
                for output, *results in zip(node.outputs, *branch_outputs, strict=True):
                    if self.host_resident.issuperset(results):
                        self._mark_host_resident([output])
            elif call.lowering.returns_host:
                self._mark_host_resident(call.outputs)
            elif self._can_run_on_host(call):
                self.host_computable.update(call.outputs)
                if self._has_small_outputs(call):
                    self.host_resident.update(call.outputs)
                    self._fold_constant(call)

    def _mark_host_resident(self, values: Sequence[ir.Value]) -> None:
        self.host_resident.update(values)
        self.host_computable.update(values)

    def _can_run_on_host(self, call: Call) -> bool:
        return (
            call.lowering.hostable
            and not call.lowering.returns_host
            and not call.subgraphs
            and all(value is None or value in self.host_computable for value, _ in call.inputs)
        )

    def _has_small_outputs(self, call: Call) -> bool:
        implementation = HOST_IMPLEMENTATIONS.get(call.lowering.function)
        return (
            implementation is not None
            and not implementation.may_expand
            and all(value in self.host_resident for value, _ in call.get_operands())
        )

    def _fold_constant(self, call: Call) -> None:
        if not all(value in self._small_constants for value, _ in call.get_operands()):
            return
        function = call.lowering.function
        context = {"ctx": CPU_CONTEXT} if "ctx" in call.lowering.parameters else {}
        # An error is deferred to run time, where it gets the node's name. The node may be in a branch that never runs.
        with contextlib.suppress(ValueError, IndexError, RuntimeError):
            args = [
                None if value is None else convert_host_argument(self._small_constants[value], role)
                for value, role in call.inputs
            ]
            result = run_on_host(HOST_IMPLEMENTATIONS[function].function, function, *args, **call.attributes, **context)
            if len(result.values) <= MAX_FOLDED_ELEMENTS:
                self._small_constants[call.outputs[0]] = result
            else:
                self.host_resident.remove(call.outputs[0])

    def _place_nodes(self, graph: GraphLike, outputs_on_host: list[bool]) -> None:
        """The backward pass, which fills the `*_nodes` and `required_*` sets."""
        for value, on_host in zip(graph.outputs, outputs_on_host, strict=True):
            self._require_value(value, on_host)
        for node in reversed(graph):
            call = self.calls.get(node)
            if call is None or all(map(self.is_constant, call.outputs)):
                continue
            on_host = not self.required_on_host.isdisjoint(call.outputs)
            on_device = not self.required_on_device.isdisjoint(call.outputs)
            if not self._can_run_on_host(call):
                on_host, on_device = False, on_host or on_device
            elif self.host_resident.issuperset(call.outputs):
                on_host, on_device = on_host or on_device, False
            if on_host:
                self.host_nodes.add(node)
                self.required_on_host.update(value for value, _ in call.inputs if value is not None)
            if on_device:
                self._place_on_device(node, call)

    def _place_on_device(self, node: ir.Node, call: Call) -> None:
        self.device_nodes.add(node)
        for value, role in call.inputs:
            if value is not None:
                self._require_value(value, self.is_passed_from_host(value, role))
        for attribute_name, (subgraph, _) in call.subgraphs.items():
            self._place_nodes(subgraph, self.get_host_output_mask(node, attribute_name))

    def _require_value(self, value: ir.Value, on_host: bool) -> None:
        (self.required_on_host if on_host else self.required_on_device).add(value)


def convert_host_argument(host: Host, role: Role) -> Any:
    """Convert a host value to the type that a parameter with this `role` takes."""
    if role is Role.LIST:
        return host.values
    return host.item() if role is Role.NUMBER else host

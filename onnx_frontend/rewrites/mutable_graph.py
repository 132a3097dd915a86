"""The graph that rewrite passes query and modify: bound calls, with the producer and the users of each value."""

import dataclasses
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
from torch import Tensor

from minigrad.onnx_frontend.errors import format_op_name
from minigrad.onnx_frontend.lowering.binding import Call, Calls, GraphLike
from minigrad.onnx_frontend.lowering.placement import Placement, convert_host_argument
from minigrad.onnx_frontend.registry import Lowering, Role

DOMAIN = "minigrad"
UNKNOWN = object()  # the result of `get_parameter` for an input that is not a constant

Weights = Mapping[ir.Value, ir.TensorProtocol]  # only the tensors' dtypes and shapes are valid
Input = tuple[ir.Value | None, Role]


@cache
def get_lowering(function: Callable[..., Any], output_count: int | None) -> Lowering:
    """Return the lowering of a node that a pass creates. With `output_count=None`, `function` returns a sequence."""
    return Lowering.from_function(function, since=1, outputs=output_count, kernels=True, hostable=True)


def make_data_inputs(*values: ir.Value | None) -> list[Input]:
    return [(value, Role.DATA) for value in values]


def get_node_label(node: ir.Node) -> str:
    """Return the op name of `node` or, for a fused node, those of the nodes that it replaced, as in "MatMul+Add"."""
    return node.doc_string if node.graph is None and node.doc_string else format_op_name(node)


class MutableGraph:
    """A copy of one graph's calls, without those of its subgraphs.

    Attributes:
        calls: the call of each node. After `prune_and_sort` they are in topological order, and none is dead.
        producers: the node that computes each value.
        users: for each value, the number of times that each node uses it. It is exact after `prune_and_sort`.
        pinned_values: the graph's outputs, and the values that subgraphs capture. No other value can replace them.
    """

    def __init__(self, graph: GraphLike, placement: Placement, weights: Weights) -> None:
        self.placement, self._weights, self._outputs = placement, weights, list(graph.outputs)
        self.calls: Calls = {n: dataclasses.replace(placement.calls[n]) for n in graph if n in placement.calls}
        self.producers = {value: node for node, call in self.calls.items() for value in call.outputs}
        self.users: dict[ir.Value, dict[ir.Node, int]] = {}
        self._positions = {node: position for position, node in enumerate(self.calls)}
        self._captured_values = {
            node: list(self._iterate_subgraph_inputs(call)) for node, call in self.calls.items() if call.subgraphs
        }
        self.pinned_values = {*self._outputs, *(value for values in self._captured_values.values() for value in values)}
        self._is_modified = True
        self.prune_and_sort()

    def _iterate_subgraph_inputs(self, call: Call) -> Iterator[ir.Value]:
        for subgraph, _ in call.subgraphs.values():
            yield from subgraph.outputs
            for inner_call in filter(None, map(self.placement.calls.get, subgraph)):
                yield from (value for value, _ in inner_call.inputs if value is not None)
                yield from self._iterate_subgraph_inputs(inner_call)

    def get_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs of `node` that are not omitted, followed by the values that its subgraphs use."""
        inputs = [value for value, _ in self.calls[node].inputs if value is not None]
        return [*inputs, *self._captured_values.get(node, ())]

    def get_predecessors(self, node: ir.Node) -> list[ir.Node]:
        return [self.producers[value] for value in self.get_inputs(node) if value in self.producers]

    def _register_uses(self, node: ir.Node) -> list[ir.Value]:
        for value in (values := self.get_inputs(node)):
            users = self.users.setdefault(value, {})
            users[node] = users.get(node, 0) + 1
        return values

    def prune_and_sort(self) -> None:
        """Eliminate dead code and sort topologically, breaking ties by the nodes' original positions."""
        if not self._is_modified:
            return
        in_degrees: dict[ir.Node, int] = {}
        self.users, stack = {}, [self.producers[v] for v in self._outputs if v in self.producers]
        while stack:
            if (node := stack.pop()) not in in_degrees:
                predecessors = [self.producers[value] for value in self._register_uses(node) if value in self.producers]
                in_degrees[node] = len(predecessors)
                stack += predecessors
        sort_keys = {node: (self._positions[node], index) for index, node in enumerate(self.calls)}
        ready, calls = sorted((sort_keys[node], node) for node, degree in in_degrees.items() if not degree), {}
        while ready:
            _, node = heapq.heappop(ready)
            calls[node] = self.calls[node]
            for value in calls[node].outputs:
                for user, use_count in self.users.get(value, {}).items():
                    in_degrees[user] -= use_count
                    if not in_degrees[user]:
                        heapq.heappush(ready, (sort_keys[user], user))
        assert len(calls) == len(in_degrees), "a rewrite pass created a cycle in the graph"
        self.calls, self._is_modified = calls, False
        self.producers = {value: node for node, call in calls.items() for value in call.outputs}

    def get_op_type(self, node: ir.Node) -> str:
        """Return `node.op_type`, or "" if a user's lowering or the emulation of unsigned types may change the op."""
        return node.op_type if self.calls[node].lowering.is_builtin else ""

    def iterate_nodes(self, *op_types: str) -> Iterator[tuple[ir.Node, Call]]:
        """Yield the single-output nodes of these types that depend on more than shapes and constants.

        The caller may add and replace nodes during the iteration. New nodes are not yielded.
        """
        for node, call in list(self.calls.items()):
            is_match = node in self.calls and self.get_op_type(node) in op_types and len(call.outputs) == 1
            if is_match and call.outputs[0] not in self.placement.host_computable:
                yield node, call

    def match_producer(self, value: ir.Value | None, *op_types: str) -> Call | None:
        """Return the call that computes `value`, if it has one of these types."""
        node = None if value is None else self.producers.get(value)
        return self.calls[node] if node is not None and self.get_op_type(node) in op_types else None

    def has_user_count(self, value: ir.Value, user_count: int) -> bool:
        """Return whether exactly `user_count` nodes use `value`, each once, and `value` is not pinned."""
        users = self.users.get(value, {})
        return value not in self.pinned_values and len(users) == user_count == sum(users.values())

    def get_single_user(self, value: ir.Value) -> ir.Node | None:
        return next(iter(self.users[value])) if self.has_user_count(value, 1) else None

    def match_user_with_weight(self, value: ir.Value, op_type: str) -> tuple[ir.Node, ir.Value] | None:
        """Match the single user of `value` as the binary op `op_type` with a non-scalar weight or constant.

        Returns:
            The user and its other operand, or None.
        """
        if (user := self.get_single_user(value)) is None or self.get_op_type(user) != op_type:
            return None
        (weight,) = (operand for operand in self.get_inputs(user) if operand is not value)
        return (user, weight) if self.get_weight_shape(weight) else None

    def get_constant(self, value: ir.Value | None) -> Tensor | None:
        """Return the tensor of `value`, if that is a constant."""
        if value is None or not self.placement.is_constant(value):
            return None
        return self.placement.get_tensor_constant(value)

    def get_scalar(self, value: ir.Value | None, max_rank: int = 0) -> float | None:
        """Return the number in `value`, if that is a floating-point constant with one element."""
        if (tensor := self.get_constant(value)) is None:
            return None
        return tensor.item() if tensor.numel() == 1 and tensor.ndim <= max_rank and tensor.is_floating_point() else None

    def get_weight_shape(self, value: ir.Value | None) -> tuple[int, ...] | None:
        """Return the shape of `value`, if that is a floating-point weight or constant."""
        if value is not None and value in self._weights:
            tensor = self._weights[value]
            return tuple(tensor.shape.numpy()) if tensor.dtype.is_floating_point() else None
        constant = self.get_constant(value)
        return tuple(constant.shape) if constant is not None and constant.is_floating_point() else None

    def get_parameter(self, call: Call, name: str) -> Any:
        """Return the attribute or constant input `name`, its default if omitted, or `UNKNOWN` if it is computed."""
        if name in call.attributes:
            return call.attributes[name]
        value, role = dict(zip(call.lowering.parameters, call.inputs, strict=False)).get(name, (None, Role.DATA))
        if value is None:
            return call.lowering.parameters[name].default
        is_constant = self.placement.is_constant(value)
        return convert_host_argument(self.placement.get_host_constant(value), role) if is_constant else UNKNOWN

    def add_node(self, anchor: ir.Node, op_type: str, call: Call, replaced_nodes: Sequence[ir.Node] = ()) -> ir.Value:
        """Add a node and return its first output.

        Args:
            anchor: the node whose name and position the new one takes.
            op_type: the new node's type, in the domain `DOMAIN`.
            call: becomes the producer of its `outputs`. If it has none, one is created.
            replaced_nodes: the nodes that `get_node_label` lists for the new one.
        """
        call.outputs = call.outputs or [ir.Value()]
        label = "+".join(dict.fromkeys(name for node in replaced_nodes for name in get_node_label(node).split("+")))
        node = ir.Node(DOMAIN, op_type, [], num_outputs=0, name=anchor.name, doc_string=label or op_type)
        self.calls[node], self._positions[node], self._is_modified = call, self._positions[anchor], True
        for value in call.outputs:
            self.producers[value] = node
        self._register_uses(node)
        return call.outputs[0]

    def replace_node(
        self, node: ir.Node, op_type: str, function: Callable[..., Any], inputs: list[Input], **attributes: Any
    ) -> None:
        """Compute the single output of `node` as `function(*inputs, **attributes)` instead."""
        call = self.calls[node]
        for value in self.get_inputs(node):
            self.users[value].pop(node, None)
        self.add_node(node, op_type, Call(get_lowering(function, 1), inputs, attributes, outputs=call.outputs))
        del self.calls[node]

    def replace_inputs(self, call: Call, replacements: Mapping[ir.Value, ir.Value]) -> None:
        """Apply `replacements` to the inputs of `call`. `users` is stale until the next `prune_and_sort`."""
        if any(value in replacements for value, _ in call.inputs):
            call.inputs = [(value and replacements.get(value, value), role) for value, role in call.inputs]
            self._is_modified = True

"""A graph without its weights, compiled to a Python function."""

from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from minigrad.core.garbage_collector import pause_garbage_collector
from minigrad.onnx_frontend.inputs import InputSpec
from minigrad.onnx_frontend.lowering.binding import Calls, bind_model
from minigrad.onnx_frontend.lowering.codegen import generate_code
from minigrad.onnx_frontend.lowering.placement import Placement
from minigrad.onnx_frontend.runtime.optimized_program import OptimizedProgram
from minigrad.onnx_frontend.serialization.initializers import (
    collect_stored_values,
    get_required_inputs,
    get_stored_tensor,
    is_constant_node,
)
from minigrad.onnx_frontend.serialization.reader import read_array
from minigrad.onnx_frontend.tensors import as_tensor


class Program:
    """The immutable part of an `OnnxModule`, shared by its copies. It is pickled as its ONNX graph.

    Args:
        model: A normalized model, with a placeholder for each weight.
        weight_keys: The `state_dict` keys, in the order in which `main` takes the weights.
        calls: The result of `bind_model(model)`, if it has already been computed.
    """

    def __init__(self, model: ir.Model, weight_keys: list[str], calls: Calls | None = None) -> None:
        stored_values = collect_stored_values(model)
        weights = [stored_values.pop(key) for key in weight_keys]
        calls = bind_model(model) if calls is None else calls
        # The function bodies of schemas are not part of the model, so `stored_values` lacks their Constants.
        subgraphs = [graph for call in calls.values() for graph, _ in call.subgraphs.values()]
        subgraph_constants = {node.outputs[0] for graph in subgraphs for node in graph if is_constant_node(node)}
        constants = {
            value: as_tensor(read_array(get_stored_tensor(value), value.name))
            for value in [*stored_values.values(), *subgraph_constants.difference(weights)]
        }
        inputs = get_required_inputs(model.graph)
        self.model = model
        self.weight_keys = weight_keys
        self.placement = Placement(model.graph, calls, constants)
        self.inputs = [InputSpec.from_value(value, value in self.placement.required_on_device) for value in inputs]
        self.output_names = [value.name or "" for value in model.graph.outputs]
        self.code = generate_code(model.graph, inputs, weights, self.placement)
        self._input_values, self._weight_values = inputs, weights
        self.main = self.code.namespace["main"]

    @cached_property
    def optimized(self) -> OptimizedProgram:
        """The program for eager calls. Tracers and `torch.func` run `main`, the unoptimized graph."""
        with pause_garbage_collector():
            return OptimizedProgram(
                self.model.graph, self._input_values, self._weight_values, self.placement, self.code
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (ir.to_proto(self.model).SerializeToString(), self.weight_keys)


def _rebuild(serialized_model: bytes, weight_keys: list[str]) -> Program:
    """Unpickle a `Program`. Pickles store this function's module and name."""
    return Program(ir.from_proto(onnx.load_from_string(serialized_model)), weight_keys)

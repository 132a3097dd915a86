"""The `torch.nn.Module` that `load_onnx` returns."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.router import Route, is_eager, select_route
from minigrad.onnx_frontend.errors import RewriteNotApplicable
from minigrad.onnx_frontend.host import CPU_CONTEXT, Context
from minigrad.onnx_frontend.inputs import order_inputs
from minigrad.onnx_frontend.private import ConversionHookModule
from minigrad.onnx_frontend.program import Program
from minigrad.onnx_frontend.runtime.graph_cache import CudaGraphCache
from minigrad.onnx_frontend.runtime.optimized_program import ShapeConstantCache
from minigrad.onnx_frontend.serialization.writer import save_model
from minigrad.onnx_frontend.summary import format_summary
from minigrad.onnx_frontend.tensors import cast_constant, to_numpy
from minigrad.onnx_frontend.weight_tree import WeightTree

_LEGACY_CACHE_ATTRIBUTES = ("_memory", "_replays")  # Pickles from 0.2.0 hold None under these names.


def _can_rerun_after(error: Exception, ctx: Context) -> bool:
    """Return False after a device error or during a CUDA graph capture, where a second run would mask `error`."""
    if isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
        return False
    return ctx.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


class OnnxModule(ConversionHookModule):
    """An imported ONNX graph. Create one with `load_onnx`.

    Its weights are parameters and buffers, whose `state_dict` keys are their ONNX names.
    """

    def __init__(self, program: Program, state: dict[str, Tensor]) -> None:
        super().__init__()
        self._program = program
        self._context = CPU_CONTEXT
        self._constants = tuple(program.code.constants)
        self._shape_constant_cache = ShapeConstantCache()
        self._graph_cache: CudaGraphCache | None = None
        self._tree: Any = None  # Reserves the attribute name before `WeightTree` registers the weights.
        self._tree = WeightTree(self, state)

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in the graph's order, without initializers."""
        return [spec.name for spec in self._program.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the graph's order."""
        return list(self._program.output_names)

    @property
    def source(self) -> str:
        """The generated Python code that an eager call runs."""
        return self._program.optimized.code.source

    def forward(self, /, *tensors: Tensor, **by_name: Tensor) -> Any:
        """Run the graph on tensors.

        Args:
            *tensors: The first inputs, in the order of `input_names`, with their declared dtypes and shapes.
            **by_name: The remaining inputs, by ONNX name.

        Returns:
            The only output, or a tuple in the order of `output_names`.

        Raises:
            TypeError: An input is missing, unknown, repeated, not a tensor or of the wrong dtype.
            ValueError: An input has the wrong device, rank or static size.
        """
        outputs = self._compute_outputs(order_inputs(self._program.inputs, tensors, by_name))
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run the graph on arrays, without gradients. On a GPU, repeated input shapes are replayed as a CUDA graph.

        Args:
            feeds: An array, a tensor or a nested list for each input name. Each is converted to the input's dtype and
                device. A 1-D array is reshaped if the input's shape is static.

        Returns:
            A NumPy array for each output name.

        Raises:
            TypeError: An input is missing or unknown, or its dtype cannot represent the values.
            ValueError: An input has the wrong rank or static size.
            IndexError: An index is out of bounds, on any device.
        """
        if not isinstance(feeds, Mapping):
            raise TypeError(f"run takes a dict with the keys {self.input_names}, got {type(feeds).__name__}")
        specs = self._program.inputs
        arrays = order_inputs(specs, (), feeds)
        tensors = [spec.convert_array(array, self._context) for spec, array in zip(specs, arrays, strict=True)]
        if self._graph_cache is None and self._context.device.type == "cuda" and self._program.optimized.is_static:
            self._graph_cache = CudaGraphCache(self._compute_outputs)
        with torch.no_grad(), mg.checked():
            outputs = (self._graph_cache or self._compute_outputs)(tensors)
        return dict(zip(self._program.output_names, map(to_numpy, outputs), strict=True))

    def named_weights(self) -> dict[str, Tensor]:
        """Return the parameters and buffers, not copies, by ONNX name."""
        return dict(zip(self._program.weight_keys, self._tree.get_weights(self), strict=True))

    def summary(self) -> str:
        """Return text that lists the inputs, outputs and weights, where each op runs, and which ops are fused."""
        return format_summary(self._program, self.named_weights(), self._context)

    def save_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the graph with the current weights, in the dtypes of the original file.

        Args:
            path: The file to write, which is replaced atomically. Weights that exceed protobuf's 2 GB limit are
                written to a new external data file in the same directory.

        Raises:
            FileNotFoundError: The directory of `path` does not exist.
            ValueError: A weight was replaced with a tensor of another shape.
        """
        save_model(self._program.model, self.named_weights(), Path(path))

    def _compute_outputs(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        for spec, tensor in zip(self._program.inputs, tensors, strict=True):
            spec.check_tensor(tensor, self._context)
        weights = self._tree.get_weights(self)
        if not is_eager():
            return self._run_unoptimized(weights, tensors)
        route = select_route((*tensors, *weights))
        if route is Route.TRACED:
            return self._run_unoptimized(weights, tensors)
        program = self._program.optimized
        try:
            outputs = self._shape_constant_cache.run_program(
                program, route, self._context, weights, self._constants, tensors
            )
        except RewriteNotApplicable:
            return self._run_unoptimized(weights, tensors)
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            program.code.add_node_note(error)
            if _can_rerun_after(error, self._context):
                with torch.no_grad():  # Raises from the failing ONNX node, which is more precise than a fused group.
                    self._run_unoptimized(weights, tensors)
            raise
        return tuple([output.contiguous() for output in outputs]) if program.may_change_strides else outputs

    def _run_unoptimized(self, weights: list[Tensor], tensors: list[Tensor]) -> tuple[Tensor, ...]:
        try:
            return self._program.main(self._context, weights, self._constants, *tensors)
        except Exception as error:
            self._program.code.add_node_note(error)
            raise

    def _on_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Infer the new device and dtypes by converting empty tensors, and convert the constants to them.

        Constants are not buffers, so that each conversion starts from the file's values and can keep them finite.
        """
        device, floats = self._context
        probes = {declared: convert(torch.empty(0, dtype=dtype, device=device)) for declared, dtype in floats.items()}
        context = Context(probes[torch.float32].device, {declared: probe.dtype for declared, probe in probes.items()})
        if context != self._context:
            self._constants = tuple(
                cast_constant(constant, context.dtype(constant.dtype)).to(context.device)
                for constant in self._program.code.constants
            )
            self._context, self._shape_constant_cache, self._graph_cache = context, ShapeConstantCache(), None

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name not in _LEGACY_CACHE_ATTRIBUTES}
        # `torch.load(map_location=...)` moves tensors without calling `.to()`. The marker tensor has their new device.
        context = state["_context"]._replace(device=state.pop("_device_marker").device)
        super().__setstate__(
            {**state, "_context": context, "_shape_constant_cache": ShapeConstantCache(), "_graph_cache": None}
        )

    def __getstate__(self) -> dict[str, Any]:
        marker = torch.empty(1, device=self._context.device)
        return {**super().__getstate__(), "_shape_constant_cache": None, "_graph_cache": None, "_device_marker": marker}

    def __repr__(self) -> str:
        return f"OnnxModule(inputs={self.input_names}, outputs={self.output_names})"

"""The `onnx.backend.base` API, for ONNX's test runner: `onnx.backend.test.BackendTest(backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend import base

from minigrad.onnx_frontend.errors import UnsupportedOnnxError
from minigrad.onnx_frontend.inputs import order_inputs
from minigrad.onnx_frontend.loading import load_onnx
from minigrad.onnx_frontend.module import OnnxModule


class PreparedModel(base.BackendRep):
    """An `OnnxModule` with the `BackendRep` interface."""

    def __init__(self, module: OnnxModule) -> None:
        self.module = module

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a dict of arrays, a list of them in the graph's order, or one array."""
        if not isinstance(inputs, Mapping):
            arrays = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            arrays = order_inputs(self.module._program.inputs, arrays, {})
            inputs = dict(zip(self.module.input_names, arrays, strict=True))
        outputs, names = self.module.run(inputs), self.module.output_names
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """Runs models with `load_onnx`. `device` is "CPU", "CUDA" or "CUDA:<index>"."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load_onnx(model, device="meta")
        except UnsupportedOnnxError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(load_onnx(model, device=device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays, at the newest opset unless `opset_version` is given."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        input_infos = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        output_infos = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = onnx.helper.make_graph([node], "node", input_infos, output_infos)
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        device_type, _, index = device.partition(":")
        return device_type == "CPU" or (device_type == "CUDA" and int(index or 0) < torch.cuda.device_count())


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

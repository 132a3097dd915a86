"""Parsing of a file or a protobuf message into an onnx-ir model."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from minigrad.onnx_frontend.errors import OnnxImportError, UnsupportedOnnxError, escape_unprintable
from minigrad.onnx_frontend.serialization.external_data import make_lazy_tensor
from minigrad.onnx_frontend.serialization.initializers import collect_graphs, get_stored_tensor

ModelSource = str | os.PathLike[str] | onnx.ModelProto


def read_model(source: ModelSource) -> ir.Model:
    """Parse a model. Tensor data, inline or external, is not copied until `read_array` is called."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise TypeError(f"load_onnx: expected a path or an onnx.ModelProto, got {type(source).__name__}")
    source_name = "the model" if isinstance(source, onnx.ModelProto) else repr(os.fspath(source))
    try:
        proto = (
            source if isinstance(source, onnx.ModelProto) else onnx.load(source, "protobuf", load_external_data=False)
        )
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no graph outputs or no opset")
        model = ir.from_proto(proto)
        roots = [model.graph, *(function.graph for function in model.functions.values())]
        graphs = [graph for root in roots for graph in collect_graphs(root)]
        if not all(isinstance(name, str | None) for graph in graphs for name in _iterate_names(graph)):
            raise ValueError("it contains a name that is not valid UTF-8")
        model_path = None if isinstance(source, onnx.ModelProto) else Path(source).absolute()
        for graph in graphs:
            _prepare_tensors(graph, model_path)
    except OnnxImportError:
        raise
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise OnnxImportError(f"{source_name} is corrupt or not an ONNX model: {_format_root_cause(error)}") from error
    if proto.graph.sparse_initializer:
        raise UnsupportedOnnxError("the model uses features that minigrad does not support: sparse initializers")
    for root in roots:
        if "ai.onnx" in root.opset_imports:
            root.opset_imports.setdefault("", root.opset_imports.pop("ai.onnx"))
    return model


def _iterate_names(graph: ir.Graph) -> Iterator[object]:
    """Yield the strings in `graph`. Protobuf returns those that it cannot decode as `bytes`."""
    yield from (*graph.initializers, *graph.opset_imports, *(value.name for value in graph.inputs))
    for node in graph:
        yield from (node.op_type, node.domain, node.name, *node.attributes, *[value.name for value in node.outputs])


def _prepare_tensors(graph: ir.Graph, model_path: Path | None) -> None:
    for value in graph.initializers.values():
        if (tensor := _prepare_tensor(get_stored_tensor(value), model_path)) is not value.const_value:
            value.const_value = tensor
    for node in filter(lambda node: node.attributes, graph):
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                node.attributes[name] = ir.AttrTensor(name, _prepare_tensor(attribute.value, model_path))


def _prepare_tensor(tensor: ir.TensorProtocol, model_path: Path | None) -> ir.TensorProtocol:
    """Validate the dtype and shape of `tensor`, and make external data relative to the model file `model_path`."""
    if tensor.dtype == ir.DataType.UNDEFINED or any(size < 0 for size in tensor.shape.numpy()):
        raise ValueError(f"the tensor {tensor.name!r} has type {tensor.dtype.name} and shape {tensor.shape}")
    return make_lazy_tensor(tensor, model_path) if isinstance(tensor, ir.ExternalTensor) else tensor


def read_array(tensor: ir.TensorProtocol, name: str | None) -> np.ndarray:
    """Return a stored tensor's data as a writable, contiguous array that does not alias the file."""
    try:
        return np.require(tensor.numpy(), requirements=["C", "W", "A"])
    except OnnxImportError:
        raise
    except (ValueError, AssertionError) as error:  # onnx-ir asserts that the data field matches the dtype.
        raise OnnxImportError(f"cannot read the data of {name!r}: {escape_unprintable(error)}") from error


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return escape_unprintable(error)

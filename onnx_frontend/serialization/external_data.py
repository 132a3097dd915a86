"""Reading of tensors stored in external data files, which must be inside the model's directory."""

import functools
import math
import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError


def make_lazy_tensor(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.LazyTensor:
    """Return a tensor that validates and reads `tensor`'s data on demand, directly into a new array."""
    read_data = functools.partial(_read_external_tensor, tensor, model_path)
    return ir.LazyTensor(read_data, tensor.dtype, tensor.shape, cache=False, name=tensor.name)


def _read_external_tensor(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.Tensor:
    error_prefix = f"{tensor.name!r} is stored in the external data file {os.fspath(tensor.location)!r}"
    if model_path is None:
        raise OnnxImportError(f"{error_prefix}: load the model by its path")
    path = _resolve_location(Path(tensor.location), model_path)
    if path is None:
        raise OnnxImportError(f"{error_prefix}, which is outside the model's directory")
    if not path.is_file():
        raise FileNotFoundError(f"{error_prefix}, which is missing from {os.fspath(model_path.parent)!r}")
    shape, dtype, offset = tensor.shape.numpy(), tensor.dtype.numpy(), tensor.offset or 0
    element_count = math.prod(shape)
    byte_count = element_count * dtype.itemsize
    if tensor.length is not None and tensor.length < byte_count:
        raise OnnxImportError(
            f"{error_prefix} with a length of {tensor.length} bytes, but its shape requires {byte_count}"
        )
    if offset < 0 or offset + byte_count > path.stat().st_size:
        raise OnnxImportError(f"{error_prefix}, which does not contain its {byte_count} bytes at offset {offset}")
    return ir.Tensor(np.fromfile(path, dtype, element_count, offset=offset).reshape(shape))


def _resolve_location(location: Path, model_path: Path) -> Path | None:
    """Return the real path of `location`, or None if it is not in an allowed directory.

    It must be under the model's directory or, if the model is a symbolic link, in the directory of the link's target.
    The latter supports the Hugging Face cache, where each file of a snapshot links into one `blobs` directory.
    """
    if location.is_absolute() or ".." in location.parts:
        return None
    directory = Path(os.path.realpath(model_path.parent))
    path = Path(os.path.realpath(directory / location))
    return path if path.is_relative_to(directory) or path.parent == model_path.resolve().parent else None

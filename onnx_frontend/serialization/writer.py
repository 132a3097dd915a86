"""Write a module's graph and its current weights as an ONNX file."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from torch import Tensor

from minigrad.onnx_frontend.serialization.initializers import (
    collect_stored_values,
    get_stored_tensor,
    set_stored_tensor,
)
from minigrad.onnx_frontend.tensors import TORCH_DTYPES, to_numpy

MAX_INLINE_BYTES = 2**31 - 2**27
"""The maximum total size of tensors in the model file. Protobuf's limit of 2 GiB also includes the graph."""
_MIN_EXTERNAL_TENSOR_BYTES = 1024
_EXTERNAL_DATA_ALIGNMENT = 4096


@contextlib.contextmanager
def open_atomic_file(path: Path, permissions_from: Path | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block exits without an exception.

    It gets the permissions of `permissions_from`, which defaults to `path`, if that file exists.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)!r}: its directory does not exist")
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary_path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if (permissions_from or path).is_file():
            shutil.copymode(permissions_from or path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_model(template: ir.Model, weights: Mapping[str, Tensor], path: Path) -> None:
    """Write `template` to `path`, with `weights` cast to the dtypes of its placeholders. `template` is not modified."""
    model = ir.from_proto(ir.to_proto(template))
    stored_values = collect_stored_values(model)
    # Each save uses a new external data file, so the model at `path` stays valid until it is replaced.
    data_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    try:
        with open_atomic_file(path) as file:
            if sum(get_stored_tensor(value).nbytes for value in stored_values.values()) > MAX_INLINE_BYTES:
                with open_atomic_file(data_path, permissions_from=path) as data_file:
                    _write_external_data(stored_values, weights, data_file, data_path.name)
            else:
                for key in weights:
                    value = stored_values[key]
                    set_stored_tensor(value, ir.Tensor(_get_current_array(key, value, weights), name=value.name))
            file.write(ir.to_proto(model).SerializeToString())
    except BaseException:
        data_path.unlink(missing_ok=True)
        raise


def _get_current_array(key: str, value: ir.Value, weights: Mapping[str, Tensor]) -> np.ndarray:
    """Return `weights[key]` in the dtype of the placeholder `value`, or the data of `value` if it is a constant."""
    tensor = get_stored_tensor(value)
    if key not in weights:
        return tensor.numpy()
    if tuple(weights[key].shape) != tensor.shape.numpy():
        actual, expected = list(weights[key].shape), list(tensor.shape.numpy())
        raise ValueError(f"save_onnx: {key!r} has shape {actual}, but the graph was built for {expected}")
    return to_numpy(weights[key].detach().to("cpu", TORCH_DTYPES[tensor.dtype]).contiguous())


def _write_external_data(
    stored_values: Mapping[str, ir.Value], weights: Mapping[str, Tensor], file: BinaryIO, file_name: str
) -> None:
    """Write the large tensors to `file`, and make their values refer to it. Store the small ones inline."""
    for key, value in stored_values.items():
        tensor = ir.Tensor(_get_current_array(key, value, weights), name=value.name)
        if tensor.nbytes < _MIN_EXTERNAL_TENSOR_BYTES:
            set_stored_tensor(value, tensor)
            continue
        file.write(bytes(-file.tell() % _EXTERNAL_DATA_ALIGNMENT))
        offset = file.tell()
        file.write(tensor.numpy().reshape(-1).view(np.uint8).data)
        set_stored_tensor(
            value, ir.ExternalTensor(file_name, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=key)
        )

"""`load_onnx`, which runs the stages of the import in order."""

import torch

from minigrad.core.garbage_collector import pause_garbage_collector
from minigrad.core.lazy import LazyModule
from minigrad.core.router import HAS_TRITON
from minigrad.onnx_frontend.lowering.binding import bind_model
from minigrad.onnx_frontend.lowering.trainable_weights import Trainable, extract_weights
from minigrad.onnx_frontend.module import OnnxModule
from minigrad.onnx_frontend.passes import normalize_model
from minigrad.onnx_frontend.program import Program
from minigrad.onnx_frontend.serialization.reader import ModelSource, read_model

_launch = LazyModule("minigrad.kernels.runtime.launch")


def load_onnx(
    path_or_proto: ModelSource,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    trainable: Trainable = None,
) -> OnnxModule:
    """Import an ONNX model as a `torch.nn.Module`, in eval mode.

    Args:
        path_or_proto: A path, or an `onnx.ModelProto`, which is not modified. A model with external data needs a path.
        device: The device that holds the weights and runs the model.
        dtype: The dtype of every floating-point tensor in the model. None keeps the file's dtypes.
        trainable: Which weights require gradients. None or True: all. False: none. A function: those for whose name
            it returns True. A collection of names: exactly those, which may be any floating-point tensors stored in
            the file.

    Returns:
        An `OnnxModule`, whose `state_dict` keys are the ONNX names of the weights.

    Raises:
        FileNotFoundError: The file or one of its external data files is missing.
        OnnxImportError: The file is malformed or exceeds a limit in `limits.py`.
        UnsupportedOnnxError: The model uses ops, attributes or dtypes that have no lowering. The message lists them
            all. This is a subclass of `OnnxImportError`.
        TypeError: `path_or_proto` has another type, or `dtype` is not a floating-point dtype.
        ValueError: `trainable` names something other than a floating-point tensor stored in the file.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"load_onnx: dtype must be a floating-point torch.dtype, got {dtype!r}")
    if HAS_TRITON and torch.device(device).type == "cuda":
        _launch.initialize_triton()
    # Loading creates dozens of long-lived objects per node. Collections would take a third of its time.
    with pause_garbage_collector():
        model = read_model(path_or_proto)
        normalize_model(model)
        calls = bind_model(model)
        state = extract_weights(model, calls, trainable)
        module = OnnxModule(Program(model, list(state), calls), state)
    return module.to(device=device, dtype=dtype).eval()

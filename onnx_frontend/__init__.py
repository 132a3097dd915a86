"""Import ONNX models as trainable `torch.nn.Module`s.

`load_onnx` parses the file into onnx-ir (`serialization`), normalizes the graph (`passes`), binds each node to its
function in `ops`, extracts the weights, assigns each node to the host or the device and generates Python code
(`lowering`). Eager calls of the resulting `OnnxModule` run an optimized graph (`rewrites`, `fused`, `runtime`).
"""

from minigrad.onnx_frontend import backend, ops, registry  # noqa: F401 (`ops` registers the lowerings)
from minigrad.onnx_frontend.errors import OnnxImportError, UnsupportedOnnxError
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.loading import load_onnx
from minigrad.onnx_frontend.module import OnnxModule
from minigrad.onnx_frontend.registry import Floats, Frozen, Ints, Number, Shaped, Weight, op

# User code can call `op` only after this module has run, so every lowering registered so far is from `ops`.
registry.mark_lowerings_as_builtin()

__all__ = [
    "Context",
    "Floats",
    "Frozen",
    "Ints",
    "Number",
    "OnnxImportError",
    "OnnxModule",
    "Shaped",
    "UnsupportedOnnxError",
    "Weight",
    "backend",
    "load_onnx",
    "op",
]

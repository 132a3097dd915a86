"""Fast, repeatable indexing and elementwise ops for PyTorch, and ONNX models that train."""

import importlib
from typing import TYPE_CHECKING, Any

from minigrad import nn, reference
from minigrad.acceleration.api import accelerate
from minigrad.capturing.api import CaptureError, capture
from minigrad.core.router import checked
from minigrad.elementwise import abs, clamp, maximum, minimum, relu, select_argmax, sign, where
from minigrad.embeddings import embedding
from minigrad.fusion.api import fuse
from minigrad.fusion.errors import FusionError
from minigrad.fusion.items import sapply
from minigrad.indexing import (
    gather,
    gather_nd,
    gather_rows,
    index_add,
    index_select,
    scatter_add,
    scatter_nd,
    scatter_rows,
)
from minigrad.messages import gather_reduce
from minigrad.plans import IndexPlan
from minigrad.replay.buffer import ReplayBuffer
from minigrad.slicing import slice_rows, split_rows
from minigrad.testing import gradcheck

if TYPE_CHECKING:
    from minigrad.onnx_frontend import load_onnx

__all__ = [
    "CaptureError",
    "FusionError",
    "IndexPlan",
    "ReplayBuffer",
    "abs",
    "accelerate",
    "capture",
    "checked",
    "clamp",
    "embedding",
    "fuse",
    "gather",
    "gather_nd",
    "gather_reduce",
    "gather_rows",
    "gradcheck",
    "index_add",
    "index_select",
    "load_onnx",
    "maximum",
    "minimum",
    "nn",
    "reference",
    "relu",
    "sapply",
    "scatter_add",
    "scatter_nd",
    "scatter_rows",
    "select_argmax",
    "sign",
    "slice_rows",
    "split_rows",
    "where",
]


def __getattr__(name: str) -> Any:
    """Import the ONNX frontend on first use, so that `import minigrad` does not load onnx."""
    if name not in ("load_onnx", "onnx_frontend"):
        raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
    frontend = importlib.import_module("minigrad.onnx_frontend")
    return frontend.load_onnx if name == "load_onnx" else frontend

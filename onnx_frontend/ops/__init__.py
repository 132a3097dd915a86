"""Lowerings: the PyTorch implementations of the ONNX ops. Importing a module registers its ops.

A lowering's positional parameters are the op's inputs, and its keyword-only parameters are the ONNX attributes. Its
annotations determine how each input is passed; see `onnx_frontend/registry.py`. A positional parameter that is an
attribute in an older opset, such as Clip's `min`, must have that attribute's name.

`arithmetic`, `axes` and `windows` hold shared helpers and register no ops.
"""

from minigrad.onnx_frontend.ops import (
    activations,
    attention,
    control_flow,
    convolution,
    creation,
    detection,
    elementwise,
    gguf,
    grids,
    host_ops,
    indexing,
    linear,
    losses,
    microsoft,
    microsoft_attention,
    microsoft_quantized,
    ngrams,
    normalization,
    pooling,
    quantized,
    random,
    rearranging,
    recurrent,
    reduction,
    resize,
    selection,
    sequences,
    shape,
    signal,
)

__all__ = [
    "activations",
    "attention",
    "control_flow",
    "convolution",
    "creation",
    "detection",
    "elementwise",
    "gguf",
    "grids",
    "host_ops",
    "indexing",
    "linear",
    "losses",
    "microsoft",
    "microsoft_attention",
    "microsoft_quantized",
    "ngrams",
    "normalization",
    "pooling",
    "quantized",
    "random",
    "rearranging",
    "recurrent",
    "reduction",
    "resize",
    "selection",
    "sequences",
    "shape",
    "signal",
]

"""Normalization passes, one per file. None of them merges, folds or renames a weight."""

import onnx_ir as ir

from minigrad.onnx_frontend.passes.check_structure import check_structure
from minigrad.onnx_frontend.passes.inline_functions import inline_functions
from minigrad.onnx_frontend.passes.sort_nodes import sort_nodes
from minigrad.onnx_frontend.passes.stabilize_log_softmax import stabilize_log_softmax

__all__ = ["normalize_model"]


def normalize_model(model: ir.Model) -> None:
    """Inline functions, validate the graph, sort it topologically and stabilize log-softmax, all in place."""
    for run_pass in (inline_functions, check_structure, sort_nodes, stabilize_log_softmax):
        run_pass(model)

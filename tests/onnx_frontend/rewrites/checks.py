"""Comparison of the optimized program with its reference: the original graph, in float64 on the CPU."""

from collections import Counter

import numpy as np
import torch

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.onnx_frontend.rewrites.mutable_graph import get_node_label

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # relative to max(abs(expected))


def count_calls(module):
    """Count, by label, the nodes that run on a call with a known signature."""
    program = module._program.optimized
    lines = range(len(program.code.source.partition("def main")[0].splitlines()) + 1)
    nodes = [program.code.nodes_by_line[line] for line in lines if line in program.code.nodes_by_line]
    return Counter(map(get_node_label, nodes))


def to_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_close_to_reference(actual, expected, dtype, min_scale=0):
    assert actual.shape == expected.shape
    if not expected.is_floating_point():
        return torch.testing.assert_close(actual.cpu(), expected)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    atol = TOLERANCES[dtype] * max(scale, min_scale)
    return torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=atol, equal_nan=True)


def _compute_gradients(module, inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = [y for y in to_tuple(module(*leaves)) if y.requires_grad]
    grad_outputs = [torch.arange(y.numel()).cos().mul(8).round().view(y.shape).to(y) for y in outputs]
    sources = [x for x in (*leaves, *module.parameters()) if x.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, sources, grad_outputs, materialize_grads=True)]


def check_model(proto, device, *arrays, dtype=torch.float32, check_gradients=True):
    """Compare the outputs of a first and a repeated call, and the gradients, with the reference. Return the module."""
    module = mg.load_onnx(proto, device, dtype)
    reference = mg.load_onnx(proto, dtype=torch.float64)
    reference.load_state_dict(module.state_dict())
    tensors = [torch.as_tensor(np.array(x)) for x in arrays]
    inputs = [x.to(device, dtype if x.is_floating_point() else None) for x in tensors]
    reference_inputs = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.no_grad():
            first_outputs, repeated_outputs = to_tuple(module(*inputs)), to_tuple(module(*inputs))
        with force_reference():
            expected_outputs = to_tuple(reference(*reference_inputs))
            expected_gradients = _compute_gradients(reference, reference_inputs) if check_gradients else []
        for actual, repeated, expected in zip(first_outputs, repeated_outputs, expected_outputs, strict=True):
            assert actual.dtype == (dtype if actual.is_floating_point() else expected.dtype)
            torch.testing.assert_close(actual, repeated, rtol=0, atol=0, equal_nan=True)
            assert_close_to_reference(actual, expected.detach(), dtype)
        actual_gradients = _compute_gradients(module, inputs) if check_gradients else []
        # min_scale: terms of magnitude up to 8 may cancel to 0.
        for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
            assert_close_to_reference(actual.detach(), expected.detach(), dtype, min_scale=1)
    return module

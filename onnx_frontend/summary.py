"""The text of `OnnxModule.summary`."""

from collections import Counter

import onnx_ir as ir
from torch import Tensor, nn

from minigrad.onnx_frontend.errors import escape_unprintable, format_op_name
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.inputs import format_shape, get_declared_shape
from minigrad.onnx_frontend.program import Program
from minigrad.onnx_frontend.rewrites.mutable_graph import get_node_label
from minigrad.onnx_frontend.serialization.initializers import get_required_inputs
from minigrad.onnx_frontend.tensors import TORCH_DTYPES, format_dtype

_MAX_LISTED_WEIGHTS = 5
_FUSED_PATTERN_LABELS = ("Attention", "Gelu", "LayerNorm", "RMSNorm")


def format_summary(program: Program, weights: dict[str, Tensor], ctx: Context) -> str:
    model = program.model
    opsets = ", ".join(
        f"{escape_unprintable(domain)} {version}".strip() for domain, version in model.opset_imports.items()
    )
    inputs = get_required_inputs(model.graph)
    sections = {
        "Inputs": [_format_value(value, ctx) for value in inputs],
        "Outputs": [_format_value(value, ctx) for value in model.graph.outputs],
        "Weights": _format_weights(weights),
        "Ops": _format_op_counts(program),
        "Fused in eager calls": _format_fusion_counts(program),
    }
    lines = [f"ONNX model {model.graph.name or ''!r}, opset {opsets}, on {ctx.device}"]
    for title, body in sections.items():
        lines += [title, *(f"  {line}" for line in body or ["none"])]
    return "\n".join(lines)


def _format_value(value: ir.Value, ctx: Context) -> str:
    dtype = "any type" if value.dtype is None else format_dtype(ctx.dtype(TORCH_DTYPES[value.dtype]))
    return f"{escape_unprintable(value.name)}: {dtype} {format_shape(get_declared_shape(value))}"


def _format_weights(weights: dict[str, Tensor]) -> list[str]:
    groups: dict[str, list[Tensor]] = {}
    for tensor in weights.values():
        kind = "trainable" if tensor.requires_grad else "frozen" if isinstance(tensor, nn.Parameter) else "buffers"
        groups.setdefault(kind, []).append(tensor)
    lines = [
        f"{kind}: {sum(x.numel() for x in group):,} values in {len(group):,} tensor{'s' * (len(group) != 1)}, "
        f"{sum(x.nbytes for x in group) / 1e6:.1f} MB"
        for kind, group in groups.items()
    ]
    largest = sorted(weights.items(), key=lambda item: -item[1].numel())[:_MAX_LISTED_WEIGHTS]
    lines += [f"{escape_unprintable(name)}: {format_dtype(x.dtype)} {format_shape(x.shape)}" for name, x in largest]
    if len(weights) > len(largest):
        lines.append(f"and {len(weights) - len(largest):,} more, none larger")
    return lines


def _format_op_counts(program: Program) -> list[str]:
    placement = program.placement
    counts = {backend: Counter[str]() for backend in ("minigrad kernels", "PyTorch", "host")}
    for node, call in placement.calls.items():
        if node in placement.device_nodes:
            counts[call.lowering.backend_name][format_op_name(node)] += 1
        elif node in placement.host_nodes:
            counts["host"][format_op_name(node)] += 1
    return [
        f"{backend}: {', '.join(f'{name} x{count}' for name, count in counter.most_common())}"
        for backend, counter in counts.items()
        if counter
    ]


def _format_fusion_counts(program: Program) -> list[str]:
    # The nodes that rewrites create belong to no `ir.Graph`.
    labels = (get_node_label(node) for node in program.optimized.placement.calls if node.graph is None)
    counts = Counter(label for label in labels if "+" in label or label in _FUSED_PATTERN_LABELS)
    return [f"{label} x{count}" for label, count in counts.most_common()]

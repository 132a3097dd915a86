"""The private or undocumented PyTorch and onnx names that the ONNX frontend uses."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import onnx
from torch import Tensor, nn


class ConversionHookModule(nn.Module):
    """A module that is notified of `.to()`, `.cuda()`, `.half()` and similar calls, on itself or on a parent module."""

    def _on_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Called before `convert` is applied to each parameter and buffer."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._on_conversion(fn)
        return super()._apply(fn, recurse)


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """Raise `onnx.checker.ValidationError` if `node` violates its schema in version `opset` of the default domain."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(node, context)


def has_function_body(op_schema: Any) -> bool:
    """Return whether the `onnx.defs.OpSchema` defines its op in terms of other ops."""
    return op_schema.has_function or op_schema.has_context_dependent_function


def build_function_body(
    op_schema: Any, node: onnx.NodeProto, input_types: Sequence[onnx.TypeProto], opset: int
) -> onnx.FunctionProto:
    """Return the `onnx.defs.OpSchema`'s function body, which has no nodes if it is undefined for these arguments."""
    if op_schema.has_function:
        body = op_schema.get_function_with_opset_version(_select_version(op_schema.function_opset_versions, opset))
    else:
        body = op_schema.get_context_dependent_function_with_opset_version(
            _select_version(op_schema.context_dependent_function_opset_versions, opset),
            node.SerializeToString(),
            [input_type.SerializeToString() for input_type in input_types],
        )
    return onnx.FunctionProto.FromString(body)


def _select_version(versions: list[int], opset: int) -> int:
    """Return the newest of `versions` at or below `opset`, or else the oldest."""
    return max((version for version in versions if version <= opset), default=min(versions))

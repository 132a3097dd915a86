"""The frontend's exceptions, and the formatting of a model's names in messages."""

import onnx_ir as ir


class OnnxImportError(ValueError):
    """The file is not a well-formed ONNX model."""


class UnsupportedOnnxError(OnnxImportError):
    """The model needs ops, attributes or types that have no lowering. The message lists them all."""


class RewriteNotApplicable(Exception):
    """A rewrite is invalid for this call's operands. `OnnxModule` catches this and runs the unoptimized graph."""


def escape_unprintable(text: object) -> str:
    """Escape line breaks and terminal control codes, which any name in a model may contain."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def format_op_name(node: ir.Node) -> str:
    """Return the node's op type, prefixed with its domain unless that is the default domain."""
    return escape_unprintable(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)


def describe_node(node: ir.Node) -> str:
    """Identify a node in a message by its name or, if it has none, by its first output."""
    if node.name or not node.outputs:
        return f"{format_op_name(node)} node {node.name!r}"
    return f"{format_op_name(node)} node that computes {node.outputs[0].name!r}"

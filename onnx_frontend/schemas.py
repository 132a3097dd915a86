"""The installed onnx's schemas for the ops of the default domain."""

import functools
from typing import NamedTuple

import onnx
import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError, describe_node

NEWEST_OPSET = 29
"""An op that ONNX redefines after this opset is unsupported until its lowering has been checked against the change."""


class Schema(NamedTuple):
    """The fields of an `OpSchema` that every node needs, cached because each access to the original copies them."""

    op_schema: onnx.defs.OpSchema
    since: int
    attribute_types: dict[str, str]
    max_input_count: int
    input_types: tuple[str, ...]
    """The type variable, such as "T", or the concrete type of each formal input."""
    output_types: tuple[str, ...]

    def check_node(self, node: ir.Node) -> None:
        """Raise `OnnxImportError` if `node` has more inputs or other attributes than this schema defines.

        One lowering may serve several opsets, so its signature alone would accept a mixture of them.
        """
        if len(node.inputs) > self.max_input_count:
            raise OnnxImportError(
                f"{describe_node(node)} has {len(node.inputs)} inputs; its opset allows {self.max_input_count}"
            )
        for name, attribute in node.attributes.items():
            if self.attribute_types.get(name) != attribute.type.name:
                raise OnnxImportError(
                    f"{describe_node(node)}: its opset defines no {attribute.type.name} attribute {name!r}"
                )


@functools.lru_cache(maxsize=4096)
def find_schema(op_type: str, opset: int) -> Schema | None:
    """Return the schema that applies in `opset`, or None if the op is not defined there."""
    if not 0 < opset < 2**31 or not onnx.defs.has(op_type, opset, ""):
        return None
    schema = onnx.defs.get_schema(op_type, opset, "")
    return Schema(
        schema,
        schema.since_version,
        {name: attribute.type.name for name, attribute in schema.attributes.items()},  # type: ignore[attr-defined]
        schema.max_input,
        tuple(formal.type_str for formal in schema.inputs),
        tuple(formal.type_str for formal in schema.outputs),
    )

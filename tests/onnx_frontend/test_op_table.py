from pathlib import Path

import onnx
import pytest

from minigrad.onnx_frontend.op_table import format_op_table
from minigrad.onnx_frontend.schemas import NEWEST_OPSET


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="this onnx lacks the table's newest ops")
def test_documented_op_table_is_up_to_date():
    documented = (Path(__file__).parents[2] / "docs" / "onnx-ops.md").read_text()
    assert documented == format_op_table(), "run: python -m minigrad.onnx_frontend.op_table > docs/onnx-ops.md"

import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision_convolutions():
    """Disable TF32, whose 10-bit mantissa is far less precise than the reference implementations."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield

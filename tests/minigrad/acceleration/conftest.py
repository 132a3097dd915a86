import pytest

from minigrad.acceleration import gathers


@pytest.fixture
def device(kernel_device):
    return kernel_device


@pytest.fixture
def no_size_thresholds(monkeypatch):
    """Override gathers of any size, including those for which PyTorch is faster."""
    for threshold in ("MIN_ALIGNED_ROW_COUNT", "MIN_UNALIGNED_ELEMENT_COUNT", "MIN_UNALIGNED_ROW_BYTES"):
        monkeypatch.setattr(gathers, threshold, 0)

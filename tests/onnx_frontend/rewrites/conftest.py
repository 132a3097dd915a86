from collections import Counter

import pytest

from minigrad.kernels.runtime import launch


@pytest.fixture
def launches(monkeypatch):
    """A Counter of kernel launches, by kernel name."""
    counts, original_call = Counter(), launch.Launch.__call__

    def count_and_launch(self, *values):
        counts[self.kernel.__name__] += 1
        original_call(self, *values)

    monkeypatch.setattr(launch.Launch, "__call__", count_and_launch)
    return counts

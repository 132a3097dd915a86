import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import minigrad as mg

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED

# On a GPU most examples compile a new kernel variant; in the interpreter each takes up to a second.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10 if ON_GPU or INTERPRETED else 25,
    phases=[Phase.explicit, Phase.generate] if ON_GPU or INTERPRETED else list(Phase),  # shrinking would take minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one; else the CPU, which runs the reference or, with TRITON_INTERPRET=1, the kernels."""
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def _manual_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["routed", "reference"] if ON_GPU else ["routed"])
def ops(request):
    """The ops under test. On a GPU the reference must keep the same guarantees as the kernels."""
    return mg if request.param == "routed" else mg.reference


@pytest.fixture
def kernel_device(device):
    if device.type != "cuda" and not INTERPRETED:
        pytest.skip("needs a GPU or the interpreter")
    return device

"""Random ops, tested by their distributions."""

import numpy as np
import pytest
import torch

import minigrad as mg
from tests.onnx_frontend.graphs import parse_model, run_model, to_f32

SAMPLE_COUNT = 20_000


def compute_ks_statistic(samples, cdf):
    """Return the Kolmogorov-Smirnov statistic times sqrt(n). A correct sample exceeds 2.3 with probability 5e-5."""
    return (
        np.abs(cdf(np.sort(samples).astype(np.float64)) - np.arange(SAMPLE_COUNT) / SAMPLE_COUNT).max()
        * SAMPLE_COUNT**0.5
    )


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("op_type", "attributes", "cdf"),
    [
        ("RandomUniform", "low = -1.0, high = 3.0", lambda x: (x + 1) / 4),
        ("RandomNormal", "mean = 2.0, scale = 3.0", lambda x: torch.special.ndtr(torch.tensor(x - 2) / 3).numpy()),
    ],
)
def test_continuous_distributions(op_type, attributes, cdf, like, device):
    call = (
        f"{op_type}Like<{attributes}, dtype = 1>(x)" if like else f"{op_type}<{attributes}, shape = [{SAMPLE_COUNT}]>()"
    )
    samples = run_model(parse_model(f"(int64[N] x) => (y) {{ y = {call} }}", 7), device, x=np.zeros(SAMPLE_COUNT))
    assert (samples.shape, samples.dtype) == ((SAMPLE_COUNT,), np.float32)
    assert compute_ks_statistic(samples, cdf) < 2.3


def test_multinomial(device):
    probabilities = to_f32([[0.1, 0.2, 0.7], [0.5, 0.25, 0.25]])
    proto = parse_model(f"(float[2, 3] x) => (y) {{ y = Multinomial<sample_size = {SAMPLE_COUNT}>(x) }}", 7)
    samples = run_model(proto, device, x=np.log(probabilities) + 50)
    assert samples.dtype == np.int32
    np.testing.assert_allclose(
        [np.bincount(row) / SAMPLE_COUNT for row in samples], probabilities, atol=5 * 0.5 / SAMPLE_COUNT**0.5
    )


def test_samples_use_the_default_generator_or_the_seed_attribute(device):
    proto = parse_model("""() => (unseeded, a, b) {
        unseeded = RandomNormal<shape = [4]>()
        a = RandomNormal<shape = [4], seed = 0.25>()
        b = RandomNormal<shape = [4], seed = 0.5>()
    }""")
    module = mg.load_onnx(proto, device)
    torch.manual_seed(1)
    first, second = module(), module()
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False, True, True]
    assert not torch.equal(first[1], first[2])
    torch.manual_seed(1)
    assert torch.equal(module()[0], first[0])

"""Uniform and prioritized sampling, and priority updates."""

import numpy as np
import pytest
import torch

import minigrad as mg
from minigrad.kernels.replay import write
from tests.minigrad.replay.list_buffer import ID_FIELDS, assert_identical

pytestmark = pytest.mark.kernels


def create_id_buffer(device, item_count, capacity, **options):
    buffer = mg.ReplayBuffer(capacity, ID_FIELDS, device, **options)
    buffer.add(id=torch.arange(item_count, device=device))
    return buffer


def assert_samples_match_priorities(buffer, priorities, alpha=0.6, eps=1e-6, sample_count=48):
    """Compare the sampled slots with a binary search of the cumulative masses, given the same random bits."""
    generator = torch.Generator(buffer.device).manual_seed(5)
    _, index, weight = buffer.sample_with_weights(sample_count, generator=generator)
    bits = torch.empty(sample_count, dtype=torch.int64, device=buffer.device).random_(
        generator=generator.manual_seed(5)
    )
    mass = (priorities.cpu().double().numpy() + eps) ** alpha
    expected = np.searchsorted(mass.cumsum(), bits.cpu().numpy() / 2**63 * mass.sum(), side="right")
    assert index.tolist() == expected.tolist()
    np.testing.assert_allclose(weight.cpu(), (mass[mass > 0].min() / mass[expected]) ** buffer.beta, rtol=1e-6)


@pytest.mark.parametrize("prioritized", [False, True])
def test_sample_frequencies_match_the_probabilities(device, prioritized):
    buffer = create_id_buffer(device, 5, 40, **({"prioritized": True, "alpha": 0.5, "eps": 0} if prioritized else {}))
    probabilities, sample_count = torch.full((5,), 0.2), 100_000 if device.type == "cuda" else 640
    if prioritized:
        buffer.update_priorities(slice(None), [1, 0, 4, 9, 16])
        probabilities = torch.tensor([0.1, 0, 0.2, 0.3, 0.4])
    counts = buffer.sample(sample_count)["id"].bincount().cpu()
    assert (
        (counts - sample_count * probabilities).abs() <= 4 * (sample_count * probabilities * (1 - probabilities)).sqrt()
    ).all()


@pytest.mark.parametrize("prioritized", [False, True])
def test_seeds_and_generators(device, prioritized):
    buffer, generator = create_id_buffer(device, 50, 64, prioritized=prioritized), torch.Generator(device)

    def sample_twice(**options):
        return [buffer.sample(16, **options)["id"].tolist() for _ in range(2)]

    torch.manual_seed(2**64 - 3)
    first, next_random = sample_twice(), torch.rand(1, device=device)
    assert first[0] != first[1]
    torch.manual_seed(2**64 - 3)
    assert sample_twice(generator=generator.manual_seed(2**64 - 3)) == first
    assert sample_twice(generator=generator) != first
    assert (sample_twice(), torch.rand(1, device=device)) == (first, next_random)


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_captured_sample_sees_later_items(device, prioritized):
    buffer = create_id_buffer(device, 1, 64, prioritized=prioritized)
    sample_ids = mg.capture(lambda: buffer.sample(32)["id"])
    assert all(sample_ids().tolist() == [0] * 32 for _ in range(3))
    buffer.add(id=1)
    torch.manual_seed(1)
    first, second = sample_ids(), sample_ids()
    assert set(first.tolist()) == {0, 1}
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert_identical([sample_ids(), buffer.sample(32)["id"]], [first, second])


def test_invalid_calls(device):
    buffer = mg.ReplayBuffer(4, ID_FIELDS, device)
    with pytest.raises(IndexError, match="the buffer is empty"):
        buffer.sample(1)
    buffer.add(id=7)
    assert buffer.sample(0)["id"].shape == (0,)
    for error, call in [
        (ValueError, lambda: buffer.sample(-1)),
        (TypeError, lambda: buffer.sample(2.0)),
        (TypeError, lambda: buffer.sample(2, generator=0)),
        (RuntimeError, lambda: buffer.update_priorities([0], [1.0])),
        (AttributeError, lambda: setattr(buffer, "beta", 1)),
    ]:
        with pytest.raises(error, match="ReplayBuffer"):
            call()
    buffer = create_id_buffer(device, 2, 4, prioritized=True, eps=0)
    buffer.update_priorities([0, 1], 0)
    with mg.checked(), pytest.raises(IndexError, match="every priority are 0"):
        buffer.sample(1)


@pytest.mark.parametrize("index_count", [40, 1100])
def test_updates_with_duplicates_reach_the_root(device, index_count):
    buffer, priorities = create_id_buffer(device, 4200, 4400, prioritized=True), np.ones(4200, np.float32)
    index, values = torch.randint(4200, (index_count,)), torch.rand(index_count, dtype=torch.float64) * 1e5
    index[::3] = index[1]
    buffer.update_priorities(index.to(device).view(2, -1), values.to(device).view(2, -1))
    for slot, value in zip(index.tolist(), values.tolist(), strict=True):
        priorities[slot] = value
    assert_identical(buffer.state_dict()["priorities"], torch.from_numpy(priorities))
    for beta in (0, torch.tensor(0.75, device=device)):
        buffer.beta = beta
        assert buffer.beta == beta
        assert_samples_match_priorities(buffer, torch.from_numpy(priorities))


@pytest.mark.parametrize(
    ("capacity", "first_count", "second_count"), [(273, 271, 19), (273, 255, 270), (4500, 4090, 1400)]
)
def test_new_items_get_the_maximum_priority_across_the_wraparound(
    device, monkeypatch, capacity, first_count, second_count
):
    monkeypatch.setattr(write, "MAX_INCREMENTAL_ROW_COUNT", 2000)
    buffer, priorities = create_id_buffer(device, first_count, capacity, prioritized=True), torch.ones(capacity)
    buffer.update_priorities([100], [50.0])
    buffer.update_priorities([100], [0.25])
    buffer.add(id=torch.arange(second_count))
    priorities[100] = 0.25
    priorities[torch.arange(first_count, first_count + second_count) % capacity] = 50
    assert_samples_match_priorities(buffer, priorities)


@pytest.mark.parametrize(("alpha", "eps"), [(0, 0), (1, 0), (4, 1e-30)])
def test_replaced_large_priorities_leave_no_rounding_error(device, alpha, eps):
    buffer = create_id_buffer(device, 20, 300, prioritized=True, alpha=alpha, eps=eps)
    priorities = torch.rand(20) * 1e-20
    priorities[::4] = 0
    for values in (torch.tensor(3e38), priorities):
        buffer.update_priorities(torch.arange(20, device=device), values.to(device))
    assert_samples_match_priorities(buffer, priorities, alpha, eps)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_invalid_update_changes_nothing(device, on_device):
    buffer = create_id_buffer(device, 3, 8, prioritized=True)
    convert = (lambda x: torch.from_numpy(np.array(x)).to(device)) if on_device else list
    before = buffer.state_dict()
    with mg.checked() if on_device else torch.no_grad():
        for invalid_priority in (-1.0, float("nan"), float("inf"), 1e39):
            with pytest.raises(ValueError, match="finite in float32 and not negative"):
                buffer.update_priorities(convert([0, 1]), convert([5.0, invalid_priority]))
        with pytest.raises(IndexError, match="update_priorities: index 3 is out of bounds"):
            buffer.update_priorities(convert([0, 3]), convert([5.0, 5.0]))
        with pytest.raises(ValueError, match=r"shape \[2\], got \[2, 1\]"):
            buffer.update_priorities(convert([0, 1]), convert([[5.0], [5.0]]))
    assert_identical(buffer.state_dict(), before)
    assert_samples_match_priorities(buffer, torch.ones(3))

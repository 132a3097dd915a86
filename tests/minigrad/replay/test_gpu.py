"""GPU-only tests of `ReplayBuffer`: launch counts, CUDA graphs, and races between programs."""

import numpy as np
import pytest
import torch

import minigrad as mg
from minigrad.bench.dqn import capture_cuda_graph
from minigrad.bench.replay import profile_kernels
from tests.minigrad.replay.list_buffer import ID_FIELDS, MIXED_FIELDS, assert_identical, create_random_batch
from tests.minigrad.replay.test_sampling import assert_samples_match_priorities, create_id_buffer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("prioritized", [False, True])
def test_each_call_is_one_launch_and_never_synchronizes(device, prioritized):
    buffer = mg.ReplayBuffer(1000, MIXED_FIELDS, device, prioritized=prioritized)
    batch = create_random_batch(buffer, 256)
    index = torch.arange(256, device=device)
    values = torch.rand(256, device=device)
    calls = [lambda: buffer.add(**batch), lambda: buffer[index], lambda: buffer.sample_with_weights(256)]
    calls += [lambda: buffer.update_priorities(index, values)] * prioritized
    host_batch = {name: x.cpu() for name, x in batch.items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls:
            call()
        buffer[index] = batch
        buffer.add(**host_batch)
        buffer[[1, 2]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(profile_kernels(call)) for call in calls] == [1] * len(calls)


@pytest.mark.parametrize("capture", [capture_cuda_graph, mg.capture])
def test_replays_add_sample_and_update_as_eager_calls_do(device, capture):
    def run_steps(wrap):
        buffer, ids = mg.ReplayBuffer(300, ID_FIELDS, device, prioritized=True), torch.arange(70, device=device)

        def step():
            buffer.add(id=ids.add_(70))
            fields, index, weight = buffer.sample_with_weights(100)
            buffer.update_priorities(index, fields["id"] % 7 + weight)
            buffer[index[:3]] = {"id": -index[:3]}
            return weight

        torch.manual_seed(3)
        replay, weights = wrap(step), []
        if wrap is not capture_cuda_graph:
            replay()
        for i in range(12):
            buffer.beta = i / 12
            weights.append(replay().clone())
        return weights, buffer.state_dict()

    assert_identical(run_steps(capture), run_steps(lambda step: step))


def test_a_captured_sample_follows_its_generator_and_a_loaded_state(device):
    buffer, generator = create_id_buffer(device, 50, 64), torch.Generator(device)
    sample_ids = mg.capture(lambda: buffer.sample(32, generator=generator)["id"])
    assert len({tuple(sample_ids().tolist()) for _ in range(4)}) == 4
    buffer.load_state_dict(create_id_buffer("cpu", 3, 64).state_dict())
    generator.manual_seed(1)
    assert_identical(sample_ids(), buffer.sample(32, generator=generator.manual_seed(1))["id"])


def test_host_values_do_not_become_graph_constants(device):
    buffer, array = create_id_buffer(device, 5, 8, prioritized=True), np.zeros(1, np.int64)
    for step, message in [
        (lambda: buffer.add(id=array), "is on the host"),
        (lambda: buffer[array], "is on the host"),
        (lambda: buffer.sample(len(buffer)), r"len\(buffer\).* would become a constant"),
        (lambda: setattr(buffer, "beta", 0.5), "beta: the value would become a constant"),
    ]:
        captured = mg.capture(step)
        with pytest.raises(RuntimeError, match=message):
            [captured() for _ in range(3)]


def test_a_checked_replay_reports_the_invalid_index(device):
    buffer = create_id_buffer(device, 5, 8, prioritized=True)
    update = mg.capture(lambda index: buffer.update_priorities(index, index * 1.0))
    with mg.checked():
        for slot in range(4):
            update(torch.tensor([slot], device=device))
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            update(torch.tensor([5], device=device))
    assert buffer.state_dict()["priorities"].tolist() == [0, 1, 2, 3, 1]


def test_many_programs_agree_with_the_cpu(device):
    gpu_buffer, cpu_buffer = (
        mg.ReplayBuffer(300_001, ID_FIELDS, buffer_device, prioritized=True) for buffer_device in (device, "cpu")
    )
    for batch_size in [70_000, 16_000, 1, 1024, 1025, 400_000, 5000, 9999, 256] * 2:
        ids, values = torch.randint(2**62, (batch_size,)), torch.rand(batch_size) * batch_size
        size = min(len(cpu_buffer) + batch_size, cpu_buffer.capacity)
        index = (torch.rand(batch_size) ** 4 * 60_000).long() * 5 % size
        for buffer in (gpu_buffer, cpu_buffer):
            buffer.add(id=ids.to(buffer.device))
            buffer.update_priorities(index.to(buffer.device), values.to(buffer.device))
            buffer[index.to(buffer.device)] = {"id": -ids}
            buffer.add(id=ids[:15_000])
        assert_identical(gpu_buffer.state_dict(), state := cpu_buffer.state_dict())
        assert_samples_match_priorities(gpu_buffer, state["priorities"], sample_count=4096)

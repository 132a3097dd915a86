"""`ReplayBuffer` in the DQN example, in the benchmarks, and shared between threads."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import minigrad as mg
from minigrad.bench import dqn, replay
from tests.minigrad.replay.list_buffer import assert_identical

EXAMPLE = Path(__file__).parents[3] / "examples" / "dqn_cartpole.py"


def test_the_example_learns_to_balance(device):
    pytest.importorskip("gymnasium")
    scores = runpy.run_path(str(EXAMPLE))["train_agent"](2000, seed=1, device=device, target_score=150)
    assert scores[0] < 30 and scores[-1] >= 150


@pytest.mark.parametrize("implementation", dqn.LOSS_VARIANTS)
def test_each_dqn_loss_implementation_has_the_reference_gradients(device, implementation):
    learner, batch, results = dqn.Learner(device), dqn.draw_transitions(256, device), []
    for loss in (dqn.create_loss(implementation, mg.fuse, device), dqn.compute_reference_loss):
        value = loss(learner.online, learner.target, batch)
        results.append((value, torch.autograd.grad(value, list(learner.online.parameters()))))
    torch.testing.assert_close(*results)
    dqn.create_implementation(f"minigrad: {implementation}", batch)  # checks a replayed step against float64


def test_the_benchmark_cases_run_and_pass_their_checks(device):
    cases = [
        (case, [run() for run in runs.values()])
        for case, runs in replay.generate_cases("vectors", True, device, 2000, False)
    ]
    assert [case.partition(": ")[2] for case, _ in cases] == ["update 256", "sample 256", "add 1"]


def test_one_thread_adds_while_others_sample(device):
    buffer = mg.ReplayBuffer(300, {"x": (50,), "id": ()}, device, prioritized=True)
    id_batches = torch.arange(1.0, 2001, device=device).view(-1, 10)
    buffer.add(x=id_batches[0, :, None].expand(-1, 50), id=id_batches[0])

    def run_thread(thread_index):
        if thread_index:
            return [buffer.sample(64) for _ in id_batches]
        return [buffer.add(x=batch[:, None].expand(-1, 50), id=batch) for batch in id_batches[1:]]

    with ThreadPoolExecutor(4) as pool:
        _, *samples_by_thread = pool.map(run_thread, range(4))
    assert all(
        (batch["x"] == batch["id"][:, None]).all() and batch["id"].min() > 0
        for samples in samples_by_thread
        for batch in samples
    )
    assert_identical(buffer[:]["id"].sort().values, id_batches.flatten()[-300:])

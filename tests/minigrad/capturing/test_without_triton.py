"""The replay buffer, `accelerate` and `capture` without Triton. As `__main__`, this runs the `check_*` functions."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules["triton"] = None

import pytest
import torch
from torch.testing import assert_close

import minigrad as mg
from minigrad.core import router


def check_buffer(device):
    fields = {"x": (3,), "id": ((), torch.int64), "small": ((), torch.uint16), "done": ((), torch.bool)}

    def create_batch(start, count, source):
        ids = torch.arange(start, start + count, device=source)
        return {"x": ids[:, None].expand(-1, 3).double(), "id": ids, "small": ids.tolist(), "done": ids % 2 == 0}

    for prioritized in (False, True):
        buffer = mg.ReplayBuffer(8, fields, device, prioritized=prioritized)
        buffer.add(**create_batch(0, 3, "cpu"))
        buffer[[3, 0, 0]] = create_batch(10, 3, "cpu")
        buffer[torch.tensor([-3], device=device)] = create_batch(20, 1, device)
        assert buffer[:]["id"].tolist() == [12, 20, 2, 10]
        buffer.add(**create_batch(30, 5, device))
        assert buffer[:]["id"].tolist() == [34, 20, 2, 10, 30, 31, 32, 33] and len(buffer) == 8
        if prioritized:
            buffer.update_priorities([0, 1], [5.0, 0.5])
            buffer.update_priorities(torch.tensor([2, 2], device=device), torch.tensor([1.0, 1e12], device=device))
            assert buffer.state_dict()["priorities"].tolist()[:2] == [5.0, 0.5]
        batch, index, weight = buffer.sample_with_weights(64, generator=torch.Generator(device).manual_seed(0))
        assert index.unique().tolist() == ([2] if prioritized else list(range(8)))
        assert_close(batch["id"], buffer[index]["id"])
        assert_close(batch["x"], batch["id"][:, None].expand(-1, 3).float())
        assert_close(weight, torch.full((64,), (0.5e-12**0.6) ** 0.4 if prioritized else 1.0, device=device))
        with pytest.raises(IndexError):
            buffer[torch.tensor([8], device=device)]
        restored = mg.ReplayBuffer(8, fields, device, prioritized=prioritized)
        restored.load_state_dict(buffer.state_dict())
        assert_close(restored.state_dict(), buffer.state_dict(), rtol=0, atol=0)


def check_accelerate(device):
    weight = torch.zeros(3, 2, device=device, requires_grad=True)
    with mg.accelerate() as run:
        weight[torch.tensor([1, 1, 2], device=device)].sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 2, 1]
    assert not run.taken and not run.left and "Triton is not installed" in run.report()


def check_capture(device, records=False):
    """`records` is True where the stand-in for CUDA graphs records on the CPU."""
    weight = torch.zeros(4, 2, device=device, requires_grad=True)
    buffer = mg.ReplayBuffer(1, {"x": ()}, device)

    @mg.capture
    def gather_step(index):
        return torch.autograd.grad(mg.gather_rows(weight, index).sum(), weight)[0]

    @mg.capture
    def buffer_step(x):
        buffer.add(x=x)
        return buffer.sample(2)["x"]

    torch_step = mg.capture(lambda x: x * 2)
    for row in range(4):
        x = torch.tensor([float(row)], device=device)
        assert gather_step(torch.tensor([row, row], device=device))[:, 0].tolist() == [2 * (i == row) for i in range(4)]
        assert buffer_step(x).tolist() == [row, row] and torch_step(x).item() == 2 * row
    with pytest.raises(IndexError):
        gather_step(torch.tensor([0, 4], device=device))
    assert gather_step.capture_info().replays == buffer_step.capture_info().replays == 0
    assert torch_step.capture_info().replays == (3 if records or device.type == "cuda" else 0)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_a_process_without_triton(device_type):
    command = [sys.executable, "-m", "tests.minigrad.capturing.test_without_triton", device_type]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_only_steps_on_the_reference_path_run_eagerly(dev, monkeypatch):
    monkeypatch.setattr(router, "HAS_TRITON", False)
    check_capture(dev, records=True)


if __name__ == "__main__":
    assert not router.HAS_TRITON
    for check in (check_buffer, check_accelerate, check_capture):
        check(torch.device(sys.argv[1]))

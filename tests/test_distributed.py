"""minigrad's modules, `accelerate` and an imported model under DDP and FSDP2, in two processes over gloo.

This file is also the program that they run. The oracle is PyTorch alone, trained on both processes' batches at once.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.kernels.runtime.index_errors import INTERPRETED

pytestmark = pytest.mark.kernels
WORLD_SIZE, STEP_COUNT = 2, 2
CASES = ["ddp-checkpoint-autocast", "fsdp-checkpoint-autocast", *([] if INTERPRETED else ["ddp", "fsdp"])]
GRAPH = """<ir_version: 10, opset_import: ["": 18]> graph (int64[N] ids) => (float[N, 4] y) {
    rows = Gather(table, ids)
    mixed = MatMul(rows, matrix)
    y = Relu(mixed)
}"""


class Encoder(nn.Module):
    """`GRAPH` in PyTorch ops."""

    def __init__(self):
        super().__init__()
        self.table, self.matrix = nn.Parameter(torch.randn(7, 4)), nn.Parameter(torch.randn(4, 4))

    def forward(self, ids):
        return (self.table[ids] @ self.matrix).relu()

    def import_from_onnx(self):
        import onnx

        proto = onnx.parser.parse_model(GRAPH)
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(v.numpy(), k) for k, v in self.state_dict().items())
        return mg.load_onnx(proto)


class Model(nn.Module):
    def __init__(self, modules, case):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.bags, self.relu = modules.Embedding(7, 4), modules.EmbeddingBag(7, 4), modules.ReLU()
        self.bias = nn.Parameter(torch.randn(7, 4))
        self.encoder = Encoder().import_from_onnx() if modules is mg.nn else Encoder()
        self.uses_checkpoint, self.uses_autocast = "checkpoint" in case and modules is mg.nn, "autocast" in case

    def compute_features(self, ids):
        hidden = self.rows(ids[:, 0])
        hidden += self.bags(ids)
        return self.relu(hidden + self.bias[ids[:, 1]]) + self.encoder(ids[:, 2])

    def forward(self, ids):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.uses_autocast):
            output = (
                checkpoint(self.compute_features, ids, use_reentrant=False)
                if self.uses_checkpoint
                else self.compute_features(ids)
            )
        return F.mse_loss(output, torch.ones_like(output))


def train_model(model, ranks, device):
    batches = torch.randint(7, (STEP_COUNT, WORLD_SIZE, 5, 3), generator=torch.Generator().manual_seed(1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in batches:
        optimizer.zero_grad()
        for rank in ranks:
            (model(step[rank]) / len(ranks)).backward()
        optimizer.step()


def select_device(case, device):
    """gloo can reduce GPU tensors, but not shard them."""
    return device if case.startswith("ddp") else "cpu"


def run_worker(rank, output_directory, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{output_directory}/store", rank=rank, world_size=WORLD_SIZE)
    mesh, weights = init_device_mesh("cpu", (WORLD_SIZE,)), {}
    for case in CASES:
        model = Model(mg.nn, case).to(select_device(case, device))
        if case.startswith("fsdp"):
            for part in (model.rows, model.bags, model.encoder, model):
                fully_shard(part, mesh=mesh)
        with mg.accelerate():
            wrapped = model if case.startswith("fsdp") else nn.parallel.DistributedDataParallel(model)
            train_model(wrapped, [rank], select_device(case, device))
        weights[case] = {k: v.full_tensor() if case.startswith("fsdp") else v for k, v in model.state_dict().items()}
    torch.save(weights, f"{output_directory}/{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # tearing down a gloo group can hang


@pytest.fixture(scope="module")
def weights_by_rank(device, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.test_distributed", str(output_directory), str(device)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=110)
    assert result.returncode == 0 and "returned a view" not in result.stderr, result.stderr
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(WORLD_SIZE)]


def test_two_processes_match_one(weights_by_rank, device):
    for case in CASES:
        model = Model(nn, case).to(select_device(case, device))
        initial_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        train_model(model, range(WORLD_SIZE), select_device(case, device))
        assert not any(torch.equal(weight, initial_weights[name]) for name, weight in model.state_dict().items())
        torch.testing.assert_close(weights_by_rank[0][case], weights_by_rank[1][case], rtol=0, atol=0)
        torch.testing.assert_close(
            weights_by_rank[0][case], model.state_dict(), msg=lambda text, case=case: f"{case}: {text}"
        )


if __name__ == "__main__":
    uses_fork = sys.argv[2] == "cpu"  # so that the slow imports happen once; CUDA does not survive a fork
    for module in ("torch.distributed.fsdp", "torch._dynamo", "minigrad.onnx_frontend") if uses_fork else ():
        importlib.import_module(module)
    context = multiprocessing.get_context("fork" if uses_fork else "spawn")
    ranks = [context.Process(target=run_worker, args=(rank, *sys.argv[1:])) for rank in range(WORLD_SIZE)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 100
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 1))
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))

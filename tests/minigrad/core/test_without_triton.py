"""Where Triton is not installed, as on Windows, tensors on any device run on the reference."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
sys.modules["triton"] = None
import torch
import minigrad as mg
from minigrad.cli import main
from tests.oracles import run_with_gradients

def compute(x, index):
    rows = mg.clamp(mg.gather_rows(x, index), -1.0, 1.0)
    left, right = mg.split_rows(mg.scatter_rows(x, index, rows, "max"), [3, 5], dim=1)
    messages = mg.gather_reduce(mg.relu(left), mg.IndexPlan(index, 9), mg.IndexPlan(index.flip(0), 9), 9)
    pooled = mg.embeddings.embedding_bag(index.view(5, 4), right)
    items = mg.sapply(lambda i, x, index: x[index[i]].sum(), range(20), x, index)
    return mg.fuse(lambda x: x.softmax(-1))(messages).square().sum() + pooled.sum() + items.square().sum()

x, index = torch.randn(9, 8, dtype=torch.float64), torch.randint(9, (20,))
expected = run_with_gradients(compute, x, index)
x, index = x.to(sys.argv[1]), index.to(sys.argv[1])
torch.testing.assert_close(run_with_gradients(compute, x, index), expected, check_device=False)
compiled = torch.compile(mg.gather_rows, backend="aot_eager", fullgraph=True)
expected = run_with_gradients(lambda x, index: x[index], x, index)
torch.testing.assert_close(run_with_gradients(compiled, x, index), expected)
sys.exit(main(["demo"]))
"""


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ops_fusion_and_the_demo_run(device_type):
    command = [sys.executable, "-c", SCRIPT, device_type]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stdout + result.stderr
